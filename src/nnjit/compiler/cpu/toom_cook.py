"""The transforms of Winograd's minimal filtering, and short code for applying them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.vector import Vector

# Each tile size interpolates at 0, at plus and minus these, and at infinity. For 4, the pair on either
# side of 1 rounds less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_WHOLE_POINTS = {2: (1.0,), 4: (1.0, 2.0)}


class Transforms(NamedTuple):
    """Opposite points give rows of `inward`, and columns of `outward`, that differ in signs only."""

    inward: Array
    filters: Array
    outward: Array
    gain: int = 1
    """What the results are too large by, so that all factors are whole."""

    def of_filters(self, weights: Array) -> Array:
        """[3, 3, ...] to [span, span, ...]."""
        filters = self.filters.astype(np.float32)
        along_rows = np.einsum("ai,ij...->aj...", filters, weights.astype(np.float32, order="C"))
        return np.asarray(np.einsum("bj,aj...->ab...", filters, along_rows))

    def recovery(self) -> tuple[Array, Array]:
        """Return positions and factors, both [9, 4], that give each tap back from the transformed filter.

        Along an axis, the outer taps are the values at 0 and at infinity. The middle one is the difference
        between two opposite points.
        """
        span = len(self.filters)
        points = np.array([[0, 0], [1, 2], [span - 1, span - 1]])
        factors = np.array([[1, 0], [0.5, 0.5], [1, 0]]) / self.filters[points, np.arange(3)[:, None]]
        return np.kron(points * span, np.ones_like(points)) + np.tile(points, (3, 2)), np.kron(
            factors, factors
        )

    def is_exact(self, largest_weight: int, largest_sum: int) -> bool:
        """Whether filters fit int16, and results int32. Sums may wrap, as may the gain's odd factor."""
        growth = int(np.abs(self.filters).sum(1).max()) ** 2
        return growth * largest_weight < 2**15 and largest_sum << self._spare_bits < 2**31

    def without_gain(self, value: Vector) -> Vector:
        if self.gain == 1:
            return value
        inverse = pow(self.gain >> self._spare_bits, -1, 2**32)
        return (value if inverse == 1 else value * inverse).binary("shr", self._spare_bits)

    @property
    def _spare_bits(self) -> int:
        return (self.gain & -self.gain).bit_length() - 1

    def of_inputs(self, values: Sequence[Vector]) -> list[Vector]:
        matrix = self.inward
        results = [_combine(matrix[0], values)]
        for first, second in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
            common, opposite = _combine((first + second) / 2, values), (first - second) / 2
            factor = opposite[np.nonzero(opposite)[0][-1]]
            rest = _combine(opposite / factor, values)
            results += [_add_multiple(common, rest, factor), _add_multiple(common, rest, -factor)]
        return [*results, _combine(matrix[-1], values)]

    def of_products(self, values: Sequence[Vector]) -> list[Vector]:
        sums, differences, matrix = list(values), list(values), self.outward.copy()
        for n in range(1, len(values) - 1, 2):
            sums[n], differences[n] = values[n] + values[n + 1], values[n] - values[n + 1]
            matrix[:, n + 1] = 0
        return [_combine(row, differences if power % 2 else sums) for power, row in enumerate(matrix)]


@functools.cache
def transforms(tile: int, whole: bool) -> Transforms:
    positive = (_WHOLE_POINTS if whole else _POINTS)[tile]
    points = np.array([0.0, *(sign * point for point in positive for sign in (1, -1))])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # A row of `inward` is the polynomial with the other points as roots; the filters take its value.
    others = [np.delete(points, n) for n in range(len(points))]
    inward = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    values = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    gain = math.lcm(*map(int, values)) if whole else 1
    # The point at infinity takes the gain on the way out, where numbers are wider.
    filters = powers(3) * np.array([*(gain / value for value in values), 1])[:, None]
    return Transforms(inward, filters, powers(tile).T * [*[1] * len(points), gain], gain**2)


def _combine(factors: Array, values: Sequence[Vector]) -> Vector:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = _add_multiple(total, value, factor)
    return total


def _add_multiple(total: Vector, value: Vector, factor: float) -> Vector:
    return total + value if factor == 1 else total - value if factor == -1 else value.fma(factor, total)
