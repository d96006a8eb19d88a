"""Which keys each query sees. Attention skips the blocks of keys that none of its queries see."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.cores import LANE
from nnjit.compiler.gpu.index import Code, Index
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.gpu.tensors import Tensor
from nnjit.compiler.graph import Dim, DType, dims
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_VANISHING = 128.0
"""A score that is so far below the highest has the weight 0 in float32."""


class Hiding(NamedTuple):
    """What proves, in a run, that the masks hide keys."""

    margins: View
    """For each query: how far at least the masks lower the scores outside its bounds."""
    magnitudes: View
    """[parts, 4]: the high bits of the largest magnitudes in some of the queries, the keys and the values."""
    is_measured: Dim
    dtype: DType
    depth: int
    scale: float


@dataclass(frozen=True)
class Visibility:
    """The masks of `Attention`, as [*batch, queries, keys], and what is known of each query's keys.

    `bounds` are each query's first key and its end. With `hiding`, they come from the masks, which change
    no score between them.
    """

    masks: Sequence[View] = ()
    bounds: Sequence[View] = ()
    hiding: Hiding | None = None

    @property
    def views(self) -> list[View]:
        return [*self.masks, *self.bounds, *(self.hiding[:2] if self.hiding else ())]

    @property
    def always_masks(self) -> bool:
        return bool(self.masks) and not self.hiding

    def declare_reach(self, k: Kernel) -> None:
        """Have a warp find the `reach` of the scores: a key that the masks lower by more is surely hidden.

        It is NaN unless all queries, keys and values are finite.
        """
        if not (hiding := self.hiding):
            return
        k.line(f"f32 reach = {scalars.literal(math.inf, F32)};")
        with k.when(str(k.size(hiding.is_measured))):
            count, table = int(hiding.magnitudes.shape[0]), Tensor(k, hiding.magnitudes)
            parts = [table.load([Code(f"min({LANE + i}, {count - 1})"), 0], 4) for i in range(0, count, WARP)]
            tops = (functools.reduce("max({}, {})".format, (part[i] for part in parts)) for i in range(3))
            query, key, value = (
                k.variable("const f32", scalars.from_stored(f"(u16)(warp_max({top}) >> 16)", hiding.dtype))
                for top in tops
            )
            factor, least = (scalars.literal(x, F32) for x in (2 * hiding.scale, _VANISHING))
            k.line(f"reach = {query} * {key} * {hiding.depth} * {factor} + {least} + ({value} - {value});")

    def of_query(self, k: Kernel, batch: Index, query: Index, length: Dim) -> tuple[Index, Index, str]:
        """Return the query's bounds within `length`, and the condition that it sees nothing else."""

        def load(view: View) -> str:
            row = Code(f"min({query}, {k.size(view.shape[-2] - 1)})")
            return Tensor(k, view, [view.rank - 2, 1, 1]).load([batch, row, 0])[0]

        limit = k.wide_size(length)
        first, end = (
            k.index(Code(f"(i32)({x} < 0 ? 0 : {x} < {limit} ? {x} : {limit})"))
            for x in map(load, self.bounds)
        )
        return first, end, f"BITCAST(f32, {load(self.hiding.margins)}) > reach" if self.hiding else "true"

    def blocks(
        self, k: Kernel, rows: Sequence[tuple[Index, Index]], length: Dim, keys: int
    ) -> tuple[Index, Index]:
        """Return the first block of `keys` keys that any of a warp's queries sees, and the end.

        `rows` holds the batch and the query of each one that a lane answers for.
        """
        if not self.bounds:
            return 0, k.size(dims.ceil_div(length, keys))
        least, most = k.variable("i32", k.size(length)), k.variable("i32", 0)
        for batch, query in rows:
            first, end, hides = self.of_query(k, batch, query, length)
            k.line(
                f"if (!({hides})) {least} = 0, {most} = {k.size(length)};",
                f"if ({first} < {end}) {least} = min({least}, {first}), {most} = max({most}, {end});",
            )
        return k.index(Code(f"warp_min({least})") // keys), k.index(
            (Code(f"warp_max({most})") + (keys - 1)) // keys
        )
