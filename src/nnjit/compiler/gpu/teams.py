"""Threads of one group that compute a result together."""

from __future__ import annotations

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.gpu.tensors import Lanes
from nnjit.compiler.graph import DType
from nnjit.devices.device import WARP

_RADIX = 16


class Team:
    """`size` threads that lie `spacing` apart. Both are powers of two.

    Every thread of the group must reach each call. The calls overwrite the start of the shared memory.
    """

    def __init__(self, k: Kernel, size: int, spacing: int = 1) -> None:
        self.k, self.size, self.spacing = k, size, spacing
        self.member = k.index(THREAD // spacing % size, "member")
        self.number = THREAD // (size * spacing) * spacing + THREAD % spacing
        """The team's place among those of its group."""

    def combine(self, function: str, dtype: DType, totals: Lanes) -> None:
        """Give every member the team's results: by shuffles within a warp, then through shared memory."""
        k, type, done = self.k, scalars.computed_type(dtype), 1
        while k.device.has_warps and done < self.size and done * self.spacing < WARP:
            for total in totals:
                other = k.variable(type, f"exchange({total}, {done * self.spacing})")
                accumulate(k, function, dtype, total, other)
            done *= 2
        if done < self.size:
            board = k.shared(type, k.threads * len(totals) * dtype.itemsize, start=0)
        while done < self.size:
            radix, step = min(_RADIX, self.size // done), done * self.spacing
            k.line(*(f"{board}[{THREAD + i * k.threads}] = {total};" for i, total in enumerate(totals)))
            k.line("sync_group();")
            first = k.index(THREAD - THREAD // step % radix * step)
            k.line(*(f"{total} = {board}[{first + i * k.threads}];" for i, total in enumerate(totals)))
            with k.loop(radix, 1) as other_member:
                for i, total in enumerate(totals):
                    place = first + other_member * step + i * k.threads
                    accumulate(k, function, dtype, total, f"{board}[{place}]")
            k.line("sync_group();")
            done *= radix

    def scan(self, function: str, dtype: DType, value: str, identity: str) -> tuple[str, str]:
        """Return the values of the members before this one combined, and those of all members."""
        k, type = self.k, scalars.computed_type(dtype)
        if self.size == 1:
            return identity, value
        board, total = k.shared(type, k.threads * dtype.itemsize, start=0), k.variable(type, value)

        def earlier(distance: int) -> str:
            k.line(f"{board}[{THREAD}] = {total};", "sync_group();")
            place = THREAD - distance * self.spacing
            return k.variable(type, f"{self.member} >= {distance} ? {board}[{place}] : {identity}")

        for bit in range(self.size.bit_length() - 1):
            accumulate(k, function, dtype, total, earlier(1 << bit))
            k.line("sync_group();")
        before, last = earlier(1), THREAD - self.member * self.spacing + (self.size - 1) * self.spacing
        k.line(f"{total} = {board}[{last}];", "sync_group();")
        return before, total


def accumulate(k: Kernel, function: str, dtype: DType, total: str, value: str) -> None:
    k.line(f"{total} = {scalars.apply(function, dtype, total, value)};")
