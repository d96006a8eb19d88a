"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus, sizes
from nnjit.compiler.formats.onnx.operators.ratios import read_ratios
from nnjit.compiler.formats.onnx.operators.windows import channels_first, channels_last, window_over
from nnjit.compiler.formats.onnx.registry import Floats, Ints, onnx_op
from nnjit.compiler.graph import Dim, Value, constant, equal, is_float, normalize_axis, product, read_constant
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import reshape, select, split, unsqueeze
from nnjit.compiler.ops.products import MatMul
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.resize import Coordinates, Extent, Mode, Rounding, Sampling, filter_weights, resize
from nnjit.errors import require

_Padding = Literal["zeros", "border", "reflection"]

_FINEST_SCALE = 10_000
"""A scale is taken for the simple fraction that its float32 stands for, so that 10 * 0.7 is 7."""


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
        starts, ends = (map(_fraction, row) for row in read_constant(reshape(roi, (2, len(chosen)))))
        extents = [Extent(e.size, e.scale, (a, b)) for e, a, b in zip(extents, starts, ends, strict=True)]
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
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
    for axis, extent in reversed(list(enumerate(_scaled(x.shape, given or constant(scales, np.float32))))):
        rounding: Rounding = "ceil" if extent.scale and extent.scale < 1 else "floor"
        x = resize(
            x, {axis: extent}, Sampling("nearest" if mode == "nearest" else "linear", "asymmetric", rounding)
        )
    return x


def _fraction(number: float) -> Fraction:
    return Fraction(float(number)).limit_denominator(_FINEST_SCALE)


def _scaled(old: Sequence[Dim], scales: Value) -> list[Extent]:
    require(equal(scales.size, len(old)), f"needs {len(old)} scales, got {scales}")
    ratios = None if scales.is_constant else read_ratios(scales)
    if ratios is not None and all(r.denominator in (1, n) for r, n in zip(ratios.flat, old, strict=True)):
        return [Extent(n * r.numerator // r.denominator) for r, n in zip(ratios.flat, old, strict=True)]
    factors = [_fraction(scale) for scale in read_constant(scales).flat]
    require(all(factor > 0 for factor in factors), f"scales must be positive, got {[*map(float, factors)]}")
    return [Extent(n * f.numerator // f.denominator, f) for f, n in zip(factors, old, strict=True)]


def _fitted(old: Sequence[Dim], new: Sequence[Dim], policy: str) -> list[Extent]:
    require(len(new) == len(old), f"needs {len(old)} sizes, got {list(new)}")
    if policy == "stretch":
        return [Extent(size) for size in new]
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
    padding_mode: _Padding = "zeros",
) -> Value:
    fits = 2 < x.rank == grid.rank <= 5 and equal(grid.shape[-1], x.rank - 2)
    require(fits and equal(grid.shape[0], x.shape[0]), f"the grid {grid.type} does not fit {x.type}")
    image = x if is_float(x.dtype) else cast(x, np.float32)
    places = []
    for axis, size in enumerate(x.shape[2:]):
        unit = cast(select(grid, -1, x.rank - 3 - axis), image.dtype) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode.endswith("cubic") or padding_mode == "zeros":
            places.append(place)
        else:
            places.append(_inside(place, size, padding_mode, align_corners))
    kind: Mode = "nearest" if mode == "nearest" else "linear" if mode.endswith("linear") else "cubic"
    return cast(
        channels_first(_sample(channels_last(image), places, kind, padding_mode, align_corners)), x.dtype
    )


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
    rank, taps, images = len(space), math.prod(window.kernel), batch * offset_group
    shape = (images, *window.kernel, *space)
    shifts = split(reshape(offsets, (images * taps, rank, *space)), 1, [1] * rank)
    places = []
    for axis, shift in enumerate(shifts):
        start = positions(shape, 1 + rank + axis) * window.strides[axis] - window.pads[axis][0]
        places.append(
            cast(start + positions(shape, 1 + axis) * window.dilations[axis], x.dtype) + reshape(shift, shape)
        )
    met = _sample(channels_last(reshape(x, (images, channels // offset_group, *extent))), places, "linear")
    met = met * reshape(mask, (*shape, 1)) if mask else met
    depth = channels // group * taps
    columns = reshape(channels_first(met), (batch, group, depth, product(space)))
    y = MatMul.of(reshape(w, (group, w.shape[0] // group, depth)), columns)
    return channels_first(plus(channels_last(reshape(y, (batch, w.shape[0], *space))), bias))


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


def _sample(
    x: Value, places: Sequence[Value], mode: Mode, padding: _Padding = "zeros", align_corners: int = 0
) -> Value:
    """The channels-last images `x` at `places`, which hold one coordinate each: [batch, ..., channels]."""
    rows, images = reshape(x, (product(x.shape[:-1]), x.shape[-1])), positions(places[0].shape, 0)
    axes = [_taps(*pair, mode, padding, align_corners) for pair in zip(places, x.shape[1:-1], strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        flat, weight = images, constant(1, x.dtype)
        for (index, share), size in zip(corner, x.shape[1:-1], strict=True):
            flat, weight = flat * size + index, weight * share
        terms.append(gather(rows, flat, 0) * unsqueeze(weight, -1))
    return sum(terms[1:], terms[0])


def _taps(
    place: Value, size: Dim, mode: Mode, padding: _Padding, align_corners: int
) -> list[tuple[Value, Value]]:
    """The index and the weight of each pixel that a coordinate draws on."""
    base = apply("round" if mode == "nearest" else "floor", place)
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        pixel, weight = base + offset, constant(1, place.dtype)
        if mode != "nearest":
            weight = filter_weights(apply("abs", place - pixel), Sampling(mode))
        if padding == "zeros":
            weight = where((pixel >= 0) & (pixel < size), weight, 0)
        index = cast(_inside(pixel, size, padding, align_corners), np.int64)
        taps.append((clip(index, 0, size - 1), weight))  # The clip is for NaN.
    return taps


def _inside(place: Value, size: Dim, padding: _Padding, align_corners: int) -> Value:
    if padding == "reflection" and size > 1:
        margin, period = (0, 2 * size - 2) if align_corners else (0.5, 2 * size)
        phase = apply("mod", place + margin, period)
        place = apply("min", phase, period - phase) - margin
    return clip(place, 0, size - 1)
