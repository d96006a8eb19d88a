"""Reading feature maps at coordinates that lie between their pixels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nnjit.compiler.graph import Array, Dim, DType, Op, TensorType, Value, is_float, product, same_shape
from nnjit.compiler.ops.elementwise import Map, as_value, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, reshape, unsqueeze
from nnjit.compiler.ops.resize import Mode, Sampling, filter_weight
from nnjit.compiler.ops.terms import Term, call, input_term, literal
from nnjit.errors import require

Padding = Literal["zeros", "border", "reflection"]

_I64 = np.dtype(np.int64)


class Tap(NamedTuple):
    """A pixel that a point draws on. One outside the map has the offset of one inside, and counts as 0."""

    offset: Term
    weight: Term
    is_inside: Term


@dataclass(frozen=True)
class Sample(Op):
    """Maps [*batch, *space, channels] at some points -> [*batch, points, channels].

    After the maps comes a gain for each point or for all, and then the points' coordinates [*batch, points]
    in pixels, on one axis each.
    """

    mode: Mode = "linear"
    padding: Padding = "zeros"
    align_corners: bool = False
    """Whether a reflection is about the outer pixels' centres, rather than their edges."""

    def infer(self, x: TensorType, gains: TensorType, *places: TensorType) -> TensorType:
        shape = places[0].shape
        fits = is_float(x.dtype) and x.rank == len(shape) + len(places)
        fits = fits and same_shape(x.shape[: len(shape) - 1], shape[:-1])
        given = [*places, gains] if gains.rank else places
        require(fits and all(same_shape(each.shape, shape) for each in given), f"cannot sample {x}")
        has_pixels = product(x.shape[-1 - len(places) : -1]) > 0 or not product(shape)
        require(has_pixels, "cannot sample an image without pixels")
        return x.with_shape((*shape, x.shape[-1]))

    def reference(self, x: Array, gains: Array, *places: Array) -> Array:
        batch, space = x.shape[: -1 - len(places)], x.shape[-1 - len(places) : -1]
        inputs = [gains, *places, *map(np.asarray, _sizes_and_strides(space))]
        rows, total = x.reshape(*batch, int(product(space)), x.shape[-1]), np.zeros((), x.dtype)
        for tap in self.taps(len(places), x.dtype):
            offset, weight, is_inside = (term.evaluate(inputs)[..., None] for term in tap)
            total = total + np.where(is_inside, np.take_along_axis(rows, offset, -2) * weight, 0)
        return total

    def decompose(self, x: Value, gains: Value, *places: Value) -> Value:
        batch, space = x.shape[: -1 - len(places)], x.shape[-1 - len(places) : -1]
        inputs = [gains, *places, *(as_value(n, _I64) for n in _sizes_and_strides(space))]
        rows = reshape(x, (product(x.shape[:-1]), x.shape[-1]))
        starts = reshape(Iota.of(length=product(batch)), (*batch, 1)) * product(space)
        parts = []
        for tap in self.taps(len(places), x.dtype):
            offset, weight, is_inside = (Map.of(*inputs, term=term) for term in tap)
            part = gather(rows, starts + offset, 0) * unsqueeze(weight, -1)
            parts.append(where(unsqueeze(is_inside, -1), part, 0))  # A weight of 0 would not hide a NaN.
        return sum(parts[1:], parts[0])

    def taps(self, rank: int, dtype: DType, integer: DType = _I64) -> list[Tap]:
        """Return a point's taps, as terms of its gain, its coordinates, the sizes and the strides."""
        taps = [Tap(literal(0, integer), input_term(0, dtype), literal(True, bool))]
        for axis in range(rank):
            size, stride = (input_term(1 + n * rank + axis, integer) for n in (1, 2))
            along = self._taps_along(input_term(1 + axis, dtype), size)
            taps = [
                Tap(b.offset * stride + a.offset, a.weight * b.weight, a.is_inside & b.is_inside)
                for a, b in itertools.product(taps, along)
            ]
        return taps

    def _taps_along(self, place: Term, size: Term) -> list[Tap]:
        extent, is_padded = size.cast(place.dtype), self.padding == "zeros"
        if not is_padded and self.mode != "cubic":
            place = _clamped(self._reflected(place, extent), extent)
        base, taps = call("round" if self.mode == "nearest" else "floor", place), []
        for step in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[self.mode]:
            pixel = base + step if step else base
            inside = _clamped(self._reflected(pixel, extent) if self.mode == "cubic" else pixel, extent)
            weight = literal(1, place.dtype)
            if self.mode != "nearest":
                weight = filter_weight(call("abs", place - pixel), Sampling(self.mode))
            index = _clamped(inside.cast(size.dtype), size)  # NaN has become any integer.
            taps.append(Tap(index, weight, call("eq", inside, pixel) if is_padded else literal(True, bool)))
        return taps

    def _reflected(self, place: Term, size: Term) -> Term:
        if self.padding != "reflection":
            return place
        margin, period = (0, call("max", 2 * size - 2, 1)) if self.align_corners else (0.5, 2 * size)
        phase = place + margin - call("floor", (place + margin) / period) * period
        return call("min", call("abs", phase), call("abs", period - phase)) - margin


def _clamped(place: Term, size: Term) -> Term:
    above = call("where", place < 0, 0, place)
    return call("where", size - 1 < above, size - 1, above)


def _sizes_and_strides(space: Sequence[Dim]) -> list[Dim]:
    return [*space, *(product(space[axis + 1 :]) for axis in range(len(space)))]
