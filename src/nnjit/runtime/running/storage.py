"""Where a run's bytes come from: checked allocations, and recycled outputs."""

from __future__ import annotations

import math
import sys
import weakref

import numpy as np

from nnjit.compiler.graph import Array, DType
from nnjit.errors import BackendError
from nnjit.plan.backend import wrap_errors
from nnjit.plan.memory import ALIGNMENT, Allocator, Memory, address_of
from nnjit.runtime.process import host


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
        host.warn(f"freeing a buffer of memory {memory!r} failed: {error!r}")


class Recycler:
    """Storage for one large output, used again once the caller has dropped every view of it.

    The C library maps large blocks afresh each time, and a page fault costs more than filling the page.
    Two are kept, because callers usually hold one result while they compute the next.
    """

    SMALLEST = 1 << 17

    def __init__(self) -> None:
        self._stores: list[Array] = []

    def __call__(self, shape: tuple[int, ...], dtype: DType) -> Array:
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
