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


class _Run(NamedTuple):
    """A run's records, and the addresses of its bases."""

    row: Array
    addresses: list[int]


class _Layout:
    """Where the calls lie in all records that make the same steps, with about as much work."""

    def __init__(self, partition: GpuPartition, row: Array) -> None:
        batches = partition.starts(row.data)
        self._bases, self._starts = partition.bases, np.array([*itertools.chain(*batches)], np.int64)
        calls, ends = (
            self._starts.repeat(2).reshape(-1, 2),
            itertools.accumulate(map(len, batches), initial=0),
        )
        self.batches = [calls[start:end] for start, end in itertools.pairwise(ends)]
        """As `Dispatcher.dispatch` takes them."""
        self._steps, self._flops = self._starts + Record.STEP, self._starts + Record.FLOPS
        self._signature = row[self._steps].tobytes(), row[self._flops].sum() // FLOPS_PER_BATCH
        firsts, counts = (
            self._starts + row[self._starts + Record.PLACES],
            row[self._starts + Record.ADDRESSES],
        )
        self._base_places = np.repeat(firsts - 2 * (counts.cumsum() - counts), counts) + 2 * np.arange(
            counts.sum()
        )
        self.last_without_graphs: _Run | None = None

    def fits(self, row: Array) -> bool:
        """`row` has the right length."""
        steps, batches = self._signature
        return row[self._steps].tobytes() == steps and row[self._flops].sum() // FLOPS_PER_BATCH == batches

    def differing(self, a: _Run, b: _Run) -> Array:
        """Return for each call whether its arguments differ."""
        changed = a.row != b.row
        changed[self._flops] = False
        if a.addresses != b.addresses:
            moved = [
                base.word for base, x, y in zip(self._bases, a.addresses, b.addresses, strict=True) if x != y
            ]
            changed[self._base_places] |= (a.row[self._base_places, None] == moved).any(1)
        return np.logical_or.reduceat(changed, self._starts)

    def are_near(self, a: _Run, b: _Run, share: float) -> bool:
        """Return whether only a few calls differ, or at most that share of them."""
        return bool(np.count_nonzero(self.differing(a, b)) <= max(_FEW_CALLS, share * len(self._starts)))


class _Replay:
    """The graphs of one run."""

    def __init__(
        self, context: Context, dispatcher: Dispatcher, layout: _Layout, run: _Run, *, is_timed: bool
    ) -> None:
        self._dispatcher, self.layout, self.run = dispatcher, layout, run
        self.graphs = [
            Graph(context, dispatcher, batch.copy(), run.row[batch[:, 0] + Record.STEP], is_timed=is_timed)
            for batch in layout.batches
        ]

    def update(self, run: _Run) -> None:
        differs, self.run = self.layout.differing(self.run, run), run
        for graph in self.graphs:
            own, differs = differs[: len(graph.calls)], differs[len(graph.calls) :]
            self._dispatcher.dispatch(Action.UPDATE, graph.handle, graph.calls[own])


class Replays:
    """Gives the launches for a run's records. Use it only within the context.

    Making a graph takes several times as long as launching its calls, and a shape may never return. So a
    shape gets graphs only when it comes back, or if it is near the last, as a next token is.
    """

    def __init__(
        self, context: Context, partition: GpuPartition, dispatcher: Dispatcher, *, is_timed: bool
    ) -> None:
        self._context, self._partition, self._dispatcher = context, partition, dispatcher
        self._is_timed = is_timed
        self._replays: dict[bytes, _Replay] = {}
        """The least recently used comes first."""
        self._seen = deque[int](maxlen=_MOST_REPLAYS)
        self._layouts: dict[int, list[_Layout]] = {}
        """By the length of their records."""

    def get(
        self, records: bytes, words: Sequence[int], addresses: list[int], *, needs_graphs: bool
    ) -> Sequence[Graph | OneByOne]:
        """`addresses` are those of the partition's bases. A replay whose update fails is dropped."""
        replay = self._replays.pop(records, None)
        if replay is None or replay.run.addresses != addresses:
            self._partition.check_extents(words)
            run, is_back = _Run(np.frombuffer(records, np.int64), [*addresses]), hash(records) in self._seen
            self._dispatcher.prepare(run.row, words, addresses)
            layout = replay.layout if replay else self._layout_of(run.row)
            last, layout.last_without_graphs = layout.last_without_graphs, None
            if replay := replay or self._take_over(layout, run, is_back=is_back, is_urgent=needs_graphs):
                replay.update(run)
            elif is_back or needs_graphs or (last and layout.are_near(last, run, 0.5)):
                if len(self._replays) >= _MOST_REPLAYS:
                    del self._replays[next(iter(self._replays))]
                replay = _Replay(self._context, self._dispatcher, layout, run, is_timed=self._is_timed)
            else:
                self._seen.append(hash(records))
                layout.last_without_graphs = run
                return [OneByOne(self._dispatcher, batch) for batch in layout.batches]
        self._replays[records] = replay
        return replay.graphs

    def _layout_of(self, row: Array) -> _Layout:
        # A loop gives another length for each number of trips.
        if len(row) not in self._layouts and len(self._layouts) >= _MOST_REPLAYS:
            self._layouts.clear()
        known = self._layouts.setdefault(len(row), [])
        if not (layout := next((x for x in known if x.fits(row)), None)):
            known.append(layout := _Layout(self._partition, row))
        return layout

    def _take_over(self, layout: _Layout, run: _Run, *, is_back: bool, is_urgent: bool) -> _Replay | None:
        """Remove and return a replay to update: the latest if it is near, or without room the oldest."""
        replays = self._replays
        if not (alike := [key for key, replay in replays.items() if replay.layout is layout]):
            return None
        if layout.are_near(replays[alike[-1]].run, run, 0 if is_back else 1 if is_urgent else 0.5):
            key = alike[-1]
        elif is_back and len(replays) >= _MOST_REPLAYS:
            key = alike[0]
        else:
            return None
        self._seen.append(hash(key))
        return replays.pop(key)
