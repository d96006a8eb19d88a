"""Resizing, as gathers and weighted sums. The tables are built from `Iota`, so sizes may be symbolic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from nnjit.compiler.graph import (
    Dim,
    DType,
    Value,
    dims,
    equal,
    integer_range,
    is_float,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.graph.assumptions import depends_on_data
from nnjit.compiler.ops.elementwise import Map, apply, as_value, cast, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.lengths import read_length
from nnjit.compiler.ops.movement import Iota, broadcast, narrow, reshape, select, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.terms import Term, call, input_term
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

_Scale: TypeAlias = "tuple[Dim, Dim] | Value"
"""A numerator and a denominator, or a float scalar."""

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
    scale: Fraction | Value | None = None
    """A float scalar if only a run knows it."""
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
    if x.rank >= 4:  # The batch and the channels hardly ever change, and a pass for each would be costly.
        kept = [axis for axis in changed if axis < 2 and _turns_out_kept(x.shape[axis], extents[axis])]
        if 1 in changed and 1 not in kept and (last := x.rank - 1) in changed:
            kept += [last] * _turns_out_kept(x.shape[last], extents[last])
        changed = [axis for axis in changed if axis not in kept]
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


def _turns_out_kept(size: Dim, extent: Extent) -> bool:
    """Whether an axis that data could change stays as it is. This adds a guard, which starts out as yes."""
    pairs = [(as_value(extent.size, np.float64), size)]
    pairs += [(extent.scale, 1)] if isinstance(extent.scale, Value) else []
    if extent.region or not depends_on_data([value for value, _ in pairs]):
        return False
    flags = [apply("eq", *pair) for pair in pairs]
    return equal(read_sizes(functools.reduce(operator.and_, flags))[0], 1)


def _shrinks(old: Dim, new: Dim) -> bool:
    return isinstance(old, int) and isinstance(new, int) and new < old


def _resize_axis(x: Value, axis: int, extent: Extent, sampling: Sampling) -> Value:
    size, length = x.shape[axis], extent.size
    require(length >= 0 and (size > 0 or not length), f"cannot resize axis {axis} of {x.type} to {length}")
    if not dims.is_data(length) and not length:
        return narrow(x, axis, 0, 0)
    scale, coordinates = _scale(size, extent), sampling.coordinates
    if extent.region:
        places = _places_in_region(size, length, extent.region)
        is_inside = (places >= 0) & (places <= size - 1)
        y = _sample_at(x, axis, where(is_inside, places, 0), scale, sampling)
        return where(_along(is_inside, axis, x.rank), y, sampling.extrapolation)
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        line = _corner_line(size, length, coordinates)
    elif isinstance(scale, Value):
        return _sample_at(x, axis, _scaled_places(size, length, scale, coordinates), scale, sampling)
    else:
        line = _scaled_line(size, length, scale, coordinates)
    if sampling.mode == "nearest":
        return _nearest(x, axis, length, line.rounded(sampling.rounding))
    return _interpolate(x, axis, *line.split(length, x.dtype), scale, sampling)


def _scale(size: Dim, extent: Extent) -> _Scale:
    """The scale, in plain integers where the sizes allow."""
    if isinstance(extent.scale, Value):
        return cast(extent.scale, _POSITION)
    if extent.scale is not None:
        return extent.scale.numerator, extent.scale.denominator
    factor = extent.size // size
    return (factor, 1) if isinstance(factor, int) and factor * size == extent.size else (extent.size, size)


def _places_in_region(size: Dim, length: Dim, region: tuple[Value, Value]) -> Value:
    """Positions that depend on data are float32, as in ONNX Runtime."""
    last, (start, end) = size - 1, (cast(edge, _POSITION) for edge in region)
    steps = cast(Iota.of(length=length), _POSITION) * (end - start) * last / dims.greater_of(length - 1, 1)
    return _unless_single(length, start * last + steps, reshape((start + end) * 0.5 * last, [1]))


def _scaled_places(size: Dim, length: Dim, scale: Value, coordinates: Coordinates) -> Value:
    steps = cast(Iota.of(length=length), _POSITION)
    places = (steps if coordinates == "asymmetric" else steps + 0.5) / scale
    if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return places
    if coordinates == "half_pixel_symmetric":
        places += (1 - length / (scale * size)) * size / 2
    return (
        _unless_single(length, places - 0.5, steps) if coordinates == "pytorch_half_pixel" else places - 0.5
    )


def _unless_single(length: Dim, places: Value, only: Value) -> Value:
    if dims.is_data(length):
        return where(size_tensor(length) > 1, places, only)
    return places if length > 1 else only


def _sample_at(x: Value, axis: int, places: Value, scale: _Scale, sampling: Sampling) -> Value:
    if sampling.mode != "nearest":
        floors = apply("floor", places)
        return _interpolate(x, axis, cast(floors, np.int64), cast(places - floors, x.dtype), scale, sampling)
    half = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(sampling.rounding, 0)
    index = apply("floor" if sampling.rounding in ("floor", "round_prefer_ceil") else "ceil", places + half)
    return gather(x, clip(cast(index, np.int64), 0, x.shape[axis] - 1), axis)


def _corner_line(size: Dim, length: Dim, coordinates: Coordinates) -> _Line:
    is_single = 1 - dims.at_least(length, 2)
    middle = 0 if coordinates == "align_corners" else is_single * (size - 1)
    return _Line(size - 1, middle, length - 1 + 2 * is_single)


def _scaled_line(size: Dim, length: Dim, scale: tuple[Dim, Dim], coordinates: Coordinates) -> _Line:
    new, old = scale
    offset = {
        "asymmetric": 0,
        "tf_half_pixel_for_nn": old,
        "half_pixel_symmetric": old - new + size * new - length * old,
    }.get(coordinates, old - new)
    if coordinates == "pytorch_half_pixel":
        offset *= dims.at_least(length, 2)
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


def _taps(size: Dim, scale: _Scale, sampling: Sampling) -> tuple[Dim, Value | float]:
    """How many elements on each side take part, and what a step between two counts as in the filter."""
    reach = 1 if sampling.mode == "linear" else 2
    if not sampling.antialias:
        return reach, 1.0
    if isinstance(scale, Value):
        step = clip(scale, None, 1)
        return read_length(apply("ceil", clip(reach / step, None, 2 * reach * size))), step
    new, old = scale
    if not dims.is_data(new - old) and new >= old:
        return reach, 1.0
    return dims.maximum(dims.ceil_div(reach * old, new), reach), clip(
        as_value(new, np.float64) / old, None, 1
    )


def _interpolate(
    x: Value, axis: int, floors: Value, fractions: Value, scale: _Scale, sampling: Sampling
) -> Value:
    reach, step = _taps(x.shape[axis], scale, sampling)
    offsets = unsqueeze(Iota.of(length=2 * reach) + (1 - reach), 1)
    indices = floors + offsets
    distances = apply("abs", cast(offsets, x.dtype) - fractions) * cast(as_value(step, x.dtype), x.dtype)
    weights = Map.of(distances, term=filter_weight(input_term(0, x.dtype), sampling))
    if sampling.exclude_outside:
        weights = where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
    if sampling.exclude_outside or sampling.antialias:
        weights = weights / reduce("sum", weights, [0])
    indices = clip(indices, 0, x.shape[axis] - 1)
    if not isinstance(reach, int) or 2 * reach > _MOST_SEPARATE_TAPS:
        return reduce("sum", gather(x, indices, axis) * _along(weights, axis, x.rank), [axis], keep=False)

    def tap(number: int) -> Value:
        index, weight = (select(table, 0, number) for table in (indices, weights))
        return gather(x, index, axis) * _along(weight, axis, x.rank)

    return sum(map(tap, range(1, 2 * reach)), tap(0))


def filter_weight(distance: Term, sampling: Sampling) -> Term:
    """Return the weight of an element at this distance from a position."""
    if sampling.mode == "linear":
        return call("max", 1 - distance, 0)
    a = sampling.cubic_coefficient
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return call("where", distance <= 1, near, call("where", distance < 2, far, 0))


def _along(table: Value, axis: int, rank: int) -> Value:
    """`table` shaped to broadcast with its last axis at `axis`."""
    return reshape(table, (*table.shape, *[1] * (rank - axis - 1)))
