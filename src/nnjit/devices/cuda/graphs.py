"""A run's calls as CUDA graphs, which replay them with one launch, or one by one for a shape that is new."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.devices.calls import FLOPS_PER_BATCH, GpuPartition, Record
from nnjit.devices.cuda.dispatch import Dispatcher
from nnjit.devices.cuda.driver import Context
from nnjit.devices.dispatch_table import Action
from nnjit.lazy import cached_property
from nnjit.types import Array

_MOST_REPLAYS = 64
_FEW_CALLS = 8
"""Updating so many takes about as long as a launch."""


class Graph:
    """Some of a run's calls. With `is_timed`, there is an event before and after each."""

    def __init__(
        self, context: Context, dispatcher: Dispatcher, calls: Array, steps: Array, *, is_timed: bool
    ) -> None:
        """`calls` gets the nodes."""
        api, self._context, self._steps, self.calls = context.api, context, steps.tolist(), calls
        self._graph = context.create(self, api.cuGraphDestroy, api.cuGraphCreate, 0)
        dispatcher.dispatch(Action.ADD, self._graph, calls)
        nodes = [*map(api.CUgraphNode, calls[:, 1].tolist())]
        self._events = [
            context.create(self, api.cuEventDestroy, api.cuEventCreate, 0)
            for _ in range(is_timed and len(calls) + 1)
        ]
        marks = [
            context.call(api.cuGraphAddEventRecordNode, self._graph, None, 0, event) for event in self._events
        ]
        chain = [node for pair in itertools.zip_longest(marks, nodes) for node in pair if node is not None]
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


class OneByOne(NamedTuple):
    """Calls without a graph."""

    dispatcher: Dispatcher
    calls: Array

    def launch(self, stream: Any) -> None:
        self.dispatcher.dispatch(Action.LAUNCH, stream, self.calls)


class _Calls:
    """A run's records and the addresses of its bases, in a form that is quick to compare with another's."""

    def __init__(self, partition: GpuPartition, row: Array, addresses: Sequence[int]) -> None:
        self._partition, self.row, self.addresses = partition, row, [*addresses]
        batches = partition.starts(row.data)
        self._starts = np.array([*itertools.chain(*batches)], np.int64)
        calls, ends = (
            self._starts.repeat(2).reshape(-1, 2),
            itertools.accumulate(map(len, batches), initial=0),
        )
        self.batches = [calls[start:end] for start, end in itertools.pairwise(ends)]
        """As `Dispatcher.dispatch` takes them."""

    def are_like(self, row: Array) -> bool:
        """Return whether those records make the same steps, with about as much work."""
        steps, flops, own = self._starts + Record.STEP, self._starts + Record.FLOPS, self.row
        if len(row) != len(own) or row[steps].tobytes() != own[steps].tobytes():
            return False
        return bool(row[flops].sum() // FLOPS_PER_BATCH == own[flops].sum() // FLOPS_PER_BATCH)

    def differing(self, row: Array, addresses: Sequence[int]) -> Array:
        """Return for each call whether its arguments differ in records that are like these."""
        changed = row != self.row
        changed[self._starts + Record.FLOPS] = False
        if addresses != self.addresses:
            pairs = zip(self._partition.bases, addresses, self.addresses, strict=True)
            moved = [base.word for base, new, old in pairs if new != old]
            changed[self._base_places] |= (row[self._base_places, None] == moved).any(1)
        return np.logical_or.reduceat(changed, self._starts)

    def are_near(self, row: Array, addresses: Sequence[int], share: float) -> bool:
        """Return whether only a few calls differ, or at most that share of them."""
        return bool(
            np.count_nonzero(self.differing(row, addresses)) <= max(_FEW_CALLS, share * len(self._starts))
        )

    @cached_property
    def _base_places(self) -> Array:
        """Where the records name a base."""
        firsts = self._starts + self.row[self._starts + Record.PLACES]
        counts = self.row[self._starts + Record.ADDRESSES]
        places: Array = np.repeat(firsts - 2 * (counts.cumsum() - counts), counts)
        return places + 2 * np.arange(len(places))


class _Replay:
    """The graphs of one run."""

    def __init__(self, context: Context, dispatcher: Dispatcher, calls: _Calls, *, is_timed: bool) -> None:
        self._dispatcher, self.calls = dispatcher, calls
        self.graphs = [
            Graph(context, dispatcher, batch, calls.row[batch[:, 0] + Record.STEP], is_timed=is_timed)
            for batch in calls.batches
        ]

    def update(self, row: Array, addresses: Sequence[int]) -> None:
        differs = self.calls.differing(row, addresses)
        self.calls.row, self.calls.addresses = row, [*addresses]
        for graph in self.graphs:
            own, differs = differs[: len(graph.calls)], differs[len(graph.calls) :]
            self._dispatcher.dispatch(Action.UPDATE, graph.handle, graph.calls[own])


class Replays:
    """Gives the launches for a run's records. Use it only within the context.

    Making a graph takes several times as long as launching its calls, and a shape may never return. So a
    shape gets graphs only when it comes back, or if it hardly differs from the last, as a next token does.
    """

    def __init__(
        self, context: Context, partition: GpuPartition, dispatcher: Dispatcher, *, is_timed: bool
    ) -> None:
        self._context, self._partition, self._dispatcher = context, partition, dispatcher
        self._is_timed = is_timed
        self._replays: dict[bytes, _Replay] = {}
        """The least recently used comes first."""
        self._seen = deque[int](maxlen=_MOST_REPLAYS)
        self._unreplayed: dict[int, _Calls] = {}
        """The last calls that went without graphs, by the length of their records."""

    def get(
        self, records: bytes, words: Sequence[int], addresses: Sequence[int], *, needs_graphs: bool
    ) -> Sequence[Graph | OneByOne]:
        """`addresses` are those of the partition's bases. A replay whose update fails is dropped."""
        replay = self._replays.pop(records, None)
        if replay is None or replay.calls.addresses != addresses:
            self._partition.check_extents(words)
            self._dispatcher.prepare(row := np.frombuffer(records, np.int64), words, addresses)
            is_back = hash(records) in self._seen
            if replay := replay or self._take_over(row, addresses, is_back=is_back, is_urgent=needs_graphs):
                replay.update(row, addresses)
            elif not (is_back or needs_graphs) and (calls := self._without_graphs(row, addresses)):
                self._seen.append(hash(records))
                return [OneByOne(self._dispatcher, batch) for batch in calls.batches]
            else:
                calls = _Calls(self._partition, row, addresses)
                if len(self._replays) >= _MOST_REPLAYS:
                    del self._replays[next(iter(self._replays))]
                replay = _Replay(self._context, self._dispatcher, calls, is_timed=self._is_timed)
        self._replays[records] = replay
        return replay.graphs

    def _without_graphs(self, row: Array, addresses: Sequence[int]) -> _Calls | None:
        """Return the calls to launch one by one, unless they are near the last such and so deserve graphs."""
        calls = self._unreplayed.pop(len(row), None)
        if not calls or not calls.are_like(row):
            calls = _Calls(self._partition, row, addresses)
        elif calls.are_near(row, addresses, 0.5):
            return None
        if len(self._unreplayed) >= _MOST_REPLAYS:
            self._unreplayed.clear()
        self._unreplayed[len(row)], calls.row, calls.addresses = calls, row, [*addresses]
        return calls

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
