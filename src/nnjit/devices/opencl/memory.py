"""Where a device's tensors lie: in buffers of its own, or in the host's memory."""

from __future__ import annotations

import bisect
import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.devices.opencl.driver import Context
from nnjit.errors import BackendError
from nnjit.runtime.memory import Memory
from nnjit.types import Array, DType

_OFFSET_BITS = 40


class Region(NamedTuple):
    """A buffer, or a tensor in one."""

    address: int
    nbytes: int
    is_written: bool = False
    """By the launch that it is bound for."""


class DeviceMemory(Memory):
    """OpenCL has no addresses, so these are made up: a buffer's number, and then an offset into it."""

    exports, imports = frozenset({"OpenCL buffer"}), frozenset[str]()

    def __init__(self, context: Context) -> None:
        self.name, self._context = f"opencl:{context.number}", context
        self._buffers: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._queue = context.queue()

    def allocate(self, nbytes: int, alignment: int) -> Region:
        context, number = self._context, next(self._numbers)
        if nbytes > context.limits.largest_buffer:
            raise BackendError(
                f"{nbytes:,} bytes do not fit in a buffer of {context.limits.name}, which holds "
                f"{context.limits.largest_buffer:,}: use a smaller batch."
            )
        with context.checked(f"allocating {nbytes:,} bytes"):
            self._buffers[number] = context.api.Buffer(
                context.handle, context.api.mem_flags.READ_WRITE, max(nbytes, 1)
            )
        return Region(number << _OFFSET_BITS, nbytes)

    def free(self, buffer: Region) -> None:
        del self._buffers[buffer.address >> _OFFSET_BITS]

    def extent(self, buffer: Region) -> tuple[int, int]:
        return buffer.address, buffer.nbytes

    def tensor(self, buffer: Region, offset: int, shape: tuple[int, ...], dtype: DType) -> Region:
        return Region(buffer.address + offset, math.prod(shape) * dtype.itemsize)

    def _address(self, tensor: Region) -> int:
        return tensor.address

    def upload(self, array: Array, tensor: Region) -> None:
        buffer, offset = self._locate(tensor.address, tensor.nbytes)
        self._copy(buffer, array.reshape(-1).view(np.uint8), tensor.nbytes, dst_offset=offset)

    def download(self, tensor: Region, array: Array) -> None:
        buffer, offset = self._locate(tensor.address, tensor.nbytes)
        self._copy(array.reshape(-1).view(np.uint8), buffer, tensor.nbytes, src_offset=offset)

    def export_tensor(self, tensor: Region, mechanism: str) -> tuple[Any, int]:
        """A `pyopencl.Buffer` and an offset."""
        return self._locate(tensor.address, tensor.nbytes)

    def bind(self, operands: Sequence[Region]) -> list[tuple[Any, int]]:
        """Return each operand's buffer, and its offset in that."""
        return [self._locate(address, nbytes) for address, nbytes, _ in operands]

    def publish(self, queue: Any, buffer: Any, offset: int, nbytes: int) -> None:
        """Its buffers are read by `download`, and need nothing."""

    def _locate(self, address: int, nbytes: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number] if nbytes else None, offset

    def _copy(self, target: Any, source: Any, nbytes: int, **offset: int) -> None:
        if nbytes:
            with self._context.checked("a copy"):
                self._context.api.enqueue_copy(self._queue, target, source, is_blocking=True, **offset)


class SharedMemory(Memory):
    """The host's memory, on a device that works in it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def bind(self, operands: Sequence[Region]) -> list[tuple[Any, int]]:
        """Return a new buffer for each operand, over the bytes as they are now, and the offset in it.

        Regions that overlap share one, because OpenCL leaves overlapping buffers undefined.
        """
        spans: list[Region] = []
        for operand in sorted(x for x in operands if x.nbytes):
            if spans and operand.address < spans[-1].address + spans[-1].nbytes:
                start, nbytes, is_written = spans.pop()
                nbytes = max(nbytes, operand.address + operand.nbytes - start)
                operand = Region(start, nbytes, is_written or operand.is_written)
            spans.append(operand)
        buffers, starts = [self._buffer_over(span) for span in spans], [span.address for span in spans]

        def place(address: int) -> tuple[Any, int]:
            index = bisect.bisect(starts, address) - 1
            return buffers[index], address - starts[index]

        return [place(address) if nbytes else (None, 0) for address, nbytes, _ in operands]

    def publish(self, queue: Any, buffer: Any, offset: int, nbytes: int) -> None:
        """Bring the host's bytes up to date. Mapping them is what obliges a driver to do so."""
        api = self._context.api
        mapped, _ = api.enqueue_map_buffer(
            queue, buffer, api.map_flags.READ, offset, (nbytes,), np.uint8, is_blocking=False
        )
        mapped.base.release(queue)

    def _buffer_over(self, span: Region) -> Any:
        api, content = self._context.api, (ctypes.c_char * span.nbytes).from_address(span.address)
        access = api.mem_flags.READ_WRITE if span.is_written else api.mem_flags.READ_ONLY
        return api.Buffer(self._context.handle, access | api.mem_flags.USE_HOST_PTR, hostbuf=content)
