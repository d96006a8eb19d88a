from pathlib import Path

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
    assert "only for real inputs" in cli("compile", model, "-o", "any.nnjit").error
    assert cli("compile", model, "x=1", "--target=neon,baseline", "-o", "any.nnjit").status == 0
    assert cli("run", "any.nnjit", "x=1").status == 0
    assert "another --target" in cli("compile", model, "x=1", "--target=neon,avx2").error
    assert cli("compile", model, "x=1").status == 0


def test_a_cache_that_holds_nothing_is_an_error(cli, onnx_classifier, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert "turned off" in cli("compile", onnx_classifier).error


def test_every_command_takes_a_saved_model(cli, onnx_classifier):
    result = cli("compile", onnx_classifier, "-o", "m.nnjit", "--target=baseline,neon", "--json").json
    assert (result["path"], list(result["seconds"])) == ("m.nnjit", ["baseline", "neon"])
    for command in (["run"], ["inspect", "--steps"], ["bench", "--seconds=0"], ["profile", "--seconds=0"]):
        assert cli(*command, "m.nnjit").status == 0
    assert "--against" in cli("verify", "m.nnjit").error
    assert cli("verify", "m.nnjit", "--against", onnx_classifier, "--json").json["agrees"]
    assert "compiled already" in cli("compile", "m.nnjit").error
    smaller = cli("compile", "m.nnjit", "-o", "n.nnjit", "--target=neon", "--json").json
    assert smaller["bytes"] < result["bytes"]
    assert "ends in .nnjit" in cli("compile", onnx_classifier, "-o", "m.onnx").error
    assert "nowhere" in cli("compile", onnx_classifier, "-o", "nowhere/m.nnjit").error


def test_export_lists_its_files(cli, onnx_classifier):
    files = cli("export", onnx_classifier, "--name=net", "-o", "out", "--system=linux", "--json").json[
        "files"
    ]
    assert {Path(path).name for path in files} >= {
        "net.h",
        "net.o",
        "libnet.so",
        "net_example.c",
        "net.cmake",
    }
    assert "C identifier" in cli("export", onnx_classifier, "--name=my-net", "-o", "out").error
