"""Where ONNX's text is silent or runtimes disagree: sizes, empty tensors, NaN and 16-bit floats."""

import numpy as np
import pytest

import nnjit
from tests.onnx_writer import assert_like_peer, parse, run, single, traced

rng = np.random.default_rng(0)
DEFAULT = ["cpu", "reference"]


def f(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def case(op, *inputs, **attributes):
    return pytest.param(*single(op, inputs, **attributes), id=op)


CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
REGION = np.float32([0, 0, -0.2, 0.31, 1, 1, 0.77, 1.1])
NANS = np.float32([[np.nan, 1, 3], [1, np.nan, 3], [5, np.nan, 3], [1, 3, np.nan]])

LIKE_THE_PEER = [
    case("Resize", f(1, 1, 4, 4), None, np.float32([1, 1, 1.2, 1.2]), mode="linear"),
    case("Resize", f(1, 1, 4, 9), None, np.float32([1, 1, 1.2, 1.2]), mode="linear"),
    case("Resize", f(1, 2, 6, 7), REGION, None, [1, 2, 4, 5], mode="cubic", fed=[0, 1], **CROP),
    case("Resize", f(1, 2, 6, 7), REGION, None, [1, 2, 1, 5], mode="nearest", **CROP),
    case("MaxPool", f(1, 2, 6, 6), kernel_shape=[3, 3], strides=[2, 2], auto_pad="VALID", ceil_mode=1),
    case("AveragePool", f(1, 2, 2, 12), kernel_shape=[3, 2], strides=[3, 2]),
    case("MaxPool", f(1, 2, 1, 5), kernel_shape=[2, 2], strides=[2, 2], outputs=2),
    case("ArgMax", NANS, axis=1),
    case("ArgMin", NANS, axis=1, select_last_index=1, keepdims=0),
    case("Clip", np.float32([-np.inf, np.inf, np.nan]), None, np.float32(1)),
    case("Shrink", np.int32([-6, -3, 0, 3, 6]), bias=1.5, lambd=1.5),
    case(
        "GRU",
        f(3, 2, 4),
        f(1, 6, 4),
        f(1, 6, 2),
        None,
        np.int32([0, 2]),
        f(1, 2, 2),
        hidden_size=2,
        outputs=2,
    ),
    case("Compress", f(2, 3), [False, True, True], axis=0),
    # Empty inputs and results.
    case("AveragePool", f(1, 2, 3, 9), kernel_shape=[5, 2], strides=[2, 2]),
    case("LpPool", f(1, 2, 4), kernel_shape=[5]),
    case("MaxPool", f(1, 2, 4), kernel_shape=[5], outputs=2),
    case("ReduceMean", f(0, 2), [0]),
    case("ArgMax", f(0, 0)),
    case("Hardmax", f(4, 0)),
    case("DFT", f(1, 0, 1)),
    case("LRN", f(1, 0, 2, 2), size=3),
    case("Pad", f(0, 3), [0, 1, 0, 2], mode="edge", fed=[0, 1]),
    case("NonMaxSuppression", f(1, 3, 4), f(1, 1, 3), [3], f(0), f(0)),
]


@pytest.mark.parametrize(
    "backends", [["reference"], pytest.param(DEFAULT, marks=pytest.mark.slow)], ids=["reference", "default"]
)
@pytest.mark.parametrize(("model", "feed"), LIKE_THE_PEER)
def test_like_onnx_runtime(model, feed, backends):
    assert_like_peer(model, feed, backends=backends)


FLOOR = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
SAME = {"auto_pad": "SAME_UPPER"}
LIKE_THE_TEXT = [
    ("Resize", [ramp(100), None, None, [60]], FLOOR, np.arange(60) * 5 // 3),
    (
        "Resize",
        [ramp(1, 5), np.float32([0, 0.5, 1, 1]), None, [1, 5]],
        {"mode": "linear", **CROP},
        [[2, 2.5, 3, 3.5, 4]],
    ),
    ("Resize", [np.uint8([[0, 3], [0, 3]]), None, None, [2, 4]], {"mode": "linear"}, [[0, 0, 2, 3]] * 2),
    (
        "Resize",
        [np.full((3, 3), 255, np.uint8), None, None, [7, 11]],
        {"mode": "linear"},
        np.full((7, 11), 255),
    ),
    ("MaxPool", [ramp(1, 1, 5)], {"kernel_shape": [3], "dilations": [2], **SAME}, [[[2, 3, 4, 3, 4]]]),
    ("Conv", [ramp(1, 1, 8), ramp(1, 1, 1) + 1], {"strides": [4], **SAME}, [[[0, 4]]]),
    ("Conv", [ramp(1, 1, 0), ramp(2, 1, 3)], {"pads": [1, 1]}, np.zeros((1, 2, 0))),
    ("ConvTranspose", [ramp(1, 1, 2) + 1, ramp(1, 1, 1) + 1], {"strides": [2], **SAME}, [[[1, 0, 2, 0]]]),
    ("Slice", [ramp(5), [-1], [2**63 - 1], [0], [-1]], {}, []),
    ("NonZero", [np.float32(1)], {}, np.zeros((0, 1))),
    ("STFT", [ramp(1, 5, 1), 2, None, 6], {}, np.zeros((1, 0, 4, 2))),
]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"), LIKE_THE_TEXT, ids=[row[0] for row in LIKE_THE_TEXT]
)
def test_stated_values(op, inputs, attributes, expected):
    (y,) = run(*single(op, inputs, **attributes))
    np.testing.assert_array_equal(np.float64(y), np.float64(expected), strict=True)


def test_given_lengths_keep_the_split_axis():
    model = parse("g (float[2] x) => (seq(float[1]) y) { y = SplitToSequence<keepdims = 0>(x, one) }", one=1)
    assert [part.tolist() for part in run(model, ramp(2))[0]] == [[0], [1]]


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_a_pad_longer_than_its_axis_repeats_the_pattern(mode):
    for size, pads in [(2, (1, 3)), (3, (1, 11)), (3, (8, 2)), (4, (9, 7))]:
        (y,) = run(*single("Pad", [ramp(size), pads], mode=mode))
        np.testing.assert_array_equal(y, np.pad(ramp(size), pads, mode))


@pytest.mark.parametrize("scale", [0.7, 0.53, 1.05, 1 / 3, 0.33333, 224 / 300])
def test_a_scaled_size_is_the_floor_of_the_float32_product_and_takes_few_builds(scale):
    model = parse('g (float[n] x) => (float[m] y) { y = Resize(x, "", scale) }', scale=np.float32([scale]))
    builds = []
    for n in range(30, 2000):
        sizes = {"in0.0": n}
        serving = (b for b in builds if all(guard.holds(sizes) for guard in b.assumptions.guards))
        if not (build := next(serving, None)):
            builds.append(build := traced(model, x=ramp(n)))
        assert build.graph.outputs[0].type.resolve(sizes) == (int(np.float32(n) * np.float32(scale)),)
    assert len(builds) <= 8


def test_a_region_that_is_data_needs_no_build_of_its_own():
    model, feed = single("Resize", [f(1, 2, 6, 7), REGION, None, [1, 2, 4, 5]], fed=[0, 1], **CROP)
    result = traced(model, **feed)
    assert not result.graph.checks


def test_an_empty_frequency_bin_has_the_phase_zero():
    text = """g (float[1, 4, 1] x) => (float[1, 4] phase) {
        spectrum = DFT(x)
        real = Gather<axis = 2>(spectrum, zero)
        imaginary = Gather<axis = 2>(spectrum, one)
        slope = Div(imaginary, real)
        phase = Atan(slope)
    }"""
    (phase,) = run(parse(text, zero=0, one=1), np.float32([1, 1, 0, 0]).reshape(1, 4, 1))
    np.testing.assert_allclose(phase, [[0, -np.pi / 4, 0, np.pi / 4]], 1e-6)


def test_attention_takes_a_fixed_mask_for_open_sizes():
    model = parse(
        "g (float[b, h, n, 4] x) => (float[b, h, n, 4] y) { y = Attention(x, x, x, mask) }",
        23,
        mask=f(2, 1, 3, 3),
    )
    assert_like_peer(model, {"x": f(2, 2, 3, 4)})


@pytest.mark.parametrize("count", ["ten", '""'])
def test_a_loop_without_a_condition_input_may_still_break(count):
    model = parse(
        f"""g (float[1] x) => (float[1] y) {{
            y = Loop({count}, "", x) <body = b (int64 i, bool c, float[1] old) => (bool more, float[1] new) {{
                more = Less(i, two)
                new = Add(old, old)
            }}>
        }}""",
        ten=10,
        two=2,
    )
    assert run(model, np.float32([1]))[0].tolist() == [8]


@pytest.mark.parametrize(("op", "shape"), [("Abs", (0, 2, 3)), ("NonZero", (0, 2, 0))])
def test_a_loop_without_a_trip_keeps_the_rank_and_type_of_what_it_stacks(op, shape):
    model = parse(
        f"""g (float[2, 3] x, bool go) => (float[2, 3] last, int32[n, 2, m] y) {{
            last, y = Loop("", go, x) <
                body = b (int64 i, bool on, float[] old) => (bool more, float[] new, int32[2, m] item) {{
                    more = Not(on)
                    new = Neg(old)
                    t = {op}(old)
                    item = Cast<to = 6>(t)
                }}
            >
        }}"""
    )
    with nnjit.load(model) as net:
        empty, filled = (net.run({"x": ramp(2, 3), "go": np.array(go)})["y"] for go in (False, True))
    assert (empty.dtype, empty.shape, filled.shape[:2]) == (np.int32, shape, (1, 2))


def test_an_empty_bag_of_embeddings_has_the_mean_zero():
    """The loop that PyTorch writes for `nn.EmbeddingBag`."""
    model = parse(
        """g (float[7, 2] rows, int64[4] offsets) => (float[3, 2] y) {
            y = Loop(three, yes) <body = b (int64 i, bool go) => (bool more, float[2] mean) {
                more = Identity(go)
                at = Unsqueeze(i, first)
                following = Add(at, one)
                start = Gather(offsets, at)
                end = Gather(offsets, following)
                bag = Slice(rows, start, end, first)
                mean = ReduceMean<keepdims = 0>(bag, first)
            }>
        }""",
        three=3,
        yes=True,
        first=[0],
        one=[1],
    )
    (y,) = run(model, {"rows": ramp(7, 2), "offsets": np.int64([0, 3, 3, 7])}, backends=DEFAULT)
    assert y.tolist() == [[2, 3], [0, 0], [9, 10]]


@pytest.mark.parametrize("backends", [["reference"], DEFAULT], ids=["reference", "default"])
def test_a_half_float_that_is_cast_or_compared_has_one_value_for_all_its_readers(backends):
    model = parse(
        """g (float16[64] x) => (float16[64] gap, bool[64] same) {
            t = Mul(x, tenth)
            wide = Cast<to = 1>(t)
            back = Cast<to = 10>(wide)
            gap = Sub(t, back)
            u = Div(x, tenth)
            same = Equal(u, rounded)
        }""",
        tenth=np.float16(0.1),
        rounded=np.float16(ramp(64)) / np.float16(0.1),
    )
    gap, same = run(model, np.float16(ramp(64)), backends=backends)
    assert not gap.any() and same.all()
