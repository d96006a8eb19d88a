import json
from pathlib import Path

import pytest


def test_each_step_has_its_share_of_the_run_and_of_a_limit(cli, onnx_classifier):
    result = cli(
        "profile", onnx_classifier, "--seconds=0", "--threads=1", "--trace=trace.json", "--json"
    ).json
    assert sum(step["share_of_run"] for step in result["steps"]) == pytest.approx(1)
    conv = next(step for step in result["steps"] if "conv" in step["nodes"] and step["gflops"])
    assert conv["gflops"] * conv["ms"] * 1e6 >= 2 * 30 * 30 * 8 * 27 * 0.999
    assert conv["lost_ms"] == pytest.approx(conv["ms"] * (1 - conv["share_of_limit"]))
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_sorting_and_a_backend_without_limits(cli, onnx_classifier):
    arguments = ["profile", onnx_classifier, "--seconds=0", "--backends=reference"]
    steps = cli(*arguments, "--sort=loss", "--top=3", "--json").json["steps"]
    assert [step["ms"] for step in steps] == sorted((step["ms"] for step in steps), reverse=True)
    assert [step["limit"] for step in steps] == [None] * 3
    assert "100.0% on reference" in cli(*arguments).out
