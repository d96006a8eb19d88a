"""The threads that serve background runs, by priority."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from nnjit.errors import expect
from nnjit.runtime.process import host

if TYPE_CHECKING:
    from concurrent.futures import Future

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
        host.reset_after_fork(self)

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
