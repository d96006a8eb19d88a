"""Shows on a terminal what a long load or command is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_QUIET_SECONDS = 1.0
_WIDTH = 78

_activity: ContextVar[list[str] | None] = ContextVar("activity", default=None)
_terminal = threading.Lock()
"""Held by the one load that is being shown."""


@contextmanager
def shown(label: str, doing: str = "loading") -> Iterator[None]:
    """If the block takes over a second and standard error is a terminal, keep a line there about it."""
    if outer := _activity.get():
        before = outer[0]
        try:
            yield
        finally:
            outer[0] = before
        return
    if not _has_terminal() or not _terminal.acquire(blocking=False):
        yield
        return
    activity, has_ended = [doing], threading.Event()
    token = _activity.set(activity)
    painter = threading.Thread(target=_paint, args=(label, activity, has_ended), daemon=True)
    try:
        with suppress(RuntimeError):  # No thread can start.
            painter.start()
        yield
    finally:
        has_ended.set()
        if painter.is_alive():
            painter.join()
        _activity.reset(token)
        _terminal.release()


def report(activity: str) -> None:
    """Name the phase that begins, in a few words."""
    if current := _activity.get():
        current[0] = activity


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is absent, closed, or a logger that can only write.
        return False


def _paint(label: str, activity: list[str], has_ended: threading.Event) -> None:
    start, name = time.monotonic(), repr(label)[1:-1][-36:]
    if has_ended.wait(_QUIET_SECONDS):
        return
    while not has_ended.is_set():
        _write(f"nnjit: {name}: {activity[0]} ({time.monotonic() - start:.0f} s)")
        has_ended.wait(0.25)
    _write("")


def _write(line: str) -> None:
    with suppress(OSError, ValueError):
        print(f"{line[:_WIDTH]:{_WIDTH}}", end="\r", file=sys.stderr, flush=True)
