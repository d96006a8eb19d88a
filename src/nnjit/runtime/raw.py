"""Memory without a type or a shape: plain bytes, and the mapping of a file descriptor."""

from __future__ import annotations

import errno
import math
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from nnjit.errors import InputError, expect, wrap_errors
from nnjit.types import Array, DType, Pattern, fits

if sys.platform == "linux":
    import fcntl

T = TypeVar("T")

_DMA_BUF_IOCTL_SYNC = 0x40086200
_SYNC_READ, _SYNC_WRITE, _SYNC_END = 1, 2, 4


def plain_bytes(source: Any) -> Array | None:
    """Return the bytes of an object that has nothing else to say of them, such as `bytes` or an `mmap`."""
    is_view = isinstance(source, memoryview)
    if hasattr(source, "shape") and not is_view:
        return None
    try:
        view = memoryview(source)
    except (TypeError, ValueError):
        return None
    is_vector = is_view and isinstance(view.obj, np.ndarray) and (view.obj.ndim, view.obj.itemsize) == (1, 1)
    is_flat = view.ndim == 1 and view.c_contiguous
    is_plain = view.format.lstrip("<>") in ("B", "c") and is_flat and not is_vector
    return np.frombuffer(view, np.uint8) if is_plain else None


def is_vector_of(raw: Array, dtype: DType, pattern: Pattern | None) -> bool:
    """Return whether bytes, as the uint8 vector that they also are, convert to a tensor of wider integers."""
    return dtype.kind in "iu" and dtype.itemsize > 1 and (pattern is None or fits(raw.shape, pattern))


def typed(raw: Array, dtype: DType, pattern: Pattern | None, what: str) -> Array:
    """Return the first bytes as a tensor. With a dynamic dimension or no pattern, it takes them all."""
    if pattern is None:
        return raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
    needed = math.prod(size for size in pattern if size is not None) * dtype.itemsize
    if None not in pattern and needed <= raw.size:
        return raw[:needed].view(dtype).reshape(pattern)
    if pattern.count(None) == 1 and needed and not raw.size % needed:
        return raw.view(dtype).reshape([-1 if size is None else size for size in pattern])
    shape = ", ".join("?" if size is None else str(size) for size in pattern)
    advice = "Give its shape with set_input_shape." if None in pattern else f"It needs {needed:,}."
    raise InputError(f"{what} is {dtype.name}[{shape}], and cannot be read from {raw.size:,} bytes. {advice}")


class MappedDescriptor:
    """A range of a dma-buf, a memfd or any other file descriptor that can be mapped.

    It has its own copy of the descriptor. `content` is read-only unless the descriptor allows writing.
    """

    def __init__(self, descriptor: int, offset: int, size: int | None) -> None:
        expect(isinstance(offset, Integral) and offset >= 0, "offset", "0 or more bytes", offset)
        expect(size is None or (isinstance(size, Integral) and size > 0), "size", "1 or more bytes", size)
        try:
            length, offset = os.fstat(descriptor).st_size, int(offset)
            size = int(size or length - offset)
            if size <= 0 or 0 < length < offset + size:  # A device has no length.
                raise ValueError(f"it has only {length:,} bytes")
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            pages = _map(descriptor, offset - skipped, skipped + size)
            self.content = np.frombuffer(pages, np.uint8, offset=skipped)
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor)
            self._access = _SYNC_READ | _SYNC_WRITE * self.content.flags.writeable
            self.is_dma_buf = sys.platform == "linux" and self._sync(0) and self._sync(_SYNC_END)
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"cannot map file descriptor {descriptor} from byte {offset:,}: {error}"
            ) from error

    def access(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work` after the devices that use a dma-buf, with the processor's caches in step with them."""
        with wrap_errors("synchronising a dma-buf"):
            self._sync(0)
        try:
            return work(*arguments)
        finally:
            with wrap_errors("synchronising a dma-buf"):
                self._sync(_SYNC_END)

    def _sync(self, phase: int) -> bool:
        """Return false if the descriptor is no dma-buf."""
        assert sys.platform == "linux"
        while True:
            try:
                fcntl.ioctl(self._descriptor, _DMA_BUF_IOCTL_SYNC, struct.pack("Q", self._access | phase))
                return True
            except OSError as error:
                if error.errno in (errno.ENOTTY, errno.EINVAL, errno.ENOSYS):
                    return False
                if error.errno not in (errno.EINTR, errno.EAGAIN):
                    raise


def _map(descriptor: int, offset: int, size: int) -> mmap.mmap:
    with suppress(PermissionError):
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_WRITE, offset=offset)
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset)
