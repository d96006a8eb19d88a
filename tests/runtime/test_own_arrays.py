"""`Network.run` and `submit` with arrays to write into, with indices as keys, and with a way to end them."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import NONZERO, PATIENCE, Device, Opaque, X, affine, affine_of, mock_backend, model

PAIR = model("g (float[n] a, float[n] b) => (float[n] sum, float[n] gap) { sum = Add(a, b) gap = Sub(a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])
WAYS = {
    "run": lambda net, *inputs, **options: net.run(*inputs, **options),
    "submit": lambda net, *inputs, **options: net.submit(*inputs, **options).result(PATIENCE),
    "run_async": lambda net, *inputs, **options: asyncio.run(net.run_async(*inputs, **options)),
    "execution": lambda net, *inputs, **options: net.execution().run(*inputs, **options),
}


@pytest.fixture(params=WAYS)
def run(request):
    return WAYS[request.param]


def test_results_go_into_the_callers_arrays(rt, run):
    net = rt.load(PAIR)
    for _ in range(2):  # The second time is native.
        total, wide, room = np.zeros(2, np.float32), np.zeros(2), np.zeros(3, np.float32)
        results = run(net, [A, B], out={0: total})
        assert results["sum"] is total and (total.tolist(), results["gap"].tolist()) == ([6, 9], [4, 5])
        run(net, {1: B, "a": A}, out=[wide, room])
        assert (wide.tolist(), room.tolist()) == ([6, 9], [4, 5, 0])


def test_arrays_that_cannot_take_a_result(rt, run):
    net, y = rt.load(PAIR), np.zeros(2, np.float32)
    for out, words in [
        ({"sum": A}, "overlaps the one for input 'a'"),
        ([y, y], "overlaps the one for output 'sum'"),
        ({"sum": y[:1]}, "needs the shape"),
        ({"sum": np.broadcast_to(y, 2)}, "read-only"),
        ({"sum": np.int32(y)}, "int32"),
        ({2: y}, "has no output 2"),
        ({0: y, "sum": y}, "twice"),
        (y, "got 1 of them"),
    ]:
        net.run([A, B])
        with pytest.raises(nnjit.InputError, match=words):
            run(net, [net.import_buffer(A) if "'a'" in words else A, B], out=out)
    with pytest.raises(nnjit.InputError, match="overlaps"):
        net.run([A, B], out={"sum": A})
    assert A.tolist() == [5, 7] and not y.any()


def test_a_result_whose_size_depends_on_data(rt):
    net = rt.load(NONZERO)
    for x, expected in [([1, 0, 2], [[2, 4]]), ([3, 0, 1], [[6, 2]])]:
        net.run(np.float32(x), out={"doubled": (y := np.zeros((1, 2), np.float32))})
        assert y.tolist() == expected


def test_a_result_stays_on_its_device(make_runtime):
    device, y = Device("device"), np.zeros_like(X)
    net = make_runtime(mock_backend("mock", memories=[device])).load(affine(), ["mock"])
    net.run(Opaque(-X), out=Opaque(y))
    copies = device.uploads, device.downloads
    assert net.run(Opaque(X), out=(own := Opaque(y)))["y"] is own
    assert_array_equal(y, affine_of(X))
    assert (device.uploads, device.downloads) == copies


def test_shapes_and_outputs_by_index(rt):
    net = rt.load(PAIR, shapes={1: (2,)})
    assert [info.shape for info in net.inputs] == [(None,), (2,)]
    assert {name: y.tolist() for name, y in net.run([A, B], outputs=[1]).items()} == {"gap": [4, 5]}
    for options, words in [
        ({"outputs": [2]}, "no output 2"),
        ({"outputs": [1], "out": {0: B * 0}}, "not name"),
    ]:
        with pytest.raises(nnjit.InputError, match=words):
            net.run([A, B], **options)


ENDLESS = model("""g (int64 trips, float[1] x) => (float[1] y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
        on = Identity(go)
        t = Cos(s)
    }>
}""")


@pytest.mark.parametrize("way", ["run", "submit"])
def test_an_event_ends_a_run_in_flight(rt, backends, way):
    net, cancel = rt.load(ENDLESS, backends), threading.Event()
    assert_array_equal(WAYS[way](net, [np.int64(0), A[:1]], cancel=cancel)["y"], A[:1])
    threading.Timer(0.02, cancel.set).start()
    with pytest.raises(nnjit.StateError, match="cancelled"):
        WAYS[way](net, [np.int64(2**38), A[:1]], cancel=cancel)
    assert_array_equal(net.run([np.int64(0), A[:1]])["y"], A[:1])


@pytest.mark.parametrize(
    ("out", "problem"),
    [(np.ndarray((1, 4), np.float32, bytearray(4), strides=(0, 0)), "is broadcast"), (3, "needs an array")],
)
def test_what_cannot_hold_an_output_is_refused_by_name(rt, out, problem):
    with pytest.raises(nnjit.InputError, match=f"output 'y' {problem}"):
        rt.load(affine(), ["reference"]).run(X, out=out)


def test_strings_are_not_cut_to_fit_an_output(rt):
    net = rt.load(model("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"), ["reference"])
    assert net.run(np.array(["abc"]), out=np.empty(1, "U6"))["y"].tolist() == ["abcabc"]
    with pytest.raises(nnjit.InputError, match="output 'y' is <U5, and its strings need <U6"):
        net.run(np.array(["abc"]), out=np.empty(1, "U5"))


def test_a_runs_own_tensors_do_not_lose_a_carried_state(rt):
    ex, total = rt.load(PAIR, ["reference"]).execution(carry={"sum": "a"}), A.copy()
    ex.run([A, B])
    with pytest.raises(nnjit.InputError, match="must be float32"):
        ex.run([X, B])
    assert_array_equal(ex.run([None, B])["sum"], A + 2 * B)
    ex.set_input("a", total)
    ex.set_output("sum", total)
    with pytest.raises(nnjit.InputError, match="carried in a bound array"):
        ex.run([B, B])
    ex.run([None, B])
    assert_array_equal(total, A + B)
