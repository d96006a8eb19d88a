"""What the debug callback sees of failed runs, of branches and loops, and of every format."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.nnpackage_writer import as_zip, package_files
from tests.runtime.support import NONZERO, Device, X, affine, affine_of, mock_backend, model
from tests.tflite_cases import one
from tests.tflite_programs import loop


def watch(net):
    seen = []
    net.set_debug_callback(
        lambda node, slot, item: seen.append((node.outputs[slot], np.array(item).tolist()))
    )
    return seen


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_nodes_before_a_failure(rt, backend):
    text = """g (int64[1] i) => (float[1] y) { j = Add(i, i) [look] x = Gather(table, j) y = Neg(x) }"""
    net = rt.load(model(text, table=np.float32([5, 6, 7])), [backend])
    seen = watch(net)
    with pytest.raises(nnjit.InputError, match="'look'"):
        net.run(np.int64([4]))
    net.run(np.int64([1]))
    assert seen == [("j", [8]), ("j", [2]), ("x", [7]), ("y", [-7])]


LOOP = """g (int64 trips, float x) => (float y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float s) => (bool go, float t) {
        is_small = Less(s, five)
        t = If(is_small) <
            then_branch = a () => (float doubled) { doubled = Add(s, s) },
            else_branch = b () => (float less) { less = Sub(s, five) }
        >
    }>
}"""


def test_every_trip_of_a_loop_and_the_branch_that_it_takes(rt, backends):
    net = rt.load(model(LOOP, five=np.float32(5)), backends)
    seen = watch(net)
    for trips in (3, 0):
        net.run([np.int64(trips), np.float32(3)])
    assert seen == [
        *[("is_small", True), ("doubled", 6), ("t", 6)],
        *[("is_small", False), ("less", 1), ("t", 1)],
        *[("is_small", True), ("doubled", 2), ("t", 2)],
        *[("y", 2), ("y", 3)],
    ]


@pytest.mark.parametrize("trips", [5, None], ids=["counted", "ended by data"])
def test_a_tflite_loop(rt, trips):
    net, seen = rt.load(loop(trips).to_bytes()), []
    inputs = [np.ones((2, 3), np.float32), one(5)][: len(net.inputs)]
    expected = net.run(inputs)["y"]
    net.set_debug_callback(lambda node, slot, array: seen.append((node, array)))
    assert_array_equal(net.run(inputs)["y"], expected)
    inner = [array for node, array in seen if node not in net.graph.nodes and array.shape == (2, 3)]
    assert len(inner) >= 5 and not len(inner) % 5 and np.array_equal(inner[-1], expected)


def test_a_run_that_begins_again_shows_each_node_once(rt):
    text = """g (float[1, 4] x, int64[1] axis) => (float[] y) { a = Neg(x) y = ReduceSum(a, axis) }"""
    net = rt.load(model(text))
    seen = watch(net)
    for axis in (1, 0):
        net.run([X, np.int64([axis])])
    assert seen == [("a", (-X).tolist()), ("y", [[0]]), ("a", (-X).tolist()), ("y", (-X).tolist())]


def test_sizes_from_data_and_sequences(rt):
    net = rt.load(NONZERO)
    seen = watch(net)
    net.run(np.float32([1, 0, 2]))
    assert seen[1:] == [("where", [[0, 2]]), ("picked", [[1, 2]]), ("doubled", [[2, 4]])]
    net = rt.load(
        model(
            "g (float[n] x) => (float y) { s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, i) }",
            i=np.int64(1),
        )
    )
    seen = watch(net)
    net.run(np.float32([4, 5, 6]))
    assert seen == [("s", [4, 5, 6]), ("y", 5)]


def test_tensors_on_a_device(make_runtime):
    net = make_runtime(mock_backend("mock", memories=[Device("device")])).load(affine(), ["mock"])
    seen = watch(net)
    net.execution().run(X)
    assert (seen[0], seen[-1]) == (("doubled", (2 * X).tolist()), ("y", affine_of(X).tolist()))


def test_a_package_shows_its_own_nodes(rt):
    net, seen = rt.load(as_zip(package_files(pkg_outputs=["0:0:0", "1:0:0"]))), []
    net.set_debug_callback(lambda node, slot, array: seen.append(node))
    net.run(np.ones((2, 3), np.float32))
    assert set(seen) == set(net.graph.nodes)


def test_a_run_that_no_variant_serves(rt):
    lengths = iter(range(1, 100))
    text = "g (float[1, 4] x) => (float[] y) { grown = test.Grow(x) y = Neg(grown) }"
    net = rt.load(model(text), custom_ops={"Grow": lambda *_: [np.ones((1,) * next(lengths), np.float32)]})
    seen = watch(net)
    with pytest.warns(nnjit.Warning, match="evaluated in NumPy"):
        y = net.run(X)["y"]
    assert seen == [("grown", (-y).tolist()), ("y", y.tolist())]
