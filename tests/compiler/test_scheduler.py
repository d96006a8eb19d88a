import threading
import time

import numpy as np
import pytest

from nnjit.compiler import assembly
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.runtime.backends import CpuBackend
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Pools
from tests.guarded import Guarded


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr("tests.guarded.POOLS", pools := Pools())
    backend = CpuBackend()
    backend.close = pools.close
    yield backend
    backend.close()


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


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_resumes_after_every_pause(compiler, layers, normal, monkeypatch, threads):
    monkeypatch.setattr("nnjit.runtime.context.PAUSE_NS", 0)
    monkeypatch.setattr("nnjit.compiler.scheduler.WORK_PER_SLICE", 1000)
    monkeypatch.setattr(assembly, "_support_function", assembly._support_function.__wrapped__)
    x, steps, control = normal(400, 128), [], Control()
    guarded = Guarded(compiler, layers, x, threads=threads)
    guarded.check(x)
    control.on_step, began = lambda step, *figures: steps.append(figures), time.perf_counter_ns()
    guarded.run(x, control=control)
    assert [flops for _, _, flops, _ in steps] == [step.flops for step in guarded.program.steps]
    assert all(
        began <= start <= start + duration <= time.perf_counter_ns() for start, duration, _, _ in steps
    )


def test_a_deadline_stops_the_run(compiler, layers, normal):
    x = normal(8, 128)
    guarded = Guarded(compiler, layers, x)
    with pytest.raises(TimeoutError):
        guarded.run(x, control=Control(deadline=time.monotonic()))
    guarded.check(x)


def test_products_flush_subnormals_and_the_caller_keeps_them(compiler):
    """The first kernel keeps subnormals, and must put the run's mode back."""
    tiny, w = np.full((1, 20), 1e-30, "f"), constant(np.full((20, 3), 1e-10, "f"))
    (product,) = Guarded(compiler, lambda x: MatMul.of(x + x, w), tiny).run(tiny)
    assert not product.any()
    assert (tiny * np.float32(1e-10)).all()
