"""Matmuls with too few columns to fill a vector. Lanes run along the depth, and are summed at the end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.matmul import MatMulKernel, Tile, each_run
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.shuffles import padded, sum_each

_SUMMING_LANES = 3  # cycles


@dataclass(frozen=True)
class SkinnyMatMul(Arithmetic):
    columns: int = 1
    stretch: int = 1
    """The elements that lie side by side in a window."""
    depth: int = 1

    @staticmethod
    def options(plain: Arithmetic, weights: Array, is_dilated: bool) -> list[SkinnyMatMul]:
        """For `weights` [height, width, depth, columns]."""
        height, width, depth, columns = weights.shape
        if columns >= plain.lanes:
            return []
        stretch, total = depth if is_dilated else width * depth, height * width * depth
        return [SkinnyMatMul(plain.target, plain.left, plain.right, plain.sums, columns, stretch, total)]

    @property
    def own_cycles(self) -> float:
        # Rows are seldom aligned, so a load from one often counts twice.
        per_step = max(self.columns / 2, 1) * -(-self.stretch // self.lanes) / self.stretch
        return per_step + self.columns * _SUMMING_LANES / self.depth

    def tile_rows(self, columns: int) -> int:
        return max(1, min((self.target.registers - 2) // (self.columns + 1), 8))

    def pack(self, matrices: Array, panel: int) -> Array:
        return np.ascontiguousarray(matrices.swapaxes(-1, -2), self.right).reshape(*matrices.shape[:-2], -1)

    def emit(self, k: KernelBuilder, product: MatMulKernel) -> None:
        for line, row, height in product.row_tiles(k, self.columns):
            self._multiply(k, product, Tile(line, row, height, 0, self.columns))

    def _multiply(self, k: KernelBuilder, product: MatMulKernel, tile: Tile) -> None:
        size, (count, step) = self.sums.itemsize, product.rows.walk[-1]
        rows = [product.rows.start(tile.line, tile.row + i) for i in range(tile.height)]
        sums = self.zeros(k, tile.height, [self.lanes] * tile.width)

        with each_run(k, product.rows.walk, sums) as run:
            for at, lanes in k.pieces(count, [self.lanes], carried=sums):
                offset = run.offset + at * step
                lefts = [padded((row + offset).load(self.left, lanes, step), self.lanes) for row in rows]
                weights = product.columns.start + (run.position + at) * size
                for j in range(tile.width):
                    right = padded((weights + j * self.depth * size).load(self.right, lanes), self.lanes)
                    for i, left in enumerate(lefts):
                        sums[i * tile.width + j] = left.fma(right, sums[i * tile.width + j])
        totals = sum_each(sums)
        starts = range(0, totals.lanes, tile.width)
        product.finish(tile, [totals.shuffle(range(start, start + tile.width)) for start in starts])
