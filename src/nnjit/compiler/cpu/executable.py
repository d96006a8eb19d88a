"""A linked program, and the call that walks its table of steps."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from nnjit import limits
from nnjit.compiler.cpu.layout import MOST_WORKERS, Base, Entry, Run, Status
from nnjit.compiler.cpu.pool import Pool, aligned_words, walker_library
from nnjit.compiler.cpu.table import Table, Template
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.objects import Library
from nnjit.compiler.program import Program, Step
from nnjit.errors import InputError
from nnjit.plan.compiler import Control, Launch, Timing
from nnjit.plan.memory import address_of

_PAUSE_NS = 50_000_000
_SCRATCH_GAP = 4096 + 64  # Threads then share no line, and no prefetcher strays into another's memory.


class CpuExecutable:
    def __init__(self, program: Program, pool: Pool, threads: int) -> None:
        self.program, self.pool, self.threads = program, pool, threads
        *weights, kernels, walker = program.blobs
        self.walk = walker_library(walker).walk
        objects = (kernels[start:end].tobytes() for start, end in pairwise(program.details["objects"]))
        self._library = Library(objects, {step.kernel for step in program.steps}) if program.steps else None
        functions = self._library.addresses if self._library else {}
        self._template = Template(program, functions, [*map(address_of, weights)], threads)

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> CpuSchedule:
        return CpuSchedule(self, self._template.fill(sizes, offsets))


class CpuSchedule:
    def __init__(self, executable: CpuExecutable, table: Table) -> None:
        self._executable, self._table = executable, table
        self._threads = min(executable.threads, table.widest, MOST_WORKERS + 1)
        self._scratch_each = table.scratch_each and table.scratch_each + _SCRATCH_GAP
        self.scratch = self._scratch_each * self._threads

    def launcher(self, arena: int, scratch: int) -> Launch:
        executable, entries, helpers = self._executable, self._table.entries, self._threads - 1
        details, pool, walk = executable.program.details, executable.pool, executable.walk
        first_tensor = Base.TENSORS
        bases = (ctypes.c_int64 * (first_tensor + details["inputs"] + details["outputs"]))()
        bases[Base.ARENA] = arena
        state = aligned_words(Run.TEAM + self._threads)
        state[Run.TABLE], state[Run.ENTRIES] = address_of(entries), len(entries)
        state[Run.SCRATCH], state[Run.SCRATCH_EACH] = scratch, self._scratch_each
        state[Run.POOL], state[Run.HELPERS] = pool.address, helpers
        state[Run.BASES], state[Run.PAUSE] = ctypes.addressof(bases), _PAUSE_NS
        address = ctypes.c_int64(address_of(state))

        def launch(addresses: Sequence[int], control: Control | None) -> None:
            bases[first_tensor:] = addresses
            if pool.size < helpers:
                pool.grow(helpers)
            if control is None:
                position = walk(address, 0)
                while position > 0:
                    position = walk(address, position)
            else:
                position = self._walk_controlled(state, control)
            if position:
                _fail(executable.program.steps[entries[-position - 1, Entry.STEP]], state[Run.STATUS])

        return launch

    def _walk_controlled(self, state: Array, control: Control) -> int:
        stamps = np.zeros((len(self._table.entries), 2), np.int64)
        state[Run.TIMINGS] = 0 if control.timings is None else address_of(stamps)
        position = 0
        try:
            while True:
                if control.deadline is not None:
                    remaining = control.deadline - time.monotonic()
                    if remaining <= 0:
                        raise TimeoutError("the run took longer than its timeout")
                    state[Run.PAUSE] = min(_PAUSE_NS, remaining * 1e9)
                position = int(self._executable.walk(address_of(state), position))
                if position <= 0:
                    return position
        finally:
            state[Run.PAUSE], state[Run.TIMINGS] = _PAUSE_NS, 0
            if control.timings is not None:
                control.timings += self._timings(stamps)

    def _timings(self, stamps: Array) -> list[Timing]:
        """The entries of one step count as one."""
        timings: list[Timing] = []
        rows = self._table.entries[:, [Entry.STEP, Entry.FIRST]].tolist()
        for (step, first_task), (start, duration) in zip(rows, stamps.tolist(), strict=True):
            if start:
                earlier = timings.pop() if first_task else Timing(step, start, 0)
                timings.append(Timing(step, earlier.start, earlier.duration + duration))
        return timings


def _fail(step: Step, status: int) -> None:
    nodes = " or ".join(f"{origin.name!r} ({origin.op})" for origin in step.origins[:3]) or step.label
    if status == Status.ENDLESS:
        limits.TRIPS.check(limits.TRIPS.most + 1, f"the loop {nodes}")
    raise InputError(f"an index is out of range in {nodes}")
