import os
import sys
from pathlib import Path

import pytest

import nnjit
from nnjit.measure.contest import take_turns
from nnjit.measure.engines import Nnjit, Settings
from nnjit.measure.process import EngineProcess
from nnjit.measure.timing import Timings


def test_a_failed_load_is_raised_here(tmp_path):
    Path(tmp_path, "empty").touch()
    with (
        EngineProcess("onnxruntime", str(tmp_path / "empty"), Settings()) as process,
        pytest.raises(nnjit.BackendError),
    ):
        process.call(repr)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_an_engine_is_suspended_between_calls_and_its_death_is_an_error(onnx_classifier):
    with EngineProcess("nnjit", str(onnx_classifier), Settings()) as process:
        assert [info.name for info in process.call(Nnjit.inputs)] == ["image"]
        _, status = os.waitpid(process._process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status)
        process._process.kill()
        with pytest.raises(nnjit.BackendError, match="nnjit died with exit code -9"):
            process.call(Nnjit.inputs)


def test_rounds_alternate_their_order():
    order = []
    turns = {name: lambda name=name: order.append(name) or Timings([0.5], 0.5) for name in "abc"}
    timings = take_turns(turns, seconds=0)
    assert "".join(order) == "abccbaabccbaabc"
    assert timings["a"].summary()["runs_per_second"] == 2
