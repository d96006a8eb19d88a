"""Neighbouring reshapes, transposes, slices, broadcasts and concats merge."""

from __future__ import annotations

from nnjit.compiler.graph import Graph, Node, Value
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose, broadcast
from nnjit.compiler.optimize.driver import Outcome, rule
from nnjit.compiler.optimize.matching import aligned, is_private, producer, uniform
from nnjit.compiler.optimize.reshaping import keeps_memory_order, permuted, repeated_source, reshaped

_MOST_READERS = 128


@rule(Reshape)
def merge_reshapes(graph: Graph, node: Node, op: Reshape) -> Outcome:
    (x,) = node.inputs
    return reshaped(x, op.shape) if x.shape == op.shape or producer(x, Reshape) else None


@rule(Transpose)
def merge_transposes(graph: Graph, node: Node, op: Transpose) -> Outcome:
    (x,) = node.inputs
    moves_nothing = keeps_memory_order(x.shape, op.order) or repeated_source(x, op.order)
    return permuted(x, op.order) if producer(x, Transpose) or moves_nothing else None


@rule(Slice)
def merge_slices(graph: Graph, node: Node, op: Slice) -> Outcome:
    (x,) = node.inputs
    if op.shape == x.shape and all(step == 1 for step in op.steps):
        return x
    if not isinstance(first := x.op, Slice) or not (inner := producer(x, Slice)) or 0 in op.shape:
        return None
    starts = tuple(a + b * step for a, b, step in zip(first.starts, op.starts, first.steps, strict=True))
    steps = tuple(a * b for a, b in zip(first.steps, op.steps, strict=True))
    return Slice.of(*inner.inputs, starts=starts, steps=steps, shape=op.shape)


@rule(Slice)
def slice_part_of_concat(graph: Graph, node: Node, op: Slice) -> Outcome:
    (x,) = node.inputs
    if not isinstance(x.op, Concat) or not (joined := producer(x, Concat)):
        return None
    axis = x.op.axis
    first = op.starts[axis]
    for part in joined.inputs:
        size, last = part.shape[axis], first + (op.shape[axis] - 1) * op.steps[axis]
        margins = (first, last, size - 1 - first, size - 1 - last)
        if (first, op.shape[axis], op.steps[axis]) == (0, size, 1) or all(
            isinstance(margin, int) and margin >= 0 for margin in margins
        ):
            starts = (*op.starts[:axis], first, *op.starts[axis + 1 :])
            return Slice.of(part, starts=starts, steps=op.steps, shape=op.shape)
        first -= size
    return None


@rule(Broadcast)
def merge_broadcasts(graph: Graph, node: Node, op: Broadcast) -> Outcome:
    (x,) = node.inputs
    if aligned(x.shape, len(op.shape)) == op.shape:
        return reshaped(x, op.shape)
    inner = producer(x, Broadcast)
    return broadcast(inner.inputs[0], op.shape) if inner else None


@rule(Concat)
def merge_concats(graph: Graph, node: Node, op: Concat) -> Outcome:
    """The outermost of nested concats takes all their parts at once, which keeps long chains linear."""

    def dissolves(value: Value) -> bool:
        return not value.is_constant and value.op == op and is_private(graph, value) and len(value.uses) == 1

    if dissolves(node.output) and node.output.uses[0].op == op:
        return None
    parts, pending = [], list(reversed(node.inputs))
    while pending:
        part = pending.pop()
        if part.producer and dissolves(part):
            pending += reversed(part.producer.inputs)
        else:
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    return Concat.of(*parts, axis=op.axis) if len(parts) > len(node.inputs) else None


@rule(Concat)
def extend_concat(graph: Graph, node: Node, op: Concat) -> Outcome:
    """Where another concat has joined the first parts, as in a dense block, this one only adds to it."""
    parts = node.inputs
    siblings = (x for x in parts[-2].uses[:_MOST_READERS] if x.op == op) if len(parts) > 2 else ()
    begun = [x for x in siblings if 1 < len(own := _parts_of(x)) < len(parts) and own == parts[: len(own)]]
    if not (longest := max(begun, key=lambda x: len(_parts_of(x)), default=None)):
        return None
    return Concat.of(longest.output, *parts[len(_parts_of(longest)) :], axis=op.axis)


def _parts_of(node: Node) -> tuple[Value, ...]:
    """Return a concat's parts, with those of the concats that it extends."""
    later: list[Value] = []
    while (first := producer(node.inputs[0], Concat)) and first.op == node.op:
        later[:0], node = node.inputs[1:], first
    return (*node.inputs, *later)


@rule(Gather)
def broadcast_only_item(graph: Graph, node: Node, op: Gather) -> Outcome:
    x, indices = node.inputs
    if x.shape[op.axis] != 1 or uniform(indices) != 0:
        return None
    before, after = x.shape[: op.axis], x.shape[op.axis + 1 :]
    return broadcast(reshaped(x, (*before, *[1] * indices.rank, *after)), node.output.shape)


RULES = (
    merge_reshapes,
    merge_transposes,
    merge_slices,
    slice_part_of_concat,
    merge_broadcasts,
    merge_concats,
    extend_concat,
    broadcast_only_item,
)
