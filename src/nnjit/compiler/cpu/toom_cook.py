"""The transforms of Winograd's minimal filtering along one axis, and short code for applying them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.vector import Vector

# Each span interpolates at 0, at plus and minus these, and at infinity. For 6, the pair on either
# side of 1 rounds less than the usual 1 and 2.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
WHOLE_POINTS = {4: (1.0,), 6: (1.0, 2.0)}


class Transforms(NamedTuple):
    """Opposite points give rows of `inward`, and columns of `outward`, that differ in signs only."""

    inward: Array
    filters: Array
    outward: Array
    gain: int = 1
    """What the results are too large by, so that all factors are whole."""

    def of_inputs(self, values: Sequence[Vector]) -> list[Vector]:
        matrix = self.inward
        results = [_combine(matrix[0], values)]
        for first, second in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
            common, opposite = _combine((first + second) / 2, values), (first - second) / 2
            factor = opposite[np.nonzero(opposite)[0][-1]]
            rest = _combine(opposite / factor, values)
            results += [_add_multiple(common, rest, factor), _add_multiple(common, rest, -factor)]
        return [*results, _combine(matrix[-1], values)][: len(matrix)]

    def of_products(self, values: Sequence[Vector]) -> list[Vector]:
        sums, differences, matrix = list(values), list(values), self.outward.copy()
        for n in range(1, len(values) - 1, 2):
            sums[n], differences[n] = values[n] + values[n + 1], values[n] - values[n + 1]
            matrix[:, n + 1] = 0
        return [_combine(row, differences if power % 2 else sums) for power, row in enumerate(matrix)]


@functools.cache
def transforms(tile: int, taps: int, whole: bool) -> Transforms:
    """Return those for so many results of a filter. One result of one tap needs no transform."""
    if (span := tile + taps - 1) == 1:
        return Transforms(np.eye(1), np.eye(1), np.eye(1))
    positive = (WHOLE_POINTS if whole else POINTS)[span]
    points = np.array([0.0, *(sign * point for point in positive for sign in (1, -1))])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # A row of `inward` is the polynomial with the other points as roots; the filters take its value.
    others = [np.delete(points, n) for n in range(len(points))]
    inward = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    values = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    gain = math.lcm(*map(int, values)) if whole else 1
    # The point at infinity takes the gain on the way out, where numbers are wider.
    filters = powers(taps) * np.array([*(gain / value for value in values), 1])[:, None]
    return Transforms(inward, filters, powers(tile).T * [*[1] * len(points), gain], gain)


@functools.cache
def recovery(tile: int, taps: int) -> Array:
    """Return factors [taps, span] that give each tap back from the fewest values of a transformed filter."""
    filters = transforms(tile, taps, False).filters
    result, places = np.zeros(filters.T.shape), range(len(filters))
    for tap, wanted in enumerate(np.eye(taps)):
        for chosen in ([*some] for count in places for some in itertools.combinations(places, count + 1)):
            found = np.linalg.lstsq(filters[chosen].T, wanted, rcond=None)[0]
            if np.allclose(found @ filters[chosen], wanted, atol=1e-12):
                result[tap, chosen] = found
                break
    return result


def _combine(factors: Array, values: Sequence[Vector]) -> Vector:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = _add_multiple(total, value, factor)
    return total


def _add_multiple(total: Vector, value: Vector, factor: float) -> Vector:
    return total + value if factor == 1 else total - value if factor == -1 else value.fma(factor, total)
