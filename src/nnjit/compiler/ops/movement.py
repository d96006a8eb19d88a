"""Operators that rearrange elements without reading them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Dim,
    Op,
    Operand,
    Shape,
    TensorType,
    Value,
    broadcast_shapes,
    ceil_div,
    dims,
    equal,
    named,
    normalize_axis,
    product,
    same_shape,
)
from nnjit.compiler.graph.assumptions import expect_at_least
from nnjit.compiler.ops.elementwise import as_value
from nnjit.errors import require


def _integers(sizes: Iterable[Dim]) -> list[int]:
    return [int(dim) for dim in sizes]


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        fits = all(size >= 0 for size in self.shape) and equal(x.size, product(self.shape))
        require(fits, f"cannot reshape {x} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(_integers(self.shape))


@dataclass(frozen=True)
class Transpose(Op):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} does not permute {x}")
        return x.with_shape([x.shape[axis] for axis in self.order])

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Slice(Op):
    """On each axis, `shape` elements from `starts` on, `steps` apart."""

    starts: tuple[Dim, ...]
    steps: tuple[int, ...]
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        for start, step, count, size in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            is_clamped = not isinstance(count, int) and any(
                x.kind == "max" for term in count.terms for x in term
            )
            if is_clamped and step == 1 and all(map(dims.is_sure, (start, count, size - start - count))):
                continue  # It fits whether it is empty or not, so that needs no guard.
            is_whole = (start, step, count) == (0, 1, size)
            last = start + (count - 1) * step
            is_empty = not dims.is_data(count) and count <= 0
            inside = (
                is_whole
                or is_empty
                or (start >= 0 and last < size if step > 0 else last >= 0 and start < size)
            )
            require(inside and count >= 0, f"{count} elements from {start} in steps of {step} leave {x}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        index: list[slice] = []
        for start, step, count in zip(self.starts, self.steps, self.shape, strict=True):
            stop = int(start + count * step)
            index.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
        return x[tuple(index)] if index else x


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        fits = all(size >= 0 for size in self.shape)
        fits = fits and same_shape(broadcast_shapes(x.shape, self.shape), self.shape)
        require(fits, f"cannot broadcast {x} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, _integers(self.shape))


@dataclass(frozen=True)
class Frames(Op):
    """Replace `axis` by two: `count` frames that start `hop` apart, of `width` elements each."""

    axis: int
    count: Dim
    hop: Dim
    width: Dim

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((*x.shape[: self.axis], self.count, self.width, *x.shape[self.axis + 1 :]))

    def reference(self, x: Array) -> Array:
        count, hop, width = _integers((self.count, self.hop, self.width))
        return np.take(x, np.arange(count)[:, None] * hop + np.arange(width), self.axis)


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    moves_data = True

    def infer(self, *parts: TensorType) -> TensorType:
        first, axis = parts[0], self.axis
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            fits = part.dtype == first.dtype and 0 <= axis < part.rank
            fits = fits and same_shape(part.shape, (*before, part.shape[axis], *after))
            require(fits, f"cannot join {first} and {part} along axis {axis}")
        return first.with_shape((*before, sum(part.shape[axis] for part in parts), *after))

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Add `pads[axis] = (before, after)` copies of the scalar `fill`."""

    pads: tuple[tuple[Dim, Dim], ...]

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        require(fill.dtype == x.dtype and fill.rank == 0, f"cannot pad {x} with {fill}")
        fits = len(self.pads) == x.rank and all(amount >= 0 for pair in self.pads for amount in pair)
        require(fits, f"cannot pad {x} by {list(self.pads)}")
        return x.with_shape([size + sum(pair) for size, pair in zip(x.shape, self.pads, strict=True)])

    def reference(self, x: Array, fill: Array) -> Array:
        sizes = list(zip(x.shape, self.pads, strict=True))
        result = np.full([int(size + sum(pair)) for size, pair in sizes], fill, x.dtype)
        result[tuple(slice(before, before + size) for size, (before, _) in sizes)] = x
        return result

    def decompose(self, x: Value, fill: Value) -> Value:
        for axis, pair in reversed(list(enumerate(self.pads))):
            before, after = (broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair)
            x = concat([before, x, after], axis)
        return x


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on, as int64."""

    length: Dim

    def infer(self) -> TensorType:
        require(self.length >= 0, f"a range cannot have {self.length} elements")
        return TensorType(np.dtype(np.int64), (self.length,))

    def reference(self) -> Array:
        return np.arange(int(self.length))


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """One size may be -1, for all that is left."""
    sizes = list(shape)
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        require(sizes.count(-1) == 1 and rest != 0, f"cannot reshape {x.type} to {sizes}")
        sizes[sizes.index(-1)] = x.size // rest
    return x if tuple(sizes) == x.shape else Reshape.of(x, shape=tuple(sizes))


def unsqueeze(x: Value, *axes: int) -> Value:
    """`axes` count in the result."""
    rank = x.rank + len(axes)
    added, sizes = {normalize_axis(axis, rank) for axis in axes}, iter(x.shape)
    require(len(added) == len(axes), f"axes {list(axes)} repeat")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    dropped = {normalize_axis(axis, x.rank) for axis in axes}
    require(all(equal(x.shape[axis], 1) for axis in dropped), f"axes {list(axes)} of {x.type} are not all 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, order: Iterable[int]) -> Value:
    axes = tuple(normalize_axis(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else Transpose.of(x, order=axes)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = tuple(shape)
    return x if sizes == x.shape else Broadcast.of(x, shape=sizes)


def full(shape: Iterable[Dim], fill: Operand, dtype: Any) -> Value:
    return broadcast(as_value(fill, dtype), shape)


def tile(x: Value, counts: Sequence[Dim]) -> Value:
    require(len(counts) == x.rank, f"cannot repeat {x.type} by {list(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = [n for count, size in pairs for n in ((size,) if count == 1 else (1, size))]
    copies = [n for count, size in pairs for n in ((size,) if count == 1 else (count, size))]
    return reshape(broadcast(reshape(x, spaced), copies), [count * size for count, size in pairs])


def concat(parts: Sequence[Value], axis: int) -> Value:
    require(parts, "there is nothing to join")
    axis = normalize_axis(axis, parts[0].rank)
    filled = [part for part in parts if part.shape[axis : axis + 1] != (0,)] or [parts[0]]
    return filled[0] if len(filled) == 1 else Concat.of(*filled, axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """`count` elements along one axis, which must all exist."""
    axis = normalize_axis(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x

    def only_here(here: Any, elsewhere: Sequence[Any]) -> tuple[Any, ...]:
        return (*elsewhere[:axis], here, *elsewhere[axis + 1 :])

    starts, steps = only_here(start, [0] * x.rank), only_here(step, [1] * x.rank)
    return Slice.of(x, starts=starts, steps=steps, shape=only_here(count, x.shape))


def select(x: Value, axis: int, index: Dim) -> Value:
    """The slice at one index, without that axis."""
    return squeeze(narrow(x, axis, index, 1), axis)


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: Dim = 1) -> Value:
    """`x[start:stop:step]` along one axis, by Python's rules."""
    require(step, "a slice's step cannot be 0")
    axis = normalize_axis(axis, x.rank)
    if not isinstance(step, int):
        dense = slice_axis(x, axis, start, stop, 1 if step > 0 else -1)
        count = ceil_div(dense.shape[axis], abs(step))
        return squeeze(Frames.of(dense, axis=axis, count=count, hop=abs(step), width=1), axis + 1)
    size = x.shape[axis]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(bound: Dim | None, default: Dim, guess: int) -> Dim:
        if bound is None:
            return default
        if not any(map(dims.is_data, (bound, size))):
            return max(bound + size, low) if bound < 0 else high if bound > high else bound
        inside = bound + size * dims.at_least(-1, bound)
        return named(dims.lesser_of(dims.greater_of(inside, low), high), [low], [high], guess)

    near, far = (low, high) if step > 0 else (high, low)
    sign, stride, width = (
        1 if step > 0 else -1,
        abs(step),
        None if start is None or stop is None else stop - start,
    )
    asked = abs(width) if isinstance(width, int) else None
    first = clamp(start, near, dims.example(near))
    # The next slice may start at this one's end, so the guess leaves room for it.
    end = clamp(stop, far, dims.example(near + sign * asked if asked else far))
    span = (end - first) * sign
    if dims.is_data(span):
        room = (far - first) * sign
        span = named(dims.greater_of(span, 0), [0], [room], dims.example(asked or room))
        return narrow(x, axis, first, ceil_div(span, stride), step)
    if span <= 0:
        return narrow(x, axis, 0, 0)
    count = ceil_div(span, stride)
    return narrow(x, axis, first, count, 1 if count == 1 else step)


