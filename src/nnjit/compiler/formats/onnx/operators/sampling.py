"""Operators that read an image between its pixels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus, scalars, sizes
from nnjit.compiler.formats.onnx.operators.ratios import read_ratios
from nnjit.compiler.formats.onnx.operators.windows import channels_first, channels_last, window_over
from nnjit.compiler.formats.onnx.registry import Floats, Ints, onnx_op
from nnjit.compiler.graph import (
    Dim,
    Value,
    constant,
    dims,
    equal,
    is_float,
    normalize_axis,
    product,
    read_sizes,
)
from nnjit.compiler.ops.elementwise import apply, as_value, cast, where, widened
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.lengths import read_length
from nnjit.compiler.ops.movement import move_axis, reshape, select, split, transpose
from nnjit.compiler.ops.regions import RoiAlign, RoiPool
from nnjit.compiler.ops.resize import Coordinates, Extent, Mode, Rounding, Sampling, resize
from nnjit.compiler.ops.sampling import Padding, Sample
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.errors import require

_FINEST_SCALE = 10_000
_FLOAT_BITS = 24


@onnx_op("Resize", since=11)
def resize_axes(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in chosen]
    if shape and shape.size:
        extents = _fitted(old, sizes(shape), keep_aspect_ratio_policy)
    else:
        require(scales, "needs either scales or sizes")
        extents = _scaled(old, scales) if scales else []
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi and roi.size:
        extents = [
            replace(e, region=region) for e, region in zip(extents, _regions(roi, len(old)), strict=True)
        ]
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
        truncates=not antialias,
    )
    return resize(x, dict(zip(chosen, extents, strict=True)), sampling)


@onnx_op("Resize", "Upsample")
def upsample(
    x: Value,
    given: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    scales: Floats = (),
) -> Value:
    extents = dict(enumerate(_scaled(x.shape, given or constant(scales, np.float32))))
    if mode != "nearest":
        return resize(x, extents, Sampling("linear", "asymmetric", truncates=True))
    for axis, extent in reversed(extents.items()):
        if isinstance(extent.scale, Value):
            shrinks = equal(read_sizes(extent.scale < 1)[0], 1)
        else:
            shrinks = extent.scale < 1 if extent.scale else extent.size < x.shape[axis]
        x = resize(x, {axis: extent}, Sampling("nearest", "asymmetric", "ceil" if shrinks else "floor"))
    return x


def _regions(roi: Value, count: int) -> list[tuple[Value, Value] | None]:
    """Return each axis's start and end, or `None` where it is known to be whole."""
    require(equal(roi.size, 2 * count), f"needs a region of {2 * count} numbers, got {roi}")
    edges = scalars(roi)
    pairs = zip(edges[:count], edges[count:], strict=True)
    return [None if _equals(start, 0) and _equals(end, 1) else (start, end) for start, end in pairs]


def _equals(x: Value, number: float) -> bool:
    return x.is_constant and bool(x.array == number)


def _scaled(old: Sequence[Dim], scales: Value) -> list[Extent]:
    require(equal(scales.size, len(old)), f"needs {len(old)} scales, got {scales}")
    if not scales.is_constant:
        return _scaled_at_run_time(old, scales)
    factors = [float(scale) for scale in scales.array.flat]
    require(all(0 < factor < math.inf for factor in factors), f"scales must be positive, got {factors}")
    new = list(map(_scaled_size, old, factors))
    if all(1 <= factor < 2 for factor in factors) and all(a <= b for a, b in zip(new, old, strict=True)):
        return list(map(Extent, old))  # ONNX Runtime and PyTorch copy a tensor whose shape stays.
    return list(map(Extent, new, map(_fraction, factors)))


