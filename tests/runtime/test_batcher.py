import asyncio
import os
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from tests.runtime.support import PATIENCE, X, affine, affine_of, layers, layers_of, model, run_script

LONG = 600
"""Seconds that no test waits: only a full batch or a close lets such requests run."""
LOOKUP = model(
    "g (int64[n, m] ids) => (float[n, m] y) { [look] y = Gather(table, ids) }",
    table=np.arange(9, dtype=np.float32),
)


def test_waiting_requests_share_a_run_and_need_no_compile(rt, rng):
    net, rows = rt.load(layers()), [rng.random((n, 4), np.float32) for n in (1, 2, 1, 1, 3)]
    with net.batcher(max_batch=4, max_wait=LONG) as batcher:
        variants = len(net.variants)
        futures = [
            batcher.submit(form(x))
            for x, form in zip(rows, [lambda x: {"x": x}, np.float64] * 3, strict=False)
        ]
        for x, future in zip(rows, futures, strict=True):
            assert_allclose(future.result(PATIENCE)["y"], layers_of(x), 1e-5, 1e-6)
            assert future.result()["y"].base is None
    assert (rt.counters["inferences"], len(net.variants)) == (2, variants)


def test_a_request_waits_no_longer_than_it_may(rt):
    assert_array_equal(
        rt.load(layers()).batcher(max_wait=0.001).submit(X).result(PATIENCE)["y"], layers_of(X)
    )


def test_inputs_are_copied_and_closing_answers_what_waits(rt):
    net, x = rt.load(layers()), X.copy()
    with net.batcher(max_wait=LONG) as batcher:
        futures = [batcher.submit(x), batcher.submit(x), batcher.submit(net.import_buffer(x))]
        x[...] = 0
    assert_array_equal([future.result(0)["y"] for future in futures], [layers_of(X)] * 3)
    with pytest.raises(nnjit.StateError, match="closed"):
        batcher.submit(X)


def test_closing_the_network_answers_what_waits(rt):
    net = rt.load(layers())
    batcher = net.batcher(max_wait=LONG)
    future = batcher.submit(X)
    net.close()
    assert_array_equal(future.result(0)["y"], layers_of(X))
    with pytest.raises(nnjit.StateError, match="closed"):
        batcher.submit(X)


def test_only_equal_shapes_and_equal_shared_inputs_are_joined(rt):
    net = rt.load(
        model(
            "g (float[n, m] x, float k) => (float[n, m] y, float twice) { y = Mul(x, k) twice = Add(k, k) }"
        )
    )
    requests = [
        (np.full((1, width), n, np.float32), np.float32(gain))
        for n in (1, 2)
        for width in (2, 3)
        for gain in (5, 7)
    ]
    with net.batcher(max_wait=LONG) as batcher:
        futures = [*map(batcher.submit, requests)]
    for (x, gain), future in zip(requests, futures, strict=True):
        assert_array_equal(future.result()["y"], x * gain, strict=True)
        assert future.result()["twice"] == 2 * gain
    assert rt.counters["inferences"] == 4


def test_a_model_with_a_fixed_batch_of_one(rt):
    with rt.load(affine()).batcher(max_wait=LONG) as batcher:
        futures = [batcher.submit(X * n) for n in range(5)]
        with pytest.raises(nnjit.InputError, match=r"float32\[1, 4\]"):
            batcher.submit(X.repeat(2, 0))
    assert_array_equal([future.result()["y"] for future in futures], [affine_of(X * n) for n in range(5)])
    assert rt.counters["inferences"] == 1


def test_requests_of_no_rows_or_of_too_many_run_alone(rt):
    with rt.load(layers()).batcher(max_batch=2, max_wait=LONG) as batcher:
        for x in (X[:0], X.repeat(5, 0)):
            assert_array_equal(batcher.submit(x).result(PATIENCE)["y"], layers_of(x), strict=True)


def test_a_bad_request_fails_alone(rt):
    with rt.load(LOOKUP).batcher(max_wait=LONG) as batcher:
        futures = [batcher.submit(np.int64([[0, n]])) for n in (1, 2, 99, 4, 5)]
        with pytest.raises(nnjit.InputError, match="must be int64"):
            batcher.submit(X)
    assert "'look'" in str(futures.pop(2).exception())
    assert [future.result()["y"].tolist() for future in futures] == [[[0, n]] for n in (1, 2, 4, 5)]


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_does_not_run(rt):
    with rt.load(LOOKUP).batcher(max_wait=LONG, max_queue=2) as batcher:
        bad, good = batcher.submit(np.int64([[99]])), batcher.submit(np.int64([[3]]))
        with pytest.raises(nnjit.StateError, match="full"):
            batcher.submit(np.int64([[1]]))
        assert bad.cancel()
    assert not wait([bad, good], 0).not_done and good.result()["y"].item() == 3


