"""The custom operators of Arm NN, onert and MediaPipe, and those that a user supplies."""

import math
import struct

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import nnjit
from nnjit.compiler.formats.tflite import supported_operators
from tests.onert import onert
from tests.tflite_cases import CASES, Fed, b, case, f, ints, one, reals
from tests.tflite_rare_cases import RARE_CASES
from tests.tflite_writer import Writer, custom_options


def pool_3d(x, function, pads):
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=np.nan)
    return function(sliding_window_view(padded, (2, 3, 2), (1, 2, 3))[:, ::2, ::1, ::3], (5, 6, 7))


def batch_norm(x, scale, offset, mean, variance):
    return (x - mean) / np.sqrt(variance + 0.01) * scale + offset


def transposed_conv(x, w, bias):
    """With strides (2, 3)."""
    y = np.zeros((1, 2 * x.shape[1] - 2 + w.shape[1], 3 * x.shape[2] - 3 + w.shape[2], len(w)))
    for row, column in np.ndindex(x.shape[1:3]):
        patch = np.einsum("i,ohwi->hwo", x[0, row, column], w)
        y[0, 2 * row : 2 * row + w.shape[1], 3 * column : 3 * column + w.shape[2]] += patch
    return y + bias


WINDOW = {"ksize": [1, 2, 3, 2, 1], "strides": [1, 2, 1, 3, 1]}
NORM = f(2, 3, 4, 3), reals(3), reals(3), reals(3), reals(3, low=0.5)
DECONVOLUTION = f(1, 3, 4, 2), reals(5, 4, 3, 2), reals(5)
CUSTOMS = [
    (case("AddV2", f(2, 3), f(3)), np.add),
    (case("All", b(9, 2), ints(-1)), lambda x, _: x.all(-1)),
    (case("All", b(9, 2), ints(1), o=custom_options(keep_dims=True)), lambda x, _: x.all(1, keepdims=True)),
    (case("BatchMatMulV2", f(2, 3, 4), f(4, 5)), np.matmul),
    (case("BatchMatMulV2", f(2, 4, 3), f(4, 5), o=custom_options(adj_x=True)), lambda x, y: x.mT @ y),
    (case("BroadcastTo", f(3, 1), ints(2, 3, 4)), np.broadcast_to),
    (
        case("Einsum", f(2, 3, 4), f(5, 4), o=custom_options(equation="abc,dc->dab")),
        lambda x, y: np.einsum("abc,dc->dab", x, y),
    ),
    (case("Erf", f(20)), np.vectorize(math.erf)),
    (case("FusedBatchNormV3", *NORM, o=custom_options(epsilon=0.01, data_format="NHWC")), batch_norm),
    (
        case("FusedBatchNormV3", *NORM, o=custom_options(epsilon=0.01, data_format="NCHW")),
        lambda x, *rest: batch_norm(x, *(vector[:, None, None] for vector in rest)),
    ),
    (
        case("FusedBatchNormV3", *NORM, o=custom_options(epsilon=0.01, is_training=True)),
        lambda x, scale, offset, *_: batch_norm(x, scale, offset, x.mean((0, 1, 2)), x.var((0, 1, 2))),
    ),
    (case("MatrixBandPart", f(2, 4, 5), Fed(one(1)), one(-1)), lambda x, *_: np.triu(x, -1)),
    (case("MatrixBandPart", f(4, 5), one(0), one(2)), lambda x, *_: np.tril(np.triu(x), 2)),
    (
        case(
            "MaxPool3D",
            f(1, 5, 4, 6, 2),
            o=custom_options(**WINDOW, padding="VALID", activation="kTfLiteActReluN1To1"),
        ),
        lambda x: pool_3d(x, np.max, [(0, 0)] * 3).clip(-1, 1),
    ),
    (
        case("AveragePool3D", f(1, 5, 4, 7, 2), o=custom_options(**WINDOW, padding="SAME")),
        lambda x: pool_3d(x, np.nanmean, [(0, 1), (1, 1), (0, 1)]),
    ),
    (
        case(
            "Convolution2DTransposeBias",
            *DECONVOLUTION,
            o={"customOptions": list(struct.pack("<3i", 2, 3, 2))},
        ),
        transposed_conv,
    ),
    (
        case(
            "Convolution2DTransposeBias",
            f(1, 4, 3, 2),
            *DECONVOLUTION[1:],
            o={"customOptions": list(struct.pack("<3i", 1, 3, 2))},
        ),
        lambda *operands: transposed_conv(*operands)[:, 1:-1],
    ),
]


