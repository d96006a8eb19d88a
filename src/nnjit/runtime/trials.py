"""Placement by measured cost: runs a model on made-up inputs under several plans, and keeps the quickest.

A *plan* is an order of the backends with hints, so the winner is compiled and cached as any other load is.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from nnjit import progress
from nnjit.errors import BackendError, InputError, ModelError, warn, wrap_errors
from nnjit.host import host_caches, usable_cores
from nnjit.runtime.backends import Backend, NativeBackend, Targets
from nnjit.runtime.cache import Cache, key_of
from nnjit.runtime.memory import HOST, Allocation, Allocator, Memory
from nnjit.runtime.profiling import Counters, Timeline
from nnjit.runtime.runner import Runner, Services
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Pools, Workers
from nnjit.runtime.variants import Variants
from nnjit.types import Request

_MARGIN = 0.95
"""A plan replaces an earlier one only if it takes at most this share of its time."""
_ROUNDS, _SAMPLE_NS, _MOST_REPEATS = 5, 20_000_000, 20
PATIENCE = 30.0
"""Made-up inputs may keep a loop from ending."""
_FAR_BEHIND = 10
_COPIED_BYTES = 4 << 20


class StepTime(NamedTuple):
    nodes: Sequence[str]
    ns: float


class CopyTime(NamedTuple):
    """What a copy between the host and another memory takes, in nanoseconds."""

    latency: float
    per_byte: float


class Proposals(NamedTuple):
    plans: Sequence[Mapping[str, str]]
    """The hints of those that mix backends."""
    reasons: dict[str, str]
    """By the name of a node."""


class Trials:
    """Measures one model. `number` is the network's id, which plug-ins' hooks get."""

    def __init__(
        self, variants: Variants, pools: Pools, allocators: Mapping[str, Allocator], number: int
    ) -> None:
        self._variants, self._targets, self._pools, self._number = variants, variants.targets, pools, number
        self._services = Services(allocators, Workers(1), Timeline(list), Counters(lambda: None))
        self._cache = Cache.from_environment()
        self._problems: list[str] = []

    def quickest(self) -> Variants:
        """Return the model's variants under the quickest plan, which the cache may know."""
        if len(self._targets.backends) == 1:
            return self._variants
        image, label = self._cache.read(key := self._key()), self._variants.source.label
        if not (plan := image.manifest if image else self._measure()):
            warn(
                f"{label} is placed in the backends' order, since it cannot be timed: {self._problems[0]}\n"
                "If it has dynamic dimensions, give their sizes with shapes=."
            )
            return self._variants
        for problem in self._problems:
            warn(f"{label} was placed without one of its timings: {problem}")
        if not image and not self._problems:
            self._cache.write(key, lambda _: plan)
        return self._under(self._planned(plan["first"], plan["hints"])._replace(reasons=plan["reasons"]))

    def _key(self) -> str:
        targets, variants = self._targets, self._variants
        machine = usable_cores(), host_caches(), targets.threads
        options = targets.precision, sorted(targets.hints.items()), targets.overlaps
        shapes = [info.shape for info in variants.description.inputs]
        return key_of(
            "placement", variants.source.key, [*map(_identity, targets.backends)], machine, options, shapes
        )

    def _measure(self) -> dict[str, Any] | None:
        with self._variants.compiling() as compilation:
            inputs = compilation.made_up_inputs()
        if inputs is None:
            self._problems.append("an input is a sequence, or has no known rank")
            return None
        race, steps = _Race(), dict[str, list[StepTime]]()
        for backend in self._targets.backends:
            with self._attempt(repr(backend.name)):
                steps |= self._time_backend(backend, race, inputs)
        if not (first := race.winner):
            return None
        plans, reasons = dict[str, Mapping[str, str]](), dict[str, str]()
        with self._attempt("a mixed plan"):
            copies = {name: _copy_time(x) for name, x in self._targets.memories.items() if name != HOST}
            with self._variants.compiling() as compilation:
                proposed, reasons = compilation.propose_placements(steps, copies)
            for number, hints in enumerate(proposed, 1):
                plans[label := f"mixed {number}" if len(proposed) > 1 else "mixed"] = hints
                race.enter(label, self._trial(self._planned(first, hints), inputs))
        summary = "whole run: " + ", ".join(
            f"{label} {duration_text(ns)}" for label, ns in race.times.items()
        )
        names = [node.name for node in self._variants.description.nodes]
        texts = {name: "; ".join(filter(None, [reasons.get(name), summary])) for name in names}
        return {"first": first, "hints": plans.get(race.winner, {}), "reasons": texts}

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Note why a plan cannot be timed, and go on. A node that fits no backend still fails the load."""
        try:
            yield
        except (BackendError, InputError, ModelError, TimeoutError) as error:
            self._problems.append(f"on inputs of ones, {what} gave: {error}")

    def _planned(self, first: str, hints: Mapping[str, str]) -> Targets:
        backends = tuple(sorted(self._targets.backends, key=lambda backend: backend.name != first))
        return self._targets._replace(backends=backends, hints={**hints, **self._targets.hints})

    def _under(self, targets: Targets) -> Variants:
        return Variants(self._variants.source, self._variants.description, targets, self._cache, self._pools)

    def _trial(self, targets: Targets, inputs: Mapping[str, Any], patience: float = PATIENCE) -> Trial:
        variants = self._under(targets)
        variants.warn_once = partial(_ignore)
        variants.first_for(Request.default(variants.description))
        progress.report(f"timing {targets.backends[0].name}")
        return Trial(Runner(self._number, variants, self._services), inputs, patience)

    def _time_backend(
        self, backend: Backend, race: _Race, inputs: Mapping[str, Any]
    ) -> dict[str, list[StepTime]]:
        """Enter the plan that asks a backend first, and return its steps' times by the backend's name.

        NumPy is given up once it is far behind, since timing it in full would take most of the load.
        """
        name, may_give_up = backend.name, backend.name == "reference" and bool(race.winner)
        patience = max(_FAR_BEHIND * race.times[race.winner] / 1e9, 0.1) if may_give_up else PATIENCE
        try:
            trial = self._trial(self._planned(name, {}), inputs, patience)
        except TimeoutError:
            if not may_give_up:
                raise
            race.times[f"{name} over"] = patience * 1e9
            return {}
        steps = trial.profile()
        total = min(sum(step.ns for step in steps), trial.sample())  # Timing a step slows it.
        if backend._kind in ("plugin", "native"):  # Its partitions may be single steps.
            targets = self._planned(name, {})._replace(isolated=name, overlaps=False)
            steps = self._trial(targets, inputs).profile()
        scale = total / max(sum(step.ns for step in steps), 1)
        race.enter(name, trial)
        return {name: [step._replace(ns=step.ns * scale) for step in steps]}


class Trial:
    """A model that is compiled under one plan, and has run once."""

    def __init__(self, runner: Runner, inputs: Mapping[str, Any], patience: float) -> None:
        self._runner, self.feed = runner, runner.feeder.read(inputs)
        runner.run(self.feed, None, Control(time.monotonic() + patience))

    def sample(self) -> float:
        return _typical_ns(partial(self._runner.run, self.feed))

    def profile(self) -> list[StepTime]:
        """Return the times of the steps that compute. Those with the same nodes count as one."""
        runs: list[dict[tuple[str, ...], int]] = []

        def note(step: Mapping[str, Any], start: int, duration: int, *others: int) -> None:
            runs[-1][tuple(name for name, _ in step["nodes"])] += duration if step["backend"] else 0

        def run() -> None:
            runs.append(defaultdict(int))
            (control := Control()).on_step = note
            self._runner.run(self.feed, None, control)

        run()  # A GPU prepares its timed launches in this one.
        _typical_ns(run)
        return [StepTime(nodes, median(x[nodes] for x in runs[1:])) for nodes in runs[0]]


class _Race:
    """Keeps the quickest trial. It and each newcomer run by turns, so that other load slows both alike."""

    def __init__(self) -> None:
        self.winner, self.times = "", dict[str, float]()
        self._leader: Trial | None = None

    def enter(self, label: str, trial: Trial) -> None:
        if not self._leader:
            self.winner, self._leader, self.times[label] = label, trial, trial.sample()
            return
        rounds: list[tuple[float, float]] = []
        while len(rounds) < _ROUNDS and not _is_clear(rounds):
            rounds.append((self._leader.sample(), trial.sample()))
        leader, newcomer = map(median, zip(*rounds, strict=True))
        # Only times of one round compare. All are scaled to the quietest moment that the leader has had.
        quietest = min(leader, earlier := self.times[self.winner])
        self.times = {name: ns * quietest / earlier for name, ns in self.times.items()}
        self.times[label] = newcomer * quietest / leader
        if newcomer < _MARGIN * leader:
            self.winner, self._leader = label, trial


def _is_clear(rounds: Sequence[tuple[float, float]]) -> bool:
    """Whether one side has been several times quicker in each round, and in more than one."""
    ratios = [a / b for a, b in rounds]
    return len(ratios) > 1 and (min(ratios) > 4 or max(ratios) < 1 / 4)


def duration_text(ns: float) -> str:
    return np.format_float_positional(ns / 1e6, 3, fractional=False, trim="-") + " ms"


def _typical_ns(work: Callable[[], object]) -> float:
    """Return the median time of a few calls, or of one if that is long."""
    times: list[int] = []
    while len(times) < _MOST_REPEATS and sum(times) < _SAMPLE_NS:
        start = time.perf_counter_ns()
        work()
        times.append(time.perf_counter_ns() - start)
    return median(times)


def _copy_time(memory: Memory) -> CopyTime:
    """Return the mean of an upload and a download."""
    allocation = Allocation(memory, memory, _COPIED_BYTES)

    def timed(nbytes: int) -> float:
        array = np.ones(nbytes, np.uint8)
        tensor = memory.tensor(allocation.buffer, 0, array.shape, array.dtype)
        return _typical_ns(partial(memory.upload, array, tensor)) + _typical_ns(
            partial(memory.download, tensor, array)
        )

    try:
        with wrap_errors(f"timing copies to memory {memory.name!r}"):
            short, long = timed(1) / 2, timed(_COPIED_BYTES) / 2
    finally:
        allocation.free()
    return CopyTime(short, max(long - short, 0) / _COPIED_BYTES)


def _identity(backend: Backend) -> object:
    """Return what tells whether a backend is the one that was timed."""
    if isinstance(backend, NativeBackend):
        return backend.name, backend.library.stamp
    return backend.name, backend._fingerprint, backend.device, backend.version


def _ignore(message: str) -> None:
    """A trial's warnings are about a plan that may lose."""
