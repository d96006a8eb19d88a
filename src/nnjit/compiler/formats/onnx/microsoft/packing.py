"""Sequences of different lengths that lie end to end on one axis, as servers batch their requests."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Dim, Operand, Value
from nnjit.compiler.ops.elementwise import cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import Iota, concat, narrow, reshape, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require


@dataclass(frozen=True)
class Packing:
    """Where each sequence lies among the tokens. Both fields are int64 of [sequences, 1]."""

    starts: Value
    lengths: Value
    tokens: Dim

    @staticmethod
    def of(offsets: Value, tokens: Dim) -> Packing:
        """From the start of each sequence, followed by the end of the last."""
        require(offsets.rank == 1 and offsets.size > 1, f"needs the offsets of sequences, got {offsets.type}")
        column = unsqueeze(cast(offsets, np.int64), 1)
        starts, ends = (narrow(column, 0, first, offsets.size - 1) for first in (0, 1))
        return Packing(starts, ends - starts, tokens)

    @staticmethod
    def uniform(count: Dim, length: Dim) -> Packing:
        starts = positions((count, 1), 0) * length
        return Packing(starts, starts * 0 + length, count * length)

    @property
    def count(self) -> Dim:
        return self.starts.shape[0]

    def token_places(self) -> tuple[Value, Value]:
        """Return each token's sequence, and its position in that."""
        tokens = Iota.of(length=self.tokens)
        sequences = reduce("sum", cast(tokens >= self.starts + self.lengths, np.int64), [0], keep=False)
        return sequences, tokens - gather(reshape(self.starts, [self.count]), sequences, 0)

    def read(
        self, x: Value, places: Value, sequences: Value | None = None, past: Value | None = None
    ) -> Value:
        """Return the tokens of `x` at `places` in `sequences`, which are by default one for each row.

        A negative place lies in `past`, of [sequences, positions, ...]. One beyond the end gives any token.
        """
        sequences = sequences or positions((self.count, *[1] * (places.rank - 1)), 0)
        tokens = clip(gather(reshape(self.starts, [self.count]), sequences, 0) + places, 0, self.tokens - 1)
        if not past:
            return gather(x, tokens, 0)
        require(past.rank == x.rank + 1, f"{past.type} cannot be the past of {x.type}")
        history = past.shape[1]
        sources = concat([x, reshape(past, (self.count * history, *past.shape[2:]))], 0)
        return gather(sources, where(places < 0, (sequences + 1) * history + places + self.tokens, tokens), 0)

    def windows(self, x: Value, past: Value, offsets: Value) -> Value:
        """Return [tokens, offsets, ...]: what lies at each of the `offsets` from each token."""
        sequences, places = (unsqueeze(y, 1) for y in self.token_places())
        return self.read(x, places + offsets, sequences, past)

    def present(self, x: Value, past: Value) -> Value:
        """Return the next `past`: as many of each sequence's last tokens."""
        history = past.shape[1]
        return self.read(x, self.lengths - history + Iota.of(length=history), past=past)

    def captured(self, firsts: Value, counts: Value | None, fill: Operand = 0) -> Value:
        """Return `firsts`, of [sequences, positions, ...], with `fill` past each one's count or end."""
        limits = (
            clip(self.lengths, None, reshape(cast(counts, np.int64), self.lengths.shape)) if counts else 0
        )
        is_kept = Iota.of(length=firsts.shape[1]) < limits
        return where(unsqueeze(is_kept, *range(2 - firsts.rank, 0)), firsts, fill)
