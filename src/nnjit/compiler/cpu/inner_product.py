"""Winograd's inner product, for processors whose adders would idle beside their multipliers.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

trades a multiplication for two additions, since the last two terms belong to a row or to a column alone. Half
of a tile's columns go that way, which keeps both kinds of unit busy.

It rounds as little as a plain sum only if rows and columns are equally large, and if those two terms stay
small. So both operands are *balanced* by powers of two, and get signs that make the terms cancel.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic, Right
from nnjit.compiler.cpu.conv import DenseConv
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_kernel import POINTWISE, LayerKernel, Region, window_vectors
from nnjit.compiler.cpu.matmul import MatMulKernel, Tile
from nnjit.compiler.cpu.weights import Packed
from nnjit.compiler.cpu.winograd_screen import suits_weights
from nnjit.compiler.graph import Array, Dim
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, join, padded
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_CYCLES = 0.42  # for a vector of products, where a plain matmul takes 0.5
_PER_ROW, _PER_VECTOR, _PER_RESULT = 80, 4, 2  # cycles
_WORTHWHILE = 0.92  # of the plain cycles
_FEWEST_ROWS = 16  # With fewer, a matmul waits for its weights.
_LEAST_FACTOR = 2.0**-120
_FAINT, _MOST_FAINT = 1 / 64, 1 / 4  # a balanced weight, and a column's share of such
_WIDEST_SQUARES = 2.0**80
_LARGEST_PAIR = 4  # times a typical result


@dataclass(frozen=True)
class WithAdders(Arithmetic):
    """A tile is two vectors wide. The second one's sums lack the corrections of `MultiplyBalanced`."""

    least_steps = 2

    @property
    def own_cycles(self) -> float:
        return _CYCLES

    @property
    def unroll(self) -> int:
        return 4

    def tile_rows(self, columns: int) -> int:
        """Beside the sums: two steps of the weights, and of one row."""
        return (self.target.registers - 6) // 2 if columns > self.lanes else super().tile_rows(columns)

    def panel(self, columns: int, rows: int) -> int:
        return 2 * self.lanes

    def multiply(
        self, sums: list[Vector], rows: Sequence[Pointer], count: int, stride: Size, right: Right
    ) -> None:
        if len(sums) == len(rows):
            super().multiply(sums, rows, count, stride, right)
            return
        for step in range(0, count, 2):
            plain, paired = ([right(step + n, index) for n in (0, 1)] for index in (0, 1))
            for i, row in enumerate(rows):
                a0, a1 = ((row + (step + n) * stride).load(F32, self.lanes, 0) for n in (0, 1))
                sums[2 * i] = a1.fma(plain[1], a0.fma(plain[0], sums[2 * i])).settled()
                sums[2 * i + 1] = sums[2 * i + 1].plus_product(a0 + paired[1], a1 + paired[0])


class Balanced(NamedTuple):
    """Weights as `factors[:, None] * matrix * scales`, where the matrix's numbers are about 1 in size."""

    factors: Array
    matrix: Array
    scales: Array


def choose(machine: Machine, layer: Layer, rival: Arithmetic, weights: Array) -> Balanced | None:
    """Return the weights in balance, if the adders beat the `rival` and can round as little."""
    is_plain = type(rival) is Arithmetic and rival.left == F32 and layer.groups == 1 and not layer.fill
    has_rows = not isinstance(layer.rows, int) or layer.rows >= _FEWEST_ROWS
    if not (machine.has_adders and is_plain and has_rows) or weights.shape[2] % 2:
        return None
    matrix = weights.reshape(-1, weights.shape[-1])
    depth, vectors = len(matrix), matrix.shape[1] / rival.lanes
    cycles = _balancing_cycles(depth, rival.lanes) + vectors * (depth * _CYCLES + _PER_RESULT)
    pays = cycles < _WORTHWHILE * vectors * depth * rival.cycles
    return _balance(matrix) if pays and suits_weights(weights) else None


def _balancing_cycles(depth: int, lanes: int) -> float:
    return _PER_ROW + _PER_VECTOR * depth / lanes


