"""Give blocks with lifetimes their offsets in one arena, and check the result independently."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from nnjit.errors import BackendError


class Block(NamedTuple):
    """Bytes that are live from the time `first` to the time `last`, both included."""

    name: str
    nbytes: int
    alignment: int
    first: int
    last: int


class Arrangement(NamedTuple):
    offsets: Sequence[int]
    nbytes: int


def arrange(blocks: Sequence[Block]) -> Arrangement:
    """One sweep through time. A block takes the hole that was freed last, which is likeliest to be cached."""
    offsets = [0] * len(blocks)
    space = _Space()
    live: list[tuple[int, int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda i: (blocks[i].first, -blocks[i].nbytes)):
        _, nbytes, alignment, first, last = blocks[index]
        if not nbytes:
            continue
        while live and live[0][0] < first:
            space.give_back(*heapq.heappop(live)[1:])
        start, end = space.take(nbytes, alignment)
        offsets[index] = _align(start, alignment)
        heapq.heappush(live, (last, start, end))
    return Arrangement(offsets, space.top)


def validate(blocks: Sequence[Block], arrangement: Arrangement) -> None:
    """Raise `BackendError` unless each block is aligned, inside the arena and alone in its bytes."""
    offsets, size = arrangement
    if len(offsets) != len(blocks):
        raise _bad_plan(f"{len(offsets)} offsets place the blocks {[block.name for block in blocks]}")
    starts: list[int] = []
    owners: list[Block] = []
    deaths: list[tuple[int, int]] = []
    for block, offset in sorted(zip(blocks, offsets, strict=True), key=lambda pair: pair[0].first):
        end = offset + block.nbytes
        if offset % block.alignment:
            raise _bad_plan(f"block {block.name!r} at {offset} is not aligned to {block.alignment}")
        if not 0 <= offset <= end <= size:
            raise _bad_plan(f"block {block.name!r} spans {offset} to {end} in an arena of {size} bytes")
        if offset == end:
            continue
        while deaths and deaths[0][0] < block.first:
            position = bisect_left(starts, heapq.heappop(deaths)[1])
            del starts[position], owners[position]
        # The live blocks are disjoint and sorted, so only the last that starts before `end` can collide.
        position = bisect_left(starts, end)
        if position and starts[position - 1] + owners[position - 1].nbytes > offset:
            other = owners[position - 1].name
            raise _bad_plan(f"blocks {other!r} and {block.name!r} are live together and share bytes")
        starts.insert(position, offset)
        owners.insert(position, block)
        heapq.heappush(deaths, (block.last, offset))


class _Space:
    """The holes below `top`, in the order in which they were freed. Neighbouring holes merge."""

    _SEARCHED = 64
    """Looking at no more holes than this keeps the sweep linear."""

    def __init__(self) -> None:
        self.top = 0
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, nbytes: int, alignment: int) -> tuple[int, int]:
        recent = zip(reversed(self._ends.items()), range(self._SEARCHED), strict=False)
        fitting = (start for (start, end), _ in recent if _align(start, alignment) + nbytes <= end)
        start = next(fitting, self._starts.get(self.top, self.top))
        end = _align(start, alignment) + nbytes
        if start in self._ends and (hole_end := self._remove(start)) > end:
            self._ends[end], self._starts[hole_end] = hole_end, end
        self.top = max(self.top, end)
        return start, end

    def give_back(self, start: int, end: int) -> None:
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if end in self._ends:
            end = self._remove(end)
        self._ends[start], self._starts[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end]
        return end


def _align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _bad_plan(problem: str) -> BackendError:
    return BackendError(f"the memory plan is wrong: {problem}")
