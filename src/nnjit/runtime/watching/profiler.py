"""A network's record of recent events."""

from __future__ import annotations

import json
import os
from collections import defaultdict, deque
from typing import Self

from nnjit.runtime.watching.timeline import Event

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
