"""Tiny models beside the format's own runtime, through `run`, a bound execution and the drop-ins."""

import sys
from functools import partial
from unittest import mock

import numpy as np

import nnjit
from benchmarks.job import Job
from benchmarks.report import Table, geometric_mean, times
from benchmarks.store import Unavailable
from nnjit.compat import litert, onnxruntime
from nnjit.measure.contest import judge, take_turns
from nnjit.measure.engines import ENGINES, Arrays, Call, Settings
from nnjit.measure.timing import time_calls

DEFAULT_MODELS = ["tiny"]

_WAYS = ("run", "execution", "drop-in")
_DROP_INS = {"onnxruntime": onnxruntime, "ai_edge_litert.interpreter": litert}
_TURN_SECONDS = 0.02


def measure(job: Job) -> dict:
    """All run in this process, on one thread."""
    table = Table("model", "peer µs", *(f"{way} µs" for way in _WAYS), *_WAYS)
    rows = []
    for case in job.cases:
        try:
            path = str(case.find(job.store))
        except Unavailable:
            table.row(case.name, "skipped")
            continue
        peer = ENGINES[name := job.own_peer(path)]
        with nnjit.load(path, threads=1, **job.options) as network, network.execution() as execution:
            inputs, engine = case.inputs(network.inputs), peer(path, Settings())
            answers = {"nnjit": network.run(inputs), name: engine.prepare(inputs)}
            error, tolerance = judge(path, inputs, answers, Settings(options=job.options))
            agrees = error <= tolerance
            with mock.patch.dict(sys.modules, _DROP_INS):  # The very code that drives the peer.
                drop_in = peer(path, Settings()).caller(inputs)
            ways = network.run, _bound(execution, inputs), drop_in
            calls = {"peer": engine.calls[0], **dict(zip(_WAYS, ways, strict=True))}
            turns = {way: partial(time_calls, [call], inputs, _TURN_SECONDS) for way, call in calls.items()}
            taken = {way: x.median * 1e6 for way, x in take_turns(turns, job.seconds / 2).items()}
        ratios = {way: taken["peer"] / taken[way] if agrees else None for way in _WAYS}
        rows.append({"model": case.name, "microseconds": taken, "ratios": ratios, "agrees": agrees})
        table.row(case.name, *taken.values(), *(times(ratio) or "WRONG" for ratio in ratios.values()))
    means = {way: geometric_mean(row["ratios"][way] for row in rows) for way in _WAYS}
    table.row("geometric mean", *[""] * (1 + len(_WAYS)), *map(times, means.values()))
    return {"rows": rows, "geometric_means": means, "failed": not all(row["agrees"] for row in rows)}


def _bound(execution: nnjit.Execution, inputs: Arrays) -> Call:
    for name, array in inputs.items():
        execution.set_input(name, array)
    for name, array in execution.run().items():
        execution.set_output(name, np.empty_like(array))
    return lambda inputs: execution.run()
