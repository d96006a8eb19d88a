"""A run's calls as CUDA graphs, which replay them with one launch, or one by one for a shape that is new."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnjit.devices.calls import FLOPS_PER_BATCH, Call, GpuPartition, Record
from nnjit.devices.cuda.arguments import Arguments, Frame
from nnjit.devices.cuda.driver import Context
from nnjit.lazy import cached_property
from nnjit.types import Array

_MOST_REPLAYS = 64
_FEW_CALLS = 8
"""Updating so many takes about as long as a launch."""

_Load: TypeAlias = Callable[[Call], Frame]


class Graph:
    """Some of a run's calls. With `is_timed`, there is an event before and after each."""

    def __init__(self, context: Context, calls: Sequence[Call], load: _Load, *, is_timed: bool) -> None:
        api, self._context, self._steps = context.api, context, [call.step for call in calls]
        self._graph = context.create(self, api.cuGraphDestroy, api.cuGraphCreate, 0)
        self.nodes = [
            context.call(api.cuGraphAddKernelNode, self._graph, None, 0, load(x).node) for x in calls
        ]
        self._events = [
            context.create(self, api.cuEventDestroy, api.cuEventCreate, 0)
            for _ in range(is_timed and len(calls) + 1)
        ]
        marks = [
            context.call(api.cuGraphAddEventRecordNode, self._graph, None, 0, event) for event in self._events
        ]
        chain = [
            node for pair in itertools.zip_longest(marks, self.nodes) for node in pair if node is not None
        ]
        self._connect(chain, starts_early=not is_timed and context.starts_early)
        self.handle = context.create(self, api.cuGraphExecDestroy, api.cuGraphInstantiate, self._graph, 0)

    def launch(self, stream: Any) -> None:
        self._context.call(self._context.api.cuGraphLaunch, self.handle, stream)

    def timings(self, end: int) -> list[tuple[int, int, int]]:
        """Return each call's step, start and duration in the last launch, which ended at `end` by the host's
        clock.
        """
        context, last = self._context, self._events[-1]
        times = [end - int(1e6 * context.call(context.api.cuEventElapsedTime, x, last)) for x in self._events]
        return [(step, a, b - a) for step, (a, b) in zip(self._steps, itertools.pairwise(times), strict=True)]

    def _connect(self, chain: Sequence[Any], *, starts_early: bool) -> None:
        api, count = self._context.api, len(chain) - 1
        edge = api.CUgraphEdgeData()
        if starts_early:
            edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        if count:
            self._context.call(
                api.cuGraphAddDependencies, self._graph, chain[:-1], chain[1:], [edge] * count, count
            )


class OneByOne:
    """Calls without a graph. The device starts on the first while the host prepares the next."""

    def __init__(self, calls: Iterable[Call], load: _Load) -> None:
        self._frames = map(load, calls)

    def launch(self, stream: Any) -> None:
        for frame in self._frames:
            frame.launch(stream)


