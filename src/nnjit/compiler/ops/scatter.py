"""Reading and writing at coordinates. Negative ones count from the end.

Both operators walk a shape. On their `axes` an element's coordinate comes from a tensor of indices, which
broadcasts to that shape, and on the other axes it is the element's own position.
"""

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
    equal,
    is_float,
    normalize_axis,
    product,
    same_shape,
)
from nnjit.compiler.ops.elementwise import apply, cast, widened
from nnjit.compiler.ops.indexing import Gather, checked_indices
from nnjit.compiler.ops.movement import Iota, concat, full, reshape, select
from nnjit.errors import require

Combination = Literal["none", "add", "mul", "max", "min", "mean"]

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class GatherElements(Op):
    """The elements of `x` at the coordinates."""

    axes: tuple[int, ...]
    shape: Shape

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        _check_coordinates(x, self.axes, indices, self.shape)
        return x.with_shape(self.shape)

    def reference(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_coordinates(x, self.axes, indices, self.shape)], x.dtype)

    def fold_sizes(self, *contents: Array) -> Array:
        return self.reference(*contents)


@dataclass(frozen=True)
class Scatter(Op):
    """`x` with `updates` written to, or combined with, the elements at the coordinates, in order."""

    axes: tuple[int, ...]
    combination: Combination = "none"
    """Any but the mean."""

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        require(x.dtype == updates.dtype, f"cannot scatter {updates.dtype.name} into {x.dtype.name}")
        require(x.dtype.kind != "O" or self.combination == "none", f"cannot {self.combination} strings")
        _check_coordinates(x, self.axes, indices, updates.shape)
        return x

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        result, coordinates = x.flatten(), _coordinates(x, self.axes, indices, updates.shape)
        places = np.ravel_multi_index(coordinates, x.shape).ravel() if updates.size else np.arange(0)
        if self.combination == "none":
            result[places] = updates.ravel()
        else:
            _UFUNCS[self.combination].at(result, places, updates.ravel())
        return result.reshape(x.shape)

    def is_gather(self, x: Value, updates: Value, *indices: Value) -> bool:
        """Whether the source of each element is known at load, so that it decomposes."""
        is_fixed = x.type.is_static and updates.type.is_static and all(i.is_constant for i in indices)
        return is_fixed and self.combination == "none"

    def decompose(self, x: Value, updates: Value, *indices: Value) -> Value | None:
        if not self.is_gather(x, updates, *indices):
            return None
        old, new = (reshape(Iota.of(length=y.size), y.shape) for y in (x, updates))
        (sources,) = self.apply(old, new + x.size, *indices)
        return Gather.of(concat([reshape(y, [y.size]) for y in (x, updates)], 0), sources, axis=0)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take_along_axis`, but on the other axes `indices` may be shorter than `x`."""
    return GatherElements.of(x, indices, axes=(normalize_axis(axis, x.rank),), shape=indices.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, combination: Combination = "none"
) -> Value:
    """The converse of `gather_elements`."""
    require(same_shape(updates.shape, indices.shape), f"cannot scatter {updates.type} at {indices.type}")
    return _scatter(x, updates, [indices], (normalize_axis(axis, x.rank),), combination)


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """Return the slices of `x` at the coordinates on the last axis of `indices`."""
    if not batch_axes and indices.shape[-1:] == (1,):
        return Gather.of(x, select(indices, -1, 0), axis=0)
    x, coordinates, axes, shape = _slices_at(x, indices, batch_axes)
    slices = GatherElements.of(x, *coordinates, axes=axes, shape=shape)
    return reshape(slices, (*indices.shape[:-1], *x.shape[axes[-1] + 1 :]))


def scatter_nd(x: Value, indices: Value, updates: Value, combination: Combination = "none") -> Value:
    """The converse of `gather_nd`."""
    operand, coordinates, axes, shape = _slices_at(x, indices, 0)
    fits = same_shape(updates.shape, (*indices.shape[:-1], *shape[len(axes) :]))
    require(
        fits, f"cannot scatter {updates.type} into slices of {list(shape[len(axes) :])} at {indices.type}"
    )
    return reshape(_scatter(operand, reshape(updates, shape), coordinates, axes, combination), x.shape)


def scatter(x: Value, indices: Value, updates: Value, combination: Combination = "none") -> Value:
    """Return `x` with `updates[i]` written to, or combined with, `x[indices[i]]`."""
    return scatter_nd(x, reshape(indices, (*indices.shape, 1)), updates, combination)


def _scatter(
    x: Value, updates: Value, indices: Sequence[Value], axes: tuple[int, ...], combination: Combination
) -> Value:
    """Narrow floats are combined in float32. A mean includes the operand's element, and rounds down."""
    if combination == "none" or x.dtype != updates.dtype:
        return Scatter.of(x, updates, *indices, axes=axes)
    op = Scatter(axes, "add" if combination == "mean" else combination)
    (result,) = op.apply(widened(x), widened(updates), *indices)
    if combination == "mean":
        (counts,) = op.apply(*(full(y.shape, 1, result.dtype) for y in (x, updates)), *indices)
        result = (result if is_float(x.dtype) else result - apply("mod", result, counts)) / counts
    return cast(result, x.dtype)


def _slices_at(x: Value, indices: Value, batch: int) -> tuple[Value, list[Value], tuple[int, ...], Shape]:
    """Return the operand, indices, axes and shape that address whole slices.

    The slices are listed along the first of the axes.
    """
    require(0 <= batch < indices.rank, f"cannot take coordinates from {indices.type}")
    depth, leading = int(indices.shape[-1]), indices.shape[:-1]
    fits = batch + depth <= x.rank and same_shape(x.shape[:batch], leading[:batch])
    require(fits, f"coordinates {indices.type} do not fit {x.type}")
    if not depth:
        x, indices = reshape(x, (*x.shape[:batch], 1, *x.shape[batch:])), full((*leading, 1), 0, np.int64)
        return _slices_at(x, indices, batch)
    listed = (*leading[:batch], product(leading[batch:]), *[1] * (depth - 1))
    rest = x.shape[batch + depth :]
    coordinates = [reshape(select(indices, -1, i), (*listed, *[1] * len(rest))) for i in range(depth)]
    return x, coordinates, tuple(range(batch, batch + depth)), (*listed, *rest)


def _check_coordinates(
    x: TensorType, axes: Sequence[int], indices: Sequence[TensorType], shape: Shape
) -> None:
    for given in indices:
        require(given.dtype.kind in "iu", f"indices must be integers, got {given}")
        fits = given.rank == x.rank == len(shape) and len(axes) == len(indices)
        fits = fits and all(n == 1 or equal(n, size) for n, size in zip(given.shape, shape, strict=True))
        fits = fits and all(axis in axes or size <= x.shape[axis] for axis, size in enumerate(shape))
        require(fits, f"indices {given} do not fit {x}")


def _coordinates(x: Array, axes: Sequence[int], indices: Sequence[Array], shape: Shape) -> tuple[Array, ...]:
    coordinates = list(np.indices([int(size) for size in shape], sparse=True))
    for axis, given in zip(axes, indices, strict=True):
        coordinates[axis] = checked_indices(given, x.shape[axis])
    return tuple(coordinates)
