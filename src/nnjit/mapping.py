"""Maps files and machine code into memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from nnjit.types import Array


class Code:
    """Machine code in executable memory, which is never writable at the same time."""

    def __init__(self, content: Array | bytes) -> None:
        self.address = _executable_copy(self, bytes(content))

    def function(self, offset: int) -> Callable[[int, int], int]:
        """Return a function of two integers, which runs without the GIL and keeps the code alive."""
        function = _Binary(self.address + offset)
        function.code = self  # type: ignore[attr-defined]
        return function


_Binary = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def map_file(file: BinaryIO, size: int) -> Array:
    """Return a file's bytes, mapped read-only. Unlike Python's `mmap`, it holds no file descriptor."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(file.fileno(), size))


def page_out(array: Array) -> None:
    """Stop counting a mapped file's bytes as this process's. They come back when they are next read."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Mapping):
        _advise(array.ctypes.data, array.nbytes, "MADV_DONTNEED")


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _map(self, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        _advise(address, size, "MADV_HUGEPAGE")


@functools.cache
def _libc() -> Any:
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype, libc.mmap.argtypes = ctypes.c_ssize_t, [pointer, size, *[ctypes.c_int] * 3, size]
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, ctypes.c_int]
    return libc


def _advise(address: int, nbytes: int, advice: str) -> None:
    with suppress(AttributeError):
        _libc().madvise(address - address % mmap.PAGESIZE, nbytes, getattr(mmap, advice))


def _executable_copy(owner: object, content: bytes) -> int:
    """Return the address of a copy of `content` that can run for as long as `owner` lives."""
    size = ctypes.c_size_t(len(content))
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.VirtualAlloc.restype = ctypes.c_void_p
        if not (address := ctypes.c_void_p(kernel.VirtualAlloc(None, size, 0x3000, 0x04))):  # read and write
            raise MemoryError
        weakref.finalize(owner, kernel.VirtualFree, address, None, 0x8000).atexit = False
        ctypes.memmove(address, content, len(content))
        if not kernel.VirtualProtect(address, size, 0x20, ctypes.byref(ctypes.c_uint32())):  # read and run
            raise ctypes.WinError(ctypes.get_last_error())
        kernel.FlushInstructionCache(ctypes.c_void_p(-1), address, size)
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
        address = ctypes.c_void_p(_map(owner, len(content), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1))
        ctypes.memmove(address, content, len(content))
        # Linux cleans the instruction cache when a page first becomes executable.
        if _libc().mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "the system forbids executable memory")
        if sys.platform == "darwin":
            _libc().sys_icache_invalidate(address, size)
    return address.value or 0


def _map(owner: object, size: int, protection: int, flags: int, descriptor: int) -> int:
    address: int = _libc().mmap(None, size, protection, flags, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    weakref.finalize(owner, _libc().munmap, address, size).atexit = False
    return address
