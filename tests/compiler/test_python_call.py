"""The native call, which repeats a network's last run without Python, or declines."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.ml_writer import node, side_by_side
from tests.runtime.support import layers, layers_of, model

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def net():
    with nnjit.load(layers()) as net:
        net.run(X)
        yield net


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls[1:]


@pytest.mark.parametrize("given", [X, [X], (X,), {"x": X}, X[:2]], ids=lambda given: type(given).__name__)
def test_a_plain_run_calls_no_other_python_function(net, given):
    assert python_calls(lambda: net.run(given)) == ["run"]
    assert_array_equal(net.run(given)["y"], layers_of(X)[: 2 if len(given) == 2 else 3])


def test_neither_does_a_bound_execution(net):
    ex, x, y = net.execution(), X.copy(), np.empty_like(X)
    ex.set_input(0, x), ex.set_output(0, y), ex.run()
    x += 1
    assert python_calls(lambda: ex.run()) == ["run"]
    assert_array_equal(y, layers_of(X + 1))


@pytest.mark.parametrize(
    "given",
    [
        X[:, ::-1],
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(np.float64),
        X.tolist(),
        np.ma.array(X),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(3, 4),
        X[:0],
    ],
)
def test_unusual_arrays_give_the_same_answer(net, given):
    assert_array_equal(net.run({"x": given})["y"], layers_of(np.asarray(given, np.float32)))


@pytest.mark.parametrize(
    "given", [{}, {"z": X}, {"x": X, "z": X}, [X, X], X[0], X[:, :3].copy(), None, {"x": None}]
)
def test_bad_inputs_are_refused_as_in_the_first_run(net, given):
    with pytest.raises(nnjit.InputError):
        net.run(given)
    assert_array_equal(net.run(X)["y"], layers_of(X))


def test_it_leaks_no_reference_even_when_a_run_fails():
    net = nnjit.load(model("g (float[4] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    x, good, bad = np.ones(4, np.float32), np.int64([1]), np.int64([4])
    net.run([x, good])
    gc.collect()
    before = [*map(sys.getrefcount, (x, good, bad, x.dtype))]
    for _ in range(100):
        assert sys.getrefcount(net.run([x, good])["y"]) <= 2
        with pytest.raises(nnjit.InputError, match="index 4"):
            net.run([x, bad])
    gc.collect()
    assert [*map(sys.getrefcount, (x, good, bad, x.dtype))] == before


def test_strings_labels_and_maps_need_no_step_in_python():
    words = np.array([["b"], ["new"], [b"a"]], object)
    nodes = [
        node("OneHotEncoder", "words", cats_strings=["b", "a"]),
        node("LabelEncoder", "words", keys_strings=["a", "b"], values_strings=["b", "c"], default_string="?"),
        node("LabelEncoder", "LabelEncoder1", keys_strings=["b", "?"], values_int64s=[7, 8]),
        node("ZipMap", "x", classlabels_strings=[*"dcba"]),
    ]
    with nnjit.load(side_by_side(nodes, words=words, x=X), ["cpu"]) as net:
        feed = {"words": words, "x": X}
        for results in (net.run(feed), net.run(feed)):
            hot, labels, numbers, maps = results.values()
            assert hot.tolist() == [[[1, 0]], [[0, 0]], [[0, 1]]]
            assert (labels.tolist(), numbers.tolist()) == ([["c"], ["?"], ["b"]], [[-1], [8], [7]])
            assert maps == [dict(zip("dcba", row, strict=True)) for row in X.tolist()]
        assert "_run_in_python" not in python_calls(lambda: net.run(feed))
        with pytest.raises(nnjit.InputError, match="must hold strings"):
            net.run(feed | {"words": np.full((3, 1), 1, object)})


def test_an_unknown_category_is_named():
    words = np.array(["a", "b"], object)
    data = side_by_side([node("OneHotEncoder", cats_strings=["b", "a"], zeros=0)], x=words)
    with nnjit.load(data, ["cpu"]) as net:
        net.run({"x": words})
        with pytest.raises(nnjit.InputError, match="'c' is none of the model's categories"):
            net.run({"x": np.array(["a", "c"], object)})
        assert net.run({"x": words})["OneHotEncoder0"].tolist() == [[0, 1], [1, 0]]
