import asyncio
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    PATIENCE,
    X,
    affine,
    mock_backend,
)


def numbered(number):
    return np.full((1, 4), number, np.float32)


def test_runs_of_one_network_overlap(make_runtime, hold, threads):
    net = hold.load(make_runtime(workers=2))
    runs = [
        threads.submit(net.run, numbered(0)),
        threads.submit(net.run, numbered(1)),
        net.submit(numbered(2)),
    ]
    execution = net.execution()
    execution.set_input(0, numbered(3))
    execution.start()
    hold.wait_for(4)
    hold.released.set()
    assert [run.result(PATIENCE)["y"][0, 0] for run in runs] + [execution.wait()["y"][0, 0]] == [1, 2, 3, 4]


def test_a_load_holds_up_no_run(make_runtime, hold, threads):
    def compile(self, partition):
        hold([X], {})
        return self.plain_compile(partition)

    rt = make_runtime(mock_backend("slow", compile=compile))
    net, loading = rt.load(affine()), threads.submit(rt.load, affine(), ["slow"])
    hold.wait_for()
    assert_array_equal(net.run(X, outputs=["doubled"])["doubled"], 2 * X)
    assert net.submit(X).result(PATIENCE) and not loading.done()


def test_submit_checks_and_copies_at_once(make_runtime, hold):
    net, x = hold.load(make_runtime(workers=1)), X.copy()
    _, queued = net.submit(X), net.submit(x)
    x[...] = 0
    for bad in (lambda: net.submit(X[0]), lambda: net.submit(X, "urgent")):
        with pytest.raises(nnjit.InputError):
            bad()
    hold.released.set()
    assert isinstance(queued, Future)
    assert_array_equal(queued.result(PATIENCE)["y"], X + 1)


def test_only_a_queued_run_can_be_cancelled(make_runtime, hold):
    rt = make_runtime(workers=1)
    net = hold.load(rt)
    running = net.submit(numbered(0), "low")
    hold.wait_for()
    queued = net.submit(numbered(1), "high")
    assert (running.cancel(), queued.cancel()) == (False, True)
    hold.released.set()
    net.close()
    assert hold.seen == [0] and rt.counters["inferences"] == 1


@pytest.mark.parametrize(
    "turns",
    ["HHHMHHHMHHHMHHHL" * 2, "MMMLMMML", "HHHLHHHL", "HMLL"],
    ids=["full", "no high", "no medium", "few"],
)
def test_priorities_take_turns(make_runtime, hold, turns):
    net = hold.load(make_runtime(workers=1))
    net.submit(numbered(-1), "low")
    hold.wait_for()
    for priority in ("low", "medium", "high"):
        for number in [number for number, turn in enumerate(turns) if turn == priority[0].upper()]:
            net.submit(numbered(number), priority)
    hold.released.set()
    net.close()
    assert hold.seen[1:] == list(range(len(turns)))


def test_workers_start_on_first_use_and_are_capped(make_runtime, hold):
    before = set(threading.enumerate())
    net = hold.load(make_runtime(workers=2))
    assert set(threading.enumerate()) <= before
    for _ in range(5):
        net.submit(X)
    hold.wait_for(2)
    assert len(set(threading.enumerate()) - before) == 2


def test_an_error_goes_to_its_own_future(make_runtime, hold):
    net = hold.load(make_runtime(workers=1))
    hold.released.set()
    failed, following = net.submit(X * np.nan), net.submit(X)
    error = failed.exception(PATIENCE)
    assert isinstance(error, nnjit.BackendError) and isinstance(error.__cause__, ArithmeticError)
    assert_array_equal(following.result(PATIENCE)["y"], X + 1)


def test_run_async(make_runtime, hold):
    net = hold.load(make_runtime(workers=1))

    async def main():
        first, second = (asyncio.create_task(net.run_async(numbered(n), priority="high")) for n in range(2))
        await asyncio.to_thread(hold.wait_for)  # The loop is free while the run is held.
        second.cancel()
        await asyncio.wait([second])
        hold.released.set()
        return await first

    assert_array_equal(asyncio.run(main())["y"], numbered(1))
    net.close()
    assert hold.seen == [0]
