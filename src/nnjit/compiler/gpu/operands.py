"""A matmul's or a convolution's inputs as two matrices, in the types and layouts that tiles load best."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nnjit.compiler.gpu.scalars import is_narrow, summed_as
from nnjit.compiler.gpu.tensors import MOST_LANES, widest_access
from nnjit.compiler.gpu.tiles import Matrix
from nnjit.compiler.gpu.tiling import Problem
from nnjit.compiler.graph import Dim, DType, Shape, Value, dims, product
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.compiler.views import View

if TYPE_CHECKING:
    from nnjit.compiler.gpu.lowering import GpuLowering

_PACKED_MULTIPLE = 32
"""Rows of weights then begin where the memory's sectors do."""


@dataclass(frozen=True)
class Operands:
    left: Matrix
    right: Matrix
    dtype: DType
    """Of the tiles."""
    arrange: Callable[[View], View]
    """Turns a view with the result's shape into [*batch, *rows, columns]."""

    @property
    def problem(self) -> Problem:
        left, right = self.left, self.right
        sizes = product(left.view.shape[: left.batch_rank]), left.rows, right.rows, left.depth
        batches, rows, columns, depth = map(dims.example, sizes)
        pieces = left.piece(self.dtype), right.piece(self.dtype)
        return Problem(self.dtype, batches, rows, columns, depth, pieces, isinstance(left.depth, int))


def of_convolution(lowering: GpuLowering, op: Conv, x: Value, w: Value) -> Operands:
    """Each group is an item of the batch."""

    def by_group(view: View) -> View:
        return _split_last(view, op.groups).transpose([view.rank - 1, *range(view.rank - 1), view.rank])

    dtype, source = _left(lowering, by_group(lowering.view(x)))
    rank = len(op.window.kernel)
    weights = by_group(lowering.view(w)).transpose([0, rank + 2, *range(1, rank + 2)])
    window = None if op.window == Window.of([1] * rank) else op.window
    right = _right(lowering, w, weights, rank + 1, source.shape[-1], dtype)
    return Operands(Matrix(source, 1, window, op.fill), Matrix(right, 1), dtype, by_group)


def of_product(lowering: GpuLowering, x: Value, w: Value, shape: Shape) -> Operands:
    """Where one right operand serves the whole batch, the batch only adds rows."""
    batch = () if all(size == 1 for size in w.shape[:-2]) else shape[:-2]
    dtype, source = _left(lowering, lowering.view(x))
    weights = lowering.view(w).transpose([*(range(w.rank - 2) if batch else ()), w.rank - 1, w.rank - 2])
    right = _right(lowering, w, weights, 1, source.shape[-1], dtype)
    left = Matrix(source.broadcast((*shape[:-1], source.shape[-1])), len(batch))
    return Operands(
        left, Matrix(right.broadcast((*batch, *right.shape[-2:])), len(batch)), dtype, lambda x: x
    )


def _left(lowering: GpuLowering, view: View) -> tuple[DType, View]:
    """The type of the tiles, and the left operand. Tensor cores copy their tiles as they lie in memory."""
    channels, narrow = view.shape[-1], lowering.tensor_core_type(view.dtype)
    if not narrow or not isinstance(channels, int) or not channels:
        return summed_as(view.dtype), lowering.in_memory(view)
    if view.is_memory and view.dtype == narrow and widest_access(view, -1) > 1:
        return narrow, view
    return narrow, lowering.padded_copy(
        view, narrow, 4 if channels <= 4 else dims.round_up(channels, MOST_LANES)
    )


def _right(lowering: GpuLowering, w: Value, view: View, summed: int, channels: Dim, dtype: DType) -> View:
    """`view` with its last axis grown to `channels`, and its last `summed` axes made one."""
    shape = (*view.shape[:-summed], product(view.shape[-summed:-1]) * channels)
    if view.storage.content is not None and view.is_memory and w.is_constant:
        stored = lowering.narrow if lowering.narrow and w.dtype == np.float32 else w.dtype
        return _packed(view, int(channels), [int(size) for size in shape], stored)
    if is_narrow(dtype) and (
        view.dtype != dtype or view.shape[-1] != channels or widest_access(view, -1) == 1
    ):
        view = lowering.padded_copy(view, dtype, channels)
    flat = lowering.in_memory(view).reshape(shape)
    flat = flat or lowering.padded_copy(view, view.dtype, channels).reshape(shape)
    assert flat
    return flat


def _packed(view: View, channels: int, shape: Sequence[int], dtype: DType) -> View:
    """A constant's rows, each padded with zeros."""
    content = view.storage.content
    assert content is not None
    strides = [int(stride) * content.itemsize for stride in view.strides]
    weights = np.lib.stride_tricks.as_strided(
        content.view(f"u{content.itemsize}"), [*map(int, view.shape)], strides
    )
    packed = np.zeros((*shape[:-1], math.ceil(shape[-1] / _PACKED_MULTIPLE) * _PACKED_MULTIPLE), dtype)
    inside = packed[..., : shape[-1]].reshape(*weights.shape[:-1], channels)
    with np.errstate(over="ignore"):
        inside[..., : weights.shape[-1]] = weights.view(content.dtype)
    return View.of_array(packed)


def _split_last(view: View, groups: int) -> View:
    """Splitting an axis never needs a copy."""
    size, stride = view.shape[-1] // groups, view.strides[-1]
    lookups = tuple(replace(x, indices=_split_last(x.indices, groups)) for x in view.lookups)
    shape, strides = (*view.shape[:-1], groups, size), (*view.strides[:-1], stride * size, stride)
    return replace(view, shape=shape, strides=strides, lookups=lookups)
