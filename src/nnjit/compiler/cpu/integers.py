"""The exact ways to multiply 8-bit activations, beside the dot products that `Arithmetic` knows itself."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.arithmetic import (
    ARM_SLACK,
    TALLEST,
    Arithmetic,
    Right,
    by_element,
    fits_a_byte,
)
from nnjit.compiler.graph import Array, DType
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import I16, I32, I64, Vector
from nnjit.host import Target

_CAP = 128  # 255 times this still fits int16.


def of_int16(target: Target) -> Arithmetic:
    return (Widening if target.is_arm else Arithmetic)(target, I16, I16, I32)


def of_bytes(target: Target, weights: Array) -> list[Arithmetic]:
    """For `weights` [..., depth, columns]."""
    depth = weights.shape[-2]
    if operands := dots.byte_operands(target):
        fills_pairs = "i8mm" in target.features and depth % I64.itemsize == 0 and fits_a_byte(weights)
        return [(Paired if fills_pairs else Arithmetic)(target, *operands, I32)]
    if target.is_x86:
        runs = (1, 2) if depth % (2 * I32.itemsize) == 0 else (1,)
        return [Capped(target, np.dtype(np.uint8), np.dtype(np.int8), I32, run=run) for run in runs]
    return []


@dataclass(frozen=True)
class Capped(Arithmetic):
    """x86 without VNNI has `vpmaddubsw`, whose sums have 16 bits and saturate.

    They cannot where the weights of each sum total at most 128 on either side of zero, so it keeps no more.
    """

    @property
    def own_cycles(self) -> float:
        return (2 + 1 / self.run) / 3

    def keeps_all(self, weights: Array) -> bool:
        return False

    def kept(self, runs: Array) -> Array:
        """A word's four bytes make two sums of a pair each, and all words of a run add to the same two."""
        pairs = super().kept(runs).reshape(*runs.shape[:2], 2, 2, runs.shape[-1])
        below, above = np.full((2, len(runs), 2, runs.shape[-1]), _CAP, np.int16)
        for word, member in np.ndindex(runs.shape[1], 2):
            pairs[:, word, :, member] = weights = np.clip(pairs[:, word, :, member], -below, above)
            above -= np.maximum(weights, 0)
            below += np.minimum(weights, 0)
        return pairs.reshape(runs.shape)

    def tile_rows(self, columns: int) -> int:
        """Beside the sums: a run's words, their products, ones, and for single words the weights."""
        vectors = -(-columns // self.lanes)
        free = self.target.registers - 2 * self.run - 1 - (vectors if self.run == 1 else 0)
        return max(1, min(free // vectors, 8))

    def multiply(
        self, sums: list[Vector], rows: Sequence[Pointer], count: int, stride: Size, right: Right
    ) -> None:
        vectors = len(sums) // len(rows)
        right = functools.cache(right) if self.run == 1 else right
        for first in range(0, count, self.run):
            steps = range(first, min(first + self.run, count))
            for i, row in enumerate(rows):
                words = [(row + step * stride).load(I32, self.lanes, 0) for step in steps]
                for index in range(vectors):
                    pairs = (dots.pair_sums(w, right(n, index)) for w, n in zip(words, steps, strict=True))
                    j = i * vectors + index
                    sums[j] = dots.add_pairs(sums[j], functools.reduce(operator.add, pairs))


@dataclass(frozen=True)
class Widening(Arithmetic):
    """Plain NEON has no dot product, but multiplies half a vector of int16 by one element into int32.

    So a packed vector holds the first elements of its words, and then the second ones.
    """

    @property
    def own_cycles(self) -> float:
        return 1

    def pack(self, matrices: Array, panel: int) -> Array:
        packed = super().pack(matrices, panel)
        return packed.reshape(-1, self.lanes, 2).swapaxes(1, 2).reshape(packed.shape)

    def multiply(
        self, sums: list[Vector], rows: Sequence[Pointer], count: int, stride: Size, right: Right
    ) -> None:
        vectors = len(sums) // len(rows)
        lefts = [by_element(row, self.left, count, stride, self.lanes, 2) for row in rows]
        for step in range(count):
            rights = [right(step, index).bitcast(self.right) for index in range(vectors)]
            for half, (i, left) in itertools.product((0, 1), enumerate(lefts)):
                element = left(2 * step + half)
                for j, vector in enumerate(rights, i * vectors):
                    sums[j] = dots.add_long_product(sums[j], element, vector, half)


@dataclass(frozen=True)
class Paired(Arithmetic):
    """`smmla` multiplies two rows by two columns, eight bytes deep. So each sum is a square of 2 × 2."""

    shuffles_per_row = 0.5

    @property
    def word(self) -> DType:
        return I64

    def tile_rows(self, columns: int) -> int:
        # A pair of rows takes two registers of words and two for each vector of sums.
        pairs = (self.target.registers - 2 - ARM_SLACK) // (2 * -(-columns // self.lanes) + 2)
        return max(2, min(2 * pairs, TALLEST))

    def zeros(self, k: IRBuilder, height: int, widths: Sequence[int]) -> list[Vector]:
        return super().zeros(k, height + height % 2, widths)

    def multiply(
        self, sums: list[Vector], rows: Sequence[Pointer], count: int, stride: Size, right: Right
    ) -> None:
        pairs = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))  # A lone row is its own partner.
        squares = len(sums) // len(pairs)
        for first in range(0, count, 2):
            steps = min(2, count - first)
            loaded = [[(row + first * stride).load(I64, steps, stride) for row in pair] for pair in pairs]
            lefts = [[upper.shuffle([n, steps + n], lower) for upper, lower in loaded] for n in range(steps)]
            for n, index in itertools.product(range(steps), range(squares // 2)):
                vector = right(first + n, index)
                for half, (i, left) in itertools.product((0, 1), enumerate(lefts[n])):
                    j = i * squares + 2 * index + half
                    sums[j] = self.accumulate(sums[j], left, vector.shuffle([2 * half, 2 * half + 1]))

    def totals(self, sums: list[Vector], vectors: int) -> list[list[Vector]]:
        return [
            [a.shuffle(lanes, b) for a, b in zip(pair[::2], pair[1::2], strict=True)]
            for pair in super().totals(sums, 2 * vectors)
            for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]

    def accumulate(self, sums: Vector, left: Vector, right: Vector) -> Vector:
        return dots.add_square_product(sums, left, right)
