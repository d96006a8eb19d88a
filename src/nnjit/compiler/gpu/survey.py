"""The kernels that find which keys a model's own mask hides, given how large the scores can be."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Sequence

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.cores import LANE
from nnjit.compiler.gpu.index import common_width, is_positive
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.scalars import F32, I32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import WORD, Tensor, load, widest_access
from nnjit.compiler.gpu.visibility import Hiding, Visibility
from nnjit.compiler.graph import Dim, TensorType, dims, product
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_FEWEST_SURVEYED_KEYS = 256
_LOADS_IN_FLIGHT = 4


def surveyed(
    lowering: GpuLowering, given: Visibility, operands: Sequence[View], scale: float, is_on: Dim
) -> Visibility:
    """Return it with bounds, if its masks are long. A kernel finds those once for all layers.

    `operands` are the queries, the keys and the values.
    """
    masks = given.masks
    if given.bounds or not masks:
        return given
    *leading, length = masks[0].shape
    if isinstance(length, int) and length < _FEWEST_SURVEYED_KEYS:
        return given
    distinct = [n if any(x.varies_along(axis) for x in masks) else 1 for axis, n in enumerate(leading)]
    compact = [x.slice([0] * x.rank, [1] * x.rank, (*distinct, length)) for x in masks]

    def survey() -> View:
        table = View.temporary(TensorType(I32, (*distinct, 4)))
        _emit_survey(k := Kernel(lowering.device), compact, table)
        lowering.add_kernel(k, "survey", "survey of a mask", 0, [*compact, table], is_on)
        return table

    table = lowering.shared_copy(("survey", is_on, *map(_identity, compact)), survey)
    first, end, margins = (table.narrow(-1, i, 1).broadcast((*leading, 1)) for i in range(3))
    magnitudes = View.temporary(TensorType(I32, (lowering.device.units, 4)))
    is_long, q = is_positive(length + 1 - _FEWEST_SURVEYED_KEYS), operands[0]
    _emit_magnitudes(k := Kernel(lowering.device), operands, magnitudes)
    lowering.add_kernel(k, "magnitudes", "bound on scores", 0, [*operands, magnitudes], is_on * is_long)
    return Visibility(
        masks, [first, end], Hiding(margins, magnitudes, is_long, q.dtype, int(q.shape[-1]), scale)
    )


def _identity(view: View) -> Hashable:
    """Return what is equal for equal masks. An export may give each layer its own copy of a constant."""
    if (content := view.storage.content) is None or view.lookups:
        return view
    return hashlib.sha256(content.tobytes()).digest(), view.type, view.strides, view.offset


def _emit_survey(k: Kernel, masks: Sequence[View], table: View) -> None:
    """A warp finds one row's bounds and margin. The bounds are empty unless its zeros lie in one run."""
    *leading, length = masks[0].shape
    lanes, rows = common_width(4, length), product(leading)
    k.groups = dims.ceil_div(rows, k.threads // WARP)
    row = k.index((GROUP * k.threads + THREAD) // WARP)
    k.line("await_inputs();", f"if ({row} >= {k.size(rows)}) return;")
    k.line(f"i32 first = {k.size(length)}, end = 0, zeros = 0;")
    highest = k.variable("f32", scalars.literal(-math.inf, F32), "highest")
    with k.loop(k.size(dims.ceil_div(length, lanes * WARP))) as trip:
        key = k.index((trip * WARP + LANE) * lanes)
        inside = f"{key} < {k.size(length)}"
        added, *chosen = (Tensor(k, x, [len(leading), 1]).load([row, key], lanes, inside) for x in masks)
        for lane in range(lanes):
            is_zero = " && ".join([inside, f"{added[lane]} == 0", *(x[lane] for x in chosen)])
            k.line(
                f"if ({is_zero}) first = min(first, {key + lane}), end = {key + lane + 1}, zeros++;",
                f"else if ({inside}) {highest} = max_f32({highest}, {added[lane]});",
            )
    k.line("first = warp_min(first), end = warp_max(end), zeros = warp_sum(zeros);")
    Team(k, WARP).combine("max", F32, [highest])
    k.line("const bool is_run = zeros > 0 && zeros == end - first;")
    with k.when(f"{LANE} == 0"):
        fields = ["first", "(is_run ? end : 0)", f"(is_run ? BITCAST(i32, -{highest}) : 0)", "0"]
        Tensor(k, table, [len(leading), 1]).store([row, 0], fields)


def _emit_magnitudes(k: Kernel, operands: Sequence[View], table: View) -> None:
    """A group takes a part of each operand. Without its sign, a float's bits are in its order, NaN last."""
    k.groups, k.threads = table.shape[0], 512
    total, tops = int(k.groups) * k.threads, [k.variable("i32", 0, "top") for _ in operands]
    k.line("await_inputs();")
    for view, top in zip(operands, tops, strict=True):
        lanes, tensor = widest_access(view, -1), Tensor(k, view, [view.rank])
        count = k.size(view.type.size // lanes)
        with k.loop(count, GROUP * k.threads + THREAD, total * _LOADS_IN_FLIGHT) as start:
            words = []
            for item in (k.index(start + i * total) for i in range(_LOADS_IN_FLIGHT)):
                place = f"(const u32*)({k.pointer(view)} + {tensor.offset([item * lanes])})"
                words += load(k, WORD, place, lanes // 2, f"{item} < {count}")
            halves = (f"(i32)({word} << {shift} & 0x7FFFFFFF)" for word in words for shift in (0, 16))
            k.line(*(f"{top} = max({top}, {half});" for half in halves))
    Team(k, k.threads).combine("max", I32, tops)
    with k.when(f"{THREAD} == 0"):
        Tensor(k, table).store([GROUP, 0], [*tops, "0"])
