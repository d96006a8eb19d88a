"""Tell whoever waits for a long build what it is doing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress", default=None)


@contextmanager
def reporting_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Builds on this thread call `listener` with a short phrase as each phase begins."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(activity: str) -> None:
    if listener := _listener.get():
        listener(activity)
