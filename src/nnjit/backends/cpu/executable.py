"""A linked program, its table of steps for given sizes, and the call that walks it."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.backends.cpu.threads import layout
from nnjit.backends.cpu.threads.layout import Entry, Run, Status
from nnjit.backends.cpu.threads.pool import Pool, aligned_words, walker_library
from nnjit.codegen.llvm import Library
from nnjit.errors import InputError
from nnjit.graph import Array, Dim, dims
from nnjit.plan.compiler import Control, Launch, Timing
from nnjit.plan.program import Address, Program, Repeat, Step

_ABSOLUTE, _ARENA, _FIRST_TENSOR = range(3)  # in the table of bases
_PAUSE_NS = 50_000_000
_FLOPS_PER_ENTRY = 4 << 30  # A longer step takes several entries, so that the walker can pause within it.


class CpuExecutable:
    def __init__(self, program: Program, pool: Pool, threads: int) -> None:
        self.program, self.pool, self.threads = program, pool, threads
        *weights, kernels, walker = program.blobs
        self.walk = walker_library(walker).walk
        objects = (kernels[start:end].tobytes() for start, end in pairwise(program.details["objects"]))
        self.library = Library(objects, {step.kernel for step in program.steps}) if program.steps else None
        self.blob_addresses = [blob.ctypes.data for blob in weights]

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> CpuSchedule:
        return CpuSchedule(self, sizes, offsets)


class CpuSchedule:
    def __init__(self, executable: CpuExecutable, sizes: Mapping[str, int], offsets: Sequence[int]) -> None:
        self._executable, self._offsets = executable, offsets
        self._arguments: list[Array] = []  # which the table points into
        self._scratch_each = 0
        program = executable.program
        repeats = sorted(program.repeats, key=lambda r: (r.first, -r.last))
        entries = self._entries(range(len(program.steps)), repeats, sizes, ())
        self._table, self._steps = entries[:, : Entry.SIZE].copy(), entries[:, Entry.SIZE].tolist()
        self._link_loops(dict(program.details["loops"]))
        widest = int((self._table[:, Entry.END] - self._table[:, Entry.FIRST]).max(initial=1))
        self._threads = min(executable.threads, widest, layout.MOST_WORKERS + 1)
        # A page and a line apart, threads share no line, and no prefetcher strays into another's memory.
        self._scratch_each += 4160 * bool(self._scratch_each)
        self.scratch = self._scratch_each * self._threads

    def launcher(self, arena: int, scratch: int) -> Launch:
        executable, helpers = self._executable, self._threads - 1
        details, pool, walk = executable.program.details, executable.pool, executable.walk
        bases = (ctypes.c_int64 * (_FIRST_TENSOR + details["inputs"] + details["outputs"]))(0, arena)
        state = aligned_words(Run.TEAM + self._threads)
        state[[Run.TABLE, Run.ENTRIES]] = self._table.ctypes.data, len(self._table)
        state[[Run.BASES, Run.SCRATCH, Run.SCRATCH_EACH]] = (
            ctypes.addressof(bases),
            scratch,
            self._scratch_each,
        )
        state[[Run.HELPERS, Run.POOL, Run.PAUSE]] = helpers, pool.address, _PAUSE_NS
        address = ctypes.c_int64(state.ctypes.data)

        def launch(addresses: Sequence[int], control: Control | None) -> None:
            bases[_FIRST_TENSOR:] = addresses
            if pool.size < helpers:
                pool.grow(helpers)
            if control is None:
                position = walk(address, 0)
                while position > 0:
                    position = walk(address, position)
            else:
                position = self._walk_controlled(state, control)
            if position:
                _fail(executable.program.steps[self._steps[-position - 1]], state[Run.STATUS])

        return launch

    def _link_loops(self, tails: Mapping[int, int]) -> None:
        """`tails` maps the step that heads a loop to the one that ends it."""
        open_heads: list[int] = []
        for position, step in enumerate(self._steps if tails else ()):
            if step in tails:
                open_heads.append(position)
            elif open_heads and step == tails[self._steps[open_heads[-1]]]:
                head = open_heads.pop()
                self._table[[head, position], Entry.JUMP] = position + 1 - head, head - position

    def _walk_controlled(self, state: Array, control: Control) -> int:
        stamps = np.zeros((len(self._table), 2), np.int64)
        state[Run.TIMINGS] = 0 if control.timings is None else stamps.ctypes.data
        position = 0
        try:
            while True:
                if control.deadline is not None:
                    remaining = control.deadline - time.monotonic()
                    if remaining <= 0:
                        raise TimeoutError("the run took longer than its timeout")
                    state[Run.PAUSE] = min(_PAUSE_NS, remaining * 1e9)
                position = int(self._executable.walk(state.ctypes.data, position))
                if position <= 0:
                    return position
        finally:
            state[Run.PAUSE], state[Run.TIMINGS] = _PAUSE_NS, 0
            if control.timings is not None:
                control.timings += self._timings(stamps)

    def _timings(self, stamps: Array) -> list[Timing]:
        timings: list[Timing] = []
        first_tasks = self._table[:, Entry.FIRST].tolist()
        for step, first_task, (start, duration) in zip(
            self._steps, first_tasks, stamps.tolist(), strict=True
        ):
            if start:
                earlier = timings.pop() if first_task else Timing(step, start, 0)
                timings.append(Timing(step, earlier.start, earlier.duration + duration))
        return timings

    def _entries(
        self, steps: range, repeats: Sequence[Repeat], sizes: Mapping[str, Any], rounds: tuple[int, ...]
    ) -> Array:
        """[*rounds, entries, an entry's words and its step]. `repeats` are those within, outer ones first.

        `rounds` are the counts of the repeats around. Their counters are arrays, so all rounds come at once.
        """
        parts, index = [], steps.start
        for position, repeat in enumerate(repeats):
            if repeat.first >= index:
                parts.append(self._plain_entries(range(index, repeat.first), sizes, rounds))
                count, index = dims.evaluate(repeat.count, sizes), repeat.last + 1
                inner = [r for r in repeats[position + 1 :] if r.last < index]
                counted = {name: n[..., None] if np.ndim(n) else n for name, n in sizes.items()}
                counted[repeat.counter] = np.arange(count)
                body = self._entries(range(repeat.first, index), inner, counted, (*rounds, count))
                parts.append(body.reshape(*rounds, count * body.shape[-2], body.shape[-1]))
        return np.concatenate([*parts, self._plain_entries(range(index, steps.stop), sizes, rounds)], -2)

    def _plain_entries(self, steps: range, sizes: Mapping[str, Any], rounds: tuple[int, ...]) -> Array:
        known: dict[Dim, Any] = {}

        def value(dim: Dim) -> Any:
            if isinstance(dim, int):
                return dim
            if dim not in known:
                known[dim] = dims.evaluate(dim, sizes)
            return known[dim]

        words: list[Any] = []
        rows = []
        for index in steps:
            step = self._executable.program.steps[index]
            words += map(value, reversed(step.sizes))
            start, tasks = 8 * len(words), value(step.tasks)
            for address in step.addresses:
                base, offset = self._locate(address)
                words += base, offset + value(address.offset)
            assert self._executable.library
            function = self._executable.library.addresses[step.kernel]
            at_once = max(self._executable.threads, -(-tasks // (value(step.flops) // _FLOPS_PER_ENTRY + 1)))
            rows += [
                (function, start, n, min(n + at_once, tasks), 1, index) for n in range(0, tasks, at_once)
            ]
            self._scratch_each = max(self._scratch_each, value(step.scratch))

        arguments = np.empty((*rounds, len(words)), np.int64)
        for column, word in enumerate(words) if rounds else [(slice(None), words)]:
            arguments[..., column] = word
        self._arguments.append(arguments)
        entries = np.tile(np.array(rows, np.int64).reshape(-1, Entry.SIZE + 1), (*rounds, 1, 1))
        each_round = np.arange(math.prod(rounds)).reshape(*rounds, 1) * (8 * len(words))
        entries[..., Entry.ARGUMENTS] += arguments.ctypes.data + each_round
        return entries

    def _locate(self, address: Address) -> tuple[int, int]:
        if address.space == "temporary":
            return _ARENA, self._offsets[address.index]
        if address.space == "blob":
            return _ABSOLUTE, self._executable.blob_addresses[address.index]
        skipped = self._executable.program.details["inputs"] if address.space == "output" else 0
        return _FIRST_TENSOR + skipped + address.index, 0


def _fail(step: Step, status: int) -> None:
    nodes = " or ".join(f"{origin.name!r} ({origin.op})" for origin in step.origins[:3]) or step.label
    if status == Status.ENDLESS:
        limits.TRIPS.check(limits.TRIPS.most + 1, f"the loop {nodes}")
    raise InputError(f"an index is out of range in {nodes}")
