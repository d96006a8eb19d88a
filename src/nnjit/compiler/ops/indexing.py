"""Operators that address elements by indices in another tensor. Negative indices count from the end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Op,
    Shape,
    TensorType,
    Value,
    dims,
    has_known_sizes,
    known_sizes,
    normalize_axis,
)
from nnjit.compiler.ops.movement import Iota, narrow, reshape
from nnjit.errors import InputError, require


def checked_indices(indices: Array, size: int) -> Array:
    """`indices` made non-negative; one out of range is the input's fault."""
    wide = indices.astype(np.int64)
    outside = wide[(wide < -size) | (wide >= size)]
    if outside.size:
        raise InputError(f"index {outside[0]} is out of range for an axis of size {size}")
    return np.where(wide < 0, wide + size, wide)


@dataclass(frozen=True)
class Gather(Op):
    """Replace `axis` by the axes of `indices`, as `numpy.take` does."""

    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype.kind in "iu", f"indices must be integers, got {indices}")
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def reference(self, x: Array, indices: Array) -> Array:
        return np.asarray(np.take(x, checked_indices(indices, x.shape[self.axis]), self.axis), x.dtype)

    def fold_sizes(self, *contents: Array) -> Array:
        return self.reference(*contents)


def gather(x: Value, indices: Value, axis: int) -> Value:
    axis = normalize_axis(axis, x.rank)
    if indices.size == 1 and indices.dtype.kind in "iu" and has_known_sizes(indices):
        index, size = known_sizes(indices).item(), x.shape[axis]
        if (dims.is_data(index) or dims.is_data(size)) and not (
            dims.is_sure(index) and dims.is_sure(size - index - 1)
        ):
            return Gather.of(x, indices, axis=axis)  # Its kernel checks the index.
        require(-size <= index < size, f"index {index} is out of range for axis {axis} of {x.type}")
        item = narrow(x, axis, index + size if index < 0 else index, 1)
        return reshape(item, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return Gather.of(x, indices, axis=axis)


def positions(shape: Shape, axis: int) -> Value:
    """Each element's own index on `axis`, in a shape that broadcasts to `shape`."""
    axis = normalize_axis(axis, len(shape))
    return reshape(Iota.of(length=shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))
