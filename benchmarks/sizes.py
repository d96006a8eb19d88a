"""Each kind of kernel from tiny to large sizes: with dynamic shapes, with static ones, and in the peer."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

import nnjit
from benchmarks.job import Job
from benchmarks.report import Table, geometric_mean, times
from benchmarks.sweeps import SWEEPS, Sweep

DEFAULT_MODELS = [""]
_TURN = 2e-4  # seconds, at least, between two readings of the clock
_FEWEST_ROUNDS = 3


def select(prefixes: Sequence[str]) -> list[Sweep]:
    if not (chosen := [sweep for sweep in SWEEPS if sweep.name.startswith(tuple(prefixes))]):
        raise SystemExit(f"error: the sweeps are {', '.join(sweep.name for sweep in SWEEPS)}")
    return chosen


def measure(job: Job) -> dict:
    headings = "threads", "dynamic", "dynamic µs", "static µs", "peer µs", "over static", "peer over nnjit"
    table, rows = Table("Sweep", *headings), []
    for sweep, threads in itertools.product(job.cases, job.threads or [1]):
        for row in _sweep(sweep, threads, job):
            micros = [row[key] * 1e3 for key in ("dynamic_ms", "static_ms", "peer_ms")]
            verdict = row["fault"] or times(row["ratio"])
            table.row(row["model"], threads, row["dynamic"], *micros, times(micros[0] / micros[1]), verdict)
            rows.append(row)
    table.row(
        "geometric mean",
        *[""] * 5,
        times(geometric_mean(row["dynamic_ms"] / row["static_ms"] for row in rows)),
        times(geometric_mean(row["ratio"] for row in rows)),
    )
    return {"rows": rows, "failed": any(row["fault"] for row in rows)}


def _sweep(sweep: Sweep, threads: int, job: Job):
    """Yield a row for each point, with the slowest of the networks that have dynamic sizes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    peer, letters = onnxruntime.InferenceSession(sweep.model({}), options), sweep.letters
    counts = range(1 if job.subsets else len(letters), len(letters) + 1)
    subsets = ["".join(subset) for count in counts for subset in itertools.combinations(letters, count)]

    def load(sizes: dict[str, int], dynamic: str) -> nnjit.Network:
        fixed = {letter: size for letter, size in sizes.items() if letter not in dynamic}
        return nnjit.load(sweep.model(fixed), threads=threads, **job.options)

    with load({}, letters) as general:
        for sizes in sweep.sizes():
            with ExitStack() as stack:
                nets = [*(stack.enter_context(load(sizes, names)) for names in ["", *subsets[:-1]]), general]
                feed = sweep.feed(sizes)
                (wanted,) = peer.run(None, feed)
                errors = [np.abs(net.run(feed)["y"] - wanted).max() for net in nets]
                calls = [partial(peer.run, None, feed), *(partial(net.run, feed) for net in nets)]
                theirs, static, *dynamic = _shortest_times(calls, threads, job.seconds / 16)
                is_right = all(error <= 2e-3 * np.abs(wanted).max() for error in errors)
                compiles_once = all(len(net.variants) == 1 for net in nets)
            yield {
                "model": f"{sweep.name} {'×'.join(map(str, sizes.values()))}",
                "threads": threads,
                "dynamic": subsets[np.argmax(dynamic)],
                "dynamic_ms": max(dynamic) * 1e3,
                "static_ms": static * 1e3,
                "peer_ms": theirs * 1e3,
                "ratio": theirs / max(dynamic),
                "fault": "WRONG" if not is_right else None if compiles_once else "COMPILES AGAIN",
            }


def _shortest_times(calls: Sequence[Callable[[], object]], threads: int, seconds: float) -> list[float]:
    """Return each call's least time, in turns. One thread's is processor time, which is steadier."""
    clock = time.thread_time if threads == 1 else time.perf_counter
    shortest, end = [math.inf] * len(calls), clock() + seconds
    for round in itertools.count():
        if round >= _FEWEST_ROUNDS and clock() > end:
            break
        for index, call in enumerate(calls):
            repeats = 1 + int(_TURN / max(shortest[index], 1e-6))
            if shortest[index] < 10 * _TURN:
                call()  # The others have emptied the caches.
            start = clock()
            for _ in range(repeats):
                call()
            shortest[index] = min(shortest[index], (clock() - start) / repeats)
    return shortest
