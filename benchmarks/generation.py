"""distilgpt2's time for a token with a growing cache, and the extra cost of a length not seen before."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.job import Job
from benchmarks.report import Table, times
from nnjit.measure.agreement import FLOAT_TOLERANCE, NARROW_TOLERANCE, relative_error
from nnjit.measure.contest import take_turns
from nnjit.measure.engines import Arrays, Engine, Nnjit, Settings
from nnjit.measure.process import EngineProcess
from nnjit.measure.timing import Timings

DEFAULT_MODELS = []
_PROMPT = [464, 2746, 373, 14102, 656, 4572, 2438, 11]
_TOKENS = 32


def measure(job: Job) -> dict:
    path = str(job.store.distilgpt2())
    names = ["nnjit", job.own_peer(path)]
    table = Table("distilgpt2, ms a token", "threads", *names, "ratio", "new length", "second token", "error")
    tolerance = NARROW_TOLERANCE if "precision" in job.options else FLOAT_TOLERANCE
    rows = []
    for threads in job.threads or [1, 2]:
        with ExitStack() as stack:
            settings = Settings(threads, options=job.options)
            processes = [stack.enter_context(EngineProcess(name, path, settings)) for name in names]
            empty = {
                info.name: np.zeros([size or 0 for size in info.shape], info.dtype)
                for info in processes[0].call(Nnjit.inputs)[2:]
            }
            (fresh, logits), (_, expected) = (process.call(_generate, empty) for process in processes)
            turns = {process.name: partial(process.call, _time_turn, empty) for process in processes}
            ours, theirs = (timings.median for timings in take_turns(turns, job.seconds).values())
        error = relative_error(logits, expected)
        row = {
            "nnjit_ms": ours * 1e3,
            "peer_ms": theirs * 1e3,
            "ratio": theirs / ours if error <= tolerance else None,
            "new_length_ms": (fresh.median - ours) * 1e3,
            "second_token_ms": fresh.calls[0] * 1e3,
            "error": error,
        }
        rows.append({"threads": threads, **row})
        shown = row | {"ratio": times(row["ratio"]) or "WRONG", "error": f"{error:.0e}"}
        table.row(f"{len(_PROMPT)} + {_TOKENS} tokens", threads, *shown.values())
    print("\n'new length' is the first pass less a repeated one. 'second token' may include a compilation.")
    return {"rows": rows, "failed": not all(row["ratio"] for row in rows)}


def _generate(engine: Engine, cache: Arrays) -> tuple[Timings, np.ndarray]:
    """Greedy decoding: the time of each step after the prompt, and the last logits."""
    call, tokens, position, marks = engine.caller({}), np.array([_PROMPT]), 0, []
    for _ in range(_TOKENS + 1):
        positions = position + np.arange(tokens.size)[None]
        result = engine.named(call({"input_ids": tokens, "position_ids": positions, **cache}))
        cache = {name: result[name.replace("past", "present")] for name in cache}
        position += tokens.size
        tokens = result["logits"][:, -1:].argmax(-1)
        marks.append(time.perf_counter())
    return Timings(np.diff(marks).tolist(), marks[-1] - marks[0]), result["logits"]


def _time_turn(engine: Engine, cache: Arrays) -> Timings:
    return _generate(engine, cache)[0]
