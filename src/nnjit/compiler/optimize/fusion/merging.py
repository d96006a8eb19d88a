"""A `Map`, or an epilogue, takes in the `Map` nodes that feed it."""

from __future__ import annotations

from dataclasses import replace

from nnjit.compiler.graph import Graph, Node, Shape, Value, broadcast_shapes
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.functions import REDUCTIONS
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.optimize.driver import Outcome, rule
from nnjit.compiler.optimize.fusion.composing import Group, compose, is_widening
from nnjit.compiler.optimize.matching import aligned, is_cheap, is_enclosed, is_literal, operations, producer


def _full_shape(node: Node) -> Shape:
    return broadcast_shapes(*(x.shape for x in node.inputs))


class _Nest:
    """One loop nest over `shape`, which grows from its root towards the inputs."""

    def __init__(self, graph: Graph, root: Node, group: Group) -> None:
        self.graph, self.root, self.group = graph, root, group
        self.shape = root.output.shape
        self.axes: tuple[int, ...] = ()
        self.passes = 1
        self.owned = {root}
        """The nodes that fall away, unlike those that are only repeated here."""
        if isinstance(root.op, Map) and root.op.axes:
            self.passes = 0 if root.op.term.is_reduced else 1
            self._take_reductions(root, root.op)

    def grow(self) -> None:
        while any(self._try_absorb(x) for x in list(self.group.leaves)):
            pass

    def _try_absorb(self, value: Value) -> bool:
        node = producer(value, Map)
        if not node or not isinstance(op := node.op, Map):
            return False
        is_read_by_core = isinstance(self.root.op, Fused) and value in self.root.inputs[: self.root.op.arity]
        is_owned = not is_read_by_core and is_enclosed(self.graph, value, self.owned)
        if not (is_widening(node) or (is_owned and self._fits(node, op))) or not self.group.try_add(node):
            return False
        if is_owned:
            self.owned.add(node)
        if op.axes:
            self.passes -= not self.axes and self.shape != _full_shape(node)
            self._take_reductions(node, op)
        return True

    def _fits(self, node: Node, op: Map) -> bool:
        if not op.axes:
            fills = aligned(node.output.shape, len(self.shape)) == self.shape
            return fills and (self.passes == 1 or is_cheap(op.term))  # Each pass computes it anew.
        if isinstance(self.root.op, Fused) or self.axes not in ((), op.axes):
            return False
        only_finishes_it = not self.axes and node.output.shape == self.shape and len(self.group.leaves) == 1
        return _full_shape(node) == self.shape or only_finishes_it

    def _take_reductions(self, node: Node, op: Map) -> None:
        self.shape, self.axes = _full_shape(node), op.axes
        self.passes += sum(function in REDUCTIONS for function in operations(op.term))


@rule(Map)
def merge_maps(graph: Graph, node: Node, op: Map) -> Outcome:
    """Applied from the outputs back, so that the last node of a group builds its term once."""
    group = Group()
    group.try_add(node)
    nest = _Nest(graph, node, group)
    nest.grow()
    if not group.leaves or (len(group.members) == 1 and not any(map(is_literal, node.inputs))):
        return None
    term, (first, *rest) = compose(op.term, node.inputs, group.members)
    if all(x.rank < node.output.rank for x in (first, *rest)):  # A literal gave the rank.
        first = reshape(first, aligned(first.shape, node.output.rank))
    return Map.of(first, *rest, term=term, axes=nest.axes)


@rule(Fused)
def merge_maps_into_epilogue(graph: Graph, node: Node, op: Fused) -> Outcome:
    own, operands = node.inputs[: op.arity], node.inputs[op.arity :]
    group = Group(operands, len(operations(op.epilogue)))
    _Nest(graph, node, group).grow()
    if not group.members:
        return None
    (inner,) = op.core.apply(*own)
    term, (_, *rest) = compose(op.epilogue, [inner, *operands], group.members, [inner])
    return replace(op, epilogue=term).apply(*own, *rest)[0]


RULES = (merge_maps, merge_maps_into_epilogue)