def _balance(weights: Array) -> Balanced | None:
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
    """Writes each window as one balanced row, followed by its scale and by the sum of its pairs' products.

    That sum is NaN where the row must be multiplied plainly.
    """

    channel_granule = 0

    def __init__(self, machine: Machine, window: Window, factors: Array) -> None:
        self.window, self.reads, self.depth = window, F32, len(factors)
        self.factors = View.of_array(factors)
        self.pitch = self.depth + 2 + -(self.depth + 2) % (LINE // F32.itemsize)
        self.cycles_per_pixel = _balancing_cycles(self.depth, machine.target.lanes)

    def emit(self, k: KernelBuilder, region: Region) -> None:
        source, target, factors = (
            Tensor(k, x) for x in (region.source, region.epilogue.target, self.factors)
        )
        lanes = 4 * k.target.lanes
        with k.loops([*map(k.size, target.view.shape[:2])]) as pixel:
            totals = [k.full(0, F32, lanes), k.full(0, F32, lanes), k.full(0, I32, k.target.lanes)]
            for position, x in window_vectors(k, source, self.window, pixel, lanes, totals):
                target.store([*pixel, position], y := x * factors.load([position], x.lanes))
                y = padded(y, lanes)
                parts = (y.shuffle(range(n, n + k.target.lanes)) for n in range(0, lanes, k.target.lanes))
                totals[:] = (
                    y.fma(y, totals[0]),
                    y.fma(y.shuffle([lane ^ 1 for lane in range(lanes)]), totals[1]),
                    functools.reduce(_either, (part.bitcast(I32) for part in parts), totals[2]),
                )
            inverse, details = self._measure(*totals)
            for position, width in k.pieces(self.depth, [lanes]):
                target.store(
                    [*pixel, position], target.load([*pixel, position], width) * inverse.splat(width)
                )
            target.store([*pixel, self.depth], details)

    def _measure(self, squares: Vector, pairs: Vector, bits: Vector) -> tuple[Vector, Vector]:
        """Return what balances a row, and the two numbers that follow it. `pairs` has each product twice."""
        mean = fold(squares, operator.add) * (1 / self.depth)
        is_tame = mean.binary("lt", _WIDEST_SQUARES).binary(
            "and", mean.like(1 / _WIDEST_SQUARES).binary("lt", mean)
        )
        tamed = is_tame.where(
            mean, mean.binary("lt", 1).where(mean.like(1 / _WIDEST_SQUARES), _WIDEST_SQUARES)
        )
        exponent = (tamed.bitcast(I32).binary("shr", 23) - 126).binary("shr", 1)
        scale, inverse = ((x + 127).binary("shl", 23).bitcast(F32) for x in (exponent, -exponent))

        total = fold(pairs, operator.add) * 0.5
        largest = fold(join([pairs, total]).real("abs"), lambda a, b: a.extreme("max", b, both_nan=False))
        is_safe = is_tame.binary("and", largest.binary("le", mean * (_LARGEST_PAIR * math.sqrt(self.depth))))
        details = join([scale, is_safe.where(total * inverse * inverse, math.nan)])
        is_zero = fold(bits, _either).binary("shl", 1).binary("eq", 0)
        return inverse, is_zero.splat(2).where(details.like(0), details)


def _either(a: Vector, b: Vector) -> Vector:
    return a.binary("or", b)


class MultiplyBalanced(DenseConv):
    def __init__(self, machine: Machine, weights: Balanced, rows: Dim, trip: Dim) -> None:
        matrix, self.depth = weights.matrix, len(weights.matrix)
        arithmetic = WithAdders(machine.target, F32, F32, F32)
        super().__init__(machine, POINTWISE, Packed(arithmetic, matrix[None, None], 1, rows), 0, trip)
        pairs = np.einsum("ij,ij->j", matrix[::2], matrix[1::2], dtype=np.float64)
        self.details = View.of_array(np.stack([weights.scales, pairs], dtype=F32))

    def emit(self, k: KernelBuilder, region: Region) -> None:
        super().emit(k, replace(region, source=region.source.narrow(2, 0, self.depth)))

    def corrected(self, k: KernelBuilder, product: MatMulKernel, channel: Dim) -> MatMulKernel:
        details, lanes = Tensor(k, self.details), self.arithmetic.lanes

        def finish(tile: Tile, sums: list[Vector]) -> None:
            rows = [product.rows.start(tile.line, tile.row + i) for i in range(tile.height)]
            column, width = k.size(channel) + tile.column, tile.width

            def detail(row: Pointer, index: int, lanes: int) -> Vector:
                return (row + (self.depth + index) * F32.itemsize).load(F32, lanes, 0)

            if (rest := width - lanes) > 0:
                own, theirs = details.load([1, column + lanes], rest), [detail(x, 1, rest) for x in rows]
                paired = [
                    x.shuffle(range(lanes, width)) - (own + y) for x, y in zip(sums, theirs, strict=True)
                ]
                together = functools.reduce(operator.add, theirs)
                with k.rarely(together.binary("ne", together).any(), paired):
                    panel = product.columns.start + (tile.column * self.depth + lanes) * F32.itemsize
                    plain = self._multiply_plainly(k, rows, panel, rest)
                    marks = (detail(x, 1, rest) for x in rows)
                    paired[:] = [
                        m.binary("ne", m).where(*x) for m, *x in zip(marks, plain, paired, strict=True)
                    ]
                sums = [join([x.first(lanes), y]) for x, y in zip(sums, paired, strict=True)]
            scales = details.load([0, column], width)
            # Adding 0 leaves no negative zero.
            product.finish(
                tile, [x.fma(scales * detail(y, 0, width), 0) for x, y in zip(sums, rows, strict=True)]
            )

        return replace(product, finish=finish)

    def _multiply_plainly(
        self, k: KernelBuilder, rows: list[Pointer], panel: Pointer, lanes: int
    ) -> list[Vector]:
        sums = [k.full(0, F32, lanes) for _ in rows]
        with k.loop(0, self.depth * F32.itemsize, F32.itemsize, sums) as offset:
            right = (panel + offset * self.weights.panel).load(F32, lanes)
            sums[:] = [
                (x + offset).load(F32, lanes, 0).fma(right, y) for x, y in zip(rows, sums, strict=True)
            ]
        return sums
