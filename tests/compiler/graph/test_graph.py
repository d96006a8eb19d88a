import numpy as np
import pytest

from nnjit.compiler.graph import Graph, TensorType, Value, constant
from nnjit.compiler.ops.elementwise import apply
from nnjit.errors import ModelError


@pytest.fixture
def x():
    return Value(TensorType(np.dtype(np.float32), (2,)), "x")


def names(graph):
    graph.verify()
    return [node.op.name for node in graph.nodes]


def test_a_graph_holds_only_what_its_outputs_need(x):
    unused, y = apply("exp", x), -x
    graph = Graph([x], [y * y])
    assert names(graph) == ["neg", "mul"]
    assert unused.producer not in graph and x.uses == [y.producer]
    assert graph.only_user(y) is graph.outputs[0].producer


def test_an_output_has_no_only_user(x):
    y = -x
    assert Graph([x], [y, y + 1]).only_user(y) is None


def test_a_result_of_constants_is_a_leaf_that_keeps_its_producer(x):
    c = constant([1, 2], np.float32) * 3
    assert names(Graph([x], [x + c])) == ["add"]
    assert c.op.name == "mul" and c.array.tolist() == [3, 6]


def test_rewiring_drops_dead_nodes_and_keeps_the_name(x):
    z = apply("abs", -x)
    z.name = "z"
    graph = Graph([x], [z, z + z])
    added, removed = graph.rewire(z, apply("abs", x))
    assert names(graph) == ["abs", "add"]
    assert (len(added), len(removed)) == (1, 2)
    assert graph.outputs[0].name == "z"


def test_a_replacement_may_read_what_it_replaces(x):
    y = -x
    graph = Graph([x], [y + 1])
    graph.rewire(y, y * 2)
    assert names(graph) == ["neg", "mul", "add"]
    assert graph.evaluate([np.float32([1, 2])], {})[0].tolist() == [-1, -3]


def test_verify_finds_stale_uses(x):
    graph = Graph([x], [-x])
    x.uses.clear()
    with pytest.raises(AssertionError, match="stale uses"):
        graph.verify()


def test_depth_is_no_problem(x):
    y = x
    for _ in range(3000):
        y = -y
    graph = Graph([x], [y])
    assert graph.evaluate([np.float32([1, 2])], {})[0].tolist() == [1, 2]
    graph.rewire(y, x)
    assert names(graph) == []


def test_shapes_that_do_not_broadcast_are_named(x):
    with pytest.raises(ModelError, match=r"cannot broadcast \[2\] with \[3\]"):
        x + np.ones(3)
