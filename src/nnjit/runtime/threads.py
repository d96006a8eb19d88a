"""Threads: gates that runs pass, the workers of background runs, and the pool that helps with steps."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, get_args

import numpy as np

from nnjit.abi import MOST_THREADS, PoolWord
from nnjit.errors import StateError, expect
from nnjit.host import usable_cores
from nnjit.mapping import Code
from nnjit.types import Array

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Replace locks, and forget what the parent's other threads were doing."""


_fork_aware: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


def reset_after_fork(owner: ForkAware) -> None:
    _fork_aware[id(owner)] = owner


def _reset_all() -> None:
    for owner in list(_fork_aware.values()):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)


class Gate:
    """Admits runs until it is closed, and then waits for those that it has admitted.

    A ticket is the identity of a running thread, or any other object for a queued run.

    Passing takes no lock: a run adds its ticket and then reads the flag, while `close` sets the flag and
    then reads the tickets, so one of them sees the other.
    """

    def __init__(self, what: str) -> None:
        self.is_closed = False
        self._what = what
        self.tickets: deque[object] = deque()
        self._emptied = threading.Condition()
        reset_after_fork(self)

    def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work` inside the gate.

        A context manager would not do: Ctrl-C can strike as its methods begin, and strand the ticket.
        """
        tickets, thread = self.tickets, threading.get_ident()
        try:
            tickets.append(thread)
            if self.is_closed:
                self.check()
            return work(*arguments)
        finally:
            tickets.remove(thread)
            if self.is_closed:
                self.wake_closers()

    def reserve(self, ticket: object) -> None:
        """For a queued run. Call `release` even if this raises."""
        self.tickets.append(ticket)
        self.check()

    def release(self, ticket: object) -> None:
        with suppress(ValueError):
            self.tickets.remove(ticket)
        if self.is_closed:
            self.wake_closers()

    def check(self) -> None:
        """Looks again under the lock, because an attempt to close may be withdrawn."""
        if self.is_closed:
            with self._emptied:
                if self.is_closed:
                    raise StateError(f"{self._what} is closed")

    @property
    def holds_this_thread(self) -> bool:
        return threading.get_ident() in self.tickets

    def close(self, *, inside_a_run: bool = False) -> None:
        """A thread that is itself inside a run must not wait, since what it waits for may need it."""
        with self._emptied:
            was_closed, self.is_closed = self.is_closed, True
            if self.tickets and (inside_a_run or self.holds_this_thread or is_worker()):
                self.is_closed = was_closed
                raise StateError(f"{self._what} is in use, and a callback cannot wait for it to close")
            self._emptied.wait_for(lambda: not self.tickets)

    def wake_closers(self) -> None:
        with self._emptied:
            self._emptied.notify_all()

    def _after_fork(self) -> None:
        own = [ticket for ticket in self.tickets if ticket == threading.get_ident()]
        self.tickets.clear()
        self.tickets.extend(own)
        self._emptied = threading.Condition()


def through(gates: Iterable[Gate], work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` inside all of `gates`."""
    for gate in gates:
        work, arguments = gate.call, (work, *arguments)
    return work(*arguments)


Priority = Literal["high", "medium", "low"]

_TURNS_IN_A_ROW = 3
_EXIT_PATIENCE = 1.0


class Job(NamedTuple):
    future: Future[Any]
    work: Callable[[], Any]
    finish: Callable[[], None]
    """Called after the future has its outcome. A job that is cancelled never gets that far."""


class Queues:
    """After three turns in a row, a priority gives one to those below it: 12:3:1 when all are waiting."""

    def __init__(self) -> None:
        self._waiting: list[deque[Job]] = [deque() for _ in get_args(Priority)]
        self._streaks = [0 for _ in self._waiting]

    def __len__(self) -> int:
        return sum(map(len, self._waiting))

    def put(self, job: Job, priority: Priority) -> None:
        self._waiting[get_args(Priority).index(priority)].append(job)

    def take(self) -> Job | None:
        for queue in self._waiting:
            while queue and queue[0].future.cancelled():
                queue.popleft().future.set_running_or_notify_cancel()
        for level, queue in enumerate(self._waiting):
            if queue and (self._streaks[level] < _TURNS_IN_A_ROW or not any(self._waiting[level + 1 :])):
                self._streaks[: level + 1] = [*[0] * level, self._streaks[level] + 1]
                return queue.popleft()
        return None


class Workers:
    """Threads start when there is work for them. They are daemons, so they never block an exit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._after_fork()
        reset_after_fork(self)

    def submit(self, job: Job, priority: Priority) -> None:
        with self._changed:
            if len(self._queues) >= self._idle and len(self._threads) < self._count:
                thread = _Worker(target=self._serve, name="nnjit worker", daemon=True)
                thread.start()
                self._threads.append(thread)
                _started.add(self)
            self._queues.put(job, priority)
            self._changed.notify()

    def stop(self, patience: float | None = None) -> None:
        """Cancel what is queued, and wait for the threads, at most `patience` seconds if given."""
        with self._changed:
            self._is_stopped = True
            abandoned = list(iter(self._queues.take, None))
            self._changed.notify_all()
        for job in abandoned:
            job.future.cancel()
        start = time.monotonic()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if patience is None else max(start + patience - time.monotonic(), 0))

    def _serve(self) -> None:
        while job := self._next_job():
            _perform(job)
            del job  # An idle thread must not keep a network alive.

    def _next_job(self) -> Job | None:
        with self._changed:
            while not (job := self._queues.take()) and not self._is_stopped:
                self._idle += 1
                self._changed.wait()
                self._idle -= 1
            return job

    def _after_fork(self) -> None:
        self._queues, self._changed = Queues(), threading.Condition()
        self._threads: list[_Worker] = []
        self._idle, self._is_stopped = 0, False


