"""Operators that address, select or sort elements."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import along, scalar, size
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Value, constant, dims, equal, normalize_axis, product
from nnjit.compiler.ops import indexing, scatter, selection
from nnjit.compiler.ops.detection import list_boxes
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.lengths import read_length
from nnjit.compiler.ops.movement import broadcast, concat, full, move_axis, narrow, reshape, split, unsqueeze
from nnjit.compiler.ops.scatter import Combination
from nnjit.errors import require


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, indices, axis)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return scatter.gather_elements(x, indices, axis)


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return scatter.gather_nd(x, indices, batch_dims)


@onnx_op("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Combination = "none"
) -> Value:
    return scatter.scatter_elements(x, indices, updates, axis, reduction)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Combination = "none") -> Value:
    return scatter.scatter_nd(x, indices, updates, reduction)


@onnx_op("TensorScatter")
def update_cache(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    places = positions(update.shape, axis)
    places = places + along(starts, 0, cache.rank) if starts else places
    places = apply("mod", places, cache.shape[axis]) if mode == "circular" else places
    return scatter.scatter_elements(cache, broadcast(places, update.shape), update, axis)


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, ends = positions(x.shape, time_axis), along(lengths, batch_axis, x.rank)
    sources = where(times < ends, ends - 1 - times, times)
    return scatter.gather_elements(x, broadcast(sources, x.shape), time_axis)


@onnx_op("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonals, first = positions(x.shape, -1) - positions(x.shape, -2), scalar(k) if k else 0
    zero = constant("" if x.dtype.kind == "O" else 0, x.dtype)
    return where(diagonals >= first if upper else diagonals <= first, x, zero)


@onnx_op("OneHot", typed_by=2)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = read_length(scalar(depth))
    axis, chosen = normalize_axis(axis, indices.rank + 1), unsqueeze(cast(indices, np.int64), axis)
    classes = positions((*indices.shape[:axis], count, *indices.shape[axis:]), axis)
    off, on = map(scalar, split(reshape(values, [2]), 0, [1, 1]))
    return where(apply("eq", where(chosen < 0, chosen + count, chosen), classes), on, off)


@onnx_op("TopK")
def top_k(
    x: Value, given: Value | None = None, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    return selection.top_k(x, size(given) if given else k, axis, largest=bool(largest))


@onnx_op("NonZero")
def non_zero(x: Value) -> Value:
    return selection.nonzero(x)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    """Either the condition or the axis may be the longer, and its excess is ignored."""
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))
    count = dims.minimum(condition.size, x.shape[axis])
    kept = selection.flat_nonzero(narrow(reshape(condition, [condition.size]), 0, 0, count))
    return indexing.Gather.of(x, kept, axis=axis)


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    x = reshape(x, [x.size]) if axis is None else x
    slices = move_axis(x, axis or 0, 0)
    rows = reshape(slices, (slices.shape[0], product(slices.shape[1:])))
    first, inverse, counts = selection.unique(rows, is_sorted=bool(sorted))
    return indexing.gather(x, first, axis or 0), first, inverse, counts


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        require(boxes.rank and equal(boxes.shape[-1], 4), f"boxes need four numbers each, got {boxes.type}")
        centre, extent = split(boxes, -1, [2, 2])
        boxes = concat([centre - extent / 2, centre + extent / 2], -1)
    defaults = (full((), 0, np.int64), full((), 0, np.float32), full((), -np.inf, np.float32))
    most, overlap, least = (
        scalar(x) if x and x.size else default
        for x, default in zip((most, overlap, least), defaults, strict=True)
    )
    return list_boxes(boxes, scores, size(clip(cast(most, np.int64), 0, 2**31)), overlap, least)
