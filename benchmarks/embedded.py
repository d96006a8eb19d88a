"""A C program with an exported library: its first answer, steady time, peak memory and size."""

import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import nnjit
from benchmarks.job import Job
from benchmarks.report import Table, times
from benchmarks.store import Unavailable
from nnjit.measure.contest import take_turns
from nnjit.measure.timing import Timings, time_calls

DEFAULT_MODELS = ["mlperf-tiny", "mobilenet_v2_224_int8"]

_STARTS = 21
_TURN_SECONDS = 0.1


def measure(job: Job) -> dict:
    if not shutil.which("gcc"):
        raise Unavailable("it needs gcc, on Linux")
    headings = (
        "threads",
        "first ms",
        "C ms",
        "Python ms",
        "Python over C",
        "peak MB",
        "library KB",
        "weights KB",
    )
    table, rows = Table("model", *headings), []
    for case in job.cases:
        for threads in job.threads or [1]:
            path = case.find(job.store)
            with (
                tempfile.TemporaryDirectory() as folder,
                nnjit.load(path, None, threads, **job.options) as net,
            ):
                nnjit.export(path, folder, name="net", **job.options)
                row = _measure(Path(folder), net, case.inputs(net.inputs), job.seconds)
            rows.append({"model": case.name, "threads": threads, **row})
            ratio = times(row["python_ms"] / row["c_ms"]) if row["agrees"] else "WRONG"
            milliseconds = (row[key] for key in ("first_ms", "c_ms", "python_ms"))
            sizes = row["peak_bytes"] / 1e6, row["library_bytes"] / 1e3, row["weight_bytes"] / 1e3
            table.row(case.name, threads, *milliseconds, ratio, *sizes)
    return {"rows": rows, "failed": not all(row["agrees"] for row in rows)}


def _measure(folder: Path, network: nnjit.Network, inputs: dict, seconds: float) -> dict:
    source = Path(__file__).with_name("embedded.c")
    subprocess.run(["gcc", "-O2", "-I.", source, "net.o", "-pthread"], cwd=folder, check=True)
    (folder / "inputs").write_bytes(b"".join(array.tobytes() for array in inputs.values()))

    def start(duration: float) -> tuple[float, int, list[float]]:
        """Return the seconds to the first answer, the peak memory, and the seconds of each later run."""
        began = time.monotonic()
        command = [
            folder / "a.out",
            str(network.threads),
            str(duration),
            folder / "inputs",
            folder / "outputs",
        ]
        first, *calls, peak = map(
            float, subprocess.run(command, capture_output=True, check=True).stdout.split()
        )
        return first - began, int(peak), calls

    def c_turn() -> Timings:
        calls = start(_TURN_SECONDS)[2]
        return Timings(calls, sum(calls))

    starts = [start(0) for _ in range(_STARTS)]
    expected = b"".join(np.asarray(array).tobytes() for array in network.run(inputs).values())
    agrees = (folder / "outputs").read_bytes() == expected
    timings = take_turns(
        {"c": c_turn, "python": partial(time_calls, [network.run], inputs, _TURN_SECONDS)}, seconds
    )
    (variant,) = network._runner.variants.linked
    return {
        "first_ms": statistics.median(first for first, _, _ in starts) * 1e3,
        "c_ms": timings["c"].median * 1e3,
        "python_ms": timings["python"].median * 1e3,
        "peak_bytes": max(peak for _, peak, _ in starts),
        "library_bytes": (folder / "libnet.so").stat().st_size,
        "weight_bytes": sum(blob.nbytes for blob in variant.constants.values()),
        "agrees": agrees,
    }
