"""Many threads load, run, resize, cancel and unload at once, and every answer must be the same to the bit.

python -m tests.runtime.soak --minutes 20 [MODEL...]

A model from the command line has random inputs, with sizes from 1 to 48 on all open axes but the first.
"""

import argparse
import asyncio
import gc
import random
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnjit
from tests.runtime import support


class Subject(NamedTuple):
    model: object
    options: dict
    feeds: list
    can_resize: bool = False


class Report(NamedTuple):
    runs: int
    loads: int


def small_models():
    rng = np.random.default_rng(0)
    rows = [{"x": rng.standard_normal((n, 4), np.float32)} for n in (1, 2, 3, 50, 700, 20_000)]
    signs = [{"x": np.float32(x)} for x in ([0, 0], [1, -1, 2], rng.standard_normal(99))]
    return [
        Subject(support.layers(), {"threads": 2}, rows),
        Subject(support.layers(), {"hints": {"Relu": "reference"}}, rows),
        Subject(support.affine(), {}, rows[:3], can_resize=True),
        Subject(support.NONZERO, {}, signs),
    ]


def from_file(path):
    def array(info, size):
        shape = [n or (size if axis else 1) for axis, n in enumerate(info.shape)]
        return (rng.random(shape) * 2).astype(info.dtype)

    rng = np.random.default_rng(0)
    with nnjit.load(path) as net:
        sizes = range(1, 49) if any(None in info.shape[1:] for info in net.inputs) else [1]
        return Subject(path, {"threads": 2}, [{i.name: array(i, size) for i in net.inputs} for size in sizes])


def by_execution(net, feed, in_background=False):
    with net.execution() as ex:
        for name, array in feed.items():
            ex.set_input_shape(name, array.shape)
            ex.set_input(name, array)
        if not in_background:
            return ex.run()
        ex.start()
        return ex.wait()


class Soak:
    def __init__(self, subjects, runtime):
        self.subjects, self.runtime = subjects, runtime
        self.nets = [runtime.load(subject.model, **subject.options) for subject in subjects]
        self.answers = [
            [by_execution(n, f) for f in s.feeds] for n, s in zip(self.nets, subjects, strict=True)
        ]
        self.runs, self.loads = sum(map(len, self.answers)), len(subjects)
        self.lock = threading.Lock()

    def act(self, rng):
        which = rng.randrange(len(self.subjects))
        subject, net = self.subjects[which], self.nets[which]
        number, roll = rng.randrange(len(subject.feeds)), rng.random()
        try:
            if roll < 0.08:
                self.reload(which)
            elif roll < 0.15:
                net.release_memory()
            else:
                net.profiler.enabled = roll < 0.17
                net.profiler.clear()
                outputs = self.run(net, subject, subject.feeds[number], rng)
                assert all(
                    np.array_equal(outputs[k], y, equal_nan=True)
                    for k, y in self.answers[which][number].items()
                )
                with self.lock:
                    self.runs += 1
        except (CancelledError, TimeoutError):
            pass
        except nnjit.StateError:
            assert support.is_refusing(net)

    def reload(self, which):
        new = self.runtime.load(self.subjects[which].model, **self.subjects[which].options)
        with self.lock:
            old, self.nets[which] = self.nets[which], new
            self.loads += 1
        old.close()

    def run(self, net, subject, feed, rng):
        way = (
            "execution"
            if subject.can_resize
            else rng.choice(["run", "run", "timeout", "submit", "cancel", "async", "execution"])
        )
        if way == "execution":
            return by_execution(net, feed, in_background=rng.random() < 0.5)
        if way == "async":
            return asyncio.run(net.run_async(feed))
        if way in ("run", "timeout"):
            return net.run(feed, timeout=rng.random() / 1000 if way == "timeout" else None)
        future = net.submit(feed, rng.choice(["high", "medium", "low"]))
        if way == "cancel":
            future.cancel()
        return future.result()


def soak(subjects, threads, rounds, goes_on=lambda: False):
    """Each thread acts `rounds` times, and again for as long as `goes_on` says so."""
    with nnjit.Runtime(workers=2) as runtime, ThreadPoolExecutor(threads) as pool:
        state, generators = Soak(subjects, runtime), [random.Random(seed) for seed in range(threads)]
        while True:
            list(pool.map(lambda rng: [state.act(rng) for _ in range(rounds)], generators))
            assert len(runtime.networks) == len(subjects)
            if not goes_on():
                break
    counted = [runtime.counters[name] for name in ("inferences", "loads", "unloads")]
    assert counted == [state.runs, state.loads, state.loads], counted
    return Report(state.runs, state.loads)


def anonymous_megabytes():
    """Resident memory without mapped files, which the system can take back."""
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--threads", type=int, default=6)
    arguments = parser.parse_args()
    subjects, samples = [*small_models(), *map(from_file, arguments.models)], []
    end = time.monotonic() + 60 * arguments.minutes

    def goes_on():
        samples.append(anonymous_megabytes())
        return time.monotonic() < end or len(samples) < 4

    report = soak(subjects, arguments.threads, 100, goes_on)
    quarters = [float(np.median(part)) for part in np.array_split(samples, 4)]
    print(f"{report.runs:,} runs and {report.loads:,} loads with no wrong answer")
    print("memory by quarter:", ", ".join(f"{megabytes:.0f} MB" for megabytes in quarters))
    if quarters[3] > 1.05 * quarters[1] + 2:
        sys.exit("memory grew after the warm-up")


if __name__ == "__main__":
    main()