def test_coroutines(rt):
    async def ask(batcher):
        dropped = asyncio.create_task(batcher.run_async(np.int64([[1]])))
        await asyncio.sleep(0)
        dropped.cancel()
        return await asyncio.gather(
            *(batcher.run_async(np.int64([[n]])) for n in (2, 99, 4)), return_exceptions=True
        )

    with rt.load(LOOKUP).batcher(max_batch=4, max_wait=LONG) as batcher:
        two, error, four = asyncio.run(ask(batcher))
    assert (two["y"].item(), four["y"].item()) == (2, 4) and isinstance(error, nnjit.InputError)


def test_many_callers_get_their_own_answers_while_other_runs_go_on(make_runtime, threads, monkeypatch):
    monkeypatch.setattr("nnjit.runtime.batcher._TURN_SECONDS", 0)
    net = make_runtime(workers=1).load(affine("n, m"), threads=1)

    def is_right(number):
        x = np.full((1 + number % 2, 1 + number % 3), number, np.float32)
        future = (net if number % 10 == 0 else batcher).submit(x)
        return np.array_equal(future.result(PATIENCE)["y"], affine_of(x))

    with net.batcher(max_batch=4, max_wait=0.0002) as batcher:
        assert all(threads.map(is_right, range(600)))


def test_a_waiting_request_does_not_keep_the_only_worker(make_runtime):
    net = make_runtime(workers=1).load(layers(), ["reference"])
    with net.batcher(max_wait=LONG) as idle, net.batcher(max_wait=0) as busy:
        waiting = idle.submit(X)
        for future in (net.submit(X), busy.submit(X)):
            assert_array_equal(future.result(PATIENCE)["y"], layers_of(X))
        assert not waiting.done()


def test_groups_run_side_by_side_where_cores_are_left(make_runtime, monkeypatch):
    monkeypatch.setattr("nnjit.runtime.batcher.usable_cores", lambda: 2)
    net, both_inside = make_runtime(workers=2).load(affine("n, m"), ["reference"], 1), threading.Barrier(2)
    with net.batcher(max_wait=0.01) as batcher:
        net.set_debug_callback(lambda *_: both_inside.wait(PATIENCE))
        futures = [batcher.submit(X[:, :width]) for width in (2, 3)]
        assert [future.result()["y"].shape for future in futures] == [(1, 2), (1, 3)]


def test_shapes_for_which_the_graph_mixes_rows_run_one_by_one(rt):
    text = """g (float[n, m] x) => (float[n, m] y) {
        width = Shape<start = 1>(x)
        is_narrow = Less(width, three)
        y = If(is_narrow) <
            then_branch = a () => (float[n, m] across) { [across] across = Softmax<axis = 0>(x) },
            else_branch = b () => (float[n, m] along) { along = Softmax<axis = 1>(x) }
        >
    }"""
    net = rt.load(model(text, three=np.int64([3])))
    requests = [X[:, :width] * n for width in (2, 4) for n in (1, 2)]
    with pytest.warns(nnjit.Warning, match="one by one.*'across'"), net.batcher(max_wait=LONG) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert rt.counters["inferences"] == 3
    for x, future in zip(requests, futures, strict=True):
        assert_allclose(future.result()["y"], net.run(x)["y"], 1e-6)


@pytest.mark.parametrize(
    "options", [{"max_batch": 0}, {"max_wait": -1}, {"max_wait": "1"}, {"max_queue": 1.5}]
)
def test_bad_settings(rt, options):
    with pytest.raises(nnjit.InputError, match=next(iter(options))):
        rt.load(layers()).batcher(**options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_an_exit_with_requests_waiting():
    source = """
        import os, warnings
        from tests.runtime.support import X, layers
        warnings.simplefilter("ignore", DeprecationWarning)
        batcher = nnjit.load(layers(), ["reference"]).batcher(max_batch=2, max_wait=600)
        batcher.submit(X)
        if not os.fork():
            futures = [batcher.submit(X) for _ in range(2)]
            os._exit(len([future.result(60) for future in futures]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(source) == "2"
