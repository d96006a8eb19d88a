"""Small models for tests of the layers above the runtime, and for the examples in the docs."""

import numpy as np
import onnx
import onnx.parser

from tests.tflite_writer import RELU, VALID, Writer, options


def onnx_model(graph, **weights):
    """From a graph in ONNX's text syntax, whose constants are `weights`."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def save_onnx(path, graph, **weights):
    onnx.save(onnx_model(graph, **weights), path)
    return path


def _weights():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in [(8, 3, 3, 3), (8,), (10, 8), (10,)]]


def save_onnx_classifier(path):
    """ "image" float32 [batch, 3, 32, 32] -> "scores" [batch, 10]."""
    graph = """classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] scores) {
        [conv] filtered = Conv(image, filters, offsets)
        [relu] features = Relu(filtered)
        [pool] pooled = GlobalAveragePool(features)
        [flatten] vector = Flatten(pooled)
        [dense] scores = Gemm<transB = 1>(vector, matrix, bias)
    }"""
    return save_onnx(
        path, graph, **dict(zip(["filters", "offsets", "matrix", "bias"], _weights(), strict=True))
    )


def save_tflite_classifier(path):
    """The same function, for "image" [batch, 32, 32, 3]."""
    filters, offsets, matrix, bias = _weights()
    writer = Writer()
    image = writer.input("image", (None, 32, 32, 3))
    steps = {"strideW": 1, "strideH": 1, "padding": VALID, "fusedActivationFunction": RELU}
    features = writer.op(
        "CONV_2D",
        image,
        filters.transpose(0, 2, 3, 1),
        offsets,
        options=options("Conv2D", **steps),
        name="features",
        shape=(None, 30, 30, 8),
    )
    vector = writer.op(
        "MEAN", features, np.int32([1, 2]), options=options("Reducer"), name="vector", shape=(None, 8)
    )
    scores = writer.op(
        "FULLY_CONNECTED",
        vector,
        matrix,
        bias,
        options=options("FullyConnected"),
        name="scores",
        shape=(None, 10),
    )
    writer.output(scores)
    writer.signature("serving_default", writer, {"image": image}, {"scores": scores})
    path.write_bytes(writer.to_bytes())
    return path


def classify(images):
    """What both classifiers compute, for NCHW images."""
    filters, offsets, matrix, bias = _weights()
    windows = np.lib.stride_tricks.sliding_window_view(images.astype(np.float64), (3, 3), (2, 3))
    features = np.maximum(np.einsum("nchwij,ocij->nhwo", windows, filters) + offsets, 0)
    return features.mean((1, 2)) @ matrix.T + bias


def assert_classified(scores, images):
    np.testing.assert_allclose(scores, classify(images), rtol=1e-4, atol=1e-4)
