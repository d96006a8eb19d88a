"""Resizing, as gathers and weighted sums. The tables are built from `Iota`, so sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Dim, DType, Value, integer_range, is_float
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, broadcast, narrow, reshape, select, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_POSITION = np.dtype(np.float32)
_MOST_SEPARATE_TAPS = 4
_ROUNDING_NOISE = 2**-13
"""Added before truncating, so that a flat area keeps its value when the weights total a little under 1."""


@dataclass(frozen=True)
class Sampling:
    """How an output element is drawn from the input. The names and meanings are ONNX's."""

    mode: Mode = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0
    truncates: bool = False
    """Whether an integer result drops its fraction, rather than rounding it."""


@dataclass(frozen=True)
class Extent:
    """An axis's new size, with the scale if that is not `size / old size`, and the part to crop to."""

    size: Dim
    scale: Fraction | None = None
    region: tuple[Value, Value] | None = None
    """Two float scalars, for which 0 is the first element and 1 the last."""


@dataclass(frozen=True)
class _Line:
    """Output `i` lies at `(slope * i + offset) / divisor` in the input. Integers keep ties exact."""

    slope: Dim
    offset: Dim
    divisor: Dim

    def split(self, length: Dim, dtype: DType) -> tuple[Value, Value]:
        """Return each position's floor, and its fraction as a `dtype`."""
        numerators = Iota.of(length=length) * self.slope + self.offset
        remainders = apply("mod", numerators, self.divisor)
        return (numerators - remainders) / self.divisor, cast(remainders, dtype) / self.divisor

    def rounded(self, rounding: Rounding) -> _Line:
        """The line whose floors are this one's rounded positions."""
        whole = self.divisor
        lift = {
            "floor": 0,
            "ceil": 2 * whole - 1,
            "round_prefer_floor": whole - 1,
            "round_prefer_ceil": whole,
        }
        return _Line(2 * self.slope, 2 * self.offset + lift[rounding], 2 * whole)


def resize(x: Value, sizes: Mapping[int, Dim | Extent], sampling: Sampling) -> Value:
    """Give each axis in `sizes` its new size. Integers are interpolated in floats."""
    extents = {axis: size if isinstance(size, Extent) else Extent(size) for axis, size in sizes.items()}
    changed = [axis for axis in sorted(extents) if not _keeps(x.shape[axis], extents[axis])]
    # Whole rows gather faster than single elements, so the inner axes go while the tensor is smallest.
    shrinking = [axis for axis in changed if _shrinks(x.shape[axis], extents[axis].size)]
    dtype = x.dtype
    if changed and sampling.mode != "nearest" and dtype != np.float64:
        x = cast(x, np.float32 if is_float(dtype) or dtype.itemsize < 4 else np.float64)
    for axis in [*shrinking, *(axis for axis in reversed(changed) if axis not in shrinking)]:
        x = _resize_axis(x, axis, extents[axis], sampling)
    if x.dtype != dtype and not is_float(dtype):
        whole = x + apply("sign", x) * _ROUNDING_NOISE if sampling.truncates else apply("round", x)
        x = clip(whole, *integer_range(dtype))
    return cast(x, dtype)


def _keeps(size: Dim, extent: Extent) -> bool:
    return extent.size == size and extent.scale in (None, 1) and not extent.region


def _shrinks(old: Dim, new: Dim) -> bool:
    return isinstance(old, int) and isinstance(new, int) and new < old


def _resize_axis(x: Value, axis: int, extent: Extent, sampling: Sampling) -> Value:
    size, length = x.shape[axis], extent.size
    require(length >= 0 and (size > 0 or not length), f"cannot resize axis {axis} of {x.type} to {length}")
    if not length:
        return narrow(x, axis, 0, 0)
    scale = _scale(size, extent)
    if extent.region:
        return _crop(x, axis, length, extent.region, _taps(scale, sampling), sampling)
    line = _source_line(size, extent, scale, sampling.coordinates)
    if sampling.mode == "nearest":
        return _nearest(x, axis, length, line.rounded(sampling.rounding))
    return _interpolate(x, axis, *line.split(length, x.dtype), _taps(scale, sampling), sampling)


