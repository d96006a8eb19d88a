import numpy as np
import onnx
import pytest
from onnx import helper

import nnjit
from nnjit import onnx_backend
from tests.onnx_writer import parse

MODEL = onnx.load_from_string(parse("g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Abs(x) }"))


def test_outputs_come_by_position_and_by_name():
    outputs = onnx_backend.run_model(MODEL, [np.float32([1, -2])])
    assert outputs[0].tolist() == [-1, 2] and outputs["z"].tolist() == [1, 2]


def test_a_single_node_runs_in_the_opset_asked_for():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_only_the_cpu_device_is_offered():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(nnjit.InputError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA")
