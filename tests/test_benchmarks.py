"""The benchmark's commands work. No time is judged here."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart
from benchmarks.__main__ import as_json, main
from benchmarks.suites import select
from tests.sample_models import save_onnx


@pytest.fixture
def measure(tmp_path):
    def measure(*arguments):
        assert (
            main([*map(str, arguments), "--seconds=0", "--threads=1", f"--json={tmp_path / 'result.json'}"])
            == 0
        )
        return json.loads((tmp_path / "result.json").read_text())

    return measure


def test_speed_skips_what_this_machine_lacks(measure, onnx_classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("NNJIT_CORPUS", raising=False)
    result = measure(
        onnx_classifier, "yolox_nano", "--peers=onnxruntime", "--batch=2", f"--chart={tmp_path / 'c.svg'}"
    )
    assert result["format_version"] == 1
    (row,) = result["rows"]
    times = {name: engine["median_ms"] for name, engine in row["engines"].items()}
    assert row["ratio"] == pytest.approx(times["onnxruntime"] / times["nnjit"])
    assert result["geometric_means"]["all"] == pytest.approx(row["ratio"])
    assert "yolox_nano: set NNJIT_CORPUS" in capsys.readouterr().out
    assert f">{row['ratio']:.2f}<" in (tmp_path / "c.svg").read_text(encoding="utf-8")


def test_the_json_is_strict():
    assert json.loads(as_json({"errors": [float("nan"), float("inf"), 0.5]}))["errors"] == [None, None, 0.5]


def test_a_model_that_fails_fails_the_run(tmp_path, capsys):
    (tmp_path / "empty.onnx").touch()
    assert main([str(tmp_path / "empty.onnx"), "--peers="]) == 1
    assert "FAILS" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measurement", "figure"),
    [
        ("startup", "ratios"),
        ("callers", "gain"),
        ("steps", "total_ms"),
        ("overhead", "agrees"),
        ("embedded", "agrees"),
    ],
)
def test_other_measurements(measure, onnx_classifier, measurement, figure):
    if measurement == "embedded" and not shutil.which("gcc"):
        pytest.skip("needs gcc")
    assert measure(measurement, onnx_classifier)["rows"][0][figure]


@pytest.mark.slow
def test_generation(measure):
    pytest.importorskip("onnxruntime_genai")
    assert all(row["ratios"] for row in measure("generation", "135M-int4")["rows"])


def test_selecting_models():
    names = [case.name for case in select(["first", "resnet50", "minilm_1", "timm:beit_base"])]
    assert names[5:] == ["resnet50", "minilm_128", "minilm_16", "beit_base"]
    with pytest.raises(SystemExit, match="none of"):
        select(["nothing"])


def test_the_chart_keeps_names_as_text():
    rows = [
        {"model": "<a&b>", "threads": threads, "ratio": ratio} for threads, ratio in [(1, 1.5), (2, None)]
    ]
    svg = ElementTree.fromstring(chart.draw({"rows": rows, "machine": {"processor": "R&D"}}))
    assert {"<a&b>", "1.50", "no result"} <= set(svg.itertext())


@pytest.mark.slow
def test_errors_are_measured_against_recorded_answers(measure, rng, tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_MODELS", str(tmp_path))
    monkeypatch.setenv("NNJIT_CORPUS", str(tmp_path))
    (folder := tmp_path / "vit_b16.large").mkdir()
    x, w = rng.standard_normal((2, 256, 256), "f")
    save_onnx(folder / "model.onnx", "g (float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, w) }", w=w)
    for kind in ("real", "outliers"):
        np.savez(folder / f"{kind}_inputs.npz", x=x)
        np.savez(folder / f"{kind}_answers.npz", y=x.astype("d") @ w)
    assert all(0 < row["nnjit"] < 1e-6 for row in measure("accuracy", "vit_b16")["rows"])
    (row,) = measure("rounding", "vit_b16")["rows"]
    assert 1e-3 < row["error"] < 0.02 and row["gain"] == pytest.approx(row["float32 ms"] / row["int8 ms"])
