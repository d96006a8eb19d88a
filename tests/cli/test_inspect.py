import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.sample_models import onnx_model, save_onnx

BRANCHES = """g (float[n, 4] x) => (string[n, 4] text, float[n, 4] y) {
    [exp] e = Exp(x)  [spell] text = Cast<to = 8>(e)  [same] s = Identity(e)  [sin] y = Sin(s)
}"""


def test_ends_and_placement(cli, onnx_classifier):
    lines = [line.split() for line in cli("inspect", onnx_classifier).out.splitlines()]
    assert ["input", "image", "float32[batch,", "3,", "32,", "32]"] in lines and ["1", "Conv", "cpu"] in lines
    result = cli("inspect", onnx_classifier, "--json").json
    assert result["outputs"][0]["shape"] == [None, 10]
    assert [entry["node"] for entry in result["placement"]] == ["conv", "relu", "pool", "flatten", "dense"]


@pytest.mark.parametrize("options", [[], ["--shape=2,4"]], ids=["before a run", "after one"])
def test_a_fallback_has_its_reason(cli, options):
    out = cli("inspect", save_onnx("branches.onnx", BRANCHES), "--nodes", *options).out
    assert re.search(r"spell +Cast +reference +cpu: ", out)


def test_a_placement_that_only_real_inputs_can_tell(cli):
    model = save_onnx(
        "any.onnx", "g (float[6] x, int64[2] axes) => (float[a, b, c] y) { y = Unsqueeze(x, axes) }"
    )
    assert "compiled at its first run" in cli("inspect", model).out


def test_steps_show_what_was_fused(cli, onnx_classifier):
    steps = cli("inspect", onnx_classifier, "--steps", "--json").json["steps"]
    assert any({"conv", "relu"} <= set(step["nodes"]) for step in steps)


def test_the_drawing_joins_steps_and_colours_them_by_backend(cli):
    cli("inspect", save_onnx("branches.onnx", BRANCHES), "--dot=steps.dot")
    text = Path("steps.dot").read_text()
    steps = re.findall(r'(step\d+) \[label=".*\\n(\w+).*\\n(\w+)", fillcolor=(.*)\]', text)
    ids = {node: id for id, node, _, _ in steps}
    edges = set(re.findall(r"(\w+) -> (\w+)", text))
    assert {("input0", ids["exp"]), (ids["exp"], ids["spell"]), (ids["spell"], "output0")} <= edges
    assert (
        len({(backend, colour) for *_, backend, colour in steps})
        == len({colour for *_, colour in steps})
        == 2
    )


def test_names_stay_text_in_the_drawing(cli):
    model = onnx_model("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    model.graph.node[0].name = '"]; evil [label="\\N&lt;\\'
    onnx.save(model, "names.onnx")
    cli("inspect", "names.onnx", "--dot=steps.dot")
    assert "evil" not in re.sub(r'"(\\.|[^"\\])*"', "", Path("steps.dot").read_text())
    if shutil.which("dot"):
        drawn = subprocess.check_output(["dot", "-Tsvg", "steps.dot"], text=True)
        assert "&quot;]; evil [label=&quot;\\N&amp;lt;\\<" in drawn


@pytest.mark.parametrize(("left", "expected"), [("rounded", []), ("x", ["product"])])
def test_what_stayed_in_float(cli, rng, left, expected):
    graph = f"""g (float[4, 8] x) => (float[4, 8] y) {{
        q = QuantizeLinear(x, scale, zero)  rounded = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(steps, scale, zero)  [product] y = MatMul({left}, w)
    }}"""
    weights = {"scale": np.array(0.1, np.float32), "zero": np.array(0, np.int8)}
    model = save_onnx("qdq.onnx", graph, steps=rng.integers(-127, 128, (8, 8), np.int8), **weights)
    assert [entry["node"] for entry in cli("inspect", model, "--json").json["in_float"]] == expected
    assert ("its input is not quantised: product" in cli("inspect", model).out) == bool(expected)
