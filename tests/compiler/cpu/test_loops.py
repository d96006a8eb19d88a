import time

import numpy as np
import pytest

from nnjit.compiler.graph import constant, read_sizes
from nnjit.compiler.ops.looping import Trip, loop, scan
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.reduction import reduce
from nnjit.host import Caches
from nnjit.runtime.steps import Control


def repeat(proceeds, step, x, shared):
    def trip(_, states):
        return Trip(read_sizes(proceeds(following := step(states[0], shared), shared))[0], [following])

    return loop(trip, [x], None, read_sizes(proceeds(x, shared))[0])[0][0]


def is_below(x, bound):
    return reduce("maximum", x, range(x.rank), keep=False) < bound


def grown(x, bound):
    return repeat(is_below, lambda x, _: x * 2, x, bound)


def test_data_decides_the_trips(check):
    x = np.arange(37, dtype="f")
    guarded = check(lambda x, bound: grown(x + 1, bound) + x, x, np.float32(1000), tolerance=0)
    for bound in (0, 38, 1e30):
        guarded.check(x, np.float32(bound), tolerance=0)


def test_loops_nest_in_each_other_and_in_a_scan(check):
    def step(states, items, shared):
        inner = repeat(is_below, lambda x, bound: grown(x, bound / 8) + 5, items[0], shared[0])
        return [states[0] + inner], [inner]

    def model(x, total, bound):
        states, sequences = scan(step, [total], [x], [bound])
        return [*states, *sequences]

    check(model, np.arange(1, 21, dtype="f").reshape(4, 5), np.zeros(5, "f"), np.float32(99), tolerance=0)


def test_an_endless_loop_meets_the_deadline(check):
    ones, zeros, bound = np.ones(3, "f"), np.zeros(3, "f"), np.float32(9)
    guarded = check(grown, ones, bound)
    with pytest.raises(TimeoutError):
        guarded.run(zeros, bound, control=Control(deadline=time.monotonic() + 0.02))
    guarded.check(ones, bound)


def test_a_loop_goes_to_and_fro_through_large_weights(check, compiler, normal, monkeypatch):
    monkeypatch.setattr(compiler, "caches", Caches(4 << 10, 64 << 10))
    w = constant(normal(37, 411) / 6)

    def steps(x):
        return scan(lambda _, items, inner: ([], [MatMul.of(items[0], inner[0])]), [], [x], [w])[1]

    check(steps, normal(3, 7, 37), threads=2)
