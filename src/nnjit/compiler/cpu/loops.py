"""The two steps around the body of a loop that data ends. The walker does the jumping."""

from __future__ import annotations

from nnjit import limits
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.layout import Status
from nnjit.compiler.llvm.index import less
from nnjit.compiler.llvm.vector import BOOL
from nnjit.compiler.views import View


def emit_head(k: KernelBuilder, flag: View, trips: View) -> None:
    """Jump past the tail once `flag` is false."""
    k.leave_if(k.pointer(flag).load(BOOL, 1).binary("xor", 1).any(), Status.JUMP)
    counter = k.pointer(trips)
    count = counter.word() + 1
    counter.set_word(count)
    k.leave_if(less(limits.TRIPS.most, count), Status.ENDLESS)


def emit_tail(k: KernelBuilder) -> None:
    k.leave_if(True, Status.JUMP)
