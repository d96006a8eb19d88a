"""The transforms of Winograd's minimal filtering, and short code for applying them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit.codegen.vector import Vector
from nnjit.graph import Array

# Each tile size interpolates at 0, at plus and minus these, and at infinity. For 4, the pair on either
# side of 1 rounds less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class Transforms(NamedTuple):
    """Opposite points give rows of `inward`, and columns of `outward`, that differ in signs only."""

    inward: Array
    filters: Array
    outward: Array

    def of_filters(self, weights: Array, factor: int) -> Array:
        """[3, 3, ...] to [span, span, ...], times `factor` along each of the two axes."""
        filters = self.filters.astype(np.float32) * factor
        along_rows = np.einsum("ai,ij...->aj...", filters, weights.astype(np.float32, order="C"))
        return np.asarray(np.einsum("bj,aj...->ab...", filters, along_rows))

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
def transforms(tile: int) -> Transforms:
    points = np.array([0.0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # A row of `inward` is the polynomial with the other points as roots; the filters take its value.
    others = [np.delete(points, n) for n in range(len(points))]
    inward = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    values = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return Transforms(inward, powers(3) / np.array(values)[:, None], powers(tile).T)


def _combine(factors: Array, values: Sequence[Vector]) -> Vector:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = _add_multiple(total, value, factor)
    return total


def _add_multiple(total: Vector, value: Vector, factor: float) -> Vector:
    return total + value if factor == 1 else total - value if factor == -1 else value.fma(factor, total)
