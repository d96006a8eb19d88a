"""Scales a matmul's rows and columns by powers of two, which is exact, until their numbers are about 1.

Winograd's inner product adds the two operands, so it rounds as little as a plain sum only if they are equally
large. It also sums the products of neighbours in a row, and in a column. Random signs keep those sums small.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region, window_vectors
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.shuffles import fold, join, padded
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_PER_ROW, _PER_VECTOR = 80, 4  # cycles
_LEAST_FACTOR = 2.0**-120
_FAINT, _MOST_FAINT = 1 / 64, 1 / 4  # a balanced weight, and a column's share of such
_WIDEST = 2.0**80  # of a row's mean square, and of its inverse
_LARGEST_PAIRS = 4  # times a typical result


class Balanced(NamedTuple):
    """Weights as `factors[:, None] * matrix * scales`."""

    factors: Array
    matrix: Array
    scales: Array


def balance(weights: Array) -> Balanced | None:
    """Return finite weights [depth, columns] in balance, or None if a column ignores much of a row.

    What it ignores could be far larger than the rest, and would still take part in the rounding.
    """
    matrix = np.abs(weights)
    with np.errstate(over="ignore", invalid="ignore"):
        scales = _power_of_two(matrix.mean(0))
        factors = _power_of_two(np.einsum("ij,j", matrix, _inverse(scales)) / len(scales))
        factors[::2] *= np.random.default_rng(0).choice([-1, 1], len(factors) // 2)
        np.multiply(weights, _inverse(scales), out=matrix)
        matrix *= _inverse(factors)[:, None]
        rest = _power_of_two(np.sqrt(np.einsum("ij,ij->j", matrix, matrix) / len(matrix)))
        matrix *= _inverse(rest)
        largest = np.abs(factors).max()  # With factors up to 1, no row overflows.
        scales *= rest * largest
        kept = ((matrix > _FAINT) | (matrix < -_FAINT)).sum(0, I32)[scales != 0]
    is_dense = kept.min(initial=len(matrix)) >= (1 - _MOST_FAINT) * np.count_nonzero(factors)
    return Balanced(factors / largest, matrix, scales) if is_dense and np.isfinite(scales).all() else None


def _power_of_two(sizes: Array) -> Array:
    """Return the nearest ones. Zero stays."""
    return np.where(sizes == 0, 0, np.exp2(np.rint(np.log2(np.maximum(sizes, _LEAST_FACTOR))))).astype(F32)


def _inverse(powers: Array) -> Array:
    return np.asarray(1 / np.where(powers == 0, 1, powers))


class BalanceRows(LayerKernel):
    """Writes each window as a balanced row, then its scale, and the products of its even and odd pairs.

    Those two are NaN where the row must go plainly: it is not finite, or its pairs are too large.
    """

    channel_granule = 0

    def __init__(self, window: Window, factors: Array, lanes: int) -> None:
        self.window, self.reads, self.depth = window, F32, len(factors)
        self.factors = View.of_array(factors)
        self.pitch = self.depth + 3
        self.pitch += -self.pitch % (LINE // F32.itemsize)
        self.cycles_per_pixel = _PER_ROW + _PER_VECTOR * self.depth / lanes

    def emit(self, k: KernelBuilder, region: Region) -> None:
        source, target = Tensor(k, region.source), Tensor(k, region.epilogue.target)
        factors, lanes, wide = Tensor(k, self.factors), k.target.lanes, 4 * k.target.lanes
        with k.loops([*map(k.size, target.view.shape[:2])]) as pixel:
            totals = [k.full(0, F32, wide), k.full(0, F32, wide), k.full(0, I32, lanes)]
            for position, x in window_vectors(k, source, self.window, pixel, wide, totals):
                target.store([*pixel, position], x := x * factors.load([position], x.lanes))
                x = padded(x, wide)
                neighbours = x.shuffle([lane ^ 1 for lane in range(wide)])
                parts = (x.shuffle(range(n, n + lanes)).bitcast(I32) for n in range(0, wide, lanes))
                squares, pairs, bits = totals
                totals[:] = x.fma(x, squares), x.fma(neighbours, pairs), functools.reduce(_or, parts, bits)
            inverse, details = self._measure(*totals)
            for position, width in k.pieces(self.depth, [wide]):
                place = [*pixel, position]
                target.store(place, target.load(place, width) * inverse.splat(width))
            target.store([*pixel, self.depth], details)

    def _measure(self, squares: Vector, pairs: Vector, bits: Vector) -> tuple[Vector, Vector]:
        """Return what balances a row, and the numbers that follow it. `pairs` has each product twice."""
        mean = fold(squares, operator.add) * (1 / self.depth)
        tamed = mean.binary("lt", _WIDEST).where(mean.extreme("max", 1 / _WIDEST), _WIDEST)
        exponent = (tamed.bitcast(I32).binary("shr", 23) - 126).binary("shr", 1)
        scale, inverse = ((x + 127).binary("shl", 23).bitcast(F32) for x in (exponent, -exponent))

        halves = (pairs.shuffle(range(first, pairs.lanes, 4)) for first in (0, 2))
        totals = join([fold(half, operator.add) for half in halves])
        largest = fold(join([pairs, totals]).real("abs"), lambda a, b: a.extreme("max", b, both_nan=False))
        has_small_pairs = largest.binary("le", mean * (_LARGEST_PAIRS * math.sqrt(self.depth)))
        is_safe = has_small_pairs.binary("and", mean.binary("eq", tamed))
        details = join([scale, is_safe.splat(2).where(totals * (inverse * inverse).splat(2), math.nan)])
        is_zero = fold(bits, _or).binary("shl", 1).binary("eq", 0)
        return inverse, is_zero.splat(3).where(details.like(0), details)


def _or(a: Vector, b: Vector) -> Vector:
    return a.binary("or", b)
