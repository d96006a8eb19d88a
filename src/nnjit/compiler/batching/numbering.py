"""Integers that hold the numbers of a batch's rows, as exporters use them to index each row by itself."""

from __future__ import annotations

from collections.abc import Container
from itertools import accumulate
from typing import NamedTuple

from nnjit.compiler.graph import Dim, DType, Sizes, Value, dims, integer_range
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.movement import Broadcast, Concat, Iota, Reshape, Slice, Transpose
from nnjit.compiler.ops.reduction import Reduce

_DEEPEST = 16


class Span(NamedTuple):
    """An element of row `b` is `b * step` more than it would be alone, where it lies within `bounds`."""

    step: Dim
    bounds: tuple[Dim, Dim] | None = None

    def stays_within(self, length: Dim) -> bool:
        """Return whether, as indices into rows of this length laid end to end, they stay in their own."""
        if self.step != length or not self.bounds:
            return False
        return dims.is_sure(self.bounds[0]) and dims.is_sure(length - 1 - self.bounds[1])


def span_of(value: Value, batch: Dim, numbered: Container[Value], depth: int = _DEEPEST) -> Span | None:
    """Return how an integer tensor depends on its rows' numbers, or `None` if that is not linear.

    Only the values in `numbered` can depend on them, or on the size of the batch.
    """
    unknown, node = None if value in numbered else Span(0), value.producer
    if value.dtype.kind not in "iu" or not depth:
        return unknown
    if value.is_constant:
        return Span(0, (int(value.array.min()), int(value.array.max()))) if value.size else unknown
    if node is None:
        return unknown

    def of(*values: Value) -> list[Span | None]:
        return [span_of(x, batch, numbered, depth - 1) for x in values]

    match node.op:
        case Iota(length=length) if length == batch:
            return Span(1, (0, 0))
        case Iota(length=length) if unknown:
            return Span(0, (0, length - 1))
        case Sizes(items=(item,)) if unknown:
            return _held_by(value.dtype, Span(0, (item, item))) or unknown
        case Slice() as window:
            return of(_part(node.inputs[0], window))[0]
        case Reshape() | Broadcast() | Transpose():
            return of(node.inputs[0])[0]
        case Reduce(function="minimum" | "maximum", axes=axes):
            is_filled = all(dims.is_sure(node.inputs[0].shape[axis] - 1) for axis in axes)
            return of(node.inputs[0])[0] if is_filled else unknown
        case Map(function="cast", axes=()) if node.inputs[0].dtype.kind == "i":
            return _held_by(value.dtype, *of(*node.inputs)) or unknown
        case Map(function="where", axes=()) if unknown:
            return _either(*of(*node.inputs[1:])) or unknown
        case Map(function="add" | "mul" as function, axes=()) if value.dtype == "int64":
            a, b = of(*node.inputs)
            return (
                a and b and (_sum(a, b) if function == "add" else _product(a, b) or _product(b, a))
            ) or unknown
    return unknown


def _part(x: Value, window: Slice) -> Value:
    """Return the one part of a concatenation that a slice reads, or else `x`."""
    if x.producer and isinstance(x.op, Concat) and window.steps[axis := x.op.axis] == 1:
        sizes = [part.shape[axis] for part in x.producer.inputs]
        for part, start in zip(x.producer.inputs, accumulate(sizes, initial=0), strict=False):
            if (start, part.shape[axis]) == (window.starts[axis], window.shape[axis]):
                return part
    return x


def _held_by(dtype: DType, span: Span | None) -> Span | None:
    """Return `span` if no number in it wraps around in this type."""
    if dtype == "int64" or not span:
        return span
    low, high = integer_range(dtype)
    bounds = span.bounds if span.step == 0 else None
    return span if bounds and dims.is_sure(bounds[0] - low) and dims.is_sure(high - bounds[1]) else None


def _sum(a: Span, b: Span) -> Span:
    return Span(
        a.step + b.step, a.bounds and b.bounds and (a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1])
    )


def _product(a: Span, b: Span) -> Span | None:
    """Return the product, if `b` is one number that is not negative."""
    if b.step != 0 or not b.bounds or (factor := b.bounds[0]) != b.bounds[1] or not dims.is_sure(factor):
        return None
    return Span(a.step * factor, a.bounds and (a.bounds[0] * factor, a.bounds[1] * factor))


def _either(a: Span | None, b: Span | None) -> Span | None:
    """Return the span of one, if it covers the other."""
    for wide, narrow in [(a, b), (b, a)]:
        if wide and narrow and wide.bounds and narrow.bounds:
            below, above = narrow.bounds[0] - wide.bounds[0], wide.bounds[1] - narrow.bounds[1]
            if dims.is_sure(below) and dims.is_sure(above):
                return wide
    return None
