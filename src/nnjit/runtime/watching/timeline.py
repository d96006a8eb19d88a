"""The one stream of events, and its subscribers."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from nnjit.errors import expect
from nnjit.runtime.process import host

Message: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Event:
    """A finished run, step or copy. Times are in nanoseconds, on the clock of `time.perf_counter_ns`."""

    kind: Literal["run", "step", "copy"]
    run: int
    label: str
    nodes: tuple[str, ...]
    """The names of the model's nodes that a step computes."""
    backend: str
    thread: int
    start: int
    duration: int
    flops: int = 0
    traffic: int = 0
    """The bytes that must be read and written at least."""


def message(type: str, network: str, **details: Any) -> Message:
    return {"type": type, "network": network, "time": time.perf_counter_ns(), **details}


def span_messages(event: Event, network: str) -> list[Message]:
    details = {"run": event.run, "label": event.label, "backend": event.backend, "thread": event.thread}
    return [
        message(f"{event.kind}_{edge}", network, time=when, nodes=list(event.nodes), **details)
        for edge, when in [("start", event.start), ("end", event.start + event.duration)]
    ]


class Subscription:
    """Its function gets one event at a time, in order, and is never called under a lock of the runtime."""

    def __init__(self, timeline: Timeline, function: Callable[[Message], object]) -> None:
        self._timeline, self._function = timeline, function
        self._waiting: deque[Message] = deque()
        self._delivering = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        with self._timeline._lock:
            self._timeline._subscriptions = tuple(s for s in self._timeline._subscriptions if s is not self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deliver(self, messages: Iterable[Message] = ()) -> None:
        """A thread that finds another delivering leaves its events to that one."""
        self._waiting.extend(map(dict, messages))
        while self._waiting and not self._is_closed and self._delivering.acquire(blocking=False):
            try:
                while self._waiting and not self._is_closed:
                    self._function(self._waiting.popleft())
            except Exception as error:
                self.close()
                host.warn(f"a timeline subscriber raised {error!r} and was dropped")
            finally:
                self._delivering.release()


class Timeline:
    def __init__(self, structures: Callable[[], Iterable[Message]]) -> None:
        self._structures = structures
        self._subscriptions: tuple[Subscription, ...] = ()
        self._lock = threading.RLock()
        host.reset_after_fork(self)

    def subscribe(self, function: Callable[[Message], object], /) -> Subscription:
        """Call `function` with the structure of each loaded network, and then with each event."""
        expect(callable(function), "a subscriber", "a function", function)
        subscription = Subscription(self, function)
        with self._lock:
            subscription._waiting.extend(self._structures())
            self._subscriptions += (subscription,)
        subscription._deliver()
        return subscription

    def _announce(self, change: Callable[[], object], describe: Callable[[], Message]) -> None:
        """Change the set of networks and tell of it, as one step to anyone who is subscribing."""
        with self._lock:
            change()
            subscriptions = self._subscriptions
            for subscription in subscriptions:
                subscription._waiting.append(describe())
        for subscription in subscriptions:
            subscription._deliver()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        for subscription in self._subscriptions:
            subscription._delivering = threading.Lock()
