import threading
import time

import numpy as np
import pytest

from nnjit.compiler.cpu import CpuCompiler, executable, table
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.products import MatMul
from nnjit.plan.compiler import Control
from tests.guarded import Guarded


@pytest.fixture
def compiler():
    compiler = CpuCompiler()
    yield compiler
    compiler.close()


@pytest.fixture
def layers(normal):
    w = constant(normal(128, 128) / 11)

    def layers(x):
        for _ in range(6):
            x = apply("tanh", MatMul.of(x, w))
        return x

    return layers


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "nnjit-cpu"}


def test_concurrent_runs_share_the_workers_and_agree_to_the_bit(compiler, layers, normal):
    x, before = normal(200, 128), workers()
    (wanted,) = Guarded(compiler, layers, x).run(x)
    guarded, results = Guarded(compiler, layers, x, threads=5), []

    def call():
        for turn in range(25):
            results.extend(guarded.run(x))
            time.sleep(0.003 * (turn % 3 == 0))  # Lets workers fall asleep.

    callers = [threading.Thread(target=call) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert len(results) == 75 and all(np.array_equal(result, wanted) for result in results)
    assert len(workers() - before) == 4
    compiler.close()
    assert workers() <= before
    np.testing.assert_array_equal(guarded.run(x)[0], wanted)


def test_the_walker_resumes_after_every_pause(compiler, layers, normal, monkeypatch):
    monkeypatch.setattr(executable, "_PAUSE_NS", 0)
    monkeypatch.setattr(table, "_FLOPS_PER_ENTRY", 1000)
    x = normal(200, 128)
    guarded, control = Guarded(compiler, layers, x, threads=2), Control(timings=[])
    guarded.check(x)
    began = time.perf_counter_ns()
    guarded.run(x, control=control)
    assert [timing.step for timing in control.timings] == list(range(len(guarded.program.steps)))
    assert all(began <= t.start <= t.start + t.duration <= time.perf_counter_ns() for t in control.timings)


def test_a_deadline_stops_the_run(compiler, layers, normal):
    x = normal(8, 128)
    guarded = Guarded(compiler, layers, x)
    with pytest.raises(TimeoutError):
        guarded.run(x, control=Control(deadline=time.monotonic()))
    guarded.check(x)


def test_denormals_are_flushed_only_during_a_run(compiler):
    tiny = np.full(20, 1e-30, "f")
    (product,) = Guarded(compiler, lambda x: x * 1e-10, tiny).run(tiny)
    assert not product.any()
    assert (tiny * np.float32(1e-10)).all()
