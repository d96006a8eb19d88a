"""Times other choices for a network's layers inside the whole network, and keeps the winners in the cache."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from statistics import median
from typing import Any, NamedTuple

from nnjit import progress
from nnjit.compiler.cpu.choices import UNTUNED, Choices, Tuning
from nnjit.errors import BackendError, InputError
from nnjit.host import TARGETS
from nnjit.runtime.backends import Registry, search_path
from nnjit.runtime.cache import Cache
from nnjit.runtime.profiling import Counters, Timeline
from nnjit.runtime.runner import Runner, Services
from nnjit.runtime.runtime import open_variants
from nnjit.runtime.saved import SavedModel
from nnjit.runtime.source import LoadOptions
from nnjit.runtime.threads import Pools, Workers
from nnjit.runtime.trials import PATIENCE, Trial
from nnjit.runtime.variants import Variants

_CHANGES: Sequence[Mapping[str, Any]] = [
    *({"algorithm": rank} for rank in (1, 2, 3)),
    *({"panel": rank} for rank in (1, 2)),
    *({"cache": share} for share in (0.5, 2)),
    *({"fusion": way} for way in ("apart", "preferred")),
]
_FEWEST_ROUNDS, _SECONDS = 7, 1.0  # for one comparison
_MARGIN, _AGREEMENT = 0.97, 0.75
"""A change wins if it takes at most this share of the time, in this share of the rounds."""

_Times = Mapping[frozenset[str], float]
"""Nanoseconds, by the kinds of layers in a step."""


class Tuned(NamedTuple):
    layers: int
    changed: int
    """Both count equal layers as one."""
    untuned_ms: float
    tuned_ms: float


class _Candidate(NamedTuple):
    tuning: Tuning
    trial: Trial

    def times(self) -> _Times:
        kinds, times = self.tuning.kinds, dict[frozenset[str], float]()
        for names, ns in self.trial.profile():
            key = frozenset(kinds[name] for name in names if name in kinds)
            times[key] = times.get(key, 0) + ns
        return times


def tune(model: str, inputs: Mapping[str, Any], **options: Any) -> Tuned:
    """Tune a model for runs on `inputs`. It takes `load`'s options."""
    if SavedModel.at(model):
        raise InputError(f"{model} is compiled already: tune the model that it was made from")
    if not (cache := Cache.from_environment()).capacity:
        raise BackendError(f"tuning keeps its results in the cache, and {cache.folder} is turned off")
    with closing(Registry(search_path(None))) as registry, closing(Pools()) as pools, progress.shown(model):
        variants = open_variants(model, LoadOptions.of(**options), registry, pools)
        if all(backend.name != "cpu" for backend in variants.targets.backends):
            raise InputError("tuning is for the backend 'cpu', which is not listed")
        services = Services({}, Workers(1), Timeline(list), Counters(lambda: None))

        def candidate(choices: Mapping[str, Choices]) -> _Candidate:
            targets = variants.targets._replace(tuning=(tuning := Tuning(choices)))
            own = Variants(variants.source, variants.description, targets, Cache(), pools)
            return _Candidate(tuning, Trial(Runner(0, own, services), inputs, PATIENCE))

        untuned = best = candidate({})
        choices = dict.fromkeys(untuned.tuning.kinds.values(), UNTUNED)
        for change in _CHANGES if choices else ():
            changed = {kind: own._replace(**change) for kind, own in choices.items()}
            if winners := {kind: changed[kind] for kind in _gaining(best, candidate(changed))}:
                best = candidate(choices := choices | winners)
        # A layer can gain at its neighbours' cost, so the whole run has the last word.
        before, after = map(
            median, zip(*((untuned.trial.sample(), best.trial.sample()) for _ in _rounds()), strict=True)
        )
        if best is untuned or after > _MARGIN * before:
            choices, after = dict.fromkeys(choices, UNTUNED), before
        target = TARGETS[variants.targets.target]
        Tuning(Tuning.read(cache, target).choices | choices).write(cache, target)
        variants.discard_images(best.trial.feed)
    return Tuned(len(choices), sum(own != UNTUNED for own in choices.values()), before / 1e6, after / 1e6)


def _gaining(old: _Candidate, new: _Candidate) -> set[str]:
    """Return the kinds of layers that are quicker in `new`. Both run by turns, so other load slows both."""
    progress.report("timing")
    rounds, gaining = [(old.times(), new.times()) for _ in _rounds()], set[str]()
    for unit in _units([*rounds[0][0], *rounds[0][1]]):
        totals = [
            [sum(ns for kinds, ns in times.items() if kinds & unit) for times in pair] for pair in rounds
        ]
        if sum(after <= _MARGIN * before for before, after in totals) >= _AGREEMENT * len(rounds):
            gaining |= unit
    return gaining


def _units(steps: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    """Return the smallest sets of layers that no step divides. Only their times can be compared."""
    units: list[frozenset[str]] = []
    for step in filter(None, steps):
        units = [step.union(*(x for x in units if x & step)), *(x for x in units if not x & step)]
    return units


def _rounds() -> Iterator[int]:
    number, end = 0, time.perf_counter() + _SECONDS
    while number < _FEWEST_ROUNDS or time.perf_counter() < end:
        yield (number := number + 1)
