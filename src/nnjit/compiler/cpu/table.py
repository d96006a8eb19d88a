"""A program's steps as the walker's table. What does not depend on sizes is worked out once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.cpu.layout import Base, Entry
from nnjit.compiler.graph import Array, Dim, dims
from nnjit.compiler.program import Address, Program, Repeat
from nnjit.plan.memory import address_of

_FLOPS_PER_ENTRY = 4 << 30  # A longer step takes several entries, so that the walker can pause within it.


@dataclass
class Table:
    """The steps at concrete sizes."""

    entries: Array = field(init=False)
    arguments: list[Array] = field(default_factory=list)
    """What the entries point into."""
    widest: int = 1
    """The most tasks in one entry."""
    scratch_each: int = 0


class Template:
    """A table with its sizes left open."""

    def __init__(
        self, program: Program, functions: Mapping[str, int], blobs: Sequence[int], threads: int
    ) -> None:
        """`functions` and `blobs` are addresses."""
        outer_first = sorted(program.repeats, key=lambda repeat: (repeat.first, -repeat.last))
        self._tails: dict[int, int] = dict(program.details["loops"])
        """The step that ends each loop, by the step that heads it."""
        self._parts = _parts(
            range(len(program.steps)),
            outer_first,
            lambda steps: _Straight(program, steps, functions, blobs, threads),
        )

    def fill(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> Table:
        table = Table()
        table.entries = _entries(self._parts, table, sizes, offsets, ())
        if self._tails:
            self._link_loops(table.entries)
        return table

    def _link_loops(self, entries: Array) -> None:
        steps = entries[:, Entry.STEP].tolist()
        open_heads: list[int] = []
        for position, step in enumerate(steps):
            if step in self._tails:
                open_heads.append(position)
            elif open_heads and step == self._tails[steps[open_heads[-1]]]:
                head = open_heads.pop()
                entries[[head, position], Entry.JUMP] = position + 1 - head, head - position


class _Straight:
    """Steps with no repeat among them. Their arguments lie in one row of words."""

    def __init__(
        self, program: Program, steps: range, functions: Mapping[str, int], blobs: Sequence[int], threads: int
    ) -> None:
        words: list[Dim] = []
        self._threads = threads
        self._calls: list[tuple[int, int, int]] = []
        """Of each step: its function, the bytes before its arguments, and its index."""
        self._temporaries: list[tuple[int, int]] = []
        """Each word that counts from the start of a temporary, and that temporary."""
        chosen = program.steps[steps.start : steps.stop]
        for index, step in zip(steps, chosen, strict=True):
            words += reversed(step.sizes)
            self._calls.append((functions[step.kernel], 8 * len(words), index))
            for address in step.addresses:
                words += _locate(address, blobs, program.details["inputs"])
                if address.space == "temporary":
                    self._temporaries.append((len(words) - 1, address.index))
        self._words = dims.Formulas(words)
        self._tasks = dims.Formulas(step.tasks for step in chosen)
        self._flops = dims.Formulas(step.flops for step in chosen)
        self._scratch = dims.Formulas(step.scratch for step in chosen)

    def entries(
        self, table: Table, sizes: Mapping[str, Any], offsets: Sequence[int], rounds: tuple[int, ...]
    ) -> Array:
        words = self._words.at(sizes)
        for position, temporary in self._temporaries:
            words[position] = words[position] + offsets[temporary]
        table.arguments.append(arguments := _row_for_each_round(words, rounds))
        table.scratch_each = max(table.scratch_each, *self._scratch.at(sizes), 0)
        entries = np.array(self._cells(table, sizes, address_of(arguments)), np.int64).reshape(-1, Entry.SIZE)
        if rounds:
            entries = np.tile(entries, (*rounds, 1, 1))
            entries[..., Entry.ARGUMENTS] += np.arange(math.prod(rounds)).reshape(*rounds, 1) * 8 * len(words)
        return entries

    def _cells(self, table: Table, sizes: Mapping[str, Any], arguments: int) -> list[int]:
        """The entries' words, one entry after another."""
        cells: list[int] = []
        counts = zip(self._calls, self._tasks.at(sizes), self._flops.at(sizes), strict=True)
        for (function, start, index), tasks, flops in counts:
            first, at_once = 0, tasks
            if flops >= _FLOPS_PER_ENTRY:
                at_once = max(self._threads, dims.ceil_div(tasks, flops // _FLOPS_PER_ENTRY + 1))
            while first < tasks:
                end = min(first + at_once, tasks)
                cells += function, arguments + start, first, end, 1, index
                table.widest, first = max(table.widest, end - first), end
        return cells


class _Repeated(NamedTuple):
    repeat: Repeat
    body: Sequence[_Straight | _Repeated]

    def entries(
        self, table: Table, sizes: Mapping[str, Any], offsets: Sequence[int], rounds: tuple[int, ...]
    ) -> Array:
        """The counter becomes an array along a new axis, so that all rounds come at once."""
        count = dims.evaluate(self.repeat.count, sizes)
        counted = {name: n[..., None] if np.ndim(n) else n for name, n in sizes.items()}
        counted[self.repeat.counter] = np.arange(count)
        body = _entries(self.body, table, counted, offsets, (*rounds, count))
        return body.reshape(*rounds, count * body.shape[-2], Entry.SIZE)


def _parts(
    steps: range, repeats: Sequence[Repeat], straight: Callable[[range], _Straight]
) -> list[_Straight | _Repeated]:
    """`repeats` are those within `steps`, outer ones first."""
    parts: list[_Straight | _Repeated] = []
    index = steps.start
    for position, repeat in enumerate(repeats):
        if repeat.first >= index:
            parts.append(straight(range(index, repeat.first)))
            index = repeat.last + 1
            inner = [other for other in repeats[position + 1 :] if other.last < index]
            parts.append(_Repeated(repeat, _parts(range(repeat.first, index), inner, straight)))
    return [*parts, straight(range(index, steps.stop))]


def _entries(
    parts: Sequence[_Straight | _Repeated],
    table: Table,
    sizes: Mapping[str, Any],
    offsets: Sequence[int],
    rounds: tuple[int, ...],
) -> Array:
    """[*rounds, entries, Entry.SIZE], where `rounds` are the counts of the repeats around `parts`."""
    return np.concatenate([part.entries(table, sizes, offsets, rounds) for part in parts], -2)


def _row_for_each_round(words: Sequence[Any], rounds: tuple[int, ...]) -> Array:
    if not rounds:
        return np.array(words, np.int64)
    rows = np.empty((*rounds, len(words)), np.int64)
    for column, word in enumerate(words):
        rows[..., column] = word
    return rows


def _locate(address: Address, blobs: Sequence[int], inputs: int) -> tuple[int, Dim]:
    """A position in the table of bases, and an offset from that base."""
    match address.space:
        case "temporary":
            return Base.ARENA, address.offset
        case "blob":
            return Base.ZERO, blobs[address.index] + address.offset
        case "input":
            return Base.TENSORS + address.index, address.offset
        case "output":
            return Base.TENSORS + inputs + address.index, address.offset
