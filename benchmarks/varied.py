"""Models in which data decides, beside the format's own runtime, with new inputs in every run."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.families import MODELS
from benchmarks.families.model import Model
from benchmarks.job import Job
from benchmarks.report import Table, summarise, times
from benchmarks.store import Unavailable
from nnjit import Error
from nnjit.measure.agreement import FLOAT_TOLERANCE
from nnjit.measure.contest import Outcome, judge, take_turns
from nnjit.measure.engines import Arrays, Engine, Nnjit, Settings
from nnjit.measure.process import EngineProcess
from nnjit.measure.timing import Timings

DEFAULT_MODELS = list(MODELS)

_CHECKED_RUNS = 3
_TURN_SECONDS = 0.08
_MOST_UNMATCHED = 0.02
"""The share of a ranked list that may differ. A near tie decides what is suppressed or cut off."""


def select(names: Sequence[str]) -> list[Model]:
    """Each name is a model's, or the start of some."""
    models = []
    for name in names:
        if not (matches := [model for model in MODELS.values() if model.name.startswith(name)]):
            raise SystemExit(f"{name!r} is none of: {', '.join(MODELS)}")
        models += [MODELS[name]] if name in MODELS else matches
    return models


def measure(job: Job) -> dict:
    headings = "threads", "nnjit ms", "peer ms", "ratio", "error", "allowed", "later compiles"
    table, rows, notes = Table("model", *headings, first_width=20), [], {}
    for model, threads in itertools.product(job.cases, job.threads or [1]):
        row = {"model": model.name, "threads": threads}
        try:
            path = str(job.store.family(model))
            peer = job.own_peer(path)
            outcome, compiles = _contest(
                model, path, peer, Settings(threads, options=job.options), job.seconds
            )
        except Unavailable as reason:
            table.row(model.name, "skipped")
            notes[model.name] = str(reason)
        except Error as error:
            rows.append(row | {"ratio": None, "failure": str(error)})
            table.row(model.name, "FAILS")
            notes[model.name] = str(error)
        else:
            rows.append(row | outcome.summary() | {"later_compiles": compiles})
            taken = [outcome.timings[name].median * 1e3 for name in ("nnjit", peer)]
            verdict = times(outcome.ratio) or "WRONG", f"{outcome.error:.0e}", f"{outcome.tolerance:.0e}"
            table.row(model.name, threads, *taken, *verdict, compiles)
    print()
    means = summarise(rows)
    for subject, note in notes.items():
        print(f"{subject}: {note[:200]}")
    return {"rows": rows, "geometric_means": means, "failed": not all(row["ratio"] for row in rows)}


def unmatched_share(found: Arrays, expected: Arrays) -> float:
    """Return the share of two ranked lists' entries that the other list lacks, whatever their order."""
    ours, theirs = (_entries([answer[name] for name in expected]) for answer in (found, expected))
    if not len(ours) or not len(theirs):
        return float(len(ours) != len(theirs))
    is_float = _entries([np.full(x.shape, x.dtype.kind == "f") for x in expected.values()])[0]
    allowed = FLOAT_TOLERANCE * np.abs(theirs).max(0) * is_float
    matches = (np.abs(ours[:, None] - theirs) <= allowed).all(2)
    return float(1 - min(matches.any(0).mean(), matches.any(1).mean()))


def _entries(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return a row for each entry. The output with the fewest elements has one for each."""
    count = min(x.size for x in outputs)
    return np.hstack([x.reshape(count, x.size // max(count, 1)).astype(np.float64) for x in outputs])


def _contest(model: Model, path: str, peer: str, settings: Settings, seconds: float) -> tuple[Outcome, int]:
    """Return the outcome, and the number of programs that nnjit needed beyond those of its load."""
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(EngineProcess(name, path, settings)) for name in ("nnjit", peer)
        }
        at_load = processes["nnjit"].call(_count_variants)
        verdicts = []
        for seed in range(_CHECKED_RUNS):
            inputs = model.inputs(np.random.default_rng(seed))
            answers = {name: process.call(Engine.prepare, inputs) for name, process in processes.items()}
            if model.ranks:
                verdicts.append((unmatched_share(answers["nnjit"], answers[peer]), _MOST_UNMATCHED))
            else:
                verdicts.append(judge(path, inputs, answers, settings))
        runs = processes[peer].call(_runs_in_a_turn, model.name)
        timings = take_turns({name: _turns(p, model, runs) for name, p in processes.items()}, seconds / 2)
        versions = {name: process.call(_version) for name, process in processes.items()}
        compiles = processes["nnjit"].call(_count_variants) - at_load
    worst = max(verdicts, key=lambda verdict: verdict[0] / verdict[1])
    return Outcome(timings, versions, {}, *worst), compiles


def _turns(process: EngineProcess, model: Model, runs: int) -> Callable[[], Timings]:
    """Return what takes an engine's next turn. In one round, all engines draw the same inputs."""
    turn, seeds = partial(process.call, _time_turn, model.name, runs), itertools.count(_CHECKED_RUNS)
    return lambda: turn(next(seeds))


def _time_turn(engine: Engine, name: str, runs: int, seed: int) -> Timings:
    """Time a run on each of some new inputs, after one that warms the caches."""
    rng, call, marks = np.random.default_rng(seed), engine.calls[0], []
    for inputs in [MODELS[name].inputs(rng) for _ in range(1 + runs)]:
        call(inputs)
        marks.append(time.perf_counter())
    return Timings(np.diff(marks).tolist(), marks[-1] - marks[0])


def _runs_in_a_turn(engine: Engine, name: str) -> int:
    rng, deadline, runs = np.random.default_rng(0), time.perf_counter() + _TURN_SECONDS, 0
    while time.perf_counter() < deadline:
        engine.calls[0](MODELS[name].inputs(rng))
        runs += 1
    return max(runs, 1)


def _count_variants(engine: Nnjit) -> int:
    return len(engine.network.variants)


def _version(engine: Engine) -> str:
    return engine.version()
