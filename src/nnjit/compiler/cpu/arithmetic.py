"""What the matrix kernel multiplies with. Narrow types come in words: groups along the depth that one
instruction multiplies and sums. So floats and integers share the kernel, the tiles and the packing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from nnjit.compiler.cpu.kernel import LINE
from nnjit.compiler.graph import Array, DType
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector
from nnjit.host import Target
from nnjit.lazy import importing

Right = Callable[[int, int], Vector]
"""Loads the right operand: takes a step along the depth, and which of the tile's vectors."""

TALLEST = 12
_CROWDED = 28
ARM_SLACK = 2  # Registers left free. LLVM loads ahead for in-order cores, and would spill without them.


@dataclass(frozen=True)
class Arithmetic:
    target: Target
    left: DType
    right: DType
    sums: DType
    _: KW_ONLY
    run: int = 1
    """The words that are multiplied together."""
    outlier_cycles: float = 0
    """What the weights that it does not keep add to `cycles`."""
    widens: bool = False
    """Whether the right operand is narrower in memory than in registers."""
    panel_rank: int = 0
    """Which width of panel to take, in the order of their estimates."""
    shuffles_per_row: ClassVar[float] = 0
    """The instructions that prepare a word of one row, which a wider tile makes better use of."""

    @staticmethod
    def plain(target: Target, dtype: DType) -> Arithmetic:
        return Arithmetic(target, dtype, dtype, dtype)

    @staticmethod
    def of_float16(target: Target, weights: Array) -> Arithmetic | None:
        """Twice the lanes. The sums are float16 as well."""
        if "fullfp16" not in target.features or not np.abs(weights).max() <= np.finfo(np.float16).max:
            return None
        return Arithmetic.plain(target, np.dtype(np.float16))

    @staticmethod
    def of_bfloat16(target: Target) -> Arithmetic | None:
        if "avx512bf16" not in target.features:
            return None
        with importing:
            import ml_dtypes

        return Arithmetic(
            target, np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
        )

    @property
    def word(self) -> DType:
        """The type in which words are loaded."""
        return self.sums

    @property
    def group(self) -> int:
        """The elements in a word."""
        return self.word.itemsize // self.left.itemsize

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.sums.itemsize

    @property
    def cycles(self) -> float:
        """About what one word times one vector takes."""
        return self.own_cycles + self.outlier_cycles

    @property
    def own_cycles(self) -> float:
        return 0.5 if self.group == 1 or dots.is_fused(self.target, self.left) else 2 / 3

    @property
    def unroll(self) -> int:
        """Arm loads four words of a row at once. With SSE, unrolled sums change registers and spill."""
        return 4 if self.target.is_arm else 2 if self.target.has_fma else 1

    def keeps_all(self, weights: Array) -> bool:
        return self.right.itemsize > 1 or fits_a_byte(weights)

    def kept(self, runs: Array) -> Array:
        """As much of int16 weights [count, words, elements, columns] as it can multiply by, as bytes."""
        return np.clip(runs, -128, 127)

    def tile_rows(self, columns: int) -> int:
        """As many as the registers hold beside the operands."""
        vectors = -(-columns // self.lanes)
        is_fused = self.target.has_fma if self.group == 1 else dots.is_fused(self.target, self.left)
        free = self.target.registers - vectors - (not is_fused)
        rows = (free - ARM_SLACK) // (vectors + 1) if self.target.is_arm else (free - 1) // vectors
        return max(1, min(rows, TALLEST if self.target.registers > 16 else 8))

    def panel(self, columns: int, rows: int) -> int:
        """The panel width that wastes the fewest cycles on this shape."""
        total = -(-columns // self.lanes)

        def cycles(vectors: int) -> float:
            tiles = -(-rows // self.tile_rows(vectors * self.lanes))
            height = rows / tiles
            work, loads = height * (vectors + self.shuffles_per_row) / 2, (height + vectors) / 2
            # Two units with a latency of four cycles; fewer loads break ties.
            return tiles * (max(work, 4, loads) + loads / 8) if vectors else 0

        def cost(vectors: int) -> float:
            return total // vectors * cycles(vectors) + (cycles(total % vectors) if total % vectors else 0)

        options = [
            n for n in (1, 2, 3, 4, 8) if n <= total and (n <= self.target.registers // 8 + 1 or rows < 4)
        ]
        return sorted(options or [1], key=cost)[: self.panel_rank + 1][-1] * self.lanes

    def panel_of_lines(self, columns: int, rows: int) -> int:
        """The same in whole cache lines, for a right operand that lies in rows, so no panels share one."""
        panel, line = self.panel(columns, rows), LINE // self.word.itemsize
        return panel - panel % line if line < panel < columns else panel

    def pack(self, matrices: Array, panel: int) -> Array:
        """[..., depth, columns] to [..., elements]: by panel, then by word, padded to whole vectors."""
        *batch, depth, columns = matrices.shape
        padded, whole = -(-columns // self.lanes) * self.lanes, columns // panel * panel
        words = matrices.reshape(*batch, depth // self.group, self.group, columns).swapaxes(-1, -2)
        packed, rows = np.zeros((*batch, depth * padded), self.right), words.shape[:-2]
        body = packed[..., : depth * whole].reshape(*batch, whole // panel, rows[-1], panel, self.group)
        body[...] = words[..., :whole, :].reshape(*rows, whole // panel, panel, self.group).swapaxes(-3, -4)
        tail = packed[..., depth * whole :].reshape(*rows, padded - whole, self.group)
        tail[..., : columns - whole, :] = words[..., whole:, :]
        return packed

    def zeros(self, k: IRBuilder, height: int, widths: Sequence[int]) -> list[Vector]:
        """The sums of a tile, whose rows are vectors of these widths."""
        return [k.full(0, self.sums, width) for _ in range(height) for width in widths]

    def multiply(
        self, sums: list[Vector], rows: Sequence[Pointer], count: int, stride: Size, right: Right
    ) -> None:
        """Add to a tile's `sums` the products of each row's next `count` words, `stride` bytes apart."""
        vectors, lefts = len(sums) // len(rows), [self._words(row, count, stride) for row in rows]
        # With nearly all registers taken, LLVM would load ahead on AVX-512, or widen ahead, and spill.
        most = min(self.target.registers - 2, _CROWDED) if self.widens else _CROWDED
        is_crowded = self.target.is_x86 and len(sums) + vectors > most
        for step in range(count):
            rights = [right(step, index) for index in range(vectors)]
            for i, left in enumerate(lefts):
                word = left(step)
                for j, vector in enumerate(rights, i * vectors):
                    total = self.accumulate(sums[j], word.first(vector.lanes), vector)
                    sums[j] = total.settled() if is_crowded and vector.lanes == self.lanes else total

    def totals(self, sums: list[Vector], vectors: int) -> list[list[Vector]]:
        """The vectors of each row of a finished tile."""
        return [sums[start : start + vectors] for start in range(0, len(sums), vectors)]

    def accumulate(self, sums: Vector, left: Vector, right: Vector) -> Vector:
        return left.fma(right, sums) if self.group == 1 else dots.dot(sums, left, right, self.left)

    def _words(self, row: Pointer, count: int, stride: Size) -> Callable[[int], Vector]:
        """A function that gives each of a row's words in all lanes."""
        if self.target.is_arm:
            return by_element(row, self.sums, count, stride, self.lanes)
        return lambda step: (row + step * stride).load(self.sums, self.lanes, 0)


def fits_a_byte(weights: Array) -> bool:
    return weights.dtype == np.int8 or bool(weights.min() >= -128 and weights.max() <= 127)


def by_element(
    row: Pointer, dtype: DType, count: int, stride: Size, lanes: int, group: int = 1
) -> Callable[[int], Vector]:
    """Gives each element of `count` words in all lanes. NEON multiplies by a lane, so they share loads."""
    word = group * dtype.itemsize
    together = row.function.target.vector_bytes // word if stride == word else 1

    @functools.cache
    def load(first: int) -> Vector:
        return (row + first * stride).load(dtype, min(together, count - first) * group)

    return lambda index: load(index // group // together * together).splat(lanes, index % (together * group))
