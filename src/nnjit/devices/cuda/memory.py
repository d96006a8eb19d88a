"""A device's memory, and the copies to and from it."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit import dlpack
from nnjit.devices.cuda.driver import Context
from nnjit.devices.device import VECTOR_BYTES
from nnjit.errors import InputError
from nnjit.runtime.memory import Memory
from nnjit.types import Array, DType

_LEGACY_STREAM = 1
_CHUNK = 1 << 20


@dataclass(eq=False)
class Span:
    """A buffer, or a tensor in one."""

    address: int
    nbytes: int
    owner: object = None
    free: Callable[[], object] | None = None


class CudaMemory(Memory):
    """Its streams, like those of runs, wait for the default stream, on which PyTorch and CuPy work."""

    alignment = 256
    _operand_alignment = VECTOR_BYTES

    def __init__(self, context: Context) -> None:
        self.name, self._context = f"cuda:{context.number}", context
        # One device cannot follow another's pointers.
        self.exports = self.imports = {"CUDA pointer" + f" {context.number}" * bool(context.number)}
        self._idle: list[_Staging] = []

    def allocate(self, nbytes: int, alignment: int) -> Span:
        context = self._context
        with context:
            address = context.call(context.api.cuMemAlloc, max(nbytes, 1))
        buffer = Span(int(address), nbytes)
        buffer.free = context.free_with(buffer, context.api.cuMemFree, address)
        return buffer

    def free(self, buffer: Span) -> None:
        if buffer.free:
            buffer.free()

    def extent(self, buffer: Any) -> tuple[int, int]:
        """A caller's allocator gives DLPack tensors."""
        span = self._span(buffer)
        return span.address, span.nbytes

    def tensor(self, buffer: Any, offset: int, shape: tuple[int, ...], dtype: DType) -> Span:
        return Span(self._span(buffer).address + offset, math.prod(shape) * dtype.itemsize, buffer)

    def _address(self, tensor: Span) -> int:
        return tensor.address

    def export_tensor(self, tensor: Span, mechanism: str) -> int:
        return tensor.address

    def import_tensor(self, handle: int, mechanism: str, shape: tuple[int, ...], dtype: DType) -> Span:
        return Span(handle, math.prod(shape) * dtype.itemsize)

    def import_dlpack(self, source: Any) -> tuple[Span, tuple[int, ...], DType] | None:
        if tuple(source.__dlpack_device__()) != (dlpack.CUDA, self._context.number):
            return None
        with self._as_current_device(source):
            tensor = dlpack.export(source, stream=_LEGACY_STREAM)  # which then waits for the producer's own
        shape, strides, dtype = tensor.shape, tensor.strides, tensor.dtype
        if strides:
            raise InputError(
                f"a device tensor must be contiguous, but its strides are {list(strides)}. Copy it first."
            )
        return Span(tensor.address, math.prod(shape) * dtype.itemsize, tensor), shape, dtype

    def upload(self, array: Array, tensor: Span) -> None:
        context, content = self._context, _bytes_of(array)
        with self._staging() as staging:
            for start, pinned, address in staging.chunks(content.nbytes):
                pinned[:] = content[start : start + len(pinned)]
                context.call(
                    context.api.cuMemcpyHtoDAsync,
                    tensor.address + start,
                    address,
                    len(pinned),
                    staging.stream,
                )
                if start // _CHUNK % staging.COUNT == staging.COUNT - 1:
                    staging.wait()
            staging.wait()

    def download(self, tensor: Span, array: Array) -> None:
        """Each chunk is copied on by the host while the next one arrives."""
        context, content = self._context, _bytes_of(array)
        with self._staging() as staging:
            arrived: tuple[int, Array] = 0, content[:0]
            for start, pinned, address in staging.chunks(content.nbytes):
                context.call(
                    context.api.cuMemcpyDtoHAsync,
                    address,
                    tensor.address + start,
                    len(pinned),
                    staging.stream,
                )
                content[arrived[0] : start] = arrived[1]
                staging.wait()
                arrived = start, pinned
            content[arrived[0] :] = arrived[1]

    def _as_current_device(self, source: Any) -> Any:
        """Return a context in which this device is current, as a producer needs it to be for an export."""
        torch = sys.modules.get("torch")
        if torch and isinstance(source, torch.Tensor):  # It remembers a device, and may not ask the driver.
            return torch.cuda.device(self._context.number)
        return self._context

    def _span(self, buffer: Any) -> Span:
        if isinstance(buffer, Span):
            return buffer
        if not hasattr(buffer, "__dlpack__") or not (imported := self.import_dlpack(buffer)):
            raise ValueError(f"a {type(buffer).__name__} is no DLPack tensor on {self.name}")
        return imported[0]

    @contextmanager
    def _staging(self) -> Iterator[_Staging]:
        """Concurrent copies each borrow their own."""
        with self._context:
            try:
                staging = self._idle.pop()
            except IndexError:
                staging = _Staging(self._context)
            yield staging
            self._idle.append(staging)


class _Staging:
    """A ring of pinned chunks, which the device can read and write by itself, and a stream to do it on."""

    COUNT = 4

    def __init__(self, context: Context) -> None:
        api, self._context = context.api, context
        self.stream = context.create(self, api.cuStreamDestroy, api.cuStreamCreate, 0)
        self._address = int(
            context.create(self, api.cuMemFreeHost, api.cuMemHostAlloc, self.COUNT * _CHUNK, 0)
        )
        self._bytes = np.ctypeslib.as_array(
            (ctypes.c_uint8 * (self.COUNT * _CHUNK)).from_address(self._address)
        )

    def chunks(self, nbytes: int) -> Iterator[tuple[int, Array, int]]:
        """For each part of a copy: its start, and its pinned bytes with their address."""
        for start in range(0, nbytes, _CHUNK):
            offset = start % len(self._bytes)
            yield start, self._bytes[offset : offset + min(_CHUNK, nbytes - start)], self._address + offset

    def wait(self) -> None:
        self._context.call(self._context.api.cuStreamSynchronize, self.stream)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
