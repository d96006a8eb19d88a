"""Writing to a part of a tensor, such as a cache of keys or values.

Each operator decomposes into a copy that every backend can make. Where the tensor is carried from run to run,
`in_place` gives a scatter, which touches only that part.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Dim, Op, TensorType, Value, constant, same_shape
from nnjit.compiler.ops.elementwise import clip, where
from nnjit.compiler.ops.indexing import Gather, positions
from nnjit.compiler.ops.movement import Iota, Pad, broadcast, concat, full, narrow, pad, reshape
from nnjit.compiler.ops.scatter import Scatter, gather_nd
from nnjit.errors import require


@dataclass(frozen=True)
class WriteCache(Op):
    """Each sequence's past up to its start, then its new rows, then zeros, up to `length`.

    The past and the new rows are [batch, heads, positions, features], and the starts [batch, 1, 1, 1].
    """

    length: Dim
    """At least the past's."""

    def infer(self, past: TensorType, new: TensorType, starts: TensorType) -> TensorType:
        others = [(*x.shape[:2], *x.shape[3:]) for x in (past, new)]
        fits = past.rank == 4 and past.dtype == new.dtype and same_shape(*others)
        require(fits, f"cannot write {new} to a cache of {past}")
        return new.with_shape((*new.shape[:2], self.length, new.shape[3]))

    def reference(self, past: Array, new: Array, starts: Array) -> Array:
        result = np.pad(past, [(0, 0), (0, 0), (0, int(self.length) - past.shape[2]), (0, 0)])
        result = np.where(np.arange(result.shape[2])[:, None] < starts, result, np.zeros((), past.dtype))
        return Scatter((2,)).reference(result, new, starts + np.arange(new.shape[2])[:, None])

    def decompose(self, past: Value, new: Value, starts: Value) -> Value:
        return inserted(past, new, starts, self.length)

    def in_place(self, past: Value, new: Value, starts: Value) -> Value:
        """The past stays behind the new rows, where nothing reads it."""
        pads = (0, 0), (0, 0), (0, self.length - past.shape[2]), (0, 0)
        cache = past if pads[2] == (0, 0) else Pad.of(past, constant(0, past.dtype), pads=pads)
        return Scatter.of(cache, new, starts + positions((new.shape[2], 1), 0), axes=(2,))


@dataclass(frozen=True)
class UpdateSlice(Op):
    """`x` with `update` written from the int64 `starts` on. A start moves until that fits."""

    def infer(self, x: TensorType, update: TensorType, starts: TensorType) -> TensorType:
        require(x.dtype == update.dtype, f"cannot write {update} into {x}")
        return x

    def reference(self, x: Array, update: Array, starts: Array) -> Array:
        result, firsts = x.copy(), np.clip(starts, 0, np.subtract(x.shape, update.shape, dtype=np.int64))
        result[tuple(map(slice, firsts, firsts + np.array(update.shape, np.int64)))] = update
        return result

    def decompose(self, x: Value, update: Value, starts: Value) -> Value:
        inside = full((), True, np.bool_)
        for axis, start in _partial_axes(x, update, starts).items():
            part, offsets = update.shape[axis], Iota.of(length=x.shape[axis]) - start
            update = update if part == 1 else Gather.of(update, clip(offsets, 0, part - 1), axis=axis)
            inside = inside & reshape(
                (offsets >= 0) & (offsets < part), (x.shape[axis], *[1] * (x.rank - axis - 1))
            )
        return where(inside, update, x)

    def in_place(self, x: Value, update: Value, starts: Value) -> Value:
        places = {
            axis: reshape(
                Iota.of(length=update.shape[axis]) + start,
                [n if i == axis else 1 for i, n in enumerate(update.shape)],
            )
            for axis, start in _partial_axes(x, update, starts).items()
        }
        return Scatter.of(x, update, *places.values(), axes=tuple(places)) if places else update


def inserted(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    """Return what `WriteCache` does, without the new rows that would lie beyond `length`."""
    old, places = past.shape[2] if past else 0, positions((length, 1), 0)
    chosen = where(places < starts, places, places - starts + old)
    return rows_at(
        with_zero_row(concat([past, new], 2) if past else new), clip(chosen, 0, old + new.shape[2])
    )


def with_zero_row(x: Value) -> Value:
    return pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)])


def rows_at(x: Value, places: Value) -> Value:
    """Return the positions of each head that `places`, of [batch, 1, count, 1], names."""
    return gather_nd(x, broadcast(places, (*x.shape[:2], *places.shape[2:])), 2)


def _partial_axes(x: Value, update: Value, starts: Value) -> dict[int, Value]:
    """Return the start on each axis that `update` does not span."""
    return {
        axis: clip(narrow(starts, 0, axis, 1), 0, size - part)
        for axis, (part, size) in enumerate(zip(update.shape, x.shape, strict=True))
        if part != size
    }
