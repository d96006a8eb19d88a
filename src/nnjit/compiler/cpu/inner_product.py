"""Winograd's inner product, for processors whose adders would idle beside their multipliers.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

trades a multiplication for two additions, since the last two terms belong to a row or to a column alone. Half
of a tile's columns go that way, which keeps both kinds of unit busy. The operands are balanced first.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic, Right
from nnjit.compiler.cpu.balancing import Balanced, balance, balancing_cycles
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

_CYCLES = 0.42  # for a vector of products, where a plain matmul takes 0.5
_PER_RESULT = 2  # cycles
_WORTHWHILE = 0.92  # of the plain cycles
_FEWEST_ROWS = 16  # With fewer, a matmul waits for its weights.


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


def choose(machine: Machine, layer: Layer, rival: Arithmetic, weights: Array) -> Balanced | None:
    """Return the weights in balance, if the adders beat the `rival` and can round as little."""
    is_plain = type(rival) is Arithmetic and rival.left == F32 and layer.groups == 1 and not layer.fill
    has_rows = not isinstance(layer.rows, int) or layer.rows >= _FEWEST_ROWS
    if not (machine.has_adders and is_plain and has_rows) or weights.shape[2] % 2:
        return None
    matrix = weights.reshape(-1, weights.shape[-1])
    depth, vectors = len(matrix), matrix.shape[1] / rival.lanes
    cycles = balancing_cycles(depth, rival.lanes) + vectors * (depth * _CYCLES + _PER_RESULT)
    pays = cycles < _WORTHWHILE * vectors * depth * rival.cycles
    return balance(matrix) if pays and suits_weights(weights) else None


class MultiplyBalanced(DenseConv):
    """Multiplies the rows that `BalanceRows` wrote."""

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
            if width > lanes:
                pairs = details.load([1, column + lanes], width - lanes)
                paired = [x.shuffle(range(lanes, width)) - pairs for x in sums]
                panel = product.columns.start + (tile.column * self.depth + lanes) * F32.itemsize
                paired = self._without_pairs(k, paired, rows, panel)
                sums = [join([x.first(lanes), y]) for x, y in zip(sums, paired, strict=True)]
            scales = (details.load([0, column], width) * self._detail(row, 0, width) for row in rows)
            # Adding 0 leaves no negative zero.
            product.finish(tile, [x.fma(scale, 0) for x, scale in zip(sums, scales, strict=True)])

        return replace(product, finish=finish)

    def _without_pairs(
        self, k: KernelBuilder, sums: list[Vector], rows: list[Pointer], panel: Pointer
    ) -> list[Vector]:
        """Return the sums less their rows' pairs, or multiplied again where a row must go plainly."""
        lanes = sums[0].lanes
        pairs = [self._detail(row, 1, lanes) for row in rows]
        sums = list(map(operator.sub, sums, pairs))
        with k.rarely(_is_nan(functools.reduce(operator.add, pairs)).any(), sums):
            plain = [k.full(0, F32, lanes) for _ in rows]
            with k.loop(0, self.depth * F32.itemsize, F32.itemsize, plain) as offset:
                right = (panel + offset * self.weights.panel).load(F32, lanes)
                for i, row in enumerate(rows):
                    plain[i] = (row + offset).load(F32, lanes, 0).fma(right, plain[i])
            for i, row in enumerate(rows):
                sums[i] = _is_nan(self._detail(row, 1, lanes)).where(plain[i], sums[i])
        return sums

    def _detail(self, row: Pointer, index: int, lanes: int) -> Vector:
        return (row + (self.depth + index) * F32.itemsize).load(F32, lanes, 0)


def _is_nan(x: Vector) -> Vector:
    return x.binary("ne", x)
