"""A run's calls as CUDA graphs, which replay them with one launch. A new shape only updates arguments."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.devices.calls import Call, GpuPartition
from nnjit.devices.cuda.arguments import Arguments
from nnjit.devices.cuda.driver import Context
from nnjit.types import Array

_LEAST_FOR_EARLY_START = 90
_MOST_REPLAYS = 64
_FEW_CALLS = 8
"""Updating so many takes about as long as a launch."""


class Graph:
    """Some of a run's calls. With `is_timed`, there is an event before and after each."""

    def __init__(
        self, context: Context, calls: Sequence[Call], parameters: Sequence[Any], *, is_timed: bool
    ) -> None:
        api, self._context, self._steps = context.api, context, [call.step for call in calls]
        self._graph = context.create(self, api.cuGraphDestroy, api.cuGraphCreate, 0)
        self.nodes = [context.call(api.cuGraphAddKernelNode, self._graph, None, 0, x) for x in parameters]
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
        self._connect(chain, starts_early=not is_timed and context.capability >= _LEAST_FOR_EARLY_START)
        self.handle = context.create(self, api.cuGraphExecDestroy, api.cuGraphInstantiate, self._graph, 0)

    def timings(self, end: int) -> list[tuple[int, int, int]]:
        """Return each call's step, start and duration in the last launch, which ended at `end` by the host's
        clock.
        """
        context, last = self._context, self._events[-1]
        times = [end - int(1e6 * context.call(context.api.cuEventElapsedTime, x, last)) for x in self._events]
        return [(step, a, b - a) for step, (a, b) in zip(self._steps, itertools.pairwise(times), strict=True)]

    def _connect(self, chain: Sequence[Any], *, starts_early: bool) -> None:
        """A kernel that starts early loads its weights while the one before it ends."""
        api, count = self._context.api, len(chain) - 1
        edge = api.CUgraphEdgeData()
        if starts_early:
            edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        if count:
            self._context.call(
                api.cuGraphAddDependencies, self._graph, chain[:-1], chain[1:], [edge] * count, count
            )


class _Replay:
    """The graphs of one run, with the values of the arguments that they hold."""

    def __init__(self, context: Context, arguments: Arguments, values: Array, *, is_timed: bool) -> None:
        self._context, self.arguments, self.values = context, arguments, values
        self.addresses: Sequence[int] = ()
        parameters = iter(arguments.parameters(values, range(sum(map(len, arguments.batches)))))
        self.graphs = [
            Graph(context, calls, [*itertools.islice(parameters, len(calls))], is_timed=is_timed)
            for calls in arguments.batches
        ]
        self._nodes = [(graph.handle, node) for graph in self.graphs for node in graph.nodes]

    def update(self, values: Array, calls: Sequence[int]) -> None:
        call, set_parameters = self._context.call, self._context.api.cuGraphExecKernelNodeSetParams
        for number, parameters in zip(calls, self.arguments.parameters(values, calls), strict=True):
            call(set_parameters, *self._nodes[number], parameters)
        self.values = values


class Replays:
    """Gives the graphs for a run's records. Use it only within the context.

    Making a graph takes several times as long as updating one, and a shape may never return. So a shape gets
    graphs of its own only when it comes back.
    """

    def __init__(
        self,
        context: Context,
        partition: GpuPartition,
        functions: Mapping[str, Any],
        fault: int,
        *,
        is_timed: bool,
    ) -> None:
        self._context, self._partition, self._functions = context, partition, functions
        self._fault, self._is_timed = fault, is_timed
        self._replays: dict[bytes, _Replay] = {}
        """The least recently used comes first."""
        self._displaced = deque[int](maxlen=_MOST_REPLAYS)

    def get(self, records: bytes, words: Sequence[int], addresses: Sequence[int]) -> list[Graph]:
        """`addresses` are those of the partition's bases. A replay whose update fails is dropped."""
        replay = self._replays.pop(records, None)
        if replay is None:
            replay = self._adapt(records, words, addresses)
        elif replay.addresses != addresses:
            values = replay.arguments.values(np.frombuffer(records, np.int64), addresses)
            replay.update(values, replay.arguments.differing(replay.values, values))
        self._replays[records], replay.addresses = replay, [*addresses]
        return replay.graphs

    def _adapt(self, records: bytes, words: Sequence[int], addresses: Sequence[int]) -> _Replay:
        """Return a replay for records that have none: a new one, or one whose arguments are updated."""
        self._partition.check_extents(words)
        row = np.frombuffer(records, np.int64)
        latest = next((x for x in reversed(self._replays) if self._replays[x].arguments.fits(row)), None)
        if latest is None:
            batches = self._partition.batches(records, words)
            arguments = Arguments(self._context, batches, row, self._functions, self._fault)
            return self._make(arguments, arguments.values(row, addresses))
        arguments = self._replays[latest].arguments
        values = arguments.values(row, addresses)
        calls = arguments.differing(self._replays[latest].values, values)
        if len(calls) > _FEW_CALLS:
            if hash(records) in self._displaced and len(self._replays) < _MOST_REPLAYS:
                return self._make(arguments, values)
            latest = next(key for key, replay in self._replays.items() if replay.arguments is arguments)
            calls = arguments.differing(self._replays[latest].values, values)
            self._displaced.append(hash(latest))
        replay = self._replays.pop(latest)
        replay.update(values, calls)
        return replay

    def _make(self, arguments: Arguments, values: Array) -> _Replay:
        if len(self._replays) >= _MOST_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return _Replay(self._context, arguments, values, is_timed=self._is_timed)
