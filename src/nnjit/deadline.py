"""A run's deadline, for the loops that Python interprets deep inside one of its steps."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def imposed(deadline: float | None) -> Iterator[None]:
    """`deadline` is on the clock of `time.monotonic`."""
    token = _current.set(deadline)
    try:
        yield
    finally:
        _current.reset(token)


def check(deadline: float | None = None) -> None:
    """Raise `TimeoutError` past `deadline`, which by default is the one imposed on this thread."""
    deadline = _current.get() if deadline is None else deadline
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError("the run did not finish in time")
