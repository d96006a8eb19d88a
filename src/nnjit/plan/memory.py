"""Kinds of storage, and the host's as the default."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Set
from typing import Any, Protocol

import numpy as np

from nnjit.compiler.graph import Array, DType
from nnjit.errors import InputError

HOST = "host"
ALIGNMENT = 64
"""What every backend may assume of an arena, a blob, or an array from `empty`."""

_HUGE_PAGE = 2 << 20
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def address_of(array: Array) -> int:
    """`array.ctypes.data` at a tenth of the cost. NumPy's ABI puts the pointer first in the object."""
    return _pointer_at(id(array) + _DATA_FIELD).value


def empty(shape: int | tuple[int, ...], dtype: Any = np.float32) -> Array:
    """An uninitialised host array that is aligned for every backend."""
    try:
        dtype, count = np.dtype(dtype), math.prod(np.broadcast_shapes(shape))
    except (TypeError, ValueError) as error:
        raise InputError(f"there is no array of shape {shape!r} and type {dtype!r}: {error}") from error
    if dtype.hasobject:
        return np.empty(shape, dtype)
    storage = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -address_of(storage) % ALIGNMENT)


class Allocator(Protocol):
    def allocate(self, nbytes: int, alignment: int) -> Any: ...
    def free(self, buffer: Any) -> None: ...


class Memory:
    """One kind of storage. This class is the host's; a subclass overrides what differs.

    A *buffer* is a run of bytes and a *tensor* is a dense, typed part of one. Both are objects of the
    memory's own choosing: the runtime only hands them back to it, and to the backends that list it.
    A tensor can serve as a buffer. Memories with the same name are the same storage.
    """

    name: str = HOST
    alignment: int = ALIGNMENT
    exports: Set[str] = frozenset({"host pointer"})
    """The mechanisms by which another memory can reach this one's tensors."""
    imports: Set[str] = frozenset({"host pointer"})

    def allocate(self, nbytes: int, alignment: int) -> Any:
        # NumPy asks for huge pages from 4 MiB on. They spread an arena evenly over the cache's sets.
        is_large = nbytes >= _HUGE_PAGE // 4
        alignment = max(alignment, _HUGE_PAGE * is_large)
        storage = np.empty(nbytes + -nbytes % alignment + alignment, np.uint8)
        start = -address_of(storage) % alignment
        return storage[start : start + nbytes]

    def free(self, buffer: Any) -> None:
        """Called once for each buffer, when no tensor in it is in use."""

    def extent(self, buffer: Any) -> tuple[int, int]:
        """A buffer's address and its length in bytes."""
        content = np.frombuffer(buffer, np.uint8)
        if not content.flags.writeable:
            raise ValueError("the buffer is read-only")
        return address_of(content), content.nbytes

    def tensor(self, buffer: Any, offset: int, shape: tuple[int, ...], dtype: DType) -> Any:
        return np.ndarray(shape, dtype, buffer, offset)

    def upload(self, array: Array, tensor: Any) -> None:
        """Copy a dense host array into a tensor of the same shape and type."""
        np.copyto(tensor, array)

    def download(self, tensor: Any, array: Array) -> None:
        np.copyto(array, tensor)

    def export_tensor(self, tensor: Any, mechanism: str) -> Any:
        """A handle to the tensor's bytes. For "host pointer" it is a NumPy array."""
        return tensor

    def import_tensor(self, handle: Any, mechanism: str, shape: tuple[int, ...], dtype: DType) -> Any:
        """A tensor over the bytes of another memory's handle."""
        return handle

    def import_dlpack(self, source: Any) -> tuple[Any, tuple[int, ...], DType] | None:
        """A buffer over a device's DLPack object, with its shape and type; `None` if it lies elsewhere."""
        return None

    # The rest is between the runtime and the built-in backends.

    _operand_alignment = 1
    """A backend works on its own copy of a caller's tensor whose address is no multiple of this."""

    def _address(self, tensor: Any) -> int:
        """How generated code refers to a tensor."""
        return address_of(tensor)
