"""Inputs that configure an operator take any value without another build."""

import numpy as np
import pytest

import nnjit
from tests.onnx_writer import parse, peer, single

_RNG = np.random.default_rng(0)
IMAGE, SIGNAL = _RNG.standard_normal((2, 3, 7, 9), "f"), _RNG.standard_normal((2, 40, 1), "f")
SCALES = [np.float32([1, 1, *pair]) for pair in [(1.7, 0.6), (0.2, 3.1), (1, 2), (1.05, 1.05), (0.45, 0.15)]]
SIZES = [np.int64([2, 3, *pair]) for pair in [(11, 4), (1, 20), (7, 9), (3, 1)]]
REGIONS = [
    np.float32([0, 0, a, b, 1, 1, c, d]) for a, b, c, d in [(0.1, 0.2, 0.8, 0.9), (-0.2, 0.7, 1.1, 0.1)]
]


def case(op, *inputs, **attributes):
    """The input that is a list takes each of its items in turn."""
    return pytest.param(op, inputs, attributes, id="-".join([op, *map(str, attributes.values())]))


def resize(*inputs, mode="linear", coordinates="half_pixel", **attributes):
    return case("Resize", IMAGE, *inputs, mode=mode, coordinate_transformation_mode=coordinates, **attributes)


def each(dtype, *values):
    return [np.array(value, dtype) for value in values]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        resize(None, SCALES),
        resize(None, SCALES, mode="nearest", coordinates="asymmetric", nearest_mode="floor"),
        resize(None, SCALES, mode="cubic", coordinates="pytorch_half_pixel"),
        resize(None, SCALES, coordinates="half_pixel_symmetric"),
        resize(None, SCALES[:3], antialias=1, exclude_outside=1),
        resize(None, None, SIZES, coordinates="align_corners"),
        resize(None, None, SIZES, coordinates="pytorch_half_pixel"),
        resize(None, None, SIZES, antialias=1, exclude_outside=1),
        resize(None, None, [n[2:] + 3 for n in SIZES], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        resize(REGIONS, None, SIZES[0], coordinates="tf_crop_and_resize"),
        case("Slice", IMAGE, [1], [99], [3], each("i8", [2], [1], [3], [20])),
        case("Slice", IMAGE, each("i8", [7], [-1], [0]), [-99], [3], each("i8", [-2], [-1], [-3])),
        case("Pad", IMAGE, each("i8", [0, 0, 1, 2] * 2, [0] * 8, [1, 0, -2, 3, 0, 0, 1, -1])),
        case("Pad", IMAGE, each("i8", [0, 0, 1, 2] * 2, [0] * 8, [0, 0, 4, 0, 0, 0, 1, 3]), mode="reflect"),
        case("Pad", IMAGE, each("i8", [1, 2], [12, 0], [0, 20]), None, [3], mode="wrap"),
        case("Pad", IMAGE, each("i8", [1, 2], [-2, 3]), None, [2], mode="edge"),
        case("Tile", IMAGE, each("i8", [1, 2, 3, 1], [1, 1, 1, 1], [2, 0, 1, 2])),
        case("OneHot", np.int64([0, 2]), each("f", 3, 5.5, 1), np.float32([0, 1])),
        case("Range", np.int64(1), np.int64(9), each("i8", 2, 1, 30)),
        case("Range", np.float32(1), np.float32(2), each("f", 0.1, 0.25, -1)),
        case("DFT", SIGNAL, each("i8", 40, 7, 64, 1, 101), np.int64(1), onesided=1),
        case("STFT", SIGNAL, each("i8", 4, 1, 9), np.hanning(10).astype("f"), np.int64(10)),
    ],
)
def test_new_values_need_no_build(op, inputs, attributes):
    fed = [i for i, x in enumerate(inputs) if isinstance(x, list) and isinstance(x[0], np.ndarray)]
    model, feed = single(
        op, [x[0] if i in fed else x for i, x in enumerate(inputs)], fed={0, *fed}, **attributes
    )
    judge = peer(model)
    with nnjit.load(model) as net:
        for number, values in enumerate(zip(*(inputs[i] for i in fed), strict=True)):
            feed |= {f"x{i}": value for i, value in zip(fed, values, strict=True)}
            (result,), (expected,) = net.run(feed).values(), judge.run(None, feed)
            np.testing.assert_allclose(result, expected, atol=2e-4, strict=True)
            if not number:
                builds = net.variants
        assert net.variants == builds


@pytest.mark.parametrize("margin", [0, 128])
def test_a_spectrogram_compiles_at_load_for_signals_of_real_lengths(margin):
    text = """g (float[1, n] x) => (float[] y) {
        padded = Pad<mode = "reflect">(x, pads)
        y = STFT(padded, hop, , width)
    }"""
    with nnjit.load(parse(text, pads=[0, margin] * 2, hop=100, width=256)) as net:
        (variant,) = net.variants
        (spectra,) = net.run(np.ones((1, 1000), "f")).values()
        assert net.variants == (variant,)
    assert spectra[0, :, 0, 0].tolist() == [256] * (11 if margin else 8)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e30])
def test_a_bad_scale_leaves_the_network_usable(scale):
    model, feed = single("Resize", [IMAGE, None, SCALES[0]], fed=(0, 2))
    with nnjit.load(model) as net:
        with pytest.raises(nnjit.InputError):
            net.run(feed | {"x2": np.float32([1, 1, scale, 1])})
        assert net.run(feed)["y0"].shape == (2, 3, 11, 5)


def test_one_side_of_a_pad_may_crop_more_than_the_axis():
    model = parse("g (float[h, w] x, int64[4] pads) => (float[?, ?] y) { y = Pad(x, pads) }")
    x, rng = IMAGE[0, 0], np.random.default_rng(0)
    with nnjit.load(model) as net:
        for start, size in rng.integers([[-12], [0]], 13, (60, 2, 2)):
            expected = np.pad(x, 30)[tuple(map(slice, 30 + start, 30 + start + size))]
            y = net.run([x, np.concatenate([-start, start + size - x.shape])])["y"]
            np.testing.assert_array_equal(y, expected, strict=True)
        assert len(net.variants) == 1
