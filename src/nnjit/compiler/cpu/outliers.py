"""Byte products with weights that do not quite suit the instruction, such as uint8 less its zero point.

The panels hold what the arithmetic can keep. The little that exceeds it is multiplied afterwards, from a list
for each vector of columns. An entry is a vector of weights, and then the number of their word.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.matmul import Columns
from nnjit.compiler.cpu.weights import Packed
from nnjit.compiler.graph import Array, Dim
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import I32, I64, Vector
from nnjit.compiler.views import View

_SAMPLED_VECTORS = 8
_PER_ENTRY, _PER_LIST = 1.2, 1  # cycles for each row


def with_outliers(arithmetic: Arithmetic, weights: Array) -> Arithmetic:
    """With the cost of what it leaves of `weights` [..., columns], as a sample of the columns shows it."""
    if arithmetic.keeps_all(weights):
        return arithmetic
    step = -(-weights.shape[-1] // (_SAMPLED_VECTORS * arithmetic.lanes))
    chosen = weights[..., ::step]
    sample = _padded(chosen.reshape(-1, chosen.shape[-1]), arithmetic)
    entries = len(_split(sample, arithmetic)[1].words) / (sample.shape[1] // arithmetic.lanes)
    cycles = entries * _PER_ENTRY + min(entries, 1) * _PER_LIST
    return replace(arithmetic, outlier_cycles=cycles / (len(sample) // arithmetic.group))


class WithOutliers(Packed):
    def columns(self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        columns, lanes = super().columns(k, image, group, first, count), self.arithmetic.lanes
        if not self._entries.nbytes:
            return columns
        bounds, entries = k.pointer(self._bounds.item(group)), k.pointer(self._entries)
        size = lanes * I32.itemsize

        def add(sums: list[Vector], vector: Size, words_at: Callable[[Size], list[Pointer]]) -> list[Vector]:
            start, stop = ((bounds + (vector + n) * I64.itemsize).word() for n in (0, 1))
            with k.loop(start, stop, size + I64.itemsize, sums) as at:
                weights, rows = (entries + at).load(I32, lanes), words_at((entries + at + size).word())
                self.arithmetic.multiply(sums, rows, 1, 0, lambda step, index: weights)
            return sums

        def amend(sums: list[Vector], column: Size, words_at: Callable[[Size], list[Pointer]]) -> None:
            vectors, leftmost = len(sums) // len(words_at(0)), divide(k.size(first) + column, lanes)[0]
            for index in range(vectors):
                sums[index::vectors] = add(sums[index::vectors], leftmost + index, words_at)

        return replace(columns, amend=amend)

    def _pack(self, matrices: Array) -> Array:
        groups, depth, width = matrices.shape
        side_by_side = _padded(matrices, self.arithmetic).swapaxes(0, 1).reshape(depth, -1)
        kept, outliers = _split(side_by_side, self.arithmetic)
        entries = np.hstack(
            [outliers.weights.view(np.uint8), outliers.words[:, None].astype(I64).view(np.uint8)]
        )
        across = -(-width // self.arithmetic.lanes)
        bounds = np.searchsorted(
            outliers.vectors, np.arange(groups)[:, None] * across + np.arange(across + 1)
        )
        self._bounds = View.of_array(bounds.astype(I64) * entries.shape[1])
        self._entries = View.of_array(entries)
        return super()._pack(kept.reshape(depth, groups, -1).swapaxes(0, 1)[..., :width])


class _Entries(NamedTuple):
    """In the order of their vectors of columns."""

    vectors: Array
    words: Array
    weights: Array


def _padded(matrices: Array, arithmetic: Arithmetic) -> Array:
    """An int16 copy with whole words and vectors."""
    *batch, depth, width = matrices.shape
    result = np.zeros(
        (*batch, depth + -depth % arithmetic.group, width + -width % arithmetic.lanes), np.int16
    )
    result[..., :depth, :width] = matrices
    return result


def _split(matrix: Array, arithmetic: Arithmetic) -> tuple[Array, _Entries]:
    """The part of `matrix` [depth, columns] that the panels hold, and the rest."""
    blocks = matrix.reshape(-1, arithmetic.run, arithmetic.group, matrix.shape[1])
    kept = arithmetic.kept(blocks)
    rest = (blocks - kept).reshape(
        -1, arithmetic.group, matrix.shape[1] // arithmetic.lanes, arithmetic.lanes
    )
    vectors, words = np.nonzero(np.bitwise_or.reduce(rest, 1).any(-1).T)
    left, parts = rest[words, :, vectors][:, None], []
    while left.any():  # An entry is bound as the panels are, so a word may need several.
        parts.append(arithmetic.kept(left))
        left = left - parts[-1]
    weights = np.concatenate(parts or [left], 1).swapaxes(2, 3).astype(np.int8)
    used = np.nonzero(weights.any((2, 3)))
    entries = _Entries(vectors[used[0]], words[used[0]], weights[used].reshape(-1, arithmetic.lanes * 4))
    return kept.reshape(matrix.shape), entries
