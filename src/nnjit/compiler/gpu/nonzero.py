"""NonZero: a group counts a block of flags, and later lists the coordinates of those that are set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.compiler.gpu.index import Code, Index
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.scalars import I32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import Tensor
from nnjit.compiler.graph import Node, dims
from nnjit.compiler.ops.selection import FLAGS_PER_BLOCK, CountNonZero, NonZero
from nnjit.compiler.views import View


def lower_count(lowering: GpuLowering, op: CountNonZero, node: Node) -> None:
    flags, target, k = (
        lowering.view(node.inputs[0]),
        lowering.destination(node.output),
        Kernel(lowering.device),
    )
    team, count = _count(k, flags)
    team.combine("add", I32, [count])
    with k.when(f"{THREAD} == 0"):
        Tensor(k, target).store([GROUP], [count])
    lowering.add_kernel(k, "count", op.name, flags.type.size, [flags, target])


def lower_nonzero(lowering: GpuLowering, op: NonZero, node: Node) -> None:
    (flags, ends), target = map(lowering.view, node.inputs), lowering.destination(node.output)
    team, count = _count(k := Kernel(lowering.device), flags)
    before, _ = team.scan("add", I32, count, "0")
    (start,) = Tensor(k, ends).load([GROUP - 1], 1, f"{GROUP} > 0")
    place = Code(k.variable("i32", f"(i32){start} + {before}", "place"))
    with _set_flags(k, flags) as index:
        for axis, digit in enumerate(k.digits(index, op.shape)):
            Tensor(k, target).store([axis, place], [str(digit)])
        k.line(f"{place}++;")
    lowering.add_kernel(k, "nonzero", op.name, flags.type.size, [flags, target])


def _count(k: Kernel, flags: View) -> tuple[Team, str]:
    """Begin a kernel, and return how many flags of this thread's share are set."""
    k.groups, k.threads = flags.shape[0] // FLAGS_PER_BLOCK + 1, min(k.device.threads, 512)
    count = k.variable("i32", 0, "count")
    k.line("await_inputs();")
    with _set_flags(k, flags):
        k.line(f"{count}++;")
    return Team(k, k.threads), count


@contextmanager
def _set_flags(k: Kernel, flags: View) -> Iterator[Index]:
    """Visit the set flags of this thread's share, which is one stretch of the group's block."""
    share = k.size(dims.ceil_div(dims.minimum(flags.shape[0], FLAGS_PER_BLOCK), k.threads))
    start = k.index(GROUP * FLAGS_PER_BLOCK + THREAD * share)
    end = k.index(Code(f"min({start + share}, {k.size(flags.shape[0])})"))
    with k.loop(end, start) as index, k.when(Tensor(k, flags).load([index])[0]):
        yield index