def _scaled_at_run_time(old: Sequence[Dim], scales: Value) -> list[Extent]:
    ratios = read_ratios(scales)
    if ratios is not None and all(r.denominator in (1, n) for r, n in zip(ratios.flat, old, strict=True)):
        return [Extent(n * r.numerator // r.denominator) for r, n in zip(ratios.flat, old, strict=True)]
    factors = [cast(scale, np.float32) for scale in scalars(scales)]
    new = [apply("floor", factor * size) for factor, size in zip(factors, old, strict=True)]
    stays = functools.reduce(operator.and_, map(functools.partial(apply, "eq"), new, old))
    extents = []
    for size, factor, length in zip(old, factors, new, strict=True):
        if _equals(factor, 1):
            extents.append(Extent(size))
            continue
        found = read_length(where((factor > 0) & (factor < math.inf), length, -1))
        require(found >= 0, "scales must be positive")
        extents.append(Extent(found, where(stays, 1, factor)))
    return extents


def _scaled_size(size: Dim, scale: float) -> Dim:
    """Return the floor of the product as float32 rounds it, so that 10 * 0.7 is 7 but 100 * 0.53 is 52."""
    numerator, denominator = scale.as_integer_ratio()
    exact = size * numerator
    if denominator <= _FINEST_SCALE:
        return exact // denominator
    # Rounding adds at most half the last place, which lies between these. It rarely matters where.
    low, high = ((exact + exact // (1 << bits)) // denominator for bits in (_FLOAT_BITS + 1, _FLOAT_BITS))
    if low >= high:
        return low
    half = 1
    while exact >= half << (_FLOAT_BITS + 1):
        half *= 2
    return (exact + half) // denominator


def _fraction(scale: float) -> Fraction:
    """Return the simple fraction that a float32 stands for, if any: a tie then falls as its author meant."""
    simple = Fraction(scale).limit_denominator(_FINEST_SCALE)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _fitted(old: Sequence[Dim], new: Sequence[Dim], policy: str) -> list[Extent]:
    require(len(new) == len(old), f"needs {len(old)} sizes, got {list(new)}")
    if policy == "stretch":
        return [Extent(size) for size in new]
    if dims.symbols_in([*old, *new]):
        ratios = [as_value(a, np.float32) / b for a, b in zip(new, old, strict=True)]
        scale = functools.reduce(functools.partial(apply, "min" if policy == "not_larger" else "max"), ratios)
        return [Extent(read_length(scale * size + 0.5), scale) for size in old]
    factors = [Fraction(int(a), int(b)) for a, b in zip(new, old, strict=True)]
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [Extent(math.floor(factor * int(size) + Fraction(1, 2)), factor) for size in old]


@onnx_op("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    fits = 2 < x.rank == grid.rank <= 5 and equal(grid.shape[-1], x.rank - 2)
    require(fits and equal(grid.shape[0], x.shape[0]), f"the grid {grid.type} does not fit {x.type}")
    image = widened(x) if is_float(x.dtype) else cast(x, np.float32)
    points, places = reshape(grid, (x.shape[0], product(grid.shape[1:-1]), x.rank - 2)), []
    for axis, size in enumerate(x.shape[2:]):
        unit = cast(select(points, -1, x.rank - 3 - axis), image.dtype) + 1
        places.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    kind: Mode = "nearest" if mode == "nearest" else "linear" if mode.endswith("linear") else "cubic"
    op = Sample(kind, padding_mode, bool(align_corners))
    (y,) = op.apply(channels_last(image), constant(1, image.dtype), *places)
    return cast(channels_first(reshape(y, (*grid.shape[:-1], x.shape[1]))), x.dtype)


@onnx_op("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x.shape[2:], w.shape[2:], strides, dilations, pads)
    require(x.rank <= 5 and group > 0 and offset_group > 0, f"cannot convolve {x.type} in {group} groups")
    (batch, channels, *extent), space = x.shape, window.output_space(channels_last(x).type)
    rank, taps, image = len(space), math.prod(window.kernel), widened(x)
    shape = (batch * offset_group, *window.kernel, *space)

    def by_pixel(values: Value) -> Value:
        by_tap = reshape(cast(values, image.dtype), (batch, offset_group, taps, product(space)))
        return reshape(transpose(by_tap, (0, 1, 3, 2)), (batch, offset_group, product(space) * taps))

    shifts = split(reshape(cast(offsets, image.dtype), (shape[0] * taps, rank, *space)), 1, [1] * rank)
    places = []
    for axis, shift in enumerate(shifts):
        start = positions(shape, 1 + rank + axis) * window.strides[axis] - window.pads[axis][0]
        regular = cast(start + positions(shape, 1 + axis) * window.dilations[axis], image.dtype)
        places.append(by_pixel(regular + reshape(shift, shape)))
    maps = reshape(channels_last(image), (batch, *extent, offset_group, channels // offset_group))
    gains = by_pixel(mask) if mask else constant(1, image.dtype)
    # Each pixel's taps side by side make it a pointwise convolution.
    columns = move_axis(Sample.of(move_axis(maps, -2, 1), gains, *places), 1, 2)
    if group > 1:
        columns = move_axis(reshape(columns, (batch, *space, taps, group, channels // group)), -2, -3)
    filters = reshape(move_axis(channels_last(w), 0, -1), (*[1] * rank, taps * w.shape[1], w.shape[0]))
    y = Conv.of(
        reshape(columns, (batch, *space, taps * channels)),
        cast(filters, image.dtype),
        window=Window.of([1] * rank),
        groups=group,
    )
    return channels_first(cast(plus(y, bias), x.dtype))


@onnx_op("RoiAlign", since=16)
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    is_aligned = coordinate_transformation_mode == "half_pixel"
    op = RoiAlign((output_height, output_width), spatial_scale, sampling_ratio, is_aligned, mode == "max")
    return channels_first(*op.apply(channels_last(x), regions, images))


@onnx_op("RoiAlign")
def unaligned_roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Before opset 16, boxes are not moved by half a pixel."""
    op = RoiAlign((output_height, output_width), spatial_scale, sampling_ratio, False, mode == "max")
    return channels_first(*op.apply(channels_last(x), regions, images))


@onnx_op("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require(len(pooled_shape) == 2, f"pooled_shape must be a height and a width, got {list(pooled_shape)}")
    return channels_first(RoiPool.of(channels_last(x), regions, bins=pooled_shape, scale=spatial_scale))
