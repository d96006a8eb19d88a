"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus, scalar, sizes
from nnjit.compiler.formats.onnx.operators.ratios import read_ratios
from nnjit.compiler.formats.onnx.operators.windows import channels_first, channels_last, window_over
from nnjit.compiler.formats.onnx.registry import Floats, Ints, onnx_op
from nnjit.compiler.graph import Dim, Value, constant, equal, is_float, normalize_axis, product, read_constant
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import reshape, select, split, unsqueeze
from nnjit.compiler.ops.products import MatMul
from nnjit.compiler.ops.regions import RoiAlign, RoiPool
from nnjit.compiler.ops.resize import Coordinates, Extent, Mode, Rounding, Sampling, filter_weights, resize
from nnjit.errors import require

_Padding = Literal["zeros", "border", "reflection"]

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
        shrinks = extent.scale < 1 if extent.scale else extent.size < x.shape[axis]
        x = resize(x, {axis: extent}, Sampling("nearest", "asymmetric", "ceil" if shrinks else "floor"))
    return x


def _regions(roi: Value, count: int) -> list[tuple[Value, Value] | None]:
    """Return each axis's start and end, or `None` where it is known to be whole."""
    require(equal(roi.size, 2 * count), f"needs a region of {2 * count} numbers, got {roi}")
    edges = reshape(roi, (2, count))
    pairs = [tuple(scalar(edge) for edge in split(select(edges, 1, i), 0, [1, 1])) for i in range(count)]
    return [None if roi.is_constant and a.array == 0 and b.array == 1 else (a, b) for a, b in pairs]


def _scaled(old: Sequence[Dim], scales: Value) -> list[Extent]:
    require(equal(scales.size, len(old)), f"needs {len(old)} scales, got {scales}")
    ratios = None if scales.is_constant else read_ratios(scales)
    if ratios is not None and all(r.denominator in (1, n) for r, n in zip(ratios.flat, old, strict=True)):
        return [Extent(n * r.numerator // r.denominator) for r, n in zip(ratios.flat, old, strict=True)]
    factors = [float(scale) for scale in read_constant(scales).flat]
    require(all(0 < factor < math.inf for factor in factors), f"scales must be positive, got {factors}")
    new = list(map(_scaled_size, old, factors))
    if all(1 <= factor < 2 for factor in factors) and all(a <= b for a, b in zip(new, old, strict=True)):
        return list(map(Extent, old))  # ONNX Runtime and PyTorch copy a tensor whose shape stays.
    return list(map(Extent, new, map(_fraction, factors)))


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


@onnx_op("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require(len(pooled_shape) == 2, f"pooled_shape must be a height and a width, got {list(pooled_shape)}")
    return channels_first(RoiPool.of(channels_last(x), regions, bins=pooled_shape, scale=spatial_scale))


def _sample(
    x: Value, places: Sequence[Value], mode: Mode, padding: _Padding = "zeros", align_corners: int = 0
) -> Value:
    """The channels-last images `x` at `places`, which hold one coordinate each: [batch, ..., channels]."""
    rows, images = reshape(x, (product(x.shape[:-1]), x.shape[-1])), positions(places[0].shape, 0)
    axes = [_taps(*pair, mode, padding, align_corners) for pair in zip(places, x.shape[1:-1], strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        flat, weight, is_inside = images, constant(1, x.dtype), constant(True)
        for (index, share, is_met), size in zip(corner, x.shape[1:-1], strict=True):
            flat, weight, is_inside = flat * size + index, weight * share, is_inside & is_met
        term = gather(rows, flat, 0) * unsqueeze(weight, -1)
        # A weight of 0 would not hide a NaN at the image's edge.
        terms.append(where(unsqueeze(is_inside, -1), term, 0) if padding == "zeros" else term)
    return sum(terms[1:], terms[0])


def _taps(
    place: Value, size: Dim, mode: Mode, padding: _Padding, align_corners: int
) -> list[tuple[Value, Value, Value]]:
    """The index and the weight of each pixel that a coordinate draws on, and whether it is in the image."""
    base = apply("round" if mode == "nearest" else "floor", place)
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        pixel, weight = base + offset, constant(1, place.dtype)
        if mode != "nearest":
            weight = filter_weights(apply("abs", place - pixel), Sampling(mode))
        index = cast(_inside(pixel, size, padding, align_corners), np.int64)
        taps.append((clip(index, 0, size - 1), weight, (pixel >= 0) & (pixel < size)))  # The clip is for NaN.
    return taps


def _inside(place: Value, size: Dim, padding: _Padding, align_corners: int) -> Value:
    if padding == "reflection" and size > 1:
        margin, period = (0, 2 * size - 2) if align_corners else (0.5, 2 * size)
        phase = apply("mod", place + margin, period)
        place = apply("min", phase, period - phase) - margin
    return clip(place, 0, size - 1)
