import json

import pytest

from tests.sample_models import save_onnx


def test_percentiles_and_concurrent_callers(cli, onnx_classifier):
    result = cli("bench", onnx_classifier, "--seconds=0.05", "--callers=2", "--threads=1", "--json").json
    times = result["engines"]["nnjit"]
    assert (result["threads"], result["callers"]) == (1, 2) and times["runs"] >= 2
    assert 0 < times["min_ms"] <= times["median_ms"] <= times["p90_ms"] <= times["p99_ms"]
    assert "median ms" in cli("bench", onnx_classifier, "--seconds=0").out


def test_compare_checks_the_answers(cli, tflite_classifier):
    result = cli(
        "bench", tflite_classifier, "--compare", "--seconds=0", "--callers=2", "--threads=1", "--json"
    ).json
    medians = {name: times["median_ms"] for name, times in result["engines"].items()}
    ours = medians.pop("nnjit")
    assert "litert" in medians and result["error"] < 1e-4
    assert result["ratio"] == pytest.approx(min(medians.values()) / ours)


def test_a_different_answer_gets_no_ratio(cli):
    model = save_onnx("noise.onnx", "g (float[64] x) => (float[64] y) { y = RandomNormalLike(x) }")
    result = cli("bench", model, "--compare", "--seconds=0", "--json")
    assert result.status == 1 and "the answers differ" in result.err
    assert json.loads(result.out)["ratio"] is None
