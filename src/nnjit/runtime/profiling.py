"""Watching runs: their events, the timeline that streams them, the profiler that keeps them, and counters."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from nnjit.errors import expect, warn
from nnjit.runtime.threads import reset_after_fork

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
                warn(f"a timeline subscriber raised {error!r} and was dropped")
            finally:
                self._delivering.release()


class Timeline:
    def __init__(self, structures: Callable[[], Iterable[Message]]) -> None:
        self._structures = structures
        self._subscriptions: tuple[Subscription, ...] = ()
        self._lock = threading.RLock()
        reset_after_fork(self)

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


_MOST_EVENTS = 200_000


class Profiler:
    """Off until `enabled` is set or a `with` block begins."""

    def __init__(self) -> None:
        self.enabled = False
        self._events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self._outer: list[bool] = []

    def __enter__(self) -> Self:
        self._outer.append(self.enabled)
        self.enabled = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.enabled = self._outer.pop()

    @property
    def events(self) -> tuple[Event, ...]:
        """The most recent events, in the order in which they ended."""
        return tuple(self._events.copy())

    def clear(self) -> None:
        self._events.clear()

    def summary(self) -> str:
        """A table of the time that each step takes in a run, largest first."""
        events = self.events
        runs = max(len({event.run for event in events}), 1)
        totals: dict[tuple[str, str, tuple[str, ...]], int] = defaultdict(int)
        for event in events:
            if event.kind != "run":
                totals[event.backend or event.kind, event.label, event.nodes] += event.duration
        rows = [("µs/run", "share", "backend", "step", "nodes")]
        whole = max(sum(totals.values()), 1)
        for (backend, label, nodes), total in sorted(totals.items(), key=lambda item: -item[1]):
            names = ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
            cells = f"{total / runs / 1000:.1f}", f"{total / whole:.1%}", backend, _printable(label)
            rows.append((*cells, _printable(names)))
        time, share, backend_width, step = (max(len(row[column]) for row in rows) for column in range(4))
        lines = [
            f"{a:>{time}}  {b:>{share}}  {c:<{backend_width}}  {d:<{step}}  {e}".rstrip()
            for a, b, c, d, e in rows
        ]
        durations = [event.duration for event in events if event.kind == "run"]
        return "\n".join([*lines, f"{len(durations)} runs, {sum(durations) / runs / 1000:.1f} µs each"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens."""
        spans = [
            {
                "name": e.label,
                "cat": e.kind,
                "ph": "X",
                "ts": e.start / 1000,
                "dur": e.duration / 1000,
                "pid": os.getpid(),
                "tid": e.thread % 2**31,
                "args": {
                    "run": e.run,
                    "nodes": e.nodes,
                    "backend": e.backend,
                    "flops": e.flops,
                    "bytes": e.traffic,
                },
            }
            for e in sorted(self.events, key=lambda event: (event.start, -event.duration))
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": spans, "displayTimeUnit": "ns"}, file)


def _printable(text: str) -> str:
    """A name from a model must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


class Counters(Mapping[str, int]):
    """How often a runtime has done each thing.

    `register_all` starts the backends that the runtime has not needed yet, so that they count.
    """

    def __init__(self, register_all: Callable[[], None]) -> None:
        names = ["loads", "unloads", "backends_registered", "backends_unregistered", "inferences"]
        self._counts, self._register_all = dict.fromkeys(names, 0), register_all
        self._native_inferences = np.zeros(1, np.int64)
        self._after_fork()
        reset_after_fork(self)

    def __getitem__(self, name: str) -> int:
        if name == "backends_registered":
            self._register_all()
        return self._counts[name] + (int(self._native_inferences[0]) if name == "inferences" else 0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
