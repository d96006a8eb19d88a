"""Reading an image between its pixels."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import sizes
from nnjit.compiler.formats.onnx.operators.sampling import grid_sample
from nnjit.compiler.formats.onnx.operators.windows import channels_first, channels_last
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Dim, Value, same_shape
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, reshape, split, unsqueeze
from nnjit.errors import require


@onnx_op("GridSample", domain=MICROSOFT)
def sample_on_grid(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@onnx_op("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Value,
    boxes: Value,
    images: Value,
    crop_size: Value,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Value:
    """A box is its top, left, bottom and right, from 0 at an image's first pixel to 1 at its last."""
    crop = sizes(crop_size)
    fits = x.rank == 4 and same_shape(boxes.shape, (images.size, 4)) and len(crop) == 2 and min(crop) > 0
    require(fits, f"cannot crop {boxes.type} from {x.type} to {list(crop)}")
    (batch, channels, height, width), (top, left, bottom, right) = x.shape, split(boxes, 1, [1] * 4)
    rows = unsqueeze(_spaced(top, bottom, height, crop[0]), 2)
    columns = unsqueeze(_spaced(left, right, width, crop[1]), 1)
    is_inside = (rows >= 0) & (rows <= height - 1) & (columns >= 0) & (columns <= width - 1)
    pixels = reshape(channels_last(x), (batch * height * width, channels))
    first_rows = reshape(gather(Iota.of(length=batch), images, 0), (images.size, 1, 1)) * height

    def pixel(row: Value, column: Value) -> Value:
        flat = (first_rows + cast(row, np.int64)) * width + cast(column, np.int64)
        return gather(pixels, where(is_inside, flat, 0), 0)

    def between(low: Value, high: Value, place: Value) -> Value:
        return low + (high - low) * unsqueeze(place - apply("floor", place), -1)

    if mode == "nearest":
        y = pixel(apply("floor", rows + 0.5), apply("floor", columns + 0.5))
    else:
        upper, lower = (
            between(pixel(row, apply("floor", columns)), pixel(row, apply("ceil", columns)), columns)
            for row in (apply("floor", rows), apply("ceil", rows))
        )
        y = between(upper, lower, rows)
    return channels_first(where(unsqueeze(is_inside, -1), y, extrapolation_value))


def _spaced(start: Value, end: Value, size: Dim, count: Dim) -> Value:
    """Return `count` evenly spaced coordinates for each box. The last is exact, so that an edge is inside."""
    if count < 2:
        return (start + end) * 0.5 * (size - 1)
    index = Iota.of(length=count)
    places = start * (size - 1) + cast(index, start.dtype) * ((end - start) * (size - 1) / (count - 1))
    return where(index < count - 1, places, end * (size - 1))
