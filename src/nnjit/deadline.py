"""A run's deadline and its cancellation, also for the loops that Python interprets inside its steps."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

from nnjit.errors import StateError

_current: ContextVar[tuple[float | None, Event | None]] = ContextVar("deadline", default=(None, None))


@contextmanager
def imposed(deadline: float | None, cancel: Event | None = None) -> Iterator[None]:
    """End this thread's work at `deadline`, on the clock of `time.monotonic`, or once `cancel` is set."""
    token = _current.set((deadline, cancel))
    try:
        yield
    finally:
        _current.reset(token)


def check(deadline: float | None = None) -> None:
    """Raise `TimeoutError` past `deadline`, which by default is the one imposed on this thread."""
    own, cancel = _current.get()
    if cancel is not None and cancel.is_set():
        raise StateError("the run was cancelled")
    deadline = own if deadline is None else deadline
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError("the run did not finish in time")
