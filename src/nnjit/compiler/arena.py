"""Places temporaries so that those that are alive together never share bytes, whatever their sizes.

The order of the blocks is chosen once, for example sizes. A run then computes each offset as the largest end
among the blocks that lie just below it at some time.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nnjit.compiler.graph import Dim, Expr, dims


class Block(NamedTuple):
    """Bytes that are alive from the time `first` to the time `last`, both included."""

    nbytes: Dim
    typical: int
    first: int
    last: int


def arrange(blocks: Sequence[Block], alignment: int, define: Callable[[Dim], Dim]) -> tuple[list[Dim], Dim]:
    """Return each block's offset, and the arena's size.

    `define` gives a size a symbol, to keep others short.
    """
    typical = _typical_offsets(blocks, alignment)
    below = _neighbours_below(blocks, typical)
    rooms = {
        n: define(dims.round_up(dims.maximum(n, 0), alignment)) for n in {block.nbytes for block in blocks}
    }
    offsets: list[Dim] = [0] * len(blocks)
    ends = list(offsets)
    for index in sorted(range(len(blocks)), key=typical.__getitem__):
        offsets[index] = largest((ends[other] for other in below[index]), define)
        ends[index] = offsets[index] + rooms[blocks[index].nbytes]
    covered = {other for others in below for other in others}
    return offsets, largest((end for index, end in enumerate(ends) if index not in covered), define)


def share_buffers(blocks: Sequence[Block]) -> list[int]:
    """Return the number of a whole buffer for each block. It takes a free one of the nearest typical size."""
    numbers, sizes = [0] * len(blocks), list[int]()
    free: list[int] = []
    live: list[tuple[int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda index: blocks[index].first):
        block = blocks[index]
        while live and live[0][0] < block.first:
            free.append(heapq.heappop(live)[1])
        if free:
            number = min(reversed(free[-_SEARCHED:]), key=lambda number: abs(sizes[number] - block.typical))
            free.remove(number)
            sizes[number] = max(sizes[number], block.typical)
        else:
            number = len(sizes)
            sizes.append(block.typical)
        numbers[index] = number
        heapq.heappush(live, (block.last, number))
    return numbers


def largest(sizes: Iterable[Dim], define: Callable[[Dim], Dim]) -> Dim:
    """Return the largest of sizes in which no symbol is negative, or 0."""
    result: Dim = 0
    for size in dict.fromkeys(sizes):
        if _is_never_negative(size - result):
            result = size
        elif not _is_never_negative(result - size):
            result = define(dims.maximum(result, size))
    return define(result) if isinstance(result, Expr) and len(result.terms) > _LONGEST_SUM else result


_SEARCHED = 64
"""Looking at no more holes than this keeps a sweep linear."""
_LONGEST_SUM = 4


def _is_never_negative(size: Dim) -> bool:
    if not isinstance(size, Expr):
        return size >= 0
    return all(n > 0 and all(atom.kind == "symbol" for atom in atoms) for atoms, n in size.terms.items())


def _typical_offsets(blocks: Sequence[Block], alignment: int) -> list[int]:
    """Sweep through time. A block takes the hole that was freed last, which is likeliest to be cached."""
    offsets, space = [0] * len(blocks), _Space()
    live: list[tuple[int, int, int]] = []
    for index in _by_birth(blocks):
        _, typical, first, last = blocks[index]
        while live and live[0][0] < first:
            space.give_back(*heapq.heappop(live)[1:])
        offsets[index], end = space.take(int(dims.round_up(max(typical, 1), alignment)))
        heapq.heappush(live, (last, offsets[index], end))
    return offsets


def _neighbours_below(blocks: Sequence[Block], offsets: Sequence[int]) -> list[list[int]]:
    """Return the blocks that lie next below each one while it is alive. The rest follows by transitivity."""
    below: list[list[int]] = [[] for _ in blocks]
    live: list[tuple[int, int]] = []
    deaths: list[tuple[int, int]] = []
    for index in _by_birth(blocks):
        while deaths and deaths[0][0] < blocks[index].first:
            dead = heapq.heappop(deaths)[1]
            del live[bisect_left(live, (offsets[dead], dead))]
        position = bisect_left(live, (offsets[index], index))
        if position:
            below[index].append(live[position - 1][1])
        if position < len(live):
            below[live[position][1]].append(index)
        live.insert(position, (offsets[index], index))
        heapq.heappush(deaths, (blocks[index].last, index))
    return below


def _by_birth(blocks: Sequence[Block]) -> list[int]:
    return sorted(range(len(blocks)), key=lambda index: (blocks[index].first, -blocks[index].typical))


class _Space:
    """The holes below `top`, in the order in which they were freed. Neighbouring holes merge."""

    def __init__(self) -> None:
        self.top = 0
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, nbytes: int) -> tuple[int, int]:
        recent = zip(reversed(self._ends.items()), range(_SEARCHED), strict=False)
        fitting = (start for (start, end), _ in recent if start + nbytes <= end)
        start = next(fitting, self._starts.get(self.top, self.top))
        end = start + nbytes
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
