"""Groups with fewer columns than a vector has lanes are joined into block-diagonal matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.matmul import Amend
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector

_U32 = np.dtype(np.uint32)


@dataclass(frozen=True)
class JoinedGroups:
    """`count` groups side by side, each of `depth` input channels and `width` columns."""

    arithmetic: Arithmetic
    count: int
    depth: int
    width: int

    @staticmethod
    def choose(arithmetic: Arithmetic, groups: int, depth: int, width: int) -> JoinedGroups:
        """Join the fewest that fill a vector. Vectors are shortened where the longest would waste much."""

        def filling(option: Arithmetic) -> JoinedGroups:
            count = next(
                (n for n in range(1, groups) if groups % n == 0 and n * width >= option.lanes), groups
            )
            return JoinedGroups(option, count, depth, width)

        if groups == 1 or arithmetic.group > 1:
            return filling(arithmetic)
        target = arithmetic.target
        targets = [target._replace(vector_bytes=n) for n in (64, 32, 16) if n <= target.vector_bytes]
        options = [filling(replace(arithmetic, target=option)) for option in targets]
        return min(options, key=lambda option: -(-option.count * width // option.arithmetic.lanes))

    def block_diagonal(self, weights: Array) -> Array:
        """Return `weights` [height, width, depth, columns] with `count` times the depth."""
        if self.count == 1:
            return weights
        split = weights.reshape(*weights.shape[:-1], -1, self.count, self.width)
        merged = np.zeros((*weights.shape[:-2], self.count, *split.shape[-4:]), weights.dtype)
        for member in range(self.count):
            merged[..., member, :, :, member, :] = split[..., member, :]
        return merged.reshape(*weights.shape[:-2], self.count * self.depth, weights.shape[-1])

    def keep_apart(self, k: KernelBuilder, panels: Pointer, words: Size, first: Size) -> Amend | None:
        """Return what redoes a float tile that holds a NaN. `panels` begin with column `first`.

        The zeros between the blocks turn one group's NaN or infinity into NaN for its neighbours. So the
        second pass adds each product to the lanes of its own group only.
        """
        arithmetic, lanes = self.arithmetic, self.arithmetic.lanes
        if self.count == 1 or arithmetic.sums.kind != "f":
            return None

        def amend(sums: list[Vector], column: Size, words_at: Callable[[Size], list[Pointer]]) -> None:
            height, size = len(words_at(0)), arithmetic.word.itemsize
            vectors = len(sums) // height
            total = functools.reduce(Vector.__add__, sums[::vectors])  # Every vector spans a border.
            with k.rarely(total.binary("ne", total).any(), sums):
                sums[:] = arithmetic.zeros(k, height, [lanes] * vectors)
                with k.loop(0, words, 1, sums) as word:
                    member = divide(divide(word, self.depth // arithmetic.group)[0], self.count)[1]
                    start = panels + (column * words + word * (vectors * lanes)) * size
                    weights = [
                        (start + j * lanes * size).load(arithmetic.word, lanes) for j in range(vectors)
                    ]
                    places = [first + column + j * lanes - member * self.width for j in range(vectors)]
                    own = [
                        Vector.counting(k, n, 1, lanes).cast(_U32).binary("lt", self.width) for n in places
                    ]
                    grown = list(sums)
                    arithmetic.multiply(grown, words_at(word), 1, 0, lambda step, j: weights[j])
                    sums[:] = [own[n % vectors].where(grown[n], old) for n, old in enumerate(sums)]

        return amend
