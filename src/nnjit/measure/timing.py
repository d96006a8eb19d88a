"""Timing repeated calls, from one thread or several."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from threading import Barrier, Event

import numpy as np

from nnjit.measure.engines import Arrays, Call


@dataclass
class Timings:
    """The seconds that each call took, and the seconds that they took together."""

    calls: list[float] = field(default_factory=list)
    elapsed: float = 0.0

    def extend(self, more: Timings) -> None:
        self.calls += more.calls
        self.elapsed += more.elapsed

    @property
    def median(self) -> float:
        return float(np.median(self.calls))

    @property
    def throughput(self) -> float:
        return len(self.calls) / self.elapsed

    def summary(self) -> dict[str, float]:
        percentiles = {"min_ms": 0, "median_ms": 50, "p90_ms": 90, "p99_ms": 99}
        times = {name: float(np.percentile(self.calls, rank)) * 1e3 for name, rank in percentiles.items()}
        return {"runs": len(self.calls), **times, "runs_per_second": self.throughput}


def time_calls(calls: Sequence[Call], inputs: Arrays, seconds: float) -> Timings:
    """Repeat each of `calls` on a thread of its own, after one run that warms the caches."""
    stop = Event()
    repeat = partial(_repeat, inputs=inputs, seconds=seconds, start=Barrier(len(calls)), stop=stop)
    with ThreadPoolExecutor(len(calls)) as pool:
        others = pool.map(repeat, calls[1:])
        try:
            each = [repeat(calls[0]), *others]
        finally:  # After Ctrl-C or an error, the pool must not wait for the others' time to run out.
            stop.set()
    durations = [duration for timings in each for duration in timings.calls]
    return Timings(durations, len(durations) / sum(timings.throughput for timings in each))


def _repeat(call: Call, inputs: Arrays, seconds: float, start: Barrier, stop: Event) -> Timings:
    start.wait()
    clock = time.perf_counter
    deadline = clock() + seconds
    call(inputs)
    marks = [clock()]
    while len(marks) == 1 or (marks[-1] < deadline and not stop.is_set()):
        call(inputs)
        marks.append(clock())
    return Timings(np.diff(marks).tolist(), marks[-1] - marks[0])
