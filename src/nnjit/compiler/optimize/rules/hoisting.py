"""Moving element-wise work up past views and concats, next to the producers that can absorb it."""

from __future__ import annotations

from nnjit.compiler.graph import Dim, Graph, Node, Value
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Broadcast, Concat, Slice, Transpose, narrow
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    aligned,
    is_enclosed,
    is_plain_map,
    is_private,
    producer,
    stretches,
    view_of,
)
from nnjit.compiler.optimize.reshaping import before_reshape, inverse, permuted, reshaped

_MOST_VIEWS_PASSED = 4


def _can_absorb(graph: Graph, value: Value, *, in_parts: bool = False) -> bool:
    """Whether `value`, through views that nothing else needs, comes from a node that takes more work.

    A broadcast counts: a `Map` beside it reads the source, where a reshape would have to copy it.
    With `in_parts`, so does a concat of such values.
    """
    for _ in range(_MOST_VIEWS_PASSED):
        if not (view := view_of(value)) or not is_private(graph, view.inputs[0]):
            break
        value = view.inputs[0]
    if in_parts and (concat := producer(value, Concat)):
        return all(
            len(x.uses) == 1 and is_private(graph, x) and _can_absorb(graph, x, in_parts=True)
            for x in concat.inputs
        )
    return producer(value, Map, BlockMatMul, Conv, MatMul, Pool, Broadcast) is not None


@rule(Map)
def hoist_above_view(graph: Graph, node: Node, op: Map) -> Outcome:
    """All readers of the view move together, up to where their results meet."""
    varying = {x for x in node.inputs if not x.is_constant}
    passes_concats = len(varying) == 1 and all(is_private(graph, x) for x in varying)
    lead = next(
        (x for x in node.inputs if view_of(x) and _can_absorb(graph, x, in_parts=passes_concats)), None
    )
    if lead is None or not (view := lead.producer):
        return None
    stretch = next(stretches(graph, lead), [])
    if node not in stretch or not all(map(is_plain_map, stretch)):
        return None
    source = view.inputs[0]
    moved = {lead: source}
    for member in stretch:
        for x in (x for x in member.inputs if x not in moved):
            if x.op == view.op and (twin := view_of(x)) and twin.inputs[0].shape == source.shape:
                moved[x] = twin.inputs[0]
            elif x.size == lead.size and is_enclosed(graph, x, stretch) and _can_absorb(graph, x):
                return Declined("another operand's producer can absorb it")
            elif before := _before_view(x, view):
                moved[x] = before
            else:
                return Declined(f"the operand {x.type} cannot pass the {view.op.name}")
        (moved[member.output],) = member.op.apply(*(moved[x] for x in member.inputs))
    end = stretch[-1].output
    return {end: view.op.apply(moved[end])[0]}


def _before_view(operand: Value, view: Node) -> Value | None:
    """An operand that meets the same elements of the view's input as `operand` does of its result."""
    if operand.size == 1:
        return reshaped(operand, ())
    before, after = view.inputs[0].shape, view.output.shape
    sizes = aligned(operand.shape, len(after))
    if isinstance(view.op, Transpose):
        moved = permuted(operand, inverse(view.op.order))
        return None if producer(moved, Transpose) else moved
    if isinstance(view.op, Slice):
        cut = [a for a, step in enumerate(view.op.steps) if before[a] != after[a] or step != 1]
        return operand if all(sizes[axis] == 1 for axis in cut) else None
    return before_reshape(operand, before, after)


@rule(Map)
def hoist_above_concat(graph: Graph, node: Node, op: Map) -> Outcome:
    varying = {x for x in node.inputs if not x.is_constant}
    if op.axes or len(varying) != 1:
        return None
    (joined,) = varying
    if not isinstance(joined.op, Concat) or not (concat := producer(joined, Concat)):
        return None
    if joined.shape != node.output.shape or not is_private(graph, joined):
        return Declined("the joined tensor is needed as it is")
    if not _can_absorb(graph, joined, in_parts=True):
        return Declined("not every part's producer can absorb it")
    axis = joined.op.axis - joined.rank
    start: Dim = 0
    parts: list[Value] = []
    for part in concat.inputs:
        count = part.shape[axis]
        whole = [x is joined or aligned(x.shape, joined.rank)[axis] == 1 for x in node.inputs]
        shares = [x if w else narrow(x, axis, start, count) for x, w in zip(node.inputs, whole, strict=True)]
        parts += op.apply(*(part if x is joined else x for x in shares))
        start += count
    return Concat.of(*parts, axis=joined.op.axis)


RULES = (hoist_above_view, hoist_above_concat)
