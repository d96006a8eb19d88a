"""Element-wise work after a convolution, a product or a pool becomes its epilogue."""

from __future__ import annotations

from collections.abc import Iterator

from nnjit.graph import Graph, Node, Op, Value
from nnjit.graph.values import dependency_order
from nnjit.ops.elementwise import Map
from nnjit.ops.fused import Fused
from nnjit.ops.products import MatMul
from nnjit.ops.terms import input_term
from nnjit.ops.windows import Conv, Pool
from nnjit.optimize.composing import Group, compose, is_widening
from nnjit.optimize.driver import Outcome, rule
from nnjit.optimize.matching import is_elementwise

_MOST_FOLLOWERS = 48


def stretches(graph: Graph, start: Value) -> Iterator[list[Node]]:
    """The element-wise nodes after `start`, cut wherever one result is all that the rest needs."""
    found: dict[Node, None] = {}
    frontier = [start]
    for value in frontier:
        for use in value.uses[:_MOST_FOLLOWERS]:
            fits = is_elementwise(use) and use.output.shape == start.shape
            if fits and use not in found and len(found) < _MOST_FOLLOWERS:
                found[use] = None
                frontier.append(use.output)

    def demand(value: Value) -> int:
        return len(value.uses) + graph.is_output(value)

    stretch: list[Node] = []
    unread = demand(start)
    for node in dependency_order(found, lambda x: x.producer not in found):
        stretch.append(node)
        unread -= sum(x is start or x.producer in found for x in node.inputs)
        if not unread:
            yield stretch
            stretch = []
        unread += demand(node.output)


def _is_better_left(graph: Graph, node: Node) -> bool:
    """Readers that can widen by themselves should find the narrow tensor in memory."""
    readers_widen = all(isinstance(use.op, Map | Pool | Fused) for use in node.output.uses)
    return is_widening(node) and readers_widen and not graph.is_output(node.output)


@rule(Conv, MatMul, Pool)
def attach_epilogue(graph: Graph, node: Node, op: Op) -> Outcome:
    """Applied from the outputs back, so that the later of two cores gets the sum of both."""
    group, inner, end = Group(), node.output, None
    for stretch in stretches(graph, inner):
        if not all(map(group.try_add, stretch)):
            break
        if not _is_better_left(graph, stretch[-1]):
            end = stretch[-1].output
    if end is None:
        return None
    term, (_, *operands) = compose(input_term(0, end.dtype), [end], group.members, [inner])
    return {end: Fused.of(*node.inputs, *operands, core=op, arity=len(node.inputs), epilogue=term)}
