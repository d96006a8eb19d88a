"""The steps of a run: their times, and how near each comes to what the machine can do."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nnjit import Network
from nnjit.measure.engines import Arrays

if TYPE_CHECKING:
    from nnjit.compiler.cpu.roofline import Limits
    from nnjit.runtime.profiling import Event

_MOST_RUNS = 100


@dataclass(frozen=True)
class StepTime:
    """A step that a run repeats, as in a loop, counts once with its figures summed."""

    label: str
    backend: str
    nodes: tuple[str, ...]
    seconds: float
    """The median over the runs."""
    flops: int
    traffic: int

    def bound(self, limits: Limits, cores: int) -> tuple[str, float]:
        """What limits the step, and its time at that limit. Memory does not, if the step outruns it."""
        peak = limits.integer_ops if "int8" in self.label else limits.flops
        from_memory = self.traffic / limits.memory_bandwidth / cores
        moving = ("memory", from_memory)
        if from_memory > self.seconds:
            moving = ("cache", self.traffic / limits.cache_bandwidth / cores)
        return max(("arithmetic", self.flops / peak / cores), moving, key=lambda limit: limit[1])


def time_steps(network: Network, inputs: Arrays, seconds: float) -> list[StepTime]:
    """In running order. Profiles one run or more, which stay in `network.profiler`."""
    network.run(inputs)
    network.profiler.clear()
    deadline = time.perf_counter() + seconds
    with network.profiler as profiler:
        for _ in range(_MOST_RUNS):
            network.run(inputs)
            if time.perf_counter() >= deadline:
                break
    events: dict[tuple[str, str, tuple[str, ...]], dict[int, list[Event]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for event in profiler.events:
        if event.kind != "run":
            events[event.label, event.backend, event.nodes][event.run].append(event)
    steps = []
    for key, runs in events.items():
        *_, last = runs.values()
        duration = statistics.median(sum(event.duration for event in run) for run in runs.values())
        flops, traffic = sum(event.flops for event in last), sum(event.traffic for event in last)
        steps.append(StepTime(*key, max(duration, 1) / 1e9, flops, traffic))
    return steps


def profile_steps(network: Network, inputs: Arrays, threads: int, seconds: float) -> dict[str, Any]:
    """Plain data. A share above 1 comes from doing less arithmetic than the operators define."""
    steps = time_steps(network, inputs, seconds)
    limits = _measure_limits() if any(step.backend == "cpu" for step in steps) else None
    total = sum(step.seconds for step in steps)
    rows = []
    for index, step in enumerate(steps):
        limit, least = step.bound(limits, threads) if limits and step.backend == "cpu" else (None, None)
        rows.append(
            {
                "step": index,
                "label": step.label,
                "backend": step.backend,
                "nodes": step.nodes,
                "ms": step.seconds * 1e3,
                "share_of_run": step.seconds / total,
                "gflops": step.flops / step.seconds / 1e9,
                "gb_per_second": step.traffic / step.seconds / 1e9,
                "limit": limit,
                "share_of_limit": None if least is None else least / step.seconds,
                "lost_ms": None if least is None else (step.seconds - least) * 1e3,
            }
        )
    return {
        "threads": threads,
        "total_ms": total * 1e3,
        "core_limits": limits and limits._asdict(),
        "steps": rows,
    }


def _measure_limits() -> Limits:
    from nnjit.compiler.cpu.roofline import measure_limits

    return measure_limits()
