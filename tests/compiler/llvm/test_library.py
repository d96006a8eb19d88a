"""Compiling in worker processes, and sharing kernels between models."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import nnjit
from nnjit.compiler.llvm import library
from tests.runtime.support import model

OPENING = """
import multiprocessing, os, sys
import numpy as np, nnjit
from nnjit.compiler.llvm import library
os.environ.update(NNJIT_CACHE_MB="0", NNJIT_COMPILE_PROCESSES="2")
library._CHARACTERS_PER_PROCESS, started, start = 1, [], library._Process.__init__
library._Process.__init__ = lambda *arguments: started.append(start(*arguments))

def work():
    y = nnjit.load(sys.argv[1]).run(np.ones((3, 20), np.float32))["y"]
    print(len(started), y.min(), flush=True)
"""


def two_layers(weight):
    text = "g (float[3, 20] x) => (float[3, 20] y) { h = MatMul(x, v) a = Relu(h) y = MatMul(a, w) }"
    return model(text, v=np.ones((20, 20), np.float32), w=weight * np.eye(20, dtype=np.float32))


@pytest.mark.parametrize(
    ("ending", "processes"),
    [
        pytest.param("work()", 2, id="no main guard"),
        pytest.param(
            """
            if __name__ == "__main__":
                (process := multiprocessing.Process(target=work, daemon=True)).start()
                process.join()
            """,
            2,
            id="daemon",
        ),
        pytest.param("sys.executable = '/missing/python'; work()", 0, id="no process starts"),
        pytest.param("sys.frozen = True; work()", 0, id="frozen program"),
        pytest.param("library.worker.__file__ = 'missing.py'; work()", 2, id="the workers die"),
    ],
)
def test_workers_need_nothing_of_the_host_program(tmp_path, ending, processes):
    (tmp_path / "model.onnx").write_bytes(two_layers(2))
    (tmp_path / "script.py").write_text(OPENING + textwrap.dedent(ending))
    command = [sys.executable, tmp_path / "script.py", tmp_path / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout.split(), result.stderr) == ([str(processes), "40.0"], "")


@pytest.mark.usefixtures("cache_dir")
@pytest.mark.parametrize("options", [{}, {"custom_ops": {"Unused": print}}], ids=["plain", "custom"])
def test_a_model_with_other_weights_calls_llvm_for_nothing(monkeypatch, options):
    nnjit.load(two_layers(2), **options)
    monkeypatch.setattr(library, "_recent", {})
    monkeypatch.setattr(library, "object_for", None)
    monkeypatch.setattr(library, "_Process", None)
    net = nnjit.load(two_layers(3), **options)
    assert not net.cached and net.run(np.ones((3, 20), np.float32))["y"].min() == 60
