"""Which keys each query sees. Attention skips the blocks of keys that none of its queries see."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.cores import LANE
from nnjit.compiler.gpu.index import Code, Index, common_width
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.tensors import Tensor
from nnjit.compiler.graph import Dim, DType, TensorType, dims, product
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

if TYPE_CHECKING:
    from nnjit.compiler.gpu.lowering import GpuLowering

_HIDING = {"float16": -65504.0, "bfloat16": -1e30}
"""A mask hides a key with this number or less: only scores that overflow the type could make up for it."""
_FEWEST_SURVEYED_KEYS = 256


@dataclass(frozen=True)
class Visibility:
    """The masks of `Attention`, as [*batch, queries, keys], and what is known of each query's keys.

    `bounds` are each query's first key and its end. With `hides`, they come from the masks: between them the
    masks change no score, and where `hides` is not 0 they hide all other keys.
    """

    masks: Sequence[View] = ()
    bounds: Sequence[View] = ()
    hides: View | None = None

    @property
    def views(self) -> list[View]:
        return [*self.masks, *self.bounds, *filter(None, [self.hides])]

    @property
    def always_masks(self) -> bool:
        return bool(self.masks) and not self.hides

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
        return first, end, f"{load(self.hides)} != 0" if self.hides else "true"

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


def surveyed(lowering: GpuLowering, given: Visibility, dtype: DType, is_on: Dim) -> Visibility:
    """Return it with bounds, if its masks are long. A kernel finds those once for all layers."""
    masks = given.masks
    if given.bounds or not masks:
        return given
    *leading, length = masks[0].shape
    if isinstance(length, int) and length < _FEWEST_SURVEYED_KEYS:
        return given
    distinct = [n if any(x.varies_along(axis) for x in masks) else 1 for axis, n in enumerate(leading)]
    compact = [x.slice([0] * x.rank, [1] * x.rank, (*distinct, length)) for x in masks]

    def survey() -> View:
        table = View.temporary(TensorType(scalars.I32, (*distinct, 4)))
        _emit_survey(k := Kernel(lowering.device), compact, _HIDING[dtype.name], table)
        lowering.add_kernel(k, "survey", "survey of a mask", 0, [*compact, table], is_on)
        return table

    table = lowering.shared_copy(("survey", is_on, *map(_identity, compact)), survey)
    first, end, hides = (table.narrow(-1, i, 1).broadcast((*leading, 1)) for i in range(3))
    return Visibility(masks, [first, end], hides)


def _identity(view: View) -> Hashable:
    """Return what is equal for equal masks. An export may give each layer its own copy of a constant."""
    if (content := view.storage.content) is None or view.lookups:
        return view
    return hashlib.sha256(content.tobytes()).digest(), view.type, view.strides, view.offset


def _emit_survey(k: Kernel, masks: Sequence[View], hiding: float, table: View) -> None:
    """A warp finds one row's `bounds` and `hides`. The bounds are empty unless its zeros lie in one run."""
    *leading, length = masks[0].shape
    lanes, rows = common_width(4, length), product(leading)
    k.groups = dims.ceil_div(rows, k.threads // WARP)
    row = k.index((GROUP * k.threads + THREAD) // WARP)
    k.line("await_inputs();", f"if ({row} >= {k.size(rows)}) return;")
    k.line(f"i32 first = {k.size(length)}, end = 0, zeros = 0, shown = 0;")
    with k.loop(k.size(dims.ceil_div(length, lanes * WARP))) as trip:
        key = k.index((trip * WARP + LANE) * lanes)
        inside = f"{key} < {k.size(length)}"
        added, *chosen = (Tensor(k, x, [len(leading), 1]).load([row, key], lanes, inside) for x in masks)
        for lane in range(lanes):
            is_zero = " && ".join([inside, f"{added[lane]} == 0", *(x[lane] for x in chosen)])
            k.line(
                f"if ({is_zero}) first = min(first, {key + lane}), end = {key + lane + 1}, zeros++;",
                f"shown += {inside} && !({added[lane]} <= {scalars.literal(hiding, scalars.F32)});",
            )
    k.line("first = warp_min(first), end = warp_max(end), zeros = warp_sum(zeros), shown = warp_sum(shown);")
    k.line("const bool is_run = zeros > 0 && zeros == end - first;")
    with k.when(f"{LANE} == 0"):
        fields = ["first", "(is_run ? end : 0)", "(is_run && shown == zeros)", "0"]
        Tensor(k, table, [len(leading), 1]).store([row, 0], fields)