@pytest.mark.parametrize(("case", "definition"), CUSTOMS, ids=[case.label for case, _ in CUSTOMS])
def test_operator_matches_numpy(load, case, definition):
    (actual,) = load(case.writer()).run(case.inputs).values()
    expected = definition(*(x.array if isinstance(x, Fed) else x for x in case.operands))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_every_custom_operator_has_a_test():
    tested = {case.op for case in (*(case for case, _ in CUSTOMS), *CASES, *RARE_CASES)}
    assert set(supported_operators()["custom"]) - tested == {"StatelessRandomUniform"}


def test_stateless_random_uniform_matches_onert(load, tmp_path):
    writer = Writer(circle=True)
    seed = writer.input("seed", (2,), "int32")
    writer.output(writer.op("StatelessRandomUniform", ints(3, 7), seed, shape=(3, 7)))
    (tmp_path / "random.circle").write_bytes(writer.to_bytes())
    (expected,) = onert(tmp_path / "random.circle", [ints(12, 345)], tmp_path)
    (actual,) = load(writer).run([ints(12, 345)]).values()
    np.testing.assert_array_equal(actual, expected)


def test_detections_past_the_count_are_zero(load):
    writer = Writer()
    scores, scales = writer.input("scores", (1, 3, 2)), {f"{axis}_scale": 1.0 for axis in "yxhw"}
    thresholds = {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.5}
    o = custom_options(max_detections=3, max_classes_per_detection=1, num_classes=2, **thresholds, **scales)
    operands = np.zeros((1, 3, 4), "f"), scores, np.float32([[1, 1, 2, 2], [1, 1.1, 2, 2], [5, 5, 2, 4]])
    outputs = [writer.tensor() for _ in range(4)]
    writer.output(*writer.op("TFLite_Detection_PostProcess", *operands, options=o, outputs=outputs))
    boxes, classes, best, count = load(writer).run(np.float32([[[0, 0.75], [0.625, 0], [0.5, 0]]])).values()
    assert boxes.tolist() == [[[0, 0, 2, 2], [4, 3, 6, 7], [0, 0, 0, 0]]]
    assert (classes.tolist(), best.tolist(), count.tolist()) == ([[1, 0, 0]], [[0.75, 0.5, 0]], [2])


def test_a_user_supplies_an_operator_and_gets_its_options(load):
    writer = Writer()
    x = writer.input("x", (None, 2))
    writer.output(writer.op("NEG", writer.op("Repeat", x, options=custom_options(times=3, axes=[0]))))
    repeat = lambda inputs, options: [np.repeat(inputs[0], options["times"], options["axes"][0])]  # noqa: E731
    net = load(writer, custom_ops={"Repeat": repeat})
    for array in (reals(1, 2), reals(4, 2)):
        np.testing.assert_array_equal(*net.run(array).values(), -np.repeat(array, 3, 0))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (None, "'equation' is missing"),
        ({"customOptions": [1, 2, 3]}, "not a FlexBuffer"),
        ({"customOptions": [97, 0, 2, 17, 1]}, "not a FlexBuffer$"),
    ],
)
def test_bad_options_name_the_node(load, options, problem):
    with pytest.raises(nnjit.ModelError, match=f"Einsum_0.*{problem}"):
        load(case("Einsum", f(2, 3), o=options).writer())


def test_a_shape_of_countless_sizes_is_refused_at_once(load):
    with pytest.raises(nnjit.UnsupportedError, match="dynamic sizes in one product"):
        load(case("RANDOM_UNIFORM", Fed(np.ones(3000, np.int32))).writer()).run(np.ones(3000, np.int32))
