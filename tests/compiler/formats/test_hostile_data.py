"""Inputs that no model expects give a defined result or an `InputError`, with arenas against guard pages."""

import numpy as np
import pytest

import nnjit
from tests.fuzz.trial import FencedAllocator
from tests.onnx_writer import parse, single
from tests.tflite_cases import reals

X = reals(3, 4)


@pytest.fixture(params=["reference", "cpu"])
def load(request):
    backends = [*dict.fromkeys([request.param, "reference"])]
    with nnjit.Runtime(allocators={"host": FencedAllocator()}) as runtime:
        yield lambda model: runtime.load(model, backends)


@pytest.mark.parametrize(
    ("op", "shape", "updates"),
    [
        ("Gather", (2,), None),
        ("GatherElements", (2, 4), None),
        ("GatherND", (2, 2), None),
        ("ScatterElements", (2, 4), (2, 4)),
        ("ScatterND", (2, 1), (2, 4)),
    ],
)
def test_an_index_out_of_range_is_the_input_s_fault(load, op, shape, updates):
    indices = np.zeros(shape, np.int64)
    model, feed = single(op, [X, indices, *([reals(*updates)] if updates else [])], fed=(0, 1))
    net = load(model)
    expected = net.run(feed)["y0"].copy()
    for wild in (4, -5, 2**32, 2**62, 2**63 - 1, -(2**63)):
        with pytest.raises(nnjit.InputError, match="out of range"):
            net.run(feed | {"x1": indices + np.int64(wild)})
    np.testing.assert_array_equal(net.run(feed)["y0"], expected)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_never_traps(load, dtype):
    text = """g (T[2] a, T[2] b) => (T[2] q, T[2] m, T[2] r) {
        q = Div(a, b)  m = Mod(a, b)  r = Mod<fmod = 1>(a, b) }"""
    lowest = np.iinfo(dtype).min
    results = load(parse(text.replace("T", dtype))).run([np.array(x, dtype) for x in ([7, lowest], [0, -1])])
    assert [y.tolist() for y in results.values()] == [[0, lowest], [0, 0], [0, 0]]


def test_coordinates_that_are_not_finite_stay_inside_the_picture(load):
    grid = np.float32([[[[np.nan, 0], [np.inf, -np.inf], [3e38, -3e38], [0, 0]]]])
    model, feed = single("GridSample", [np.ones((1, 1, 3, 3), "f"), grid], fed=(0, 1))
    assert load(model).run(feed)["y0"].ravel()[2:].tolist() == [0, 1]


def test_nothing_can_be_gathered_from_an_empty_table(load):
    net = load(parse("g (float[n, 4] x, int64[k] i) => (float[k, 4] y) { y = Gather(x, i) }"))
    assert net.run([X[:0], np.int64([])])["y"].shape == (0, 4)
    with pytest.raises(nnjit.InputError, match="out of range"):
        net.run([X[:0], np.int64([0])])
