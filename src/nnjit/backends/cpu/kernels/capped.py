"""Exact products of bytes on x86 without VNNI, from an instruction whose 16-bit sums would saturate.

They cannot where the weights that are summed together total at most 128 on either side of zero. So the panels
hold weights capped to that, and what little exceeds it is multiplied afterwards, from a list.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.kernels.arithmetic import Arithmetic, Right, fits_a_byte
from nnjit.backends.cpu.kernels.frame import Frame
from nnjit.backends.cpu.kernels.matrix import Columns
from nnjit.backends.cpu.kernels.weights import Packed
from nnjit.codegen import dots
from nnjit.codegen.index import Size, divide
from nnjit.codegen.memory import Pointer
from nnjit.codegen.target import Target
from nnjit.codegen.vector import I32, I64, Vector
from nnjit.graph import Array, Dim
from nnjit.plan.views import View

_CAP = 128  # 255 times this still fits int16.
_SAMPLED_VECTORS = 8
_PER_ENTRY, _PER_LIST = 3.5, 3  # instructions for each row, with those that find the entries


@dataclass(frozen=True)
class Capped(Arithmetic):
    run: int = 1
    """The words whose products are summed in 16 bits."""
    overhead: float = 0
    """The instructions that the excess adds to each word."""

    @staticmethod
    def options(target: Target, weights: Array) -> list[Capped]:
        """Those that can multiply by `weights` [..., depth, columns], each with its overhead on a sample."""
        if not dots.has_only_pair_sums(target) or not fits_a_byte(weights):
            return []
        single = Capped(target, np.dtype(np.uint8), np.dtype(np.int8), I32)
        sample = weights[..., : _SAMPLED_VECTORS * single.lanes]
        sample = _padded(sample.reshape(-1, sample.shape[-1]), single)
        words, vectors = len(sample) // single.group, sample.shape[1] // single.lanes

        def with_run(run: int) -> Capped:
            entries = len(_cap(sample.copy(), replace(single, run=run)).words) / vectors
            return replace(
                single, run=run, overhead=(entries * _PER_ENTRY + _PER_LIST * bool(entries)) / words
            )

        return [with_run(run) for run in (1, 2) if run == 1 or weights.shape[-2] % (run * single.group) == 0]

    @property
    def cycles(self) -> float:
        return (2 + 1 / self.run + self.overhead) / 3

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


class CappedWeights(Packed):
    """Each vector of columns has a list of entries: a vector of excess weights, then its word's number."""

    arithmetic: Capped

    def columns(self, k: Frame, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        columns, size = super().columns(k, image, group, first, count), self.arithmetic.target.vector_bytes
        if not self._entries.nbytes:
            return columns
        bounds, entries = k.pointer(self._bounds.item(group)), k.pointer(self._entries)

        def amend(sums: list[Vector], column: Size, words_at: Callable[[Size], list[Pointer]]) -> None:
            vectors = len(sums) // len(words_at(0))
            own = bounds + divide(k.size(first) + column, self.arithmetic.lanes)[0] * I64.itemsize
            for index in range(vectors):
                start, stop = ((own + n * I64.itemsize).word() for n in (index, index + 1))
                part = sums[index::vectors]
                with k.loop(start, stop, size + I64.itemsize, part) as at:
                    excess, rows = (entries + at).load(I32, size // 4), words_at((entries + at + size).word())
                    self.arithmetic.multiply(part, rows, 1, 0, lambda step, index: excess)  # noqa: B023
                sums[index::vectors] = part

        return replace(columns, amend=amend)

    def _pack(self, matrices: Array) -> Array:
        groups, depth, width = matrices.shape
        # The groups side by side, so that one list serves all.
        whole = _padded(matrices, self.arithmetic).swapaxes(0, 1).reshape(depth, -1)
        excess = _cap(whole, self.arithmetic)
        entries = np.hstack([excess.weights.view(np.uint8), excess.words[:, None].astype(I64).view(np.uint8)])
        across = whole.shape[1] // self.arithmetic.lanes // groups
        bounds = np.searchsorted(excess.vectors, np.arange(groups)[:, None] * across + np.arange(across + 1))
        self._bounds, self._entries = (
            View.of_array(bounds.astype(I64) * entries.shape[1]),
            View.of_array(entries),
        )
        return super()._pack(whole.reshape(depth, groups, -1).swapaxes(0, 1)[..., :width])


class _Excess(NamedTuple):
    """Entries in the order of their vectors of columns."""

    vectors: Array
    words: Array
    weights: Array


def _padded(matrices: Array, arithmetic: Capped) -> Array:
    """An int8 copy with whole words and vectors."""
    *batch, depth, width = matrices.shape
    result = np.zeros((*batch, depth + -depth % arithmetic.group, width + -width % arithmetic.lanes), np.int8)
    result[..., :depth, :width] = matrices
    return result


def _cap(matrix: Array, arithmetic: Capped) -> _Excess:
    """Cap `matrix` [depth, columns] in place, and return what was taken off."""
    run, lanes = arithmetic.run, arithmetic.lanes
    # A word's four bytes make two sums, each of one pair. The words of a run add to the same two.
    blocks = matrix.reshape(-1, run, 2, 2, matrix.shape[1] // lanes, lanes)
    magnitude, total = (x.sum((1, 3), np.int16) for x in (np.abs(blocks).view(np.uint8), blocks))
    vectors, runs = np.nonzero((magnitude + np.abs(total) > 2 * _CAP).any((1, 3)).T)
    over = blocks[runs, :, :, :, vectors].astype(np.int16)
    blocks[runs, :, :, :, vectors] = kept = _within_cap(over)
    rest = (over - kept).reshape(-1, 1, 2, 2, lanes)
    first = _within_cap(rest)  # An entry must keep the cap as well, so a word may need two.
    weights = np.stack([first, rest - first], 1).reshape(-1, 4, lanes).swapaxes(1, 2).reshape(-1, 4 * lanes)
    words, used = (runs[:, None] * run + np.arange(run)).repeat(2), weights.any(1)
    return _Excess(vectors.repeat(2 * run)[used], words[used], weights[used].astype(np.int8))


def _within_cap(runs: Array) -> Array:
    """[count, words, sums, pair, lanes], where the later weights of each sum give way to the earlier."""
    result, room = runs.copy(), np.full((2, len(runs), 2, runs.shape[-1]), _CAP, np.int16)
    for word, member in np.ndindex(runs.shape[1], 2):
        result[:, word, :, member] = weights = np.clip(runs[:, word, :, member], -room[0], room[1])
        room -= np.maximum([-weights, weights], 0)
    return result
