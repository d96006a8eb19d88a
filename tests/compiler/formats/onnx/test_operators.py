"""What ONNX's node tests leave out: old opsets, rare settings and open sizes. ONNX Runtime is the judge."""

import itertools

import numpy as np
import pytest

import nnjit
from tests.onnx_writer import assert_like_peer, parse, run, single, traced

rng = np.random.default_rng(0)
BACKENDS = pytest.mark.parametrize(
    "backends", [["reference"], ["cpu", "reference"]], ids=["reference", "default"]
)


def f(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def case(op, *inputs, **attributes):
    return pytest.param(*single(op, inputs, **attributes), id=op)


def recurrent(gates, directions):
    return f(6, 3, 4), f(directions, gates * 5, 4), f(directions, gates * 5, 5) / 2, f(directions, gates * 10)


LENGTHS = np.int32([6, 2, 4])
BOXES = np.float32([[0, 1, 7, 6], [-3, -2, 4, 12], [2, 2, 2.2, 2.1]])

CASES = [
    case("Clip", f(3, 4), min=-0.5, version=7),
    case("Pad", f(2, 3), pads=[0, 1, 2, -1], value=1.5, version=7),
    case("Slice", f(4, 5), starts=[1, -3], ends=[99, -1], axes=[1, 0], version=7),
    case("Slice", f(4, 5), [-9], [-99], [1], [-1]),
    case("Split", f(2, 7), split=[3, 4], axis=1, outputs=2, version=7),
    case("TopK", f(3, 7), k=2, outputs=2, version=7),
    case("Upsample", f(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], mode="linear", version=7),
    case("Resize", f(1, 2, 8, 10), np.float32([1, 1, 0.6, 0.7]), version=10),
    case("Resize", f(1, 2, 3, 4), np.float32([1, 1, 2, 3]), version=10),
    case("BatchNormalization", f(2, 3, 4), *abs(f(4, 3, 4)), spatial=0, version=7),
    case("Hardmax", f(2, 3, 4), axis=1, version=11),
    case("RoiAlign", f(2, 3, 8, 9), BOXES, [1, 0, 1], output_height=2, output_width=3, version=10),
    case("RoiAlign", f(2, 3, 8, 9), BOXES, [1, 0, 1], output_height=3, sampling_ratio=2, fed=[0, 1, 2]),
    case("ScatterND", f(3, 4, 2), np.array([[2, -1], [0, 1]]), f(2, 2), fed=[0, 2]),
    case("ScatterElements", f(3, 4), np.array([[2, -1], [0, 1]]), f(2, 2), axis=1, fed=[0, 2]),
    case("Tile", f(2, 1, 3), [2, 3, 1]),
    case(
        "MaxPool",
        f(2, 3, 7, 6),
        kernel_shape=[3, 2],
        pads=[1, 1, 1, 0],
        strides=[2, 2],
        dilations=[1, 2],
        outputs=2,
    ),
    case(
        "MaxPool", f(2, 3, 7, 6), kernel_shape=[2, 2], strides=[3, 2], ceil_mode=1, storage_order=1, outputs=2
    ),
    case(
        "AveragePool",
        f(1, 2, 8, 7),
        kernel_shape=[3, 2],
        strides=[2, 2],
        pads=[1, 0, 1, 0],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("ConvTranspose", f(1, 4, 9), f(4, 3, 8), f(6), strides=[4], pads=[2, 2], group=2),
    case("ConvTranspose", f(1, 2, 3, 4), f(2, 3, 3, 3), strides=[2, 2], output_shape=[6, 8]),
    case("GatherElements", f(4, 5), np.array([[-1, 0], [2, 4]]), axis=1, fed=[0, 1]),
    case("GatherND", f(2, 3, 4, 5), np.array([[[-1, 2]], [[0, -4]]]), batch_dims=1, fed=[0, 1]),
    case("CumSum", f(2, 9), np.array(1), exclusive=1, reverse=1),
    case("Einsum", f(2, 3, 4), f(1, 4, 5), f(5, 2), equation="bij,bjk,kl->lbi", fed=[0, 1]),
    case("Einsum", f(2, 3, 3), f(3, 4), equation="...ii,ia"),
    case("Cast", np.float32([0.25, -3, np.inf]).astype(str).astype(object), to=1),
    case("RNN", *recurrent(1, 2), LENGTHS, f(2, 3, 5), direction="bidirectional", hidden_size=5, outputs=2),
    case("GRU", *recurrent(3, 1), LENGTHS, direction="reverse", hidden_size=5, outputs=2),
    case("GRU", *recurrent(3, 2), direction="bidirectional", linear_before_reset=1, hidden_size=5, outputs=2),
    case(
        "LSTM",
        *recurrent(4, 2),
        LENGTHS,
        *f(2, 2, 3, 5),
        f(2, 15),
        direction="bidirectional",
        hidden_size=5,
        outputs=3,
    ),
    case("LSTM", *recurrent(4, 1), input_forget=1, clip=1.5, hidden_size=5, outputs=3),
    case(
        "LSTM",
        *recurrent(4, 1),
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        hidden_size=5,
    ),
]


@BACKENDS
@pytest.mark.parametrize(("model", "feed"), CASES)
def test_operator(model, feed, backends):
    assert_like_peer(model, feed, backends=backends)


@pytest.mark.parametrize(
    ("mode", "coordinates"),
    list(
        itertools.product(
            ["nearest", "linear", "cubic"],
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"],
        )
    ),
)
def test_one_import_resizes_every_size(mode, coordinates):
    model = parse(
        f"""g (float[1, 2, h, w] x, float[1, 2, p, q] like) => (float[1, 2, p, q] y) {{
            sizes = Shape(like)
            y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, "", "", sizes)
        }}"""
    )
    feeds = [{"x": f(1, 2, 5, 7), "like": f(1, 2, *size)} for size in [(11, 4), (10, 21), (1, 7)]]
    assert_like_peer(model, *feeds)
    assert all(guard.relation != "==" for guard in traced(model, **feeds[0]).assumptions.guards)


def test_sizes_stay_symbolic_through_float_arithmetic():
    model = parse(
        """g (float[n] x) => (float[m] y, float[k] steps) {
            n = Shape(x)
            real = Cast<to = 1>(n)
            scaled = Mul(real, factor)
            floor = Floor(scaled)
            third = Div(floor, three)
            ceiling = Ceil(third)
            size = Cast<to = 7>(ceiling)
            y = ConstantOfShape(size)
            limit = Squeeze(real)
            steps = Range(factor, limit, three)
        }""",
        factor=np.float32(1.5),
        three=np.float32(3),
    )
    result = traced(model, x=f(9))
    assert not result.graph.checks and all(guard.relation != "==" for guard in result.assumptions.guards)
    assert_like_peer(model, *({"x": f(n)} for n in range(1, 12)))


def test_a_size_that_float_rounding_decides_is_computed_in_floats():
    model = parse(
        """g (float[n] x) => (float[m] y) {
            n = Shape(x)
            real = Cast<to = 1>(n)
            scaled = Mul(real, factor)
            size = Cast<to = 7>(scaled)
            y = ConstantOfShape(size)
        }""",
        factor=np.float32(0.7),
    )
    assert_like_peer(model, *({"x": f(n)} for n in (10, 11, 20, 90)))


@BACKENDS
@pytest.mark.parametrize(("op", "indices"), [("GatherND", [[0, 5]]), ("GatherElements", [[0, -5]])])
def test_each_coordinate_is_checked_against_its_own_axis(op, indices, backends):
    model, feed = single(op, [f(4, 5), np.array(indices)], fed=[0, 1])
    with pytest.raises(nnjit.InputError, match="out of range"):
        run(model, feed, backends=backends)


def test_random_numbers_are_fresh_in_each_run_and_follow_their_distribution():
    model = parse(
        """g (float[n] x) => (float[n] normal, float[n] uniform, float[n] coins) {
            normal = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
            uniform = RandomUniform<shape = [40000], low = -1.0, high = 5.0>()
            coins = Bernoulli(x)
        }"""
    )
    with nnjit.load(model) as net:
        first, second = (net.run(np.full(40000, 0.25, np.float32)) for _ in range(2))
    assert all((first[name] != second[name]).any() for name in first)
    moments = [moment(y) for y in first.values() for moment in (np.mean, np.std)]
    np.testing.assert_allclose(moments, [3, 2, 2, 3**0.5, 0.25, 3**0.5 / 4], atol=0.07)


def test_random_numbers_are_native_and_independent_between_nodes_trips_and_networks():
    model = parse(
        """g (int64 n) => (float[?, 5000] a, double[?, 5000] b) {
            a, b = Loop(n, ) <body = b (int64 i, bool on) => (bool more, float[5000] p, double[5000] q) {
                more = Identity(on)
                p = RandomNormal<shape = [5000]>()
                q = RandomUniform<shape = [5000], dtype = 11>() }>
        }"""
    )
    draws = []
    for _ in range(2):
        with nnjit.load(model, backends=["cpu"]) as net:
            draws += net.run(np.array(4)).values()
    normal, uniform, rows = draws[0], draws[1], np.concatenate(draws)
    correlations = np.corrcoef(np.concatenate([rows[:, 1:], rows[:, :-1]]))
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.1
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1
    shares = [(normal < x).mean() for x in (-2, -1, 0, 1, 2)]
    np.testing.assert_allclose(shares, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.025)


def test_half_floats_round_where_they_are_returned_and_not_between():
    model = parse(
        """g (float16[1] x) => (float16[1] sum, float16[1] kept) {
            sum = Add(x, large)
            kept = Sub(sum, large)
        }""",
        large=np.float16(2048),
    )
    total, kept = run(model, np.float16([0.5]))
    assert (total.dtype, kept.dtype) == (np.float16, np.float16)
    assert (total, kept) == (2048, 0.5)


def test_multinomial_draws_each_class_by_its_probability():
    (drawn,) = run(*single("Multinomial", [np.log(np.float32([[1, 3, 6]]))], sample_size=20000, seed=1.0))
    np.testing.assert_allclose(np.bincount(drawn[0]) / 20000, [0.1, 0.3, 0.6], atol=0.015)


@BACKENDS
@pytest.mark.parametrize("shape", [[3, 2, 5], [2, 2, 5]], ids=["whole slices", "part of each"])
def test_scattering_at_repeated_indices(shape, backends):
    model = parse(
        """g (float[3, 4, 5] x, int64[1, 2, 1] at, float[a, 2, 5] updates) => (float[3, 4, 5] y) {
            indices = Expand(at, shape)
            y = ScatterElements<axis = 1>(x, indices, updates)
        }""",
        shape=shape,
    )
    assert_like_peer(
        model, {"x": f(3, 4, 5), "at": np.array([[[-1], [1]]]), "updates": f(*shape)}, backends=backends
    )
