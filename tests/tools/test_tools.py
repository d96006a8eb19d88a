"""What users' tools write: both PyTorch exporters' models, as each of ONNX Runtime's tools leaves them.

`export.py` wrote the models. The plain suite runs a sample, and `make test-tools` the whole matrix.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import nnjit
from tests.onnx_writer import distance, peer

EXPORTS = sorted(Path(__file__).with_name("exports").glob("*.onnx"))
SHAPES = {
    "audio": [(2, 1, 400), (1, 1, 733)],
    "cnn": [(2, 3, 24, 32), (1, 3, 37, 18)],
    "recurrent": [(2, 9, 10), (3, 9, 10)],  # The dynamo exporter fixes the length.
    "transformer": [(2, 9), (3, 17)],
}
SIGNS = {"signed": QuantType.QInt8, "unsigned": QuantType.QUInt8}
GRAINS = {"per-tensor": False, "per-channel": True}
LEVELS = {
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
}


def feeds(path, seed=0):
    """Return two feeds of different shapes for the export at `path`, or for what a tool made of it."""
    rng, inputs = np.random.default_rng(seed), onnx.load(path).graph.input

    def draw(info, shape):
        if info.name == "mask":
            return np.int64(np.arange(shape[1]) < rng.integers(3, shape[1] + 1, (shape[0], 1)))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        return (rng.integers(50, size=shape) if info.name == "tokens" else rng.normal(size=shape)).astype(
            dtype
        )

    return [{info.name: draw(info, shape) for info in inputs} for shape in SHAPES[path.name.split("-")[0]]]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, path):
        self._feeds = iter(feeds(path, seed=1))

    def get_next(self):
        return next(self._feeds, None)


def quantize_dynamic(path, weights, per_channel):
    quantization.quantize_dynamic(path, path, per_channel=per_channel, weight_type=weights)


def quantize_static(path, form, activations, weights, per_channel):
    types = {"activation_type": activations, "weight_type": weights}
    quantization.quantize_static(path, path, Calibration(path), form, per_channel=per_channel, **types)


def convert_to_float16(path, keep_io_types):
    converted = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types))
    converted.save_model_to_file(str(path))


def save_optimized(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(path.read_bytes(), options)


def pipelines():
    """Yield the name of each way to prepare a model, and its tools, which rewrite a file in place."""
    yield "exported", []
    for grain, per_channel in GRAINS.items():
        for sign, type in SIGNS.items():
            yield (
                f"dynamic-{sign}-{grain}",
                [partial(quantize_dynamic, weights=type, per_channel=per_channel)],
            )
            for form in QuantFormat:
                how = {"form": form, "activations": type, "weights": type, "per_channel": per_channel}
                yield f"{form}-{sign}-{grain}", [partial(quantize_static, **how)]
    yield "float16", [partial(convert_to_float16, keep_io_types=False)]
    yield "float16-inside", [partial(convert_to_float16, keep_io_types=True)]
    for name, level in LEVELS.items():
        yield name, [partial(save_optimized, level=level)]
    extended = partial(save_optimized, level=LEVELS["extended"])
    mixed = {"activations": QuantType.QUInt8, "weights": QuantType.QInt8, "per_channel": True}
    yield "QDQ-mixed-extended", [partial(quantize_static, form=QuantFormat.QDQ, **mixed), extended]
    yield (
        "dynamic-extended",
        [partial(quantize_dynamic, weights=QuantType.QInt8, per_channel=False), extended],
    )


SAMPLE = {
    "cnn-dynamo-dynamic-unsigned-per-tensor",
    "audio-torchscript-QDQ-signed-per-channel",
    "recurrent-torchscript-float16",
    "transformer-dynamo-extended",
}


def matrix():
    for export in EXPORTS:
        for pipeline, tools in pipelines():
            name = f"{export.stem}-{pipeline}"
            yield pytest.param(export, tools, id=name, marks=[] if name in SAMPLE else [pytest.mark.slow])


def may_saturate(graph):
    """Return whether the graph multiplies unsigned activations as integers."""
    ops = {node.op_type for node in graph.node}
    is_unsigned = any(x.data_type == onnx.TensorProto.UINT8 for x in graph.initializer)
    return any("DynamicQuantize" in op or (is_unsigned and op.startswith(("QLinear", "QGemm"))) for op in ops)


def has_softmax_of_nan(graph):
    """Return whether calibrating an infinite mask has given a QLinearSoftmax an infinite scale."""
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    return any(node.op_type == "QLinearSoftmax" and np.isinf(arrays[node.input[1]]) for node in graph.node)


def error(outputs, expected):
    return np.max([distance(*pair) for pair in zip(outputs, expected, strict=True)])


@pytest.mark.parametrize(("export", "tools"), list(matrix()))
def test_it_gives_onnx_runtimes_answers(export, tools, tmp_path):
    path = Path(shutil.copy(export, tmp_path))
    for tool in tools:
        tool(path)
    graph = onnx.load(path).graph
    judge, original = peer(path, optimized=may_saturate(graph)), peer(export)
    with nnjit.load(path) as net:
        for feed, original_feed in zip(feeds(path), feeds(export), strict=True):
            actual, expected = list(net.run(feed).values()), judge.run(None, feed)
            exact = original.run(None, original_feed)
            assert [y.dtype for y in actual] == [y.dtype for y in expected]
            if has_softmax_of_nan(graph):  # ONNX Runtime's answer is an accident of its table.
                assert error(actual, list(nnjit.load(path, ["reference"]).run(feed).values())) < 1e-5
            elif convert_to_float16 in [tool.func for tool in tools]:
                assert error(actual, expected) < 1e-3
            else:  # A near tie may round the other way, which matters less than quantising does.
                assert error(actual, expected) < max(1e-5, error(expected, exact) / 2)
