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

    The new rows may have a wider type than the past, and are then rounded. The inputs are a past and its new
    rows for each result, all of one form, and last the starts.
    """

    length: Dim

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        past, new, *_, starts = inputs
        result = WriteCache(self.length).infer(past, TensorType(past.dtype, new.shape), starts)
        return (result,) * (len(inputs) // 2)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        places = inputs[-1] + np.arange(inputs[1].shape[2])[:, None]
        padding = [(0, 0), (0, 0), (0, int(self.length) - inputs[0].shape[2]), (0, 0)]
        pairs = zip(inputs[:-1:2], inputs[1::2], strict=True)
        return tuple(Scatter((2,)).reference(np.pad(past, padding), new, places) for past, new in pairs)
