"""What Circle adds to TFLite."""

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.tflite import supported_operators
from tests.tflite_cases import Fed, case, f, reals
from tests.tflite_writer import RELU, Writer, options


def instance_norm(x, gamma, beta, epsilon):
    centered = x - x.mean((1, 2), keepdims=True)
    return centered / np.sqrt(x.var((1, 2), keepdims=True) + epsilon) * gamma + beta


def rms_norm(x, gamma, beta=0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gamma + beta


CIRCLE = [
    (
        case(
            "INSTANCE_NORM",
            f(2, 3, 4, 5),
            reals(5),
            reals(5),
            o=options("InstanceNorm", epsilon=0.1, fusedActivationFunction=RELU),
        ),
        lambda *operands: instance_norm(*operands, 0.1).clip(0),
    ),
    (
        case("INSTANCE_NORM", f(2, 3, 4, 5, low=0, high=0.01), reals(1), reals(1), o=options("InstanceNorm")),
        lambda *operands: instance_norm(*operands, 1e-5),
    ),
    (case("RMS_NORM", f(2, 3, 8), reals(8), o=options("RmsNorm", epsilon=0.1)), rms_norm),
    (case("RMS_NORM", f(3, 8), reals(8), reals(8), o=options("RmsNorm", epsilon=0.1)), rms_norm),
    (
        case("ROPE", f(1, 2, 3, 8), f(1, 1, 3, 8), f(1, 1, 3, 8), o=options("RoPE")),
        lambda x, sin, cos: x * cos + np.concatenate([-x[..., 4:], x[..., :4]], -1) * sin,
    ),
    (
        case("FULLY_CONNECTED", f(2, 3), reals(32, 3), None, o=options("FullyConnected", weightsFormat=127)),
        lambda x, w, _: np.concatenate([x @ block for block in w.reshape(2, 3, 16)], 1),
    ),
]


@pytest.mark.parametrize(("case", "definition"), CIRCLE, ids=[case.label for case, _ in CIRCLE])
@pytest.mark.parametrize("only_the_byte", [False, True], ids=["new", "old"])
def test_operator_matches_numpy(load, case, definition, only_the_byte):
    writer = case.writer(circle=True)
    if only_the_byte:
        writer.model.operatorCodes[0].builtinCode = 0
    (actual,) = load(writer).run(case.inputs).values()
    expected = definition(*(x.array if isinstance(x, Fed) else x for x in case.operands))
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_every_circle_operator_has_a_test():
    assert set(supported_operators()["circle"]) == {case.op for case, _ in CIRCLE} - {"FULLY_CONNECTED"}


def test_all_that_is_refused_is_named_at_once():
    refused = ["BCQ_FULLY_CONNECTED", "BCQ_GATHER", "GRU", "RUN_MODEL", "ATTENTION"]
    writer = Writer(circle=True)
    x = writer.input("x", (4,))
    for op in refused:
        x = writer.op(op, x)
    writer.output(writer.op("ROPE", x, x, x, options=options("RoPE", mode=1)))
    writer.graph.tensors[1].type = -2
    writer.graph.tensors[2].externalBuffer = 1  # The slot of Circle's compression type.
    writer.graph.debugMetadataIndex = 1  # The slot of Circle's data format.
    with pytest.raises(nnjit.UnsupportedError) as caught:
        nnjit.load(writer.to_bytes())
    for need in [*refused, "ROPE with mode=1", "GGML_Q4_0", "compressed tensors", "CHANNELS_FIRST"]:
        assert need in str(caught.value)


def test_a_debug_index_is_no_data_format_in_tflite(load):
    writer = case("NEG", f(2)).writer()
    writer.graph.debugMetadataIndex = 1
    assert load(writer).run(np.float32([1, 2]))["y0"].tolist() == [-1, -2]


def test_a_tensor_with_an_empty_buffer_is_no_constant(load):
    writer = Writer(circle=True)
    x = writer.tensor("x", (2,), data=b"")
    writer.graph.inputs.append(x)
    writer.output(writer.op("NEG", x, name="y", shape=(2,), data=b""))
    assert load(writer).run(np.float32([1, 2]))["y"].tolist() == [-1, -2]
