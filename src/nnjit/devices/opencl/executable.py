"""A built partition, and the launcher that serves one context's runs of it."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit import deadline
from nnjit.devices.calls import Call, GpuPartition, Recent
from nnjit.devices.opencl.driver import Context
from nnjit.devices.opencl.memory import DeviceMemory, Region, SharedMemory
from nnjit.runtime.steps import Control

_integer = struct.Struct("q").pack


class OpenClExecutable:
    def __init__(
        self, partition: GpuPartition, source: bytes, context: Context, memory: DeviceMemory | SharedMemory
    ) -> None:
        self.partition, self.context, self.memory = partition, context, memory
        self.built = context.build(source)
        self.weights: dict[int, tuple[Any, int]] = {}
        """The buffer and the offset of each base that is a constant, once it has been used."""

    def launcher(self) -> Callable[..., int]:
        with self.context.checked("preparing a run"):
            return _Launcher(self).launch


class _Bound(NamedTuple):
    """A kernel object, and what its arguments were last set for."""

    kernel: Any
    call: Call
    regions: object


class _Launcher:
    """Has a queue and kernel objects of its own, and returns when the device has finished."""

    def __init__(self, executable: OpenClExecutable) -> None:
        context, api = executable.context, executable.context.api
        self._executable, self._partition, self._api = executable, executable.partition, api
        self._queue, self._timed_queue = context.queue(), context.queue(is_timed=True)
        self._kernels: dict[int, _Bound] = {}
        """By step. Setting a kernel's arguments takes several times as long as launching it."""
        self._batches = Recent[list[list[Call]]]()
        self._culprit = np.zeros(1, np.int32)
        flags = api.mem_flags.READ_WRITE | api.mem_flags.COPY_HOST_PTR
        self._fault = api.Buffer(context.handle, flags, hostbuf=self._culprit)

    def launch(self, records: bytes, words: Sequence[int], control: Control | None) -> int:
        """Return 0, or one more than the step that met a bad index."""
        executable, memory, bases = self._executable, self._executable.memory, self._partition.bases
        batches = self._batches.get(records, lambda: self._partition.batches(records, words))
        queue = self._timed_queue if control and control.on_step else self._queue
        with executable.context.checked("a run"):
            weights = executable.weights.copy()
            regions = {
                i: Region(words[x.word], x.nbytes(words), x.is_written)
                for i, x in enumerate(bases)
                if i not in weights
            }
            buffers = weights | dict(zip(regions, memory.bind([*regions.values()]), strict=True))
            executable.weights = {i: buffers[i] for i, base in enumerate(bases) if base.space == "blob"}
            # The host's memory gets new buffers in each run, even at the same addresses.
            key = (
                [x.address for i, x in regions.items() if bases[i].space != "blob"]
                if isinstance(memory, DeviceMemory)
                else object()
            )
            try:
                for calls in batches:
                    if culprit := self._run(queue, calls, buffers, key, control):
                        return culprit
                for position, region in regions.items():
                    if region.is_written and region.nbytes:
                        memory.publish(queue, *buffers[position], region.nbytes)
            finally:  # Whatever happens, nothing may still be using the caller's memory.
                queue.finish()
        return 0

    def _run(
        self,
        queue: Any,
        calls: Sequence[Call],
        buffers: dict[int, tuple[Any, int]],
        key: object,
        control: Control | None,
    ) -> int:
        events, enqueue = [], self._api.enqueue_nd_range_kernel
        for call in calls:
            if control and control.deadline is not None:
                queue.finish()
                deadline.check(control.deadline)
            bound, threads = self._kernels.get(call.step), call.kernel.threads
            if not bound or bound.call != call or bound.regions != key:
                bound = self._bind(call, buffers, key)
            events.append(enqueue(queue, bound.kernel, (call.groups * threads,), (threads,)))
        if control and control.on_step:
            queue.finish()
            skew = time.perf_counter_ns() - events[-1].profile.end
            for call, event in zip(calls, events, strict=True):
                control.add_span(
                    call.step, event.profile.start + skew, event.profile.end - event.profile.start
                )
        if self._partition.checks:
            self._api.enqueue_copy(queue, self._culprit, self._fault, is_blocking=True)
            if self._culprit[0]:
                self._api.enqueue_copy(queue, self._fault, np.zeros(1, np.int32), is_blocking=True)
        return int(self._culprit[0])

    def _bind(self, call: Call, buffers: dict[int, tuple[Any, int]], key: object) -> _Bound:
        old = self._kernels.pop(call.step, None)
        kernel = old.kernel if old else self._api.Kernel(self._executable.built, call.kernel.name)
        arguments: list[Any] = []
        for base, offset in call.places:
            buffer, start = buffers[base]
            arguments += buffer, _integer(start + offset)
        arguments += map(_integer, call.sizes)
        if call.kernel.checks:
            arguments += self._fault, _integer(0), _integer(call.step + 1)
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        bound = self._kernels[call.step] = _Bound(kernel, call, key)
        return bound
