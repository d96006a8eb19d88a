"""The exact sums of one run of 8-bit rows times unsigned codes, in each target's best instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from nnjit.compiler.cpu.block_rows import BIAS_BITS
from nnjit.compiler.cpu.block_weights import U8, BlockLayout
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import I16, I32, Vector
from nnjit.host import Target

_I8 = np.dtype(np.int8)


class BlockSums(ABC):
    groups: int
    """The groups of rows that are multiplied side by side, which hides the instructions' latency."""

    def __init__(self, target: Target, layout: BlockLayout) -> None:
        self.target, self.layout, self.words = target, layout, layout.run // layout.word

    def prepare(self, words: list[Vector]) -> list[Vector]:
        """Return what to keep in registers of one vector of columns, given its codes as a byte each."""
        return words

    @abstractmethod
    def sums(
        self, lefts: Sequence[Pointer], starts: Sequence[Vector], weights: Sequence[Sequence[Vector]]
    ) -> list[list[Vector]]:
        """Return the start plus the products, for each record of rows and each vector of columns."""

    def _word(self, left: Pointer, number: int) -> Vector:
        """Return one word of a row in every lane."""
        if self.target.is_arm:  # It multiplies by a lane of a register.
            return (left + number // 4 * 16).load(I32, 4).splat(4, number % 4)
        return (left + number * 4).load(I32, 1).splat(self.target.lanes)


class _Fused(BlockSums):
    """`vpdpbusd`, `sdot` or `smmla`: an instruction multiplies bytes and adds them to 32-bit sums."""

    def __init__(self, target: Target, layout: BlockLayout) -> None:
        super().__init__(target, layout)
        needs_more_registers = layout.zero_type is not None and target.registers > 16
        self.groups = 4 - needs_more_registers if target.is_x86 else 8 // layout.word
        self._is_centred = target.is_arm and layout.bits == 8  # Arm's bytes are signed on both sides.

    def prepare(self, words: list[Vector]) -> list[Vector]:
        return [word.binary("xor", 0x80) for word in words] if self._is_centred else words

    def sums(
        self, lefts: Sequence[Pointer], starts: Sequence[Vector], weights: Sequence[Sequence[Vector]]
    ) -> list[list[Vector]]:
        sums = [[start.like(BIAS_BITS) if self._is_centred else start] * len(weights) for start in starts]
        for number in range(self.words):
            for left, row in zip(lefts, sums, strict=True):
                x = self._word(left, number) if self.layout.word == 4 else (left + 16 * number).load(I32, 4)
                row[:] = [self._add(total, x, w[number]) for total, w in zip(row, weights, strict=True)]
        return sums

    def _add(self, total: Vector, x: Vector, codes: Vector) -> Vector:
        if self.layout.word == 8:
            return dots.add_square_product(total, x, codes)
        return dots.dot(total, x, codes, _I8) if self.target.is_arm else dots.dot(total, codes, x, U8)


class _InHalfWords(BlockSums):
    """`vpmaddubsw` or `smlal`. Products with codes of 4 bits sum to less than 2**15 in a lane of a run.

    A code of 8 bits is two of those.
    """

    groups = 2

    def prepare(self, words: list[Vector]) -> list[Vector]:
        if self.layout.bits < 8:
            return words
        return [word.binary("and", 15) for word in words] + [word.binary("shr", 4) for word in words]

    def sums(
        self, lefts: Sequence[Pointer], starts: Sequence[Vector], weights: Sequence[Sequence[Vector]]
    ) -> list[list[Vector]]:
        return [self._row(left, start, weights) for left, start in zip(lefts, starts, strict=True)]

    def _row(self, left: Pointer, start: Vector, weights: Sequence[Sequence[Vector]]) -> list[Vector]:
        halves: dict[tuple[int, int], Vector] = {}
        for number in range(self.words):
            x = self._word(left, number)
            for vector, words in enumerate(weights):
                for digit, codes in enumerate(words[number :: self.words]):
                    halves[vector, digit] = self._add(halves.get((vector, digit)), x, codes)
        sums = [start] * len(weights)
        for (vector, digit), half in halves.items():
            sums[vector] = self._widen(sums[vector], half, 16**digit)
        return sums

    def _add(self, total: Vector | None, x: Vector, codes: Vector) -> Vector:
        if not self.target.is_x86:
            products = x.bitcast(_I8).cast(I16) * codes.bitcast(_I8).cast(I16)
            return products if total is None else total + products
        pairs = dots.pair_sums(codes.bitcast(I32), x)
        return pairs if total is None else (total + pairs).settled()

    def _widen(self, total: Vector, halves: Vector, factor: int) -> Vector:
        if self.target.is_x86:
            return dots.dot(total, halves, halves.like(factor), I16)
        wide = halves.cast(I32)
        while wide.lanes > total.lanes:
            wide = wide.shuffle(range(0, wide.lanes, 2)) + wide.shuffle(range(1, wide.lanes, 2))
        return total + wide * factor


def block_sums(target: Target, layout: BlockLayout) -> BlockSums:
    return (_Fused if dots.byte_operands(target) else _InHalfWords)(target, layout)
