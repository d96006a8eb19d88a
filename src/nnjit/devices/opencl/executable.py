"""A built program, and the launcher that serves one execution at one set of sizes."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.program import Program
from nnjit.devices.calls import Agenda, Call, Contents
from nnjit.devices.opencl.driver import Context
from nnjit.devices.opencl.memory import DeviceMemory, Operand, SharedMemory
from nnjit.devices.uploads import Uploads
from nnjit.plan.backend import check_deadline
from nnjit.plan.compiler import Control, Launch, Timing

_integer = struct.Struct("q").pack


class OpenClExecutable:
    """The module is source text, since drivers keep their own cache of what they have built."""

    def __init__(
        self, program: Program, context: Context, memory: DeviceMemory | SharedMemory, uploads: Uploads[Any]
    ) -> None:
        self.contents, self.context, self.memory = Contents(program), context, memory
        with context.checked("loading the weights"):
            self.weights = [uploads.get(blob) for blob in self.contents.weights]
        for module in self.contents.modules:
            self.built = context.build(module.tobytes())

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> OpenClSchedule:
        return OpenClSchedule(self, self.contents.agenda(sizes, offsets))


@dataclass
class OpenClSchedule:
    executable: OpenClExecutable
    agenda: Agenda
    scratch: int = 0

    def launcher(self, arena: int, scratch: int) -> Launch:
        with self.executable.context.checked("preparing a run"):
            return _Launcher(self.executable, self.agenda, arena).launch


class _Launcher:
    """Has a queue and kernel objects of its own, and returns when the device has finished."""

    def __init__(self, executable: OpenClExecutable, agenda: Agenda, arena: int) -> None:
        context, api = executable.context, executable.context.api
        self._executable, self._agenda, self._api, self._queue = executable, agenda, api, context.queue()
        self._arena = Operand(arena, agenda.arena_bytes, is_written=True)
        self._weights = [(x.buffer, 0) for x in executable.weights]
        self._kernels = {name: api.Kernel(executable.built, name) for name in executable.contents.kernels}
        self._culprit = np.zeros(1, np.int32)
        flags = api.mem_flags.READ_WRITE | api.mem_flags.COPY_HOST_PTR
        self._fault = api.Buffer(context.handle, flags, hostbuf=self._culprit)

    def launch(self, addresses: Sequence[int], control: Control | None) -> None:
        executable, agenda, memory = self._executable, self._agenda, self._executable.memory
        tensors = [
            Operand(address, nbytes, is_written=index >= agenda.inputs)
            for index, (address, nbytes) in enumerate(zip(addresses, agenda.tensor_bytes, strict=True))
        ]
        with executable.context.checked("a run"):
            bases = [*memory.bind([*tensors, self._arena]), *self._weights]
            try:
                for calls in agenda.batches:
                    self._run(calls, bases, control)
                for tensor, (buffer, offset) in zip(tensors, bases, strict=False):
                    if tensor.is_written and tensor.nbytes:
                        memory.publish(self._queue, buffer, offset, tensor.nbytes)
            finally:  # Whatever happens, nothing may still be using the caller's memory.
                self._queue.finish()

    def _run(self, calls: Sequence[Call], bases: Sequence[tuple[Any, int]], control: Control | None) -> None:
        events = []
        for call in calls:
            if control and control.deadline is not None:
                self._queue.finish()
                check_deadline(control)
            events.append(self._enqueue(call, bases))
        if control and control.timings is not None:
            self._queue.finish()
            skew = time.perf_counter_ns() - events[-1].profile.end
            spans = ((event.profile.start, event.profile.end) for event in events)
            control.timings += [
                Timing(x.step, a + skew, b - a) for x, (a, b) in zip(calls, spans, strict=True)
            ]
        if self._executable.contents.checks:
            self._api.enqueue_copy(self._queue, self._culprit, self._fault, is_blocking=True)
            if culprit := int(self._culprit[0]):
                self._api.enqueue_copy(self._queue, self._fault, np.zeros(1, np.int32), is_blocking=True)
                raise self._executable.contents.bad_index(culprit)

    def _enqueue(self, call: Call, bases: Sequence[tuple[Any, int]]) -> Any:
        kernel, threads = self._kernels[call.kernel.name], call.kernel.threads
        arguments: list[Any] = []
        for base, offset in call.places:
            buffer, start = bases[base]
            arguments += buffer, _integer(start + offset)
        arguments += map(_integer, call.sizes)
        if call.kernel.checks:
            arguments += self._fault, _integer(0), _integer(call.step + 1)
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        return self._api.enqueue_nd_range_kernel(self._queue, kernel, (call.groups * threads,), (threads,))