def frames(x: Value, axis: int, width: Dim, hop: Dim) -> Value:
    """Return all the frames that lie wholly within `axis`."""
    require(hop > 0 and width > 0, f"cannot take frames of {width} that are {hop} apart")
    expect_at_least(x.shape[axis], width)
    count = dims.greater_of((x.shape[axis] - width) // hop + 1, 0)
    return Frames.of(x, axis=axis, count=count, hop=hop, width=width)


def flip(x: Value, axis: int) -> Value:
    size = x.shape[normalize_axis(axis, x.rank)]
    return x if size in (0, 1) else narrow(x, axis, size - 1, size, -1)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    total = x.shape[normalize_axis(axis, x.rank)]
    require(equal(sum(sizes), total), f"cannot split axis {axis} of {x.type} into {list(sizes)}")
    return [narrow(x, axis, *part) for part in zip(accumulate(sizes, initial=0), sizes, strict=False)]


PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], mode: PadMode = "constant", fill: Operand = 0) -> Value:
    """A negative amount crops. The modes are NumPy's."""
    require(len(pads) == x.rank, f"cannot pad {x.type} by {list(pads)}")
    for axis, (before, after) in enumerate(pads):
        first, last = (named(dims.greater_of(-amount, 0), [0], guess=0) for amount in (before, after))
        x = narrow(x, axis, first, x.shape[axis] - first - last)
    added = tuple((_positive_part(before), _positive_part(after)) for before, after in pads)
    if all(pair == (0, 0) for pair in added):
        return x
    if mode == "constant":
        return Pad.of(x, reshape(as_value(fill, x.dtype), ()), pads=added)
    for axis, (before, after) in enumerate(added):
        x = _extend(x, axis, before, after, mode)
    return x


