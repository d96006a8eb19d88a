"""Opsets 1 to 6, and the operators of early exporters. ONNX Runtime judges those that it runs."""

import numpy as np
import pytest

import nnjit
from tests.onnx_writer import assert_like_peer, parse, run, single

rng = np.random.default_rng(0)


def f(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def case(op, *inputs, version=8, **attributes):
    return pytest.param(*single(op, inputs, version=version, **attributes), id=op)


X, V = f(2, 3, 3, 3), np.float32([2, -3, 4])
REGIONS = np.float32([[1, 0, 1, 13, 9], [0, -5, -3, 2.9, 40], [1, 7, 7, 3, 3], [0, 30, 30, 40, 40]])


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        case("Crop", f(1, 2, 4, 5), border=[1, 2, 0, 0], scale=[2, 3]),
        case("DynamicSlice", X, [1, -2], [9, -1], [3, 0]),
        case("Scale", X, scale=1.5),
        case("ScaledTanh", X, alpha=1.5, beta=0.25),
        case("ParametricSoftplus", X, alpha=1.5, beta=0.25),
        case("MeanVarianceNormalization", X, across_channels=1),
        case("MeanVarianceNormalization", X, normalize_variance=0),
        case("MeanVarianceNormalization", X, axes=[1, -1], version=13),
        case("MemcpyToHost", X),
        case("Dropout", X, outputs=2, version=9),
        case("Dropout", X, outputs=2, version=10),
        case("BatchNormalization", X, *abs(f(4, 3)), outputs=5, version=9),
        case("MaxRoiPool", f(2, 3, 7, 9), REGIONS, pooled_shape=[3, 2], spatial_scale=0.5, fed=[0, 1]),
        case("MaxRoiPool", f(2, 3, 7, 9), REGIONS[:0], pooled_shape=[3, 2], fed=[0, 1]),
    ],
)
def test_like_onnx_runtime(model, feed):
    assert_like_peer(model, feed)


EARLY_FORMS = [
    ("Sub", 6, [X, V], {"broadcast": 1, "axis": 1}, X - V[:, None, None]),
    ("Div", 1, [X, V], {"broadcast": 1, "consumed_inputs": [0, 0]}, X / V),
    ("Mul", 6, [X, np.float32([[2]])], {"broadcast": 1, "axis": 3}, X * 2),
    ("Less", 1, [X, X[0, 0]], {"broadcast": 1, "axis": 1}, X[0, 0, :, :, None] > X),
    ("Xor", 1, [X > 0, V > 0], {"broadcast": 1, "axis": 2}, (X > 0) ^ (V > 0)[:, None]),
    ("PRelu", 6, [X, V], {}, np.where(X < 0, X * V[:, None, None], X)),
    ("PRelu", 7, [X, V], {}, np.where(X < 0, X * V, X)),
    ("Gemm", 6, [X[0, 0], X[0, 1], V], {"broadcast": 1}, X[0, 0] @ X[0, 1] + V),
    ("Cast", 1, [V], {"to": "INT32"}, np.int32(V)),
    ("Concat", 1, [X, X], {}, np.concatenate([X, X], 1)),
    ("Pad", 1, [V], {"paddings": [1, 2]}, np.pad(V, (1, 2))),
    ("Reshape", 1, [X], {"shape": [0, -1], "consumed_inputs": [0]}, X.reshape(2, -1)),
    ("Selu", 1, [np.float32([1, -99])], {}, np.float32([1.0507, -1.0507 * 1.6732])),
    ("Split", 1, [V, np.float32([1, 2])], {"outputs": 2}, V[:1]),
    ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2, 1, 1))),
    ("Tile", 1, [V, [2]], {}, np.tile(V, 2)),
    ("Upsample", 1, [X], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
    ("GlobalLpPool", 1, [X], {"p": 1.0}, abs(X).sum((2, 3), keepdims=True)),
    ("Dropout", 6, [X], {"is_test": 1, "ratio": 0.5}, X),
    (
        "BatchNormalization",
        6,
        [X, V, V * 0, V * 0, V * V],
        {"is_test": 1, "epsilon": 0.0},
        X * np.sign(V)[:, None, None],
    ),
]


@pytest.mark.parametrize(
    ("op", "version", "inputs", "attributes", "expected"), EARLY_FORMS, ids=[row[0] for row in EARLY_FORMS]
)
def test_early_form(op, version, inputs, attributes, expected):
    y = run(*single(op, inputs, version=version, **attributes))[0]
    np.testing.assert_allclose(y, expected, 1e-6, 1e-6, strict=True)


def test_an_operand_that_overhangs_its_axis_is_refused():
    with pytest.raises(nnjit.ModelError, match=r"cannot line float32\[3, 3\] up"):
        run(*single("Add", [X, X[0, 0]], version=6, broadcast=1, axis=3))


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_8_stops_each_sequence_at_its_length(direction):
    model = parse(
        f"""g (int64[3] lengths, float[3, 2] start, float[3, 4, 2] x) => (float[] last, float[] y) {{
            last, y = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [{direction}],
                body = b (float[2] old, float[2] item) => (float[2] new, float[2] seen) {{
                    new = Add(old, item)
                    seen = Neg(new)
                }}
            >
        }}""",
        opset=8,
    )
    feeds = ({"lengths": np.int64(n), "start": f(3, 2), "x": f(3, 4, 2)} for n in ([4, 1, 3], [2, 4, 4]))
    assert_like_peer(model, *feeds)
