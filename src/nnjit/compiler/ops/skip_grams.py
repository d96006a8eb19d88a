"""The n-grams of a sentence, with gaps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnjit import deadline
from nnjit.compiler.graph import UNKNOWN, Array, Op, TensorType
from nnjit.compiler.ops.text import decoded
from nnjit.errors import require


@dataclass(frozen=True)
class SkipGrams(Op):
    """Each choice of `shortest` to `longest` words, joined by spaces, that skips at most `gap` at a time.

    A choice comes after its extensions. A sentence of fewer than `longest` words has none.
    """

    shortest: int
    longest: int
    gap: int

    def infer(self, sentence: TensorType) -> TensorType:
        require(sentence.dtype.hasobject and sentence.rank == 0, f"needs one string, got {sentence}")
        require(0 < self.shortest <= self.longest <= 64, f"cannot join {self.longest} words")
        return sentence.with_shape((UNKNOWN,))

    def reference(self, sentence: Array) -> Array:
        (text,) = decoded(sentence)
        words = re.findall(r"\S+", text, re.ASCII)

        def grams(chosen: list[str], candidates: range) -> Iterator[str]:
            deadline.check()
            for index in candidates if len(chosen) < self.longest else ():
                following = range(index + 1, min(index + self.gap + 2, len(words)))
                yield from grams([*chosen, words[index]], following)
            if len(chosen) >= self.shortest:
                yield " ".join(chosen)

        return np.array([*grams([], range(len(words)))] if len(words) >= self.longest else [], object)
