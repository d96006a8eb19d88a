"""Reshapes, transposes, slices and broadcasts: builders that merge as they go, and rules that merge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.graph import Dim, Graph, Node, Shape, Value, product
from nnjit.ops.indexing import Gather
from nnjit.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose, broadcast, reshape
from nnjit.optimize.driver import Outcome, rule
from nnjit.optimize.matching import aligned, is_private, producer, uniform

_LARGEST_SPREAD_CONSTANT = 1 << 14


class AxisGroup(NamedTuple):
    """Axes before and after a reshape that hold the same elements. Those of size 1 are left out."""

    before: list[int]
    after: list[int]


def axis_groups(before: Shape, after: Shape) -> list[AxisGroup] | None:
    """The finest groups of a reshape, if they are plain from the form of the sizes."""

    def running_products(shape: Shape) -> dict[Dim, int]:
        total: Dim = 1
        return {(total := total * size): axis for axis, size in enumerate(shape) if size != 1}

    old, new = running_products(before), running_products(after)
    if 0 in old or list(old)[-1:] != list(new)[-1:]:
        return None

    def cut(products: dict[Dim, int]) -> list[list[int]]:
        groups: list[list[int]] = [[]]
        for total, axis in products.items():
            groups[-1].append(axis)
            groups += [[]] if total in old and total in new else []
        return groups[:-1]

    return list(map(AxisGroup, cut(old), cut(new)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def keeps_memory_order(shape: Shape, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    while x.shape != tuple(shape) and (inner := producer(x, Reshape)):
        x = inner.inputs[0]
    return reshape(x, shape)


def permuted(x: Value, order: Sequence[int]) -> Value:
    """A transpose of `x`, which first gains leading axes as in broadcasting."""
    x = reshaped(x, aligned(x.shape, len(order)))
    if isinstance(first := x.op, Transpose) and (inner := producer(x, Transpose)):
        x, order = inner.inputs[0], [first.order[axis] for axis in order]
    if keeps_memory_order(x.shape, order):
        return reshaped(x, [x.shape[axis] for axis in order])
    if (source := _repeated(x, order)) is not None:
        return broadcast(permuted(source, order), [x.shape[axis] for axis in order])
    return Transpose.of(x, order=tuple(order))


def _repeated(x: Value, order: Sequence[int]) -> Value | None:
    """What `x` broadcasts, if transposing that would move nothing."""
    node = producer(x, Broadcast)
    return (
        node.inputs[0] if node and keeps_memory_order(aligned(node.inputs[0].shape, x.rank), order) else None
    )


def before_reshape(operand: Value, before: Shape, after: Shape) -> Value | None:
    """An operand that meets the same elements of a tensor before a reshape as `operand` does after it."""
    if (groups := axis_groups(before, after)) is None:
        return None
    sizes = aligned(operand.shape, len(after))
    varying = [group for group in groups if any(sizes[axis] != 1 for axis in group.after)]
    spread = tuple(n if any(axis in group.after for group in varying) else 1 for axis, n in enumerate(after))
    if spread != sizes:
        count = product(spread)
        if not operand.is_constant or not isinstance(count, int) or count > _LARGEST_SPREAD_CONSTANT:
            return None
        operand = broadcast(operand, spread)
    shape = [n if any(axis in group.before for group in varying) else 1 for axis, n in enumerate(before)]
    return reshaped(operand, shape)


@rule(Reshape)
def merge_reshapes(graph: Graph, node: Node, op: Reshape) -> Outcome:
    (x,) = node.inputs
    return reshaped(x, op.shape) if x.shape == op.shape or producer(x, Reshape) else None


@rule(Transpose)
def merge_transposes(graph: Graph, node: Node, op: Transpose) -> Outcome:
    (x,) = node.inputs
    simplifies = producer(x, Transpose) or keeps_memory_order(x.shape, op.order) or _repeated(x, op.order)
    return permuted(x, op.order) if simplifies else None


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
            return Slice((*op.starts[:axis], first, *op.starts[axis + 1 :]), op.steps, op.shape).apply(part)[
                0
            ]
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
    broadcast_only_item,
)