class _Calls:
    """A run's records and the addresses of its bases, in a form that is quick to compare with another's."""

    def __init__(self, partition: GpuPartition, records: bytes, addresses: Sequence[int]) -> None:
        self._partition, self._words = partition, memoryview(records).cast("q")
        self._row, self.addresses = np.frombuffer(records, np.int64), [*addresses]
        self.batches = partition.starts(self._words)
        self._starts = np.array([*itertools.chain(*self.batches)], np.intp)

    def at(self, start: int) -> Call:
        return self._partition.call_at(self._words, start)

    def are_like(self, row: Array) -> bool:
        """Return whether those records make the same steps, with about as much work."""
        steps, flops, own = self._starts + Record.STEP, self._starts + Record.FLOPS, self._row
        if len(row) != len(own) or row[steps].tobytes() != own[steps].tobytes():
            return False
        return bool(row[flops].sum() // FLOPS_PER_BATCH == own[flops].sum() // FLOPS_PER_BATCH)

    def differing(self, row: Array, addresses: Sequence[int]) -> list[int]:
        """Return the starts of the calls whose arguments differ in records that are like these."""
        changed = row != self._row
        changed[self._starts + Record.FLOPS] = False
        if addresses != self.addresses:
            pairs = zip(self._partition.bases, addresses, self.addresses, strict=True)
            for word in (base.word for base, new, old in pairs if new != old):
                changed |= (row == word) & self._holds_bases
        return self._starts[np.logical_or.reduceat(changed, self._starts)].tolist() if len(row) else []

    def are_near(self, row: Array, addresses: Sequence[int], share: float) -> bool:
        """Return whether only a few calls differ, or at most that share of them."""
        return len(self.differing(row, addresses)) <= max(_FEW_CALLS, share * len(self._starts))

    def become(self, records: bytes, addresses: Sequence[int]) -> None:
        self._words, self._row = memoryview(records).cast("q"), np.frombuffer(records, np.int64)
        self.addresses = [*addresses]

    @cached_property
    def _holds_bases(self) -> Array:
        flags = np.zeros(len(self._row), bool)
        for start, end in itertools.pairwise([*self._starts.tolist(), len(flags)]):
            flags[start + self._words[start + Record.PLACES] : end : 2] = True
        return flags


class _Replay:
    """The graphs of one run."""

    def __init__(self, context: Context, calls: _Calls, load: _Load, *, is_timed: bool) -> None:
        self._context, self.calls = context, calls
        self.graphs = [Graph(context, [*map(calls.at, x)], load, is_timed=is_timed) for x in calls.batches]
        self._nodes = {
            start: (graph.handle, node)
            for graph, batch in zip(self.graphs, calls.batches, strict=True)
            for start, node in zip(batch, graph.nodes, strict=True)
        }

    def update(self, starts: Iterable[int], load: _Load) -> None:
        call, set_parameters = self._context.call, self._context.api.cuGraphExecKernelNodeSetParams
        for start in starts:
            call(set_parameters, *self._nodes[start], load(self.calls.at(start)).node)


class Replays:
    """Gives the launches for a run's records. Use it only within the context.

    Making a graph takes several times as long as launching its calls, and a shape may never return. So a
    shape gets graphs only when it comes back, or if it hardly differs from the last, as a next token does.
    """

    def __init__(
        self, context: Context, partition: GpuPartition, arguments: Arguments, *, is_timed: bool
    ) -> None:
        self._context, self._partition, self._arguments = context, partition, arguments
        self._is_timed = is_timed
        self._replays: dict[bytes, _Replay] = {}
        """The least recently used comes first."""
        self._seen = deque[int](maxlen=_MOST_REPLAYS)
        self._last_without_graphs: _Calls | None = None

    def get(
        self, records: bytes, words: Sequence[int], addresses: Sequence[int], *, needs_graphs: bool
    ) -> Sequence[Graph | OneByOne]:
        """`addresses` are those of the partition's bases. A replay whose update fails is dropped."""
        replay = self._replays.pop(records, None)
        if replay is None or replay.calls.addresses != addresses:
            row, load = np.frombuffer(records, np.int64), partial(self._arguments.load, addresses=addresses)
            self._partition.check_extents(words)
            is_back = hash(records) in self._seen
            if replay := replay or self._take_over(row, addresses, is_back=is_back, is_urgent=needs_graphs):
                starts = replay.calls.differing(row, addresses)
                replay.calls.become(records, addresses)
                replay.update(starts, load)
            else:
                calls, last = _Calls(self._partition, records, addresses), self._last_without_graphs
                is_near = last and last.are_like(row) and last.are_near(row, addresses, 0.5)
                if not (is_back or needs_graphs or is_near):
                    self._seen.append(hash(records))
                    self._last_without_graphs = calls
                    return [OneByOne(map(calls.at, batch), load) for batch in calls.batches]
                if len(self._replays) >= _MOST_REPLAYS:
                    del self._replays[next(iter(self._replays))]
                replay = _Replay(self._context, calls, load, is_timed=self._is_timed)
        self._replays[records] = replay
        return replay.graphs

    def _take_over(
        self, row: Array, addresses: Sequence[int], *, is_back: bool, is_urgent: bool
    ) -> _Replay | None:
        """Remove and return a replay to update: the latest if it is near, or without room the oldest."""
        replays = self._replays
        alike = (key for key in reversed(replays) if replays[key].calls.are_like(row))
        if (key := next(alike, None)) is None:
            return None
        if not replays[key].calls.are_near(row, addresses, 0 if is_back else 1 if is_urgent else 0.5):
            if not is_back or len(replays) < _MOST_REPLAYS:
                return None
            key = [key, *alike][-1]
        self._seen.append(hash(key))
        return replays.pop(key)
