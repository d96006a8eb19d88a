"""The form in which a GPU writes to a cache that stays in place."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Dim, Op, TensorType
from nnjit.compiler.ops.caches import WriteCache
from nnjit.compiler.ops.scatter import Scatter


@dataclass(frozen=True)
class AppendRows(Op):
    """`WriteCache.in_place` as one operator: the new rows on the past, which zeros pad to `length`.

    The new rows may have a wider type than the past, and are then rounded.
    """

    length: Dim

    def infer(self, past: TensorType, new: TensorType, starts: TensorType) -> TensorType:
        return WriteCache(self.length).infer(past, TensorType(past.dtype, new.shape), starts)

    def reference(self, past: Array, new: Array, starts: Array) -> Array:
        padded = np.pad(past, [(0, 0), (0, 0), (0, int(self.length) - past.shape[2]), (0, 0)])
        return Scatter((2,)).reference(padded, new, starts + np.arange(new.shape[2])[:, None])
