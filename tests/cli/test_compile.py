import pytest

import nnjit
from tests.sample_models import save_onnx

pytestmark = pytest.mark.usefixtures("cache_dir")


def test_a_later_load_comes_from_the_cache(cli, onnx_classifier, cache_dir):
    assert str(cache_dir) in cli("compile", onnx_classifier, "--threads=1").out
    assert nnjit.load(onnx_classifier, threads=1).cached


def test_for_other_processors(cli, onnx_classifier, monkeypatch):
    result = cli("compile", onnx_classifier, "--target=baseline,neon,avx512", "--json").json
    assert list(result["seconds"]) == ["baseline", "neon", "avx512"]
    monkeypatch.setenv("NNJIT_TARGET", "baseline")
    with nnjit.Runtime() as runtime:
        assert runtime.load(onnx_classifier).cached
    assert "the targets are" in cli("compile", onnx_classifier, "--target=z80").error


def test_a_model_that_needs_inputs(cli):
    model = save_onnx("any.onnx", "g (int64[1] x) => (int64[1, 1] y) { y = Unsqueeze(x, x) }")
    assert "needs inputs or --shape" in cli("compile", model).error
    assert "another --target" in cli("compile", model, "x=1", "--target=neon,avx2").error
    assert cli("compile", model, "x=1").status == 0


def test_a_cache_that_holds_nothing_is_an_error(cli, onnx_classifier, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert "turned off" in cli("compile", onnx_classifier).error
