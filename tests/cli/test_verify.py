import json

import numpy as np
import pytest

from tests.sample_models import save_onnx

FAULTY = """
import numpy as np
import nnjit

class backend(nnjit.Backend):
    name = "faulty"

    def supports(self, node):
        return node.op == "sin"

    def compile(self, partition):
        return lambda inputs, outputs: np.copyto(outputs[0], 1.01 * np.sin(inputs[0]))
"""
GRAPH = """g (float[16] x) => (float[16] y, float[16] z) {
    [a] p = Exp(x)  [b] q = Sqrt(p)  [side] z = Cos(x)  [culprit] r = Sin(q)  [c] s = Mul(r, p)
    [later] t = Sin(s)  [d] u = Mul(t, z)  [e] y = Neg(u)
}"""


@pytest.fixture
def faulty(cli, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("NNJIT_PLUGIN_PATH", str(tmp_path))
    return "verify", save_onnx("chain.onnx", GRAPH), "--backends=faulty,reference"


def test_the_cpu_backend_agrees(cli, onnx_classifier):
    result = cli("verify", onnx_classifier, "--backends=cpu", "--json").json
    assert result["agrees"] and result["errors"]["scores"] < 1e-5 and result["first_departure"] is None


def test_names_the_first_node_that_departs(cli, faulty):
    assert "Sin 'culprit' on faulty departs first" in cli(*faulty).error
    result = json.loads(cli(*faulty, "--json").out)
    assert result["errors"]["z"] == 0
    assert result["first_departure"]["tensor"] == "r"
    assert result["first_departure"]["error"] == pytest.approx(0.01, rel=1e-3)


def test_tolerance(cli, faulty):
    assert cli(*faulty, "--tolerance=0.1").status == 0


def test_the_layers_that_lose_most_in_8_bits_are_named_and_can_stay_in_float(cli, rng):
    graph = """g (float[1, 64, 9, 9] x) => (float[1, 192, 4, 4] y) {
        [even] a = Conv<strides = [2, 2]>(x, v)
        loud = Mul(a, gain)
        b = Relu(loud)
        [uneven] y = Conv(b, w)
    }"""
    gain = np.float32([1000, *[1] * 255])[:, None, None]
    weights = {
        "v": rng.standard_normal((256, 64, 3, 2), "f"),
        "w": rng.standard_normal((192, 256, 1, 1), "f") / gain,
    }
    command = "verify", save_onnx("m.onnx", graph, gain=gain, **weights), "--precision=int8", "--json"
    rounded = cli(*command, "--tolerance=9").json
    worst, other = rounded["rounded_layers"]
    assert (worst["node"], other["node"]) == ("uneven", "even") and 0 < 10 * other["error"] < worst["error"]
    assert worst["error"] == pytest.approx(rounded["errors"]["y"], rel=0.05)

    hinted = cli(*command, "--float32=uneven").json
    assert hinted["rounded_layers"] == [other]
    assert 1e-3 < hinted["errors"]["y"] < worst["error"] / 10
    assert cli(*command, "--float32=Conv").json["errors"]["y"] < 1e-5
