"""The worker threads of one runtime. Once started, a worker stays in native code until it is stopped."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from nnjit.compiler.cpu import layout
from nnjit.compiler.cpu.layout import Lane
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.objects import Library
from nnjit.plan.memory import address_of

_Binary = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Walker:
    def __init__(self, code: bytes) -> None:
        self._library = Library([code], ["walk0", "work1", "stop2"])
        self.walk, self.work, self.stop = (_Binary(address) for address in self._library.addresses.values())
        _make_immortal(self)  # Workers may still be in its code while the interpreter exits.


_walkers: list[Walker] = []


def walker_library(code: Array) -> Walker:
    """The process's one walker, linked from the first program that needs it."""
    if not _walkers:
        _walkers.append(Walker(code.tobytes()))
    return _walkers[0]


def aligned_words(count: int) -> Array:
    """Zeros that begin a pair of cache lines, and share none with other data."""
    spare = np.zeros(count + 32, np.int64)
    return spare[-address_of(spare) % 128 // 8 :][:count]


class Pool:
    def __init__(self) -> None:
        self._words = aligned_words(layout.Pool.LANES + layout.MOST_WORKERS * Lane.SIZE)
        self._words[layout.Pool.CLOCK : layout.Pool.RELEASE + 1] = _host_functions()
        self.address = address_of(self._words)
        self.size = 0
        self._threads: list[threading.Thread] = []
        self._growing = threading.Lock()
        self._finalizer = weakref.finalize(self, _stop_workers, self._words, self._threads)
        self._finalizer.atexit = False
        _pools.add(self)

    def grow(self, size: int) -> None:
        with self._growing:
            while len(self._threads) < size and self._finalizer.alive:
                lane = _lane(self._words, len(self._threads))
                lane[Lane.LOCK] = _held_lock()
                arguments = self._words, address_of(lane)
                thread = threading.Thread(target=_work, args=arguments, name="nnjit-cpu", daemon=True)
                self._threads.append(thread)  # First, so that Ctrl-C cannot leave two threads on one lane.
                try:
                    thread.start()
                except RuntimeError:  # The system has no more threads. Runs finish without.
                    self._threads.pop()
                    break
            if self._finalizer.alive:
                self._words[layout.Pool.WORKERS] = len(self._threads)
            self.size = max(self.size, size)

    def close(self) -> None:
        with self._growing:
            threads = [thread for thread in self._threads if thread.is_alive()]
            self._finalizer()
        for thread in threads:
            thread.join()

    def _forget_workers(self) -> None:
        """After a fork, whose child has none of them."""
        self._words[layout.Pool.WORKERS] = self._words[layout.Pool.LANES :] = 0
        self._threads.clear()
        self._growing = threading.Lock()
        self.size = 0


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _after_fork() -> None:
    for pool in _pools:
        pool._forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _lane(words: Array, index: int) -> Array:
    return words[layout.Pool.LANES + index * Lane.SIZE :][: Lane.SIZE]


def _work(words: Array, lane: int) -> None:
    """The frame keeps `words` alive for as long as the native loop reads them."""
    _walkers[0].work(address_of(words), lane)


def _stop_workers(words: Array, threads: list[threading.Thread]) -> None:
    words[layout.Pool.WORKERS] = 0
    for index in range(len(threads)):
        _walkers[0].stop(address_of(words), address_of(_lane(words, index)))


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _held_lock() -> int:
    """CPython's own lock is the one way to sleep that every platform has."""
    lock: int = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


def _make_immortal(item: object) -> None:
    _python("Py_IncRef", None, ctypes.py_object)(item)


def _host_functions() -> list[int]:
    """The words from CLOCK to RELEASE."""
    api, is_new = ctypes.pythonapi, sys.version_info >= (3, 13)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    functions = [api.PyTime_PerfCounterRaw if is_new else api._PyTime_GetPerfCounter, give_way]
    functions += [api.PyThread_acquire_lock, api.PyThread_release_lock]
    clock, *others = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return [clock, is_new, *others]
