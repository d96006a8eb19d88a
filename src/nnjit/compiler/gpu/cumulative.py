"""Running sums and products.

A team scans a sequence a tile at a time. Where there are too few sequences to fill the device, a long one is
cut into parts. One kernel finds their totals, a second scans those, and a third scans each part from there.
"""

from __future__ import annotations

from dataclasses import replace

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import all_of, is_positive, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.teams import Team, accumulate
from nnjit.compiler.gpu.tensors import Tensor
from nnjit.compiler.graph import Dim, Node, TensorType, dims, is_float
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_ITEMS = 4
"""How many elements of a tile each member takes."""
_TILES_PER_PART = 8
_THREADS_PER_UNIT = 512


def lower_accumulate(lowering: GpuLowering, op: Accumulate, node: Node) -> None:
    x, target = lowering.view(node.inputs[0]), lowering.destination(node.output)
    (outer, length, inner), device = x.shape, lowering.device
    if op.reverse:
        x, target = (view.slice([0, length - 1, 0], [1, -1, 1], x.shape) for view in (x, target))

    def scan(
        op: Accumulate, x: View, part: Dim, starts: View | None, target: View, *, totals: bool = False
    ) -> None:
        _emit_scan(k := Kernel(device), op, x, part, starts, target, totals)
        lowering.add_kernel(k, "scan", op.name, x.type.size, [x, target])

    part = _team_size(Kernel(device), x) * _ITEMS * _TILES_PER_PART
    fills_device = isinstance(outer * inner, int) and outer * inner >= device.units * _THREADS_PER_UNIT
    if fills_device or (isinstance(length, int) and length <= part):
        scan(op, x, length, None, target)
        return
    type = TensorType(scalars.summed_as(x.dtype), (outer, dims.ceil_div(length, part), inner))
    with lowering.only_if(is_positive(type.shape[1] - 1)):
        totals, starts = lowering.memory_for(type), lowering.memory_for(type)
        scan(op, x, part, None, totals, totals=True)
        scan(replace(op, exclusive=True), totals, type.shape[1], None, starts)
    scan(op, x, part, starts, target)


def _team_size(k: Kernel, x: View) -> int:
    """Neighbouring threads take neighbouring sequences, where memory runs that way."""
    outer, length, inner = x.shape
    threads = min(k.device.threads, 256)
    if (
        isinstance(outer * inner, int)
        and inner >= WARP
        and outer * inner >= k.device.units * _THREADS_PER_UNIT
    ):
        return 1
    most = threads // min(power_of_two(dims.example(inner)), WARP, threads)
    return min(most, power_of_two(-(-length // _ITEMS))) if isinstance(length, int) else most


def _emit_scan(
    k: Kernel, op: Accumulate, x: View, part: Dim, starts: View | None, target: View, is_totals: bool
) -> None:
    """Scan each `part` of the middle axis from its item of `starts`. With `is_totals`, store only totals."""
    (outer, length, inner), dtype = x.shape, scalars.summed_as(x.dtype)
    k.threads, size = min(k.device.threads, 256), _team_size(k, x)
    team, type = Team(k, size, 1 if inner == 1 else k.threads // size), scalars.computed_type(dtype)
    counts = [outer, 1 if part == length else dims.ceil_div(length, part), inner]
    k.groups = dims.ceil_div(dims.product(counts), k.threads // size)
    sequence = k.index(GROUP * (k.threads // size) + team.number)
    first, number, last = k.digits(sequence, counts)
    is_wanted = f"{sequence} < {k.size(dims.product(counts))}"
    # Adding 0.0 would turn -0.0 into 0.0.
    identity = -0.0 if op.function == "add" and is_float(dtype) else op.identity
    neutral = scalars.literal(identity, dtype)
    k.line("await_inputs();")
    has_start = all_of(is_wanted, f"{number} > 0")
    carry = k.variable(
        type, Tensor(k, starts).load([first, number, last], 1, has_start, identity)[0] if starts else neutral
    )

    with k.loop(k.size(part), 0, size * _ITEMS, unroll=False) as tile:
        places = [k.index(number * k.size(part) + tile + team.member * _ITEMS + i) for i in range(_ITEMS)]
        inside = [all_of(is_wanted, f"{place} < {k.size(length)}") for place in places]
        items = [
            Tensor(k, x).load([first, i, last], 1, valid, identity)[0]
            for i, valid in zip(places, inside, strict=True)
        ]
        own = k.variable(type, neutral)
        for item in items:
            accumulate(k, op.function, dtype, own, item)
        before, whole = team.scan(op.function, dtype, own, neutral)
        total = k.variable(type, scalars.apply(op.function, dtype, carry, before))
        accumulate(k, op.function, dtype, carry, whole)
        for place, valid, item in zip(places, inside, items * (not is_totals), strict=False):
            earlier = k.variable(type, f"{place} == 0 ? {scalars.literal(op.identity, dtype)} : {total}")
            accumulate(k, op.function, dtype, total, item)
            with k.when(valid):
                Tensor(k, target).store([first, place, last], [earlier if op.exclusive else total])
    if is_totals:
        with k.when(all_of(is_wanted, f"{team.member} == 0")):
            Tensor(k, target).store([first, number, last], [carry])
