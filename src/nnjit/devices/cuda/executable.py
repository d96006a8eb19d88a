"""A partition on the device, and the launcher that serves one context's runs of it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnjit import deadline
from nnjit.devices.calls import GpuPartition
from nnjit.devices.cuda.dispatch import Dispatcher
from nnjit.devices.cuda.driver import Context
from nnjit.devices.cuda.graphs import Graph, OneByOne, Replays
from nnjit.devices.cuda.memory import CudaMemory, Span
from nnjit.devices.device import VECTOR_BYTES
from nnjit.runtime.memory import address_of
from nnjit.runtime.steps import Control
from nnjit.types import Array


class CudaExecutable:
    def __init__(
        self, partition: GpuPartition, modules: Sequence[Array], context: Context, memory: CudaMemory
    ) -> None:
        self.partition, self.context, self.memory = partition, context, memory
        self.functions: list[Any] = []
        api = context.api
        most_shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with context:
            loaded = [
                context.create(self, api.cuModuleUnload, api.cuModuleLoadData, address_of(x)) for x in modules
            ]
            for number, kernel in enumerate(partition.kernels):
                function = context.call(
                    api.cuModuleGetFunction, loaded[number % len(loaded)], kernel.name.encode()
                )
                context.call(api.cuFuncSetAttribute, function, most_shared, kernel.shared_bytes)
                self.functions.append(function)

    def launcher(self) -> Callable[..., int]:
        return _Launcher(self).launch


class _Launcher:
    """Has a stream of its own, and returns when the device has finished."""

    def __init__(self, executable: CudaExecutable) -> None:
        self._executable, self._context, self._bases = (
            executable,
            executable.context,
            executable.partition.bases,
        )
        self._varying = [(i, base) for i, base in enumerate(self._bases) if base.space != "blob"]
        self._addresses: list[int] = []
        self._stand_ins: dict[int, Span] = {}
        """Aligned memory for the caller's tensors that are not."""
        self._fault = ctypes.c_int32()
        context, api = self._context, self._context.api
        with context:
            self._stream = context.create(self, api.cuStreamDestroy, api.cuStreamCreate, 0)
            if executable.partition.checks:
                # Kernels can write to pinned memory, so reading it costs no copy.
                pinned = context.create(
                    self, api.cuMemFreeHost, api.cuMemHostAlloc, 4, api.CU_MEMHOSTALLOC_DEVICEMAP
                )
                self._fault = ctypes.c_int32.from_address(int(pinned))
                self._fault.value = 0
        dispatcher = Dispatcher(
            context, executable.partition, executable.functions, ctypes.addressof(self._fault)
        )
        parts = context, executable.partition, dispatcher
        self._replays = {is_timed: Replays(*parts, is_timed=is_timed) for is_timed in (False, True)}

    def launch(self, records: bytes, words: Sequence[int], control: Control | None) -> int:
        """Return 0, or one more than the step that met a bad index."""
        context, api, stream = self._context, self._context.api, self._stream
        is_timed = bool(control and control.on_step)
        with context:
            misaligned = self._locate(words)
            needs_graphs = is_timed or bool(control and control.hold)
            graphs = self._replays[is_timed].get(records, words, self._addresses, needs_graphs=needs_graphs)
            if control and control.hold:
                control.hold(partial(self._launch_held, graphs))
                return 0
            self._copy(misaligned, words, inward=True)
            for graph in graphs:
                if control and control.deadline is not None:
                    deadline.check(control.deadline)
                try:
                    graph.launch(stream)
                finally:  # Whatever happens, nothing may still be using the caller's memory.
                    context.call(api.cuStreamSynchronize, stream)
                if is_timed and control and isinstance(graph, Graph):
                    for span in graph.timings(time.perf_counter_ns()):
                        control.add_span(*span)
                if culprit := self._fault.value:
                    self._fault.value = 0
                    return culprit
            self._copy(misaligned, words, inward=False)
        return 0

    def _launch_held(self, graphs: Sequence[Graph | OneByOne], meanwhile: Callable[[], None]) -> int:
        """Finish `launch`. `meanwhile` may prepare the next, since updates affect only later launches."""
        context, api = self._context, self._context.api
        with context:
            try:
                for graph in graphs:
                    graph.launch(self._stream)
                meanwhile()
            finally:
                context.call(api.cuStreamSynchronize, self._stream)
                culprit, self._fault.value = self._fault.value, 0
        return culprit

    def _locate(self, words: Sequence[int]) -> list[int]:
        """Note each base's address, and return the positions of those that have got a stand-in."""
        self._addresses, misaligned = self._addresses or [words[base.word] for base in self._bases], []
        for position, base in self._varying:
            address = words[base.word]
            if address % VECTOR_BYTES and (nbytes := base.nbytes(words)):
                if position not in self._stand_ins or self._stand_ins[position].nbytes != nbytes:
                    self._stand_ins[position] = self._executable.memory.allocate(nbytes, VECTOR_BYTES)
                address = self._stand_ins[position].address
                misaligned.append(position)
            self._addresses[position] = address
        return misaligned

    def _copy(self, positions: Sequence[int], words: Sequence[int], *, inward: bool) -> None:
        context = self._context
        for position in positions:
            base, stand_in = self._bases[position], self._stand_ins[position]
            if inward != base.is_written:
                ends = (stand_in.address, words[base.word])[:: 1 if inward else -1]
                context.call(context.api.cuMemcpyDtoDAsync, *ends, stand_in.nbytes, self._stream)
                context.call(context.api.cuStreamSynchronize, self._stream)
