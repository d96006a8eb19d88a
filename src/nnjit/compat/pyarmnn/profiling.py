"""A network's profiler in Arm NN's terms."""

import json
from typing import Any, NamedTuple

import nnjit

_BACKEND_IDS = {"cpu": "CpuAcc", "reference": "CpuRef", "cuda": "GpuAcc", "opencl": "GpuAcc"}


class ProfilerData(NamedTuple):
    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]


class IProfiler:
    def __init__(self, network: nnjit.Network) -> None:
        self._profiler = network.profiler

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self._profiler.enabled = enableProfiling

    def IsProfilingEnabled(self) -> bool:
        return self._profiler.enabled

    def as_json(self) -> str:
        return json.dumps(get_profiling_data(self)._asdict(), indent=1)

    def event_log(self) -> str:
        return self._profiler.summary()


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    """A step's name is its label and its position in the run, as in "Conv_#3"."""
    runs: dict[str, Any] = {"time_unit": "us", "execution_time": []}
    steps: dict[str, dict[str, Any]] = {}
    positions: dict[int, int] = {}
    for event in profiler._profiler.events:
        entry = runs
        if event.kind != "run":
            positions[event.run] = positions.get(event.run, -1) + 1
            backend = _BACKEND_IDS.get(event.backend, event.backend)
            entry = steps.setdefault(
                f"{event.label}_#{positions[event.run]}",
                {"time_unit": "us", "execution_time": [], "backend": backend},
            )
        entry["execution_time"].append(event.duration / 1000)
    return ProfilerData(runs, steps)
