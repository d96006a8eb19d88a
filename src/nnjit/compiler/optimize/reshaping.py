"""Building reshapes and transposes that merge as they go, and following axes through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.compiler.graph import Dim, Shape, Value, product
from nnjit.compiler.ops.movement import Broadcast, Reshape, Transpose, broadcast, reshape
from nnjit.compiler.optimize.matching import aligned, producer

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
    if (source := repeated_source(x, order)) is not None:
        return broadcast(permuted(source, order), [x.shape[axis] for axis in order])
    return Transpose.of(x, order=tuple(order))


def repeated_source(x: Value, order: Sequence[int]) -> Value | None:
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