def _positive_part(amount: Dim) -> Dim:
    return named(dims.greater_of(amount, 0), [0], guess=1)


def _extend(x: Value, axis: int, before: Dim, after: Dim, mode: PadMode) -> Value:
    size = x.shape[axis]
    if (before, after) == (0, 0) or (size < 1 and before + after < 1):
        return x
    require(size > 0, f"cannot {mode}-pad the empty axis {axis} of {x.type}")
    if mode == "edge" or (mode == "reflect" and size < 2):
        first, last = (
            broadcast(narrow(x, axis, index, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
            for index, count in ((0, before), (size - 1, after))
        )
        return concat([first, x, last], axis)
    skip = int(mode == "reflect")
    expect_at_least(size, dims.maximum(before, after) + skip)
    if before > size - skip or after > size - skip:  # A pad longer than the axis repeats the pattern.
        period = (
            x if mode == "wrap" else concat([x, narrow(x, axis, size - 1 - skip, size - 2 * skip, -1)], axis)
        )
        start, length = -before % period.shape[axis], before + size + after
        rounds = ceil_div(start + length, period.shape[axis])
        return narrow(tile(period, [rounds if i == axis else 1 for i in range(x.rank)]), axis, start, length)
    if mode == "wrap":
        first, last = narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
    else:
        first, last = (
            narrow(x, axis, before - 1 + skip, before, -1),
            narrow(x, axis, size - 1 - skip, after, -1),
        )
    return concat([first, x, last], axis)
