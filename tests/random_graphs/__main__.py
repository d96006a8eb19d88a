"""Try one seed after another. Each fault is shrunk and printed, and its model and inputs are kept."""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.

from tests.random_graphs.formats import FORMATS
from tests.random_graphs.growing import grow
from tests.random_graphs.judging import Fault, find_fault
from tests.random_graphs.shrinking import shrink
from tests.random_graphs.worker import Worker


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="start no seed after this time")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="stop after this many seeds")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--backends", nargs="+", help="nnjit's backends, in place of the default ones")
    parser.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), "nnjit-random-graphs"))
    return parser.parse_args()


def report(seed, case, fault, folder):
    graph, path = case.graph, folder / f"{seed}.{case.format.name}"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(case.format.serialize(graph))
    np.savez(f"{path}.npz", **{f"{run}:{x.name}": x.arrays[run] for run in case.runs for x in graph.inputs})
    machine = f"{case.threads} threads, {case.target or 'host'}, {case.caches}"
    print(f"=== {path}: {fault.kind}; runs {case.runs}, {machine}")
    print(fault.detail, *graph.listing(case.runs[0]), sep="\n    ", flush=True)


def search(worker, arguments):
    """Return the number of faults."""

    def find(case):
        crash = Fault("crash or hang", "the stack is above")
        return worker.call(find_fault, case, arguments.backends, if_crashed=crash)

    deadline, models, faults = time.monotonic() + arguments.seconds, 0, 0
    for seed in itertools.islice(itertools.count(arguments.first), arguments.count):
        for name in arguments.formats:
            case = worker.call(grow, FORMATS[name], seed)  # Only the peer can crash here.
            if case and case.graph.nodes:
                models += 1
                if fault := find(case):
                    faults += 1
                    report(seed, *shrink(case, fault, find), arguments.keep)
        if time.monotonic() > deadline:
            break
    print(f"seeds {arguments.first} to {seed}: {faults} faults in {models} models")
    return faults


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as cache, closing(Worker()) as worker:
        os.environ.update(NNJIT_CACHE_DIR=cache, NNJIT_CACHE_MB="50")
        return bool(search(worker, arguments))


if __name__ == "__main__":
    raise SystemExit(main())
