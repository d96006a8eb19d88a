import numpy as np
import pytest

from nnjit.compiler.graph import Graph, Origin, TensorType, Value, originating_from
from nnjit.compiler.ops.control import Loop
from nnjit.compiler.ops.elementwise import Map, apply, relu
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import concat, reshape, transpose
from nnjit.compiler.optimize import fuse, optimize
from nnjit.compiler.optimize.driver import UNSETTLED, Declined, Refusal, rewrite, rule
from tests.compiler.optimize.support import conv_first, fused, weights


def vector(*shape):
    return Value(TensorType(np.dtype(np.float32), shape))


def named(name):
    return originating_from(Origin(name, "Op"))


def test_a_refusal_names_the_node_the_rule_and_the_reason():
    @rule("exp")
    def never(graph, node, op):
        return Declined("not today")

    x = vector(4)
    with named("grow"):
        graph = Graph([x], [apply("exp", -x)])
    assert rewrite(graph, [never]) == [Refusal("grow", "never", "not today")]
    graph.verify()


def test_a_replacement_of_another_shape_is_refused():
    @rule("add")
    def drop(graph, node, op):
        return node.inputs[0]

    x = vector(1, 4)
    graph = Graph([x], [x + weights(3, 4)])
    assert [refusal.rule for refusal in rewrite(graph, [drop])] == ["drop"]
    assert graph.outputs[0].shape == (3, 4)


def test_rules_that_undo_each_other_still_end():
    @rule("add")
    def swap(graph, node, op):
        return node.inputs[1] + node.inputs[0]

    x, y = vector(4), vector(4)
    assert [refusal.reason for refusal in rewrite(Graph([x, y], [x + y]), [swap])] == [UNSETTLED]


def test_each_kernel_has_the_origins_of_its_own_layers_only():
    def network(x):
        for layer in "ab":
            with named(f"conv {layer}"):
                x = conv_first(x, 4, 3)
            with named(f"norm {layer}"):
                x = x * weights(4, 1, 1) + weights(4, 1, 1)
            with named(f"relu {layer}"):
                x = relu(x)
        return x

    kernels = [node for node in fused(network, (1, 3, 5, 5)).nodes if isinstance(node.op, Fused)]
    names = [[origin.name for origin in node.origins] for node in kernels]
    assert names == [["conv a", "norm a", "relu a"], ["conv b", "norm b", "relu b"]]


def test_the_body_of_a_scan_is_rewritten():
    def step(states, items, shared):
        state = apply("tanh", states[0] * 1 + items[0])
        return [state], [state]

    result = fused(lambda state, xs: scan(step, [state], [xs])[1], (3,), ("t", 3))
    assert "add+tanh" in [node.op.name for node in result.only(Loop).op.bodies[0].nodes]


CHAINS = {
    "neutral": lambda x, start: x * 1,
    "functions": lambda x, start: apply("tanh", x) + start,
    "views": lambda x, start: transpose(relu(reshape(x, (3, 2))), (1, 0)),
    "residuals": lambda x, start: x + relu(x),
    "concats": lambda x, start: concat([x, start], 0),
}


@pytest.mark.parametrize("link", CHAINS.values(), ids=CHAINS)
def test_work_grows_linearly_with_the_graph(link, monkeypatch):
    def nodes_built(length):
        x = start = vector(2, 3)
        for index in range(length):
            with named(str(index)):
                x = link(x, start)
        graph, counts = Graph([start], [x]), []
        rewire = Graph.rewire
        with monkeypatch.context() as patch:
            patch.setattr(Graph, "rewire", lambda *args: counts.append(rewire(*args)) or counts[-1])
            optimize(graph)
            fuse(graph)
        graph.verify()
        assert all(len(n.op.term.walk()) < 100 for n in graph.nodes if isinstance(n.op, Map))
        return sum(len(node.inputs) for added, removed in counts for node in [*added, *removed])

    assert nodes_built(400) <= 4.5 * nodes_built(100)
