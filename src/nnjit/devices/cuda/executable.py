"""A program on the device, and the launcher that serves one execution at one set of sizes."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnjit.compiler.program import Program
from nnjit.devices.calls import Agenda, Contents
from nnjit.devices.cuda.driver import Context
from nnjit.devices.cuda.graphs import Replay
from nnjit.devices.cuda.memory import CudaMemory, Span
from nnjit.devices.device import VECTOR_BYTES
from nnjit.devices.uploads import Uploads
from nnjit.plan.backend import check_deadline
from nnjit.plan.compiler import Control, Launch
from nnjit.plan.memory import address_of


class CudaExecutable:
    def __init__(
        self, program: Program, context: Context, memory: CudaMemory, uploads: Uploads[Span]
    ) -> None:
        self.contents, self.context, self.memory = Contents(program), context, memory
        self.weights = [uploads.get(blob) for blob in self.contents.weights]
        self.functions: dict[str, Any] = {}
        api = context.api
        most_shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with context:
            modules = [
                context.create(self, api.cuModuleUnload, api.cuModuleLoadData, address_of(module))
                for module in self.contents.modules
            ]
            for number, (name, kernel) in enumerate(self.contents.kernels.items()):
                function = context.call(
                    api.cuModuleGetFunction, modules[number % len(modules)], name.encode()
                )
                context.call(api.cuFuncSetAttribute, function, most_shared, kernel.shared_bytes)
                self.functions[name] = function

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> CudaSchedule:
        return CudaSchedule(self, self.contents.agenda(sizes, offsets))


@dataclass
class CudaSchedule:
    executable: CudaExecutable
    agenda: Agenda
    scratch: int = 0

    def launcher(self, arena: int, scratch: int) -> Launch:
        return _Launcher(self.executable, self.agenda, arena).launch


class _Launcher:
    """Has a stream of its own, and returns when the device has finished."""

    def __init__(self, executable: CudaExecutable, agenda: Agenda, arena: int) -> None:
        self._executable, self._agenda, self._context = executable, agenda, executable.context
        self._fixed = [arena, *(weight.buffer.address for weight in executable.weights)]
        self._replays: dict[bool, list[Replay]] = {}
        self._addresses: Sequence[int] | None = None
        self._stand_ins: dict[int, Span] = {}
        """Aligned memory for the inputs and outputs that are not."""
        self._fault = ctypes.c_int32()
        context, api = self._context, self._context.api
        with context:
            self._stream = context.create(self, api.cuStreamDestroy, api.cuStreamCreate, 0)
            if executable.contents.checks:  # Kernels can write to pinned memory, so reading it costs no copy.
                pinned = context.create(
                    self, api.cuMemFreeHost, api.cuMemHostAlloc, 4, api.CU_MEMHOSTALLOC_DEVICEMAP
                )
                self._fault = ctypes.c_int32.from_address(int(pinned))
                self._fault.value = 0

    def launch(self, addresses: Sequence[int], control: Control | None) -> None:
        context, api, stream = self._context, self._context.api, self._stream
        timings = control.timings if control else None
        with context:
            if addresses != self._addresses or (timings is not None) not in self._replays:
                self._prepare(addresses, is_timed=timings is not None)
            if self._stand_ins:
                self._copy(addresses, inward=True)
            for replay in self._replays[timings is not None]:
                if control:
                    check_deadline(control)
                try:
                    context.call(api.cuGraphLaunch, replay.handle, stream)
                finally:  # Whatever happens, nothing may still be using the caller's memory.
                    context.call(api.cuStreamSynchronize, stream)
                if timings is not None:
                    timings += replay.timings(time.perf_counter_ns())
                if culprit := self._fault.value:
                    self._fault.value = 0
                    raise self._executable.contents.bad_index(culprit)
            if self._stand_ins:
                self._copy(addresses, inward=False)

    def _prepare(self, addresses: Sequence[int], *, is_timed: bool) -> None:
        executable, self._addresses = self._executable, None
        self._stand_ins = {
            index: self._stand_ins.get(index) or executable.memory.allocate(nbytes, VECTOR_BYTES)
            for index, nbytes in enumerate(self._agenda.tensor_bytes)
            if addresses[index] % VECTOR_BYTES and nbytes
        }
        used = [self._stand_ins[i].address if i in self._stand_ins else x for i, x in enumerate(addresses)]
        for replays in self._replays.values():
            for replay in replays:
                replay.rebase(used)
        if is_timed not in self._replays:
            bases, fault = [*used, *self._fixed], ctypes.addressof(self._fault)
            self._replays[is_timed] = [
                Replay(self._context, executable.functions, calls, bases, fault, is_timed=is_timed)
                for calls in self._agenda.batches
            ]
        self._addresses = list(addresses)

    def _copy(self, addresses: Sequence[int], *, inward: bool) -> None:
        context = self._context
        for index, stand_in in self._stand_ins.items():
            if inward == (index < self._agenda.inputs):
                ends = (
                    (stand_in.address, addresses[index]) if inward else (addresses[index], stand_in.address)
                )
                context.call(context.api.cuMemcpyDtoDAsync, *ends, stand_in.nbytes, self._stream)
        context.call(context.api.cuStreamSynchronize, self._stream)
