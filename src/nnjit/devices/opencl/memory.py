"""Where a device's tensors lie: in buffers of its own, or in the host's memory."""

from __future__ import annotations

import ctypes
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, DType
from nnjit.devices.opencl.driver import Context
from nnjit.errors import BackendError
from nnjit.plan.memory import Memory

_OFFSET_BITS = 40


@dataclass(frozen=True)
class Region:
    """A buffer, or a tensor in one."""

    address: int
    nbytes: int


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
        buffer, offset = self.locate(tensor.address, tensor.nbytes)
        self._copy(buffer, array.reshape(-1).view(np.uint8), tensor.nbytes, dst_offset=offset)

    def download(self, tensor: Region, array: Array) -> None:
        buffer, offset = self.locate(tensor.address, tensor.nbytes)
        self._copy(array.reshape(-1).view(np.uint8), buffer, tensor.nbytes, src_offset=offset)

    def export_tensor(self, tensor: Region, mechanism: str) -> tuple[Any, int]:
        """A `pyopencl.Buffer` and an offset."""
        return self.locate(tensor.address, tensor.nbytes)

    def locate(self, address: int, nbytes: int, *, is_written: bool = True) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number] if nbytes else None, offset

    def publish(self, queue: Any, buffer: Any) -> None:
        """Its buffers are read by `download`, and need nothing."""

    def _copy(self, target: Any, source: Any, nbytes: int, **offset: int) -> None:
        if nbytes:
            with self._context.checked("a copy"):
                self._context.api.enqueue_copy(self._queue, target, source, is_blocking=True, **offset)


class SharedMemory(Memory):
    """The host's memory, on a device that works in it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def locate(self, address: int, nbytes: int, *, is_written: bool = True) -> tuple[Any, int]:
        """A new buffer over the bytes as they are now."""
        if not nbytes:
            return None, 0
        api, content = self._context.api, (ctypes.c_char * nbytes).from_address(address)
        access = api.mem_flags.READ_WRITE if is_written else api.mem_flags.READ_ONLY
        return api.Buffer(self._context.handle, access | api.mem_flags.USE_HOST_PTR, hostbuf=content), 0

    def publish(self, queue: Any, buffer: Any) -> None:
        """Mapping is what obliges a driver to bring the host's bytes up to date."""
        api = self._context.api
        mapped, _ = api.enqueue_map_buffer(
            queue, buffer, api.map_flags.READ, 0, (buffer.size,), np.uint8, is_blocking=False
        )
        mapped.base.release(queue)