class _Worker(threading.Thread):
    pass


def is_worker() -> bool:
    return isinstance(threading.current_thread(), _Worker)


def check_priority(priority: object) -> None:
    known = list(get_args(Priority))
    expect(isinstance(priority, str) and priority in known, "priority", f"one of {known}", priority)


def _perform(job: Job) -> None:
    if not job.future.set_running_or_notify_cancel():
        return
    try:
        try:
            result = job.work()
        except BaseException as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(result)
    finally:
        job.finish()


_started: weakref.WeakSet[Workers] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Start no more native code while the interpreter takes itself apart."""
    for workers in list(_started):
        workers.stop(_EXIT_PATIENCE)


class Pool:
    """The threads that share a step's tasks. Once started, one stays in native code until it is stopped."""

    def __init__(self, code: Array, entries: Mapping[str, int]) -> None:
        mapped = Code(code)
        self._work, stop = mapped.function(entries["work"]), mapped.function(entries["stop"])
        spare = np.zeros(PoolWord.QUEUES + (MOST_THREADS + 1) * PoolWord.QUEUE_SIZE, np.int64)
        self._words = spare[-spare.ctypes.data % 128 // 8 :]  # Cores fetch cache lines in pairs.
        self._words[PoolWord.CLOCK : PoolWord.RELEASE + 1] = _host_functions()
        self.address: int = self._words.ctypes.data
        self._threads: list[threading.Thread] = []
        self._growing = threading.Lock()
        self.helpers = Workers(MOST_THREADS)
        """The threads that perform background steps."""
        self._finalizer = weakref.finalize(self, _stop_pool, stop, self._words, self._threads, self.helpers)
        self._finalizer.atexit = False
        reset_after_fork(self)

    def grow(self, size: int) -> None:
        with self._growing:
            while (index := len(self._threads)) < size and self._finalizer.alive:
                self._words[PoolWord.QUEUES + index * PoolWord.QUEUE_SIZE] = _held_lock()
                arguments = self._work, self._words, index
                thread = threading.Thread(target=_work, args=arguments, name="nnjit-cpu", daemon=True)
                self._threads.append(thread)  # First, so that Ctrl-C cannot leave two threads on one queue.
                try:
                    thread.start()
                except RuntimeError:  # The system has no more threads. Runs finish without.
                    self._threads.pop()
                    break
            if self._finalizer.alive:
                self._words[PoolWord.WORKERS] = len(self._threads)
            self._words[PoolWord.REQUESTED] = max(self._words[PoolWord.REQUESTED], size)

    def close(self) -> None:
        with self._growing:
            alive = [thread for thread in self._threads if thread.is_alive()]
            self._finalizer()
        for thread in alive:
            thread.join()
        self.helpers.stop()

    def _after_fork(self) -> None:
        self._words[: PoolWord.CLOCK] = self._words[PoolWord.QUEUES :] = 0
        self._threads.clear()
        self._growing = threading.Lock()


class Pools:
    """One runtime's pools. Images share one if their workers' code is the same, as it nearly always is."""

    def __init__(self) -> None:
        self._by_code: dict[bytes, Pool] = {}

    def get(self, code: Array, entries: Mapping[str, int]) -> Pool:
        key = code.tobytes()
        return self._by_code.get(key) or self._by_code.setdefault(key, Pool(code, entries))

    def close(self) -> None:
        for pool in list(self._by_code.values()):
            pool.close()


def _work(work: Callable[[int, int], int], words: Array, index: int) -> None:
    """Serve the pool. This frame keeps its code and its words alive meanwhile."""
    work(words.ctypes.data, index)


def _stop_pool(
    stop: Callable[[int, int], int], words: Array, threads: Sequence[threading.Thread], helpers: Workers
) -> None:
    helpers.stop(0)
    words[PoolWord.WORKERS] = 0
    for index in range(len(threads)):
        stop(words.ctypes.data, index)


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _held_lock() -> int:
    """CPython's own lock is the one way to sleep that every platform has."""
    lock: int = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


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


def map_on_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Return `function` of each item, computed on all usable cores."""
    results: list[Any] = [None] * len(items)
    errors: list[Exception] = []
    waiting = iter(range(len(items)))

    def drain() -> None:
        for index in waiting:
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # No thread can start.
        for _ in range(min(usable_cores(), len(items)) - 1 if len(items) > 1 else 0):
            (helper := threading.Thread(target=drain, daemon=True)).start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
