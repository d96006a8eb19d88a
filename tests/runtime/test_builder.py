import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    WEIGHTS,
    X,
)


def test_a_graph_in_code(rt, backends):
    g = nnjit.Graph()
    x = g.input("x", (None, 4), np.float32)
    hidden = g.op("MatMul", x, g.constant(WEIGHTS), name="dense")
    left, right = g.op("Split", g.op("LeakyRelu", hidden, alpha=2), axis=1, num_outputs=2)
    whole = g.op("Cast", g.op("Clip", left, None, g.constant(np.float32(3))), to=np.int32)
    for name, value in [("whole", whole), ("right", right), ("again", right), ("same", x)]:
        g.output(name, value)
    assert [(v.shape, v.dtype) for v in (hidden, left, whole)] == [
        ((None, 4), np.float32),
        ((None, 2), np.float32),
        ((None, 2), np.int32),
    ]
    net, expected = rt.load(g, backends), np.minimum(X @ WEIGHTS, 2 * X @ WEIGHTS)
    outputs = net.run(X)
    assert list(outputs) == ["whole", "right", "again", "same"] and net.graph.nodes[0].name == "dense"
    for actual, wanted in zip(
        outputs.values(), [np.minimum(expected[:, :2], 3), expected[:, 2:], expected[:, 2:], X], strict=True
    ):
        assert_array_equal(actual, wanted)


def test_sizes_that_only_a_run_can_tell(rt):
    g = nnjit.Graph()
    x = g.input("x", (None, None), np.float32)
    product = g.op("MatMul", x, g.constant(WEIGHTS))
    where = g.op("NonZero", product)
    g.output("where", where)
    assert (product.shape, where.shape, where.dtype) == ((None, 4), (2, None), np.int64)
    assert_array_equal(rt.load(g).run(X)["where"], np.nonzero(X @ WEIGHTS))


def test_hints_and_quantization(rt):
    g = nnjit.Graph()
    x = g.input("x", (2,), np.int8, quantization=(0.5, 1))
    g.output("y", g.op("Neg", x, name="negate", backend="reference"))
    net = rt.load(g)
    assert [(p.node, p.backend) for p in net.placement] == [("negate", "reference")]
    ex = net.execution()
    ex.set_input("x", np.float32([1, 2]))
    assert ex.run()["y"].tolist() == [-3, -5] and net.inputs[0].quantization == nnjit.Quantization(0.5, 1)


def test_a_bad_call_changes_nothing(rt):
    g = nnjit.Graph()
    x, three, whole = (
        g.input("x", (1, 4), np.float32),
        g.constant(np.ones(3, np.float32)),
        g.constant(np.int32(1)),
    )
    g.output("y", g.op("Neg", x, name="first"))
    foreign, before = nnjit.Graph().input("x", (1, 4), np.float32), copy.deepcopy(vars(g))
    calls = [
        lambda: g.op("Absent", x),
        lambda: g.op("Add", x),
        lambda: g.op("Add", x, three),
        lambda: g.op("Add", x, whole),
        lambda: g.op("Neg", x, axis=1),
        lambda: g.op("Softmax", x, axis=2),
        lambda: g.op("Softmax", x, axis="last"),
        lambda: g.op("Concat", x, x),
        lambda: g.op("Neg", X),
        lambda: g.op("Neg", foreign),
        lambda: g.op("Neg", x, name="first"),
        lambda: g.input("x", (1,), np.float32),
        lambda: g.input("z", (-1,), np.float32),
        lambda: g.input("z", (1,), "no type"),
        lambda: g.output("y", x),
        lambda: g.output("z", 3),
        lambda: g.constant(object()),
        lambda: rt.load(nnjit.Graph()),
    ]
    for call in calls:
        with pytest.raises(nnjit.ModelError):
            call()
    assert vars(g) == before


def test_values_are_references_and_a_load_is_a_snapshot(rt):
    g, weights = nnjit.Graph(), np.float32([1, 2, 3, 4])
    x = g.input("x", (1, 4), np.float32)
    total = copy.deepcopy(g.op("Add", g.op("Mul", x, copy.copy(x)), g.constant(weights)))
    g.output("total", total)
    weights[:] = 0
    first = rt.load(g)
    g.output("negated", g.op("Neg", total))
    assert {name: y.tolist() for name, y in first.run(X).items()} == {"total": [[5, 3, 4, 8]]}
    assert rt.load(g).run(X)["negated"].tolist() == [[-5, -3, -4, -8]]
