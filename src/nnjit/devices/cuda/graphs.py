"""A batch of calls as a CUDA graph, which replays them with one launch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.devices.calls import Call
from nnjit.devices.cuda.driver import Context
from nnjit.runtime.memory import address_of

_LEAST_FOR_EARLY_START = 90


class Replay:
    """With `is_timed`, there is an event before and after each call. Use it only within the context."""

    def __init__(
        self,
        context: Context,
        functions: Mapping[str, Any],
        calls: Sequence[Call],
        bases: Sequence[int],
        fault: int,
        *,
        is_timed: bool,
    ) -> None:
        api = context.api
        self._context, self._functions, self._calls, self._fault = context, functions, calls, fault
        self._bases = list(bases)
        self._graph = context.create(self, api.cuGraphDestroy, api.cuGraphCreate, 0)
        self._nodes = [
            context.call(api.cuGraphAddKernelNode, self._graph, None, 0, self._parameters(call))
            for call in calls
        ]
        self._events = [
            context.create(self, api.cuEventDestroy, api.cuEventCreate, 0)
            for _ in range(is_timed and len(calls) + 1)
        ]
        marks = [
            context.call(api.cuGraphAddEventRecordNode, self._graph, None, 0, event) for event in self._events
        ]
        chain = [
            node for pair in itertools.zip_longest(marks, self._nodes) for node in pair if node is not None
        ]
        self._connect(chain, starts_early=not is_timed and context.capability >= _LEAST_FOR_EARLY_START)
        self.handle = context.create(self, api.cuGraphExecDestroy, api.cuGraphInstantiate, self._graph, 0)

    def rebase(self, addresses: Sequence[int]) -> None:
        """Point at other inputs and outputs."""
        if addresses == self._bases:
            return
        changed = {index for index, address in enumerate(addresses) if address != self._bases[index]}
        self._bases = list(addresses)
        context = self._context
        for call, node in zip(self._calls, self._nodes, strict=True):
            if any(base in changed for base, _ in call.places):
                context.call(
                    context.api.cuGraphExecKernelNodeSetParams, self.handle, node, self._parameters(call)
                )

    def timings(self, end: int) -> list[tuple[int, int, int]]:
        """Return each call's step, start and duration in the last launch, which ended at `end` by the host's
        clock.
        """
        context, last = self._context, self._events[-1]
        times = [end - int(1e6 * context.call(context.api.cuEventElapsedTime, x, last)) for x in self._events]
        return [
            (call.step, a, b - a) for call, (a, b) in zip(self._calls, itertools.pairwise(times), strict=True)
        ]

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

    def _parameters(self, call: Call) -> Any:
        """Valid until the next call, by when the driver has copied the arguments."""
        values = [*(self._bases[base] + offset for base, offset in call.places), *call.sizes]
        values += [self._fault, call.step + 1] * call.kernel.checks
        self._arguments = np.array(values * 2, np.int64)
        self._arguments[len(values) :] = address_of(self._arguments) + 8 * np.arange(len(values))
        parameters = self._context.api.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = self._functions[call.kernel.name]
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.groups, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.kernel.threads, 1, 1
        parameters.sharedMemBytes = call.kernel.shared_bytes
        parameters.kernelParams = address_of(self._arguments) + 8 * len(values)
        return parameters
