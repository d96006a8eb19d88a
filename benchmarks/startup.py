"""A new process's time to its first answer and its peak memory, with an empty cache and a warm one."""

import compileall
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nnjit
from benchmarks.job import Job
from benchmarks.report import Table, geometric_mean, times
from benchmarks.store import Unavailable
from nnjit.measure import engines
from nnjit.measure.engines import Arrays, Nnjit, Settings
from nnjit.measure.process import EngineProcess

DEFAULT_MODELS = ["resnet50", "minilm_128", "yolox_nano", "mobilenet_v2_224_int8"]
_ROUNDS = 3


def measure(job: Job) -> dict:
    headings = ["peer s", "cold s", "warm s", "cold load s", "warm load s", "peer MB", "cold MB", "warm MB"]
    table = Table("model", *headings, "cold", "warm", "memory")
    rows = []
    compileall.compile_dir(nnjit.__path__[0], quiet=2)  # As pip has, for an installed package like the peers.
    for case in job.cases:
        path = str(case.find(job.store))
        with EngineProcess("nnjit", path, Settings(options=job.options)) as process:
            inputs = case.inputs(process.call(Nnjit.inputs), job.store.batch)
        peer, cold, warm = _median_starts(job, path, inputs)
        ratios = {
            "cold": cold["seconds"] / peer["seconds"],
            "warm": warm["seconds"] / peer["seconds"],
            "memory": warm["memory"] / peer["memory"],
        }
        rows.append({"model": case.name, "peer": peer, "cold": cold, "warm": warm, "ratios": ratios})
        table.row(
            case.name,
            *(start["seconds"] for start in (peer, cold, warm)),
            *(start["load"] for start in (cold, warm)),
            *(start["memory"] / 1e6 for start in (peer, cold, warm)),
            *map(times, ratios.values()),
        )
    means = {name: geometric_mean(row["ratios"][name] for row in rows) for name in ("cold", "warm", "memory")}
    table.row("geometric mean", *[""] * len(headings), *map(times, means.values()))
    print("\nRatios are nnjit over the format's own runtime: lower is better. A load includes its imports.")
    return {"rows": rows, "geometric_means": means}


def _median_starts(job: Job, path: str, inputs: Arrays) -> list[dict[str, float]]:
    """The peer's, nnjit's on an empty cache, and nnjit's on the cache that this leaves."""
    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            names = (job.own_peer(path), "nnjit", "nnjit")
            rounds.append([_start(name, job, path, inputs, cache) for name in names])
    return [
        {figure: statistics.median(start[figure] for start in starts) for figure in starts[0]}
        for starts in zip(*rounds, strict=True)
    ]


def _start(name: str, job: Job, path: str, inputs: Arrays, cache: str) -> dict[str, float]:
    threads = job.threads[0] if job.threads else 2
    request = pickle.dumps((engines.__file__, name, path, threads, job.options, inputs))
    command = [sys.executable, "-P", Path(__file__).with_name("first_answer.py")]
    started_at = time.time()
    result = subprocess.run(
        command, input=request, capture_output=True, env=os.environ | {"NNJIT_CACHE_DIR": cache}
    )
    if result.returncode:
        raise Unavailable(f"{name} cannot run {path}: {result.stderr.decode(errors='replace')[-300:]}")
    figures = json.loads(result.stdout.splitlines()[-1])
    return {"seconds": figures.pop("answered_at") - started_at, **figures}
