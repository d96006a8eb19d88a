"""A device's memory, and the copies to and from it."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit import dlpack
from nnjit.devices.cuda.driver import Context
from nnjit.devices.device import VECTOR_BYTES
from nnjit.errors import InputError
from nnjit.host import usable_cores
from nnjit.runtime.memory import Memory, address_of
from nnjit.types import Array, DType

_LEGACY_STREAM = 1
_CHUNK = 1 << 20
_COPIERS, _LEAST_SHARE = 8, 16 * _CHUNK
"""One core copies to pinned memory at a fraction of the bus's rate, so several share a large array.

Starting them takes about a millisecond.
"""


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
        self._copiers = ThreadPoolExecutor(_COPIERS - 1, "nnjit copier")

    def allocate(self, nbytes: int, alignment: int) -> Span:
        context = self._context
        with context:
            address = context.call(context.api.cuMemAlloc, max(nbytes, 1))
        buffer = Span(int(address), nbytes)
        buffer.free = context.free_with(buffer, context.api.cuMemFree, address)
        return buffer

    def allocate_pinned(self, nbytes: int) -> tuple[Span, Array]:
        """Return memory of the host that kernels can use, and its bytes. They last as long as the span."""
        context, span = self._context, Span(0, nbytes)
        with context:
            span.address, content = _pinned(context, span, nbytes)
        return span, content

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
        self._copy(_Staging.upload, _bytes_of(array), tensor.address)

    def download(self, tensor: Span, array: Array) -> None:
        self._copy(_Staging.download, _bytes_of(array), tensor.address)

    def _watch(self, source: Any) -> Callable[[], bool] | None:
        """Asking a PyTorch tensor for its form takes a fraction of the time of an export."""
        torch = sys.modules.get("torch")
        if not torch or type(source) is not torch.Tensor:
            return None
        form, number = (source.data_ptr(), source.shape, source.dtype), self._context.number
        default = torch.cuda.default_stream(number)

        def is_unchanged() -> bool:
            if (stream := torch.cuda.current_stream(number)) != default:
                default.wait_stream(stream)
            return (source.data_ptr(), source.shape, source.dtype) == form and source.is_contiguous()

        return is_unchanged

    def _copy(self, move: Callable[[_Staging, Array, int], None], content: Array, address: int) -> None:
        """Move bytes to or from `address`, and return when all have arrived."""

        def move_part(start: int, end: int) -> None:
            with self._context:
                try:  # Concurrent copies each borrow their own.
                    staging = self._idle.pop()
                except IndexError:
                    staging = _Staging(self._context)
                try:
                    move(staging, content[start:end], address + start)
                finally:  # Whatever happens, nothing may still be using the caller's memory.
                    staging.wait()
                self._idle.append(staging)

        if content.nbytes < 2 * _LEAST_SHARE or _is_pinned(self._context, content):
            move_part(0, content.nbytes)
            return
        share = max(-(-content.nbytes // min(_COPIERS, usable_cores()) // _CHUNK) * _CHUNK, _LEAST_SHARE)
        others = [self._copiers.submit(move_part, i, i + share) for i in range(share, content.nbytes, share)]
        try:
            move_part(0, share)
        finally:
            wait(others)
        for other in others:
            other.result()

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


class _Staging:
    """A ring of pinned chunks, which the device can read and write by itself, and a stream to do it on.

    An array that is pinned already needs no chunks. A copy may still be under way when its method returns.
    """

    COUNT = 4

    def __init__(self, context: Context) -> None:
        api, self._context = context.api, context
        self.stream = context.create(self, api.cuStreamDestroy, api.cuStreamCreate, 0)
        _, self._bytes = _pinned(context, self, self.COUNT * _CHUNK)

    def upload(self, content: Array, address: int) -> None:
        """The host fills each chunk while the one before it leaves."""
        call, copy = self._context.call, self._context.api.cuMemcpyHtoDAsync
        if _is_pinned(self._context, content):
            call(copy, address, address_of(content), content.nbytes, self.stream)
            return
        for start, pinned in self._chunks(content.nbytes):
            if start and not start % len(self._bytes):
                self.wait()
            pinned[:] = content[start : start + len(pinned)]
            call(copy, address + start, address_of(pinned), len(pinned), self.stream)

    def download(self, content: Array, address: int) -> None:
        """The host empties each chunk while the next one arrives."""
        call, copy = self._context.call, self._context.api.cuMemcpyDtoHAsync
        if _is_pinned(self._context, content):
            call(copy, address_of(content), address, content.nbytes, self.stream)
            return
        arrived: tuple[int, Array] = 0, content[:0]
        for start, pinned in self._chunks(content.nbytes):
            call(copy, address_of(pinned), address + start, len(pinned), self.stream)
            content[arrived[0] : start] = arrived[1]
            self.wait()
            arrived = start, pinned
        content[arrived[0] :] = arrived[1]

    def wait(self) -> None:
        self._context.call(self._context.api.cuStreamSynchronize, self.stream)

    def _chunks(self, nbytes: int) -> Iterator[tuple[int, Array]]:
        """Yield the start of each part of a copy, and its pinned bytes."""
        for start in range(0, nbytes, _CHUNK):
            offset = start % len(self._bytes)
            yield start, self._bytes[offset : offset + min(_CHUNK, nbytes - start)]


def _is_pinned(context: Context, content: Array) -> bool:
    """A small array counts as pageable, since it is copied sooner than the driver answers."""
    if content.nbytes < _CHUNK // 16:
        return False
    with context:
        return not context.api.cuMemHostGetFlags(address_of(content))[0]


def _pinned(context: Context, owner: object, nbytes: int) -> tuple[int, Array]:
    api = context.api
    address = int(
        context.create(owner, api.cuMemFreeHost, api.cuMemHostAlloc, nbytes, api.CU_MEMHOSTALLOC_DEVICEMAP)
    )
    return address, np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
