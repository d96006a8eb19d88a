"""Reading and writing at coordinates. Each form becomes a `Gather` or a `Scatter` on one flat axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Op,
    Shape,
    TensorType,
    Value,
    is_float,
    normalize_axis,
    product,
    same_shape,
)
from nnjit.compiler.ops.functions import widen
from nnjit.compiler.ops.indexing import Gather, checked_indices, positions
from nnjit.compiler.ops.movement import Broadcast, Iota, broadcast, concat, full, move_axis, reshape, select
from nnjit.errors import require

Combination = Literal["none", "add", "mul", "max", "min", "mean"]

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Scatter(Op):
    """`x` with `updates[i]` written to, or combined with, row `indices[i]`, in order."""

    combination: Combination = "none"

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require(indices.dtype.kind in "iu" and indices.rank == 1, f"cannot scatter at {indices}")
        fits = x.rank and x.dtype == updates.dtype and same_shape(updates.shape, indices.shape + x.shape[1:])
        require(fits, f"cannot scatter {updates} into {x} at {indices}")
        require(x.dtype.kind != "O" or self.combination == "none", f"cannot {self.combination} strings")
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        rows, result = checked_indices(indices, len(x)), x.copy()
        if self.combination == "none":
            result[rows] = updates
            return result
        result = widen(result)
        _UFUNCS.get(self.combination, np.add).at(result, rows, widen(updates))
        if self.combination != "mean":
            return result
        counts = (np.bincount(rows, minlength=len(x)) + 1).reshape(-1, *[1] * (x.ndim - 1))
        return np.asarray(result / counts if is_float(x.dtype) else result // counts)


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The slices of `x` at the coordinates on the last axis of `indices`."""
    return Gather.of(*_rows_at(x, indices, batch_axes), axis=0)


def scatter_nd(x: Value, indices: Value, updates: Value, combination: Combination = "none") -> Value:
    rows, chosen = _rows_at(x, indices, 0)
    return reshape(scatter(rows, chosen, updates, combination), x.shape)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take_along_axis`, but on the other axes `indices` may be shorter than `x`."""
    return Gather.of(reshape(x, [x.size]), _elements_at(x, indices, axis), axis=0)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, combination: Combination = "none"
) -> Value:
    axis = normalize_axis(axis, x.rank)
    if rows := _whole_slices(x, indices, axis):
        return move_axis(
            scatter(move_axis(x, axis, 0), rows, move_axis(updates, axis, 0), combination), 0, axis
        )
    flat = scatter(reshape(x, [x.size]), _elements_at(x, indices, axis), updates, combination)
    return reshape(flat, x.shape)


def scatter(x: Value, indices: Value, updates: Value, combination: Combination = "none") -> Value:
    """`Scatter` for indices of any rank."""
    fits = same_shape(updates.shape, (*indices.shape, *x.shape[1:]))
    require(fits, f"cannot scatter {updates.type} into slices of {list(x.shape[1:])} at {indices.type}")
    rows, indices = reshape(updates, (indices.size, *x.shape[1:])), reshape(indices, [indices.size])
    size = x.shape[0]
    if combination == "none" and (indices.is_constant or x.rank > 1):
        # Only the rows' numbers need scattering. A `Gather`, which has native code, then moves the data.
        sources = Scatter.of(Iota.of(length=size), indices, Iota.of(length=indices.size) + size)
        return Gather.of(concat([x, rows], 0), sources, axis=0)
    return Scatter.of(x, indices, rows, combination=combination)


def _rows_at(x: Value, indices: Value, batch_axes: int) -> tuple[Value, Value]:
    """`x` with its addressed axes joined into one, and the indices on that axis."""
    require(0 <= batch_axes < indices.rank, f"cannot take coordinates from {indices.type}")
    depth, shape = int(indices.shape[-1]), indices.shape[:-1]
    end = batch_axes + depth
    fits = end <= x.rank and same_shape(x.shape[:batch_axes], shape[:batch_axes])
    require(fits, f"coordinates {indices.type} do not fit {x.type}")
    given = [select(indices, -1, i) for i in range(depth)]
    flat = _flat_indices(x.shape[:end], [*[None] * batch_axes, *given], shape)
    return reshape(x, (product(x.shape[:end]), *x.shape[end:])), flat


def _whole_slices(x: Value, indices: Value, axis: int) -> Value | None:
    """The vector behind `indices`, if they only repeat it over all of each other axis of `x`."""
    if not (indices.producer and isinstance(indices.op, Broadcast) and indices.rank == x.rank):
        return None
    (source,), count = indices.producer.inputs, indices.shape[axis]
    is_vector = source.rank == x.rank and source.shape[axis] == source.size == count
    is_whole = is_vector and same_shape(indices.shape, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return reshape(source, [count]) if is_whole else None


def _elements_at(x: Value, indices: Value, axis: int) -> Value:
    axis = normalize_axis(axis, x.rank)
    others = [i for i in range(x.rank) if i != axis]
    fits = indices.rank == x.rank and all(indices.shape[i] <= x.shape[i] for i in others)
    require(fits, f"indices {indices.type} do not fit {x.type}")
    return _flat_indices(x.shape, [indices if i == axis else None for i in range(x.rank)], indices.shape)


def _flat_indices(space: Shape, coordinates: Sequence[Value | None], shape: Shape) -> Value:
    """Row-major indices into `space`. A coordinate that is `None` is the element's own position."""
    if len(coordinates) == 1 and coordinates[0]:
        return coordinates[0]
    total = full((), 0, np.int64)
    for axis, given in enumerate(coordinates):
        # Looking a coordinate up in a range both checks it and resolves a negative one.
        index = Gather.of(Iota.of(length=space[axis]), given, axis=0) if given else positions(shape, axis)
        total = total * space[axis] + index if axis else index
    return broadcast(total, shape)
