"""Winograd's inner product, for processors whose adders would idle beside their multipliers.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

trades a multiplication for two additions, since the last two terms belong to a row or to a column alone.
Half of the pairs go that way, which keeps both kinds of unit busy: the even ones in a panel's first vector,
and the odd ones in its second. The operands are balanced first.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic, Right
from nnjit.compiler.cpu.balancing import Balanced, balance
from nnjit.compiler.cpu.conv import DenseConv
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_kernel import POINTWISE, Region
from nnjit.compiler.cpu.matmul import MatMulKernel, Tile
from nnjit.compiler.cpu.weights import Packed
from nnjit.compiler.cpu.winograd_screen import suits_weights
from nnjit.compiler.graph import Array, Dim
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import join
from nnjit.compiler.llvm.vector import F32, Vector
from nnjit.compiler.views import View

_LEAST_SIZE = 128  # With a lesser depth or fewer columns, balancing costs all that the adders gain.


@dataclass(frozen=True)
class WithAdders(Arithmetic):
    """Its sums still hold the two terms that `MultiplyBalanced` takes off."""

    least_steps = 4
    short_tiles = (4, 3, 2, 1)  # Each takes nearly as long as a whole one.

    @property
    def own_cycles(self) -> float:
        return 0.44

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
        vectors = len(sums) // len(rows)
        for step in range(0, count, 2):
            rights = [[right(step + n, index) for n in (0, 1)] for index in range(vectors)]
            traded = step // 2 % 2
            for i, row in enumerate(rows):
                a0, a1 = ((row + (step + n) * stride).load(F32, self.lanes, 0) for n in (0, 1))
                if (plain := 1 - traded) < vectors:
                    (b0, b1), j = rights[plain], i * vectors + plain
                    sums[j] = sums[j].plus_product(a0, b0).plus_product(a1, b1)
                if traded < vectors:
                    (b0, b1), j = rights[traded], i * vectors + traded
                    sums[j] = sums[j].plus_product(a0 + b1, a1 + b0)


def balanced_weights(layer: Layer, rival: Arithmetic, weights: Array) -> Balanced | None:
    """Return the weights in balance, if the adders can replace the `rival` and round as little."""
    matrix, target = weights.reshape(-1, weights.shape[-1]), rival.target
    is_plain = type(rival) is Arithmetic and rival.left == F32 and layer.groups == 1 and not layer.fill
    fits = min(matrix.shape) >= _LEAST_SIZE and weights.shape[2] % WithAdders.least_steps == 0
    is_avx2 = target.is_x86 and target.vector_bytes == 32
    return balance(matrix) if is_avx2 and is_plain and fits and suits_weights(weights) else None


class MultiplyBalanced(DenseConv):
    """Multiplies the rows that `BalanceRows` wrote."""

    def __init__(self, machine: Machine, weights: Balanced, rows: Dim, trip: Dim) -> None:
        matrix, self.depth = weights.matrix, len(weights.matrix)
        arithmetic = WithAdders(machine.target, F32, F32, F32)
        super().__init__(machine, POINTWISE, Packed(arithmetic, matrix[None, None], 1, rows), 0, trip)
        even, odd = (
            np.einsum("ij,ij->j", matrix[n::4], matrix[n + 1 :: 4], dtype=np.float64) for n in (0, 2)
        )
        pairs = np.where(np.arange(matrix.shape[1]) // arithmetic.lanes % 2, odd, even)
        self.details = View.of_array(np.stack([weights.scales, pairs], dtype=F32))

    def emit(self, k: KernelBuilder, region: Region) -> None:
        super().emit(k, replace(region, source=region.source.narrow(2, 0, self.depth)))

    def corrected(self, k: KernelBuilder, product: MatMulKernel, channel: Dim) -> MatMulKernel:
        details, lanes = Tensor(k, self.details), self.arithmetic.lanes

        def finish(tile: Tile, sums: list[Vector]) -> None:
            rows = [product.rows.start(tile.line, tile.row + i) for i in range(tile.height)]
            column, width = k.size(channel) + tile.column, tile.width
            pairs = [join([self._detail(row, n, lanes) for n in (1, 2)]).first(width) for row in rows]
            own = details.load([1, column], width)
            sums = [x - own - y for x, y in zip(sums, pairs, strict=True)]
            with k.rarely(_is_nan(functools.reduce(operator.add, pairs).first(1)).any(), sums):
                panel = product.columns.start + tile.column * (self.depth * F32.itemsize)
                sums[:] = self._multiplied_again(k, sums, rows, panel)
            scales = (details.load([0, column], width) * self._detail(row, 0, width) for row in rows)
            # Adding 0 leaves no negative zero.
            product.finish(tile, [x.fma(scale, 0) for x, scale in zip(sums, scales, strict=True)])

        return replace(product, finish=finish)

    def _multiplied_again(
        self, k: KernelBuilder, sums: list[Vector], rows: list[Pointer], panel: Pointer
    ) -> list[Vector]:
        """Return the sums, with plain ones for the rows that need them."""
        width = sums[0].lanes
        pitch, plain = width + -width % self.arithmetic.lanes, [k.full(0, F32, width) for _ in rows]
        with k.loop(0, self.depth * F32.itemsize, F32.itemsize, plain) as offset:
            right = (panel + offset * pitch).load(F32, width)
            for i, row in enumerate(rows):
                plain[i] = (row + offset).load(F32, width, 0).fma(right, plain[i])
        marks = (_is_nan(self._detail(row, 1, width)) for row in rows)
        return [mark.where(x, y) for mark, x, y in zip(marks, plain, sums, strict=True)]

    def _detail(self, row: Pointer, index: int, lanes: int) -> Vector:
        return (row + (self.depth + index) * F32.itemsize).load(F32, lanes, 0)


def _is_nan(x: Vector) -> Vector:
    return x.binary("ne", x)
