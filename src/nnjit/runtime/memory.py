"""Kinds of memory, with the host's as the default, and the buffers and outputs of runs in them."""

from __future__ import annotations

import ctypes
import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from nnjit.errors import BackendError, InputError, warn, wrap_errors
from nnjit.types import Array, DType

_ALLOCATIONS_PER_COLLECTION = 50_021

HOST = "host"
ALIGNMENT = 64
"""What every backend may assume of an arena, a blob, or an array from `empty`."""

HUGE_PAGE = 2 << 20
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
    return (
        np.empty(shape, dtype)
        if dtype.hasobject
        else aligned_bytes(count * dtype.itemsize).view(dtype).reshape(shape)
    )


def aligned_bytes(nbytes: int, alignment: int = ALIGNMENT) -> Array:
    storage = np.empty(nbytes + -nbytes % alignment + alignment, np.uint8)
    return storage[-address_of(storage) % alignment :][:nbytes]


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
        return aligned_bytes(nbytes, max(alignment, HUGE_PAGE * (nbytes >= HUGE_PAGE // 4)))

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

    def _watch(self, source: Any) -> Callable[[], bool] | None:
        """Return a quick substitute for importing `source` anew, if there is one.

        It orders the next run after the tensor's producer, and returns whether the last import still holds.
        """
        return None

    def _address(self, tensor: Any) -> int:
        """Return how generated code refers to a tensor. Only a built-in backend's memory needs to say."""
        return address_of(tensor) if isinstance(tensor, np.ndarray) else 0


class Resident:
    """A dense tensor at the start of a device's buffer. `numpy.asarray` copies it to the host."""

    def __init__(self, memory: Memory, buffer: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self.memory, self.buffer, self.shape, self.dtype = memory, buffer, shape, dtype

    @property
    def tensor(self) -> Any:
        return self.memory.tensor(self.buffer, 0, self.shape, self.dtype)

    @property
    def is_misaligned(self) -> bool:
        alignment = self.memory._operand_alignment
        return alignment > 1 and 0 not in self.shape and self.memory.extent(self.buffer)[0] % alignment != 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        with wrap_errors(f"copying from memory {self.memory.name!r}"):
            self.memory.download(self.tensor, array)
        return array


class Allocation:
    """A buffer that goes back to its allocator exactly once: on `free`, or when it is forgotten."""

    def __init__(self, memory: Memory, allocator: Allocator, nbytes: int) -> None:
        alignment = max(memory.alignment, ALIGNMENT)
        with wrap_errors(f"allocating {nbytes:,} bytes of memory {memory.name!r}"):
            self.buffer = allocator.allocate(nbytes, alignment)
            self.nbytes = nbytes
            self.free = weakref.finalize(self, _free, allocator, self.buffer, memory.name)
            self.free.atexit = False  # A background run may still be using it.
            try:
                self.address, length = memory.extent(self.buffer)
                if length < nbytes or self.address % alignment:
                    raise BackendError(
                        f"the allocator of memory {memory.name!r} must give {nbytes:,} bytes aligned to "
                        f"{alignment}, but gave {length:,} bytes at {self.address:#x}"
                    )
            except Exception:
                self.free()
                raise


def _free(allocator: Allocator, buffer: object, memory: str) -> None:
    try:
        allocator.free(buffer)
    except Exception as error:
        warn(f"freeing a buffer of memory {memory!r} failed: {error!r}")


class Buffers:
    """The arenas and other working memory of one workspace, by memory and number."""

    def __init__(self, memories: Mapping[str, Memory], allocators: Mapping[str, Allocator]) -> None:
        self.allocations: dict[tuple[str, int], Allocation] = {}
        self._memories, self._allocators = memories, allocators
        self._given: dict[tuple[str, int], list[Allocation]] = {}
        """The last two buffers that went to the caller in the place of each, as for a `Recycler`."""

    def give_away(self, key: tuple[str, int], nbytes: int) -> bool:
        """Leave a buffer to the caller, with a result of `nbytes` in it, and return whether it went.

        It stays if it is far larger than the result, or is not plain host memory.
        """
        if key[0] != HOST or HOST in self._allocators or type(self._memories[HOST]) is not Memory:
            return False
        if is_snug := self.allocations[key].nbytes <= 3 * nbytes:
            self._given[key] = [self.allocations.pop(key), *self._given.get(key, [])[:1]]
        return is_snug

    def grow(self, key: tuple[str, int], nbytes: int, kept: int) -> None:
        """Replace a buffer by one of at least `nbytes`, which starts with its first `kept` bytes."""
        memory, old = self._memories[key[0]], self.allocations.pop(key, None)
        if not old and (given := self._given.get(key)):
            if returned := next((x for x in given if x.nbytes >= nbytes and _is_dropped(x)), None):
                given.remove(returned)
                self.allocations[key] = returned
                return
            nbytes += nbytes // 4
        if old:  # What has grown once is likely to grow again.
            nbytes, kept = nbytes + nbytes // (1 if kept else 4), min(kept, old.nbytes)
            if not kept:
                old.free()
        new = self.allocations[key] = Allocation(memory, self._allocators.get(memory.name, memory), nbytes)
        if old and kept:
            source, target = (memory.tensor(x.buffer, 0, (kept,), np.dtype(np.uint8)) for x in (old, new))
            memory.upload(
                source
                if memory.name == HOST
                else np.asarray(Resident(memory, source, (kept,), np.dtype(np.uint8))),
                target,
            )
            old.free()

    def free(self) -> None:
        self._given.clear()
        while self.allocations:
            self.allocations.popitem()[1].free()


class Recycler:
    """Storage for one large output, used again once the caller has dropped every view of it.

    The C library maps large blocks afresh each time, and a page fault costs more than filling the page.
    Two are kept, because callers usually hold one result while they compute the next.
    """

    SMALLEST = 1 << 17

    def __init__(self) -> None:
        self._stores: list[Array] = []

    def take(self, shape: tuple[int, ...], dtype: DType) -> Array:
        needed = math.prod(shape) * dtype.itemsize + ALIGNMENT
        stores = self._stores
        for index in range(len(stores)):
            if _references(stores, index) == _UNSHARED and needed <= stores[index].size <= 2 * needed:
                store = stores[index]
                break
        else:
            store = np.empty(needed + needed // 8, np.uint8)  # With room for an output that grows.
            self._stores = [store, *stores[:1]]
        return np.ndarray(shape, dtype, store, -address_of(store) % ALIGNMENT)


def _references(items: list[Array], index: int) -> int:
    return sys.getrefcount(items[index])


_UNSHARED = _references([np.empty(0)], 0)


def _is_dropped(given: Allocation) -> bool:
    """Return whether the buffer is the only view of its storage that is left."""
    return _references([given.buffer.base], 0) == _UNSHARED + 1


@contextmanager
def rare_collections() -> Iterator[None]:
    """Make Python's cycle collector wait longer. It would take up to half of a compile, and free little."""
    usual = gc.get_threshold()
    is_raised = (
        0 < usual[0] < _ALLOCATIONS_PER_COLLECTION
    )  # Else the program, or another compile, has done so.
    if is_raised:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *usual[1:])
    try:
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _ALLOCATIONS_PER_COLLECTION:
            gc.set_threshold(*usual)


def give_back_memory() -> None:
    """Dead graphs are cyclic and hold weights, and glibc keeps freed blocks that lie among live ones."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
