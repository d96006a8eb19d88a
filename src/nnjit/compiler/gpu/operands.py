"""A matmul's or a convolution's inputs as two matrices, in the types and layouts that tiles load best."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nnjit.compiler.gpu.bulk import can_load_in_bulk
from nnjit.compiler.gpu.scalars import summed_as
from nnjit.compiler.gpu.tensors import constant_of, widest_access
from nnjit.compiler.gpu.tiles import Matrix
from nnjit.compiler.gpu.tiling import Problem
from nnjit.compiler.graph import Array, Dim, DType, Node, Shape, Value, dims, product
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES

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
        is_mapped = all(
            can_load_in_bulk(x) and x.view.dtype.itemsize == self.dtype.itemsize for x in (left, right)
        )
        facts = isinstance(left.depth, int), is_mapped, bool(left.window)
        return Problem(self.dtype, batches, rows, columns, depth, pieces, *facts)


def of_convolution(lowering: GpuLowering, op: Conv, x: Value, w: Value) -> Operands:
    """Each group is an item of the batch."""

    def by_group(view: View) -> View:
        return _split_last(view, op.groups).transpose([view.rank - 1, *range(view.rank - 1), view.rank])

    dtype, source = _left(lowering, by_group(lowering.view(x)), w)
    rank = len(op.window.kernel)
    weights = by_group(lowering.view(w)).transpose([0, rank + 2, *range(1, rank + 2)])
    window = None if op.window == Window.of([1] * rank) else op.window
    right = _right(lowering, w, weights, rank + 1, source.shape[-1], dtype)
    return Operands(Matrix(source, 1, window, op.fill), Matrix(right, 1), dtype, by_group)


def of_product(lowering: GpuLowering, x: Value, w: Value, shape: Shape) -> Operands:
    """Where one right operand serves the whole batch, the batch only adds rows."""
    batch = () if all(size == 1 for size in w.shape[:-2]) else shape[:-2]
    dtype, source = _left(lowering, lowering.view(x), w)
    weights = lowering.view(w).transpose([*(range(w.rank - 2) if batch else ()), w.rank - 1, w.rank - 2])
    right = _right(lowering, w, weights, 1, source.shape[-1], dtype)
    left = Matrix(source.broadcast((*shape[:-1], source.shape[-1])), len(batch))
    return Operands(
        left, Matrix(right.broadcast((*batch, *right.shape[-2:])), len(batch)), dtype, lambda x: x
    )


def shift_into_int8(lowering: GpuLowering, node: Node) -> Array | None:
    """Return what to take from each column of an 8-bit layer's wider weights, for all to fit in int8."""
    x, w = node.inputs[:2]
    is_wider = x.dtype.itemsize == 1 and w.dtype in (np.int16, np.uint8)
    is_shared = w.rank == 2 or isinstance(core_of(node), Conv)
    if not (lowering.device.has_warps and is_wider and is_shared and w.is_constant and w.array.size):
        return None
    columns = w.array.reshape(-1, w.array.shape[-1]).astype(np.int32)
    shift: Array = columns.max(0) - 127
    return shift if (columns.min(0) - shift >= -128).all() else None


def _left(lowering: GpuLowering, view: View, w: Value) -> tuple[DType, View]:
    """The type of the tiles, and the left operand. Tensor cores copy their tiles as they lie in memory."""
    has_bytes = lowering.device.has_warps and view.dtype.itemsize == 1 and w.dtype == np.int8
    channels, dtype = view.shape[-1], view.dtype if has_bytes else lowering.tensor_core_type(view.dtype)
    if not dtype or not isinstance(channels, int) or not channels:
        return summed_as(view.dtype), lowering.in_memory(view)
    if view.is_memory and _is_copied(view, dtype):
        return dtype, view
    padded = 4 if channels <= 4 else dims.round_up(channels, VECTOR_BYTES // dtype.itemsize)
    return dtype, lowering.padded_copy(view, dtype, padded)


def _is_copied(view: View, dtype: DType) -> bool:
    """Whether it can go into a tile of `dtype` by asynchronous copies, which move at least four bytes."""
    return view.dtype == dtype and widest_access(view, -1) * dtype.itemsize >= 4


def _right(lowering: GpuLowering, w: Value, view: View, summed: int, channels: Dim, dtype: DType) -> View:
    """`view` with its last axis grown to `channels`, and its last `summed` axes made one."""
    shape = (*view.shape[:-summed], product(view.shape[-summed:-1]) * channels)
    if view.storage.content is not None and view.is_memory and w.is_constant:
        stored = lowering.narrow if lowering.narrow and w.dtype == np.float32 else w.dtype
        return _packed(view, int(channels), [int(size) for size in shape], stored)
    tiled = w.dtype if dtype.itemsize == 1 else dtype
    if dtype.itemsize <= 2 and (view.shape[-1] != channels or not _is_copied(view, tiled)):
        view = lowering.padded_copy(view, tiled, channels)
    flat = lowering.in_memory(view).reshape(shape)
    flat = flat or lowering.padded_copy(view, view.dtype, channels).reshape(shape)
    assert flat
    return flat


def _packed(view: View, channels: int, shape: Sequence[int], dtype: DType) -> View:
    """A constant's rows, each padded with zeros."""
    weights = constant_of(view)
    packed = np.zeros((*shape[:-1], math.ceil(shape[-1] / _PACKED_MULTIPLE) * _PACKED_MULTIPLE), dtype)
    inside = packed[..., : shape[-1]].reshape(*weights.shape[:-1], channels)
    with np.errstate(over="ignore"):
        inside[..., : weights.shape[-1]] = weights
    return View.of_array(packed)


def _split_last(view: View, groups: int) -> View:
    """Splitting an axis never needs a copy."""
    size, stride = view.shape[-1] // groups, view.strides[-1]
    lookups = tuple(replace(x, indices=_split_last(x.indices, groups)) for x in view.lookups)
    shape, strides = (*view.shape[:-1], groups, size), (*view.strides[:-1], stride * size, stride)
    return replace(view, shape=shape, strides=strides, lookups=lookups)
