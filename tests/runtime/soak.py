"""Many threads load, run, batch, resize, cancel and unload at once. Each answer must be right to the bit.

python -m tests.runtime.soak --minutes 20 [MODEL...]

A model from the command line has random inputs, with sizes from 1 to 48 on all open axes but the first.
"""

import argparse
import asyncio
import faulthandler
import gc
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime import support

_LONGEST_ROUND = 600
"""Seconds after which a round counts as a hang."""
_WAYS = "run", "run", "timeout", "submit", "cancel", "async", "execution", "shared execution"


class Subject(NamedTuple):
    model: object
    options: dict
    feeds: list
    can_resize: bool = False
    answers: list | None = None
    """If `None`, each feed's first answer is the right one."""
    can_batch: bool = False
    """Whether its rows are independent, and its sums exact in a batch too."""


def small_models():
    """They have more shapes than a network remembers, and the reference backend gives their answers."""

    def subject(model, options, arrays, **abilities):
        feeds = [{"x": np.float32(x)} for x in arrays]
        with nnjit.load(model, ["reference"]) as net:
            answers = [by_execution(net, feed) for feed in feeds]
        return Subject(model, options, feeds, answers=answers, **abilities)

    rng = np.random.default_rng(0)  # Small whole numbers, whose sums are exact in any order.
    rows = [rng.integers(-9, 10, (n, 4)) for n in (*range(1, 80), *range(100, 20_000, 1000))]
    signs = [[0, 0], *(rng.integers(-9, 10, n) for n in range(1, 80))]
    never_cached = {"custom_ops": {"Unused": print}}
    return [
        subject(support.layers(), {"threads": 2}, rows, can_batch=True),
        subject(support.layers(), {"hints": {"Relu": "reference"}}, rows),
        subject(support.affine(), never_cached, rows[:2], can_resize=True),
        subject(support.NONZERO, {}, signs),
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
    """Each subject has two networks: one that is replaced again and again, and one that lives to the end."""

    def __init__(self, subjects, runtime):
        self.subjects, self.runtime = subjects, runtime
        self.counts, self.lock = Counter(), threading.Lock()
        self.lasting = [self.load(subject) for subject in subjects]
        self.passing = [self.load(subject) for subject in subjects]
        self.executions = [net.execution() for net in self.lasting]
        self.batchers = [
            net.batcher(max_batch=128) if subject.can_batch else None
            for net, subject in zip(self.lasting, subjects, strict=True)
        ]
        """All threads share these, and the executions."""
        self.answers = [s.answers or self.first_answers(i) for i, s in enumerate(subjects)]

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def load(self, subject):
        self.count("loads")
        return self.runtime.load(subject.model, **subject.options)

    def first_answers(self, which):
        self.counts["runs"] += len(self.subjects[which].feeds)
        return [by_execution(self.lasting[which], feed) for feed in self.subjects[which].feeds]

    def act(self, rng):
        which, roll = rng.randrange(len(self.subjects)), rng.random()
        net = rng.choice([self.lasting, self.passing])[which]
        try:
            if roll < 0.04:
                self.reload(which)
            elif roll < 0.05:
                net.release_memory()
            elif roll > 0.8 and self.batchers[which]:
                self.check_a_burst(which, rng)
            else:
                net.profiler.enabled = roll < 0.07
                net.profiler.clear()
                self.check_a_run(net, which, rng)
        except CancelledError:
            self.count("cancellations")
        except TimeoutError:
            self.count("timeouts")
        except nnjit.StateError:
            assert support.is_refusing(net)
            self.count("refusals by a closed network")

    def reload(self, which):
        new = self.load(self.subjects[which])
        with self.lock:
            old, self.passing[which] = self.passing[which], new
        old.close()

    def check_a_run(self, net, which, rng):
        feeds = self.subjects[which].feeds
        number = rng.randrange(len(feeds))
        way = "execution" if self.subjects[which].can_resize else rng.choice(_WAYS)
        out = None
        if way != "execution" and rng.random() < 0.3:
            answer, order = self.answers[which][number], rng.choice("CCF")
            out = {name: np.full_like(array, 77, order=order) for name, array in answer.items()}
        if way == "shared execution":
            outputs = self.executions[which].run(feeds[number], out=out)
        else:
            outputs = self.run(net, way, feeds[number], out, rng)
        self.count("runs")
        self.check(out or outputs, which, number)

    def check_a_burst(self, which, rng):
        """Give the batcher a few requests at once, and cancel some."""
        numbers = [rng.randrange(len(self.subjects[which].feeds)) for _ in range(4)]
        futures = [self.batchers[which].submit(self.subjects[which].feeds[number]) for number in numbers]
        for number, future in zip(numbers, futures, strict=True):
            if rng.random() < 0.9 or not future.cancel():
                self.check(future.result(), which, number)
                self.count("batched requests")

    def check(self, outputs, which, number):
        for name, expected in self.answers[which][number].items():
            assert_array_equal(outputs[name], expected, f"feed {number} of model {which}", strict=True)

    def run(self, net, way, feed, out, rng):
        if way == "execution":
            return by_execution(net, feed, in_background=rng.random() < 0.5)
        if way == "async":
            return asyncio.run(net.run_async(feed, out=out))
        if way in ("run", "timeout"):
            return net.run(feed, out=out, timeout=rng.random() / 1000 if way == "timeout" else None)
        future = net.submit(feed, rng.choice(["high", "medium", "low"]), out=out)
        if way == "cancel":
            future.cancel()
        return future.result()


def soak(subjects, threads, rounds, goes_on=lambda: False):
    """Each thread acts `rounds` times, and again for as long as `goes_on` says so."""
    with nnjit.Runtime(workers=2) as runtime, ThreadPoolExecutor(threads) as pool:
        state, generators = Soak(subjects, runtime), [random.Random(seed) for seed in range(threads)]
        while True:
            list(pool.map(lambda rng: [state.act(rng) for _ in range(rounds)], generators))
            assert len(runtime.networks) == 2 * len(subjects)
            if not goes_on():
                break
    counted, batched = runtime.counters, state.counts["batched requests"]
    assert counted["loads"] == counted["unloads"] == state.counts["loads"], counted
    assert bool(batched) <= counted["inferences"] - state.counts["runs"] <= batched, counted
    return state.counts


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
        faulthandler.dump_traceback_later(_LONGEST_ROUND, exit=True)
        samples.append(anonymous_megabytes())
        return time.monotonic() < end or len(samples) < 4

    faulthandler.dump_traceback_later(_LONGEST_ROUND, exit=True)
    counts = soak(subjects, arguments.threads, 100, goes_on)
    quarters = [float(np.median(part)) for part in np.array_split(samples, 4)]
    print("no wrong answer in", ", ".join(f"{count:,} {what}" for what, count in counts.most_common()))
    print("median memory by quarter:", ", ".join(f"{megabytes:.1f} MB" for megabytes in quarters))
    print(
        f"{len(samples)} samples: first {samples[0]:.1f}, most {max(samples):.1f}, last {samples[-1]:.1f} MB"
    )
    if quarters[3] > 1.05 * quarters[1] + 2:
        sys.exit("memory grew after the warm-up")


if __name__ == "__main__":
    main()
