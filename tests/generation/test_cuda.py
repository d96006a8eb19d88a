"""A generator on `cuda`, which prepares each token's launch ahead. The driver is a mock."""

import shutil

import numpy as np
import pytest

import nnjit
from nnjit.generation import Generator
from tests.compiler.gpu.mock_driver import MockDriver
from tests.generation.decoders import CONTEXT, logits_after, write_folder

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


def assert_steps(generator, *steps):
    results = [(generator.step(tokens), generator.tokens) for tokens in steps]
    for logits, tokens in results:
        np.testing.assert_allclose(logits, logits_after(list(tokens)), rtol=0, atol=1e-4)


def test_tokens_need_no_copy_and_no_new_graph(monkeypatch, cache_dir, tmp_path):
    driver, folder = MockDriver(monkeypatch), write_folder(tmp_path)
    monkeypatch.setattr("nnjit.runtime.runtime._default", {})
    monkeypatch.setattr("nnjit.runtime.carrying._LEAST_DEVICE_CAPACITY", 12)
    (folder / "genai_config.json").write_text(
        '{"model": {"decoder": {"filename": "tiny.onnx", "head_size": 4}}}'
    )
    with Generator(folder, backends=["cuda"]) as generator:
        assert_steps(generator, [4, 5, 6], [7])
        driver.calls.clear()
        assert_steps(generator, [8], [9], [10])
        assert driver.calls["cuGraphLaunch"] == 3
        assert not any(name.startswith(("cuMem", "cuGraphCreate")) for name in driver.calls)
        generator.rewind(5)
        assert_steps(generator, [11], [12, 13], *[[14]] * 6)  # The cache grows on the way.
        with pytest.raises(nnjit.InputError, match="out of range"):
            generator.step([4] * CONTEXT)  # There is no embedding for the last positions.
        assert_steps(generator, [15])
