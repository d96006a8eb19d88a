"""Collects the tensors that a debugged run's probes see, for the debug callback."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from nnjit.types import ModelNode

T = TypeVar("T")
DebugCallback: TypeAlias = Callable[[ModelNode, int, Any], object]
Sighting: TypeAlias = tuple[ModelNode, int, Any]

sightings: ContextVar[list[Sighting] | None] = ContextVar("sightings", default=None)
"""Where this thread's probes put what they see."""


@contextmanager
def collected_in(found: list[Sighting] | None) -> Iterator[None]:
    token = sightings.set(found)
    try:
        yield
    finally:
        sightings.reset(token)


def reporting(callback: DebugCallback, run: Callable[[], T]) -> T:
    """Do a run, and then show its tensors, even if it has failed. Ctrl-C shows none.

    They are not shown as they come, since a run whose guard fails begins again.
    """
    found: list[Sighting] = []
    try:
        with collected_in(found):
            return run()
    except KeyboardInterrupt:
        found.clear()
        raise
    finally:
        for sighting in found:
            callback(*sighting)
