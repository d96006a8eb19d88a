"""Worker threads, the calling convention, timeouts and Ctrl-C."""

import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from tests.runtime.support import PATIENCE, model
from tests.windows.support import Product, long_model, output_of, start_python

ROW, MANY_ROWS = np.ones((1, 256), "f"), np.zeros((20_000, 256), "f")


@pytest.fixture(scope="module")
def long_net():
    with nnjit.load(long_model(), ["cpu"], threads=2) as net:
        net.run(ROW)
        yield net


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_callers_share_the_workers(threads):
    product = Product(size=256)
    with nnjit.load(product.content, threads=threads) as net, ThreadPoolExecutor(3) as callers:
        list(callers.map(product.check, [net] * 30, [1, 64, 301] * 10))
        time.sleep(0.1)  # The workers fall asleep, and must wake.
        futures = [net.submit(product.x) for _ in range(8)]
        for future in futures:
            assert_array_equal(future.result(PATIENCE)["y"], product.x @ product.w)


@pytest.mark.parametrize("target", ["", "baseline"], ids=["best", "baseline"])
def test_kernels_with_many_arguments_and_large_frames(monkeypatch, rng, target):
    """Windows passes four arguments in registers, has the callee save vectors, and grows a stack by pages."""
    monkeypatch.setenv("NNJIT_TARGET", target)
    text = """g (float[1, 16, h, w] x) => (float[1, 32, n] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, dense)
        b = Conv<group = 32, strides = [2, 2]>(a, depthwise)
        c = Reshape(b, shape)
        t = Transpose<perm = [0, 2, 1]>(c)
        scores = MatMul(c, t)
        p = Softmax(scores)
        mixed = MatMul(p, c)
        y = Erf(mixed)
    }"""
    dense, depthwise = (
        rng.standard_normal((32, 16, 3, 3), "f") / 12,
        rng.standard_normal((32, 1, 5, 5), "f") / 5,
    )
    content = model(text, dense=dense, depthwise=depthwise, shape=np.int64([1, 32, -1]))
    x = rng.standard_normal((1, 16, 29, 37), "f")
    with nnjit.Runtime() as runtime:
        wanted = runtime.load(content, ["reference"]).run(x)["y"]
        assert_allclose(runtime.load(content, ["cpu"], threads=2).run(x)["y"], wanted, atol=1e-4)


def test_a_run_leaves_the_floating_point_mode_as_it_was(long_net):
    long_net.run(ROW)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_the_profiler_reads_the_clock_of_python():
    product = Product(size=256)
    with nnjit.load(product.content) as net, net.profiler as profiler:
        before = time.perf_counter_ns()
        product.check(net)
        after = time.perf_counter_ns()
    steps = [event for event in profiler.events if event.kind == "step"]
    assert steps and all(before <= step.start <= step.start + step.duration <= after for step in steps)


def test_a_timeout_ends_a_run(long_net):
    with pytest.raises(TimeoutError):
        long_net.run(MANY_ROWS, timeout=0.3)
    assert_array_equal(long_net.run(ROW, timeout=PATIENCE)["y"], ROW)


def test_ctrl_c_ends_a_run(long_net):
    """Windows delivers it on a thread of its own, as the timer does here."""
    timer, start = threading.Timer(1, signal.raise_signal, [signal.SIGINT]), time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            long_net.run(MANY_ROWS)
    finally:
        timer.cancel()
    assert time.monotonic() - start < PATIENCE
    assert_array_equal(long_net.run(ROW)["y"], ROW)


def test_the_interpreter_exits_during_runs():
    script = """if True:
        import threading, time, numpy as np, nnjit
        from tests.windows.support import long_model
        net, x = nnjit.load(long_model(), ["cpu"], threads=2), np.zeros((20_000, 256), "f")
        threading.Thread(target=net.run, args=[x], daemon=True).start()
        future = net.submit(x)
        while not future.running():
            time.sleep(0.01)
        time.sleep(0.3)
        print("leaving")
    """
    assert output_of(start_python("-c", script)) == "leaving"


def test_a_network_goes_to_a_spawned_process():
    product = Product(size=8)
    with nnjit.load(product.content) as net, ProcessPoolExecutor(1) as pool:
        pool.submit(product.check, net).result()