def _crop(
    x: Value, axis: int, length: Dim, region: tuple[Value, Value], taps: tuple[int, float], sampling: Sampling
) -> Value:
    """Resize a region, which may be data. Its positions are float32, as in ONNX Runtime."""
    last, (start, end) = x.shape[axis] - 1, (cast(edge, _POSITION) for edge in region)
    if length > 1:
        steps = cast(Iota.of(length=length), _POSITION) * (end - start) * last / (length - 1)
        places = start * last + steps
    else:
        places = reshape((start + end) * 0.5 * last, [1])
    is_inside = (places >= 0) & (places <= last)
    places = where(is_inside, places, 0)
    if sampling.mode == "nearest":
        half = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(sampling.rounding, 0)
        index = apply(
            "floor" if sampling.rounding in ("floor", "round_prefer_ceil") else "ceil", places + half
        )
        y = gather(x, cast(index, np.int64), axis)
    else:
        floors = apply("floor", places)
        y = _interpolate(x, axis, cast(floors, np.int64), cast(places - floors, x.dtype), taps, sampling)
    return where(_along(is_inside, axis, x.rank), y, sampling.extrapolation)


def _scale(size: Dim, extent: Extent) -> tuple[Dim, Dim]:
    """The scale as a numerator and a denominator, in plain integers where the sizes allow."""
    if extent.scale is not None:
        return extent.scale.numerator, extent.scale.denominator
    factor = extent.size // size
    return (factor, 1) if isinstance(factor, int) and factor * size == extent.size else (extent.size, size)


def _source_line(size: Dim, extent: Extent, scale: tuple[Dim, Dim], coordinates: Coordinates) -> _Line:
    new, old = scale
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        if extent.size > 1:
            return _Line(size - 1, 0, extent.size - 1)
        return _Line(0, 0 if coordinates == "align_corners" else size - 1, 2)
    if coordinates == "pytorch_half_pixel" and extent.size < 2:
        return _Line(0, 0, 1)
    offset = {
        "asymmetric": 0,
        "tf_half_pixel_for_nn": old,
        "half_pixel_symmetric": old - new + size * new - extent.size * old,
    }.get(coordinates, old - new)
    return _Line(2 * old, offset, 2 * new)


def _nearest(x: Value, axis: int, length: Dim, line: _Line) -> Value:
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    factor = length // size
    is_plain = all(isinstance(n, int) for n in (factor, line.slope, line.offset, line.divisor))
    repeats = is_plain and factor * size == length and line.slope * factor == line.divisor
    if repeats and 0 <= line.offset < line.slope:
        copies = broadcast(unsqueeze(x, axis + 1), (*before, size, factor, *after))
        return reshape(copies, (*before, length, *after))
    return gather(x, clip(line.split(length, _POSITION)[0], 0, size - 1), axis)


def _taps(scale: tuple[Dim, Dim], sampling: Sampling) -> tuple[int, float]:
    """How many elements on each side take part, and what a step between two counts as in the filter."""
    reach = 1 if sampling.mode == "linear" else 2
    if not sampling.antialias or scale[0] >= scale[1]:
        return reach, 1.0
    step = Fraction(int(scale[0]), int(scale[1]))
    return math.ceil(reach / step), float(step)


def _interpolate(
    x: Value, axis: int, floors: Value, fractions: Value, taps: tuple[int, float], sampling: Sampling
) -> Value:
    reach, step = taps
    offsets = unsqueeze(Iota.of(length=2 * reach) + (1 - reach), 1)
    indices = floors + offsets
    distances = apply("abs", cast(offsets, x.dtype) - fractions) * step
    weights = filter_weights(distances, sampling)
    if sampling.exclude_outside:
        weights = where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
    if sampling.exclude_outside or sampling.antialias:
        weights = weights / reduce("sum", weights, [0])
    indices = clip(indices, 0, x.shape[axis] - 1)
    if 2 * reach > _MOST_SEPARATE_TAPS:
        return reduce("sum", gather(x, indices, axis) * _along(weights, axis, x.rank), [axis], keep=False)

    def tap(number: int) -> Value:
        index, weight = (select(table, 0, number) for table in (indices, weights))
        return gather(x, index, axis) * _along(weight, axis, x.rank)

    return sum(map(tap, range(1, 2 * reach)), tap(0))


def filter_weights(distance: Value, sampling: Sampling) -> Value:
    if sampling.mode == "linear":
        return clip(1 - distance, 0, None)
    a = sampling.cubic_coefficient
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _along(table: Value, axis: int, rank: int) -> Value:
    """`table` shaped to broadcast with its last axis at `axis`."""
    return reshape(table, (*table.shape, *[1] * (rank - axis - 1)))
