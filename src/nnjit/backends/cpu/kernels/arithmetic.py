"""What the matrix kernel multiplies with. Narrow types come in words: groups along the depth that one
instruction multiplies and sums. So floats and integers share the kernel, the tiles and the packing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnjit.codegen import dots
from nnjit.codegen.index import Size
from nnjit.codegen.memory import Pointer
from nnjit.codegen.target import Target
from nnjit.codegen.vector import Vector
from nnjit.graph import Array, DType

_TALLEST = 12


@dataclass(frozen=True)
class Arithmetic:
    target: Target
    left: DType
    right: DType
    sums: DType

    @staticmethod
    def plain(target: Target, dtype: DType) -> Arithmetic:
        return Arithmetic(target, dtype, dtype, dtype)

    @staticmethod
    def of_integers(target: Target, weights: Array) -> Arithmetic:
        """The quickest exact way to multiply 8-bit activations by `weights`."""
        fits_a_byte = not weights.size or (weights.min() >= -128 and weights.max() <= 127)
        left, right = dots.byte_operands(target) if fits_a_byte else dots.WORD_OPERANDS
        return Arithmetic(target, left, right, np.dtype(np.int32))

    @staticmethod
    def of_bfloat16(target: Target) -> Arithmetic | None:
        if "avx512bf16" not in target.features:
            return None
        import ml_dtypes

        return Arithmetic(
            target, np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
        )

    @property
    def group(self) -> int:
        """The elements in a word."""
        return self.sums.itemsize // self.left.itemsize

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.sums.itemsize

    def tile_rows(self, columns: int) -> int:
        """As many as the registers hold beside the operands."""
        vectors = -(-columns // self.lanes)
        is_fused = self.target.has_fma if self.group == 1 else dots.is_fused(self.target, self.left)
        free = self.target.registers - vectors - (not is_fused)
        rows = free // (vectors + 1) if self.target.is_arm else (free - 1) // vectors
        return max(1, min(rows, _TALLEST if self.target.registers > 16 else 8))

    def panel(self, columns: int, rows: int) -> int:
        """The panel width that wastes the fewest cycles on this shape."""
        total = -(-columns // self.lanes)

        def cycles(vectors: int) -> float:
            tiles = -(-rows // self.tile_rows(vectors * self.lanes))
            height = rows / tiles
            loads = (height + vectors) / 2
            # Two units with a latency of four cycles; fewer loads break ties.
            return tiles * (max(height * vectors / 2, 4, loads) + loads / 8) if vectors else 0

        def cost(vectors: int) -> float:
            return total // vectors * cycles(vectors) + (cycles(total % vectors) if total % vectors else 0)

        options = [
            n for n in (1, 2, 3, 4, 8) if n <= total and (n <= self.target.registers // 8 + 1 or rows < 4)
        ]
        return min(options or [1], key=cost) * self.lanes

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

    def words(self, start: Pointer, count: int, stride: Size) -> Callable[[int], Vector]:
        """A function that gives each of `count` words of the left operand in all lanes."""
        if self.target.is_arm and count == self.lanes and stride == self.sums.itemsize:
            loaded = start.load(self.sums, count)  # One load serves several multiplications by element.
            return lambda index: loaded.splat(self.lanes, index)
        return lambda index: (start + index * stride).load(self.sums, self.lanes, 0)

    def accumulate(self, sums: Vector, left: Vector, right: Vector) -> Vector:
        return left.fma(right, sums) if self.group == 1 else dots.dot(sums, left, right, self.left)
