import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    PATIENCE,
    WEIGHTS,
    Allocator,
    Device,
    X,
    layers,
    layers_of,
    mock_backend,
    model,
)


def test_arenas_come_from_the_allocator_at_the_first_run(make_runtime):
    allocator = Allocator()
    net = make_runtime(allocators={"host": allocator}).load(layers())
    assert not allocator.given and net.memory["host"].weight_bytes >= WEIGHTS.nbytes
    for _ in range(3):
        assert_array_equal(net.run(X)["y"], layers_of(X))
    assert [buffer.nbytes for buffer in allocator.given] == [net.memory["host"].arena_bytes]
    x = np.repeat(X, 1000, 0)
    for _ in range(2):
        assert_array_equal(net.run(x)["y"], layers_of(x))
        assert_array_equal(net.run(X)["y"], layers_of(X))
    assert len(allocator.given) <= 2
    net.close()
    assert allocator.is_balanced


@pytest.mark.parametrize("name", ["Host", "cpu", "cuda", "devise", 0])
def test_an_allocator_for_an_unknown_memory_is_refused(make_runtime, name):
    closed = []
    backend = mock_backend("mock", memories=[Device("device")], close=lambda self: closed.append(self))
    with pytest.raises(nnjit.InputError, match=rf"\[{name!r}\].*\['host', 'device'\]"):
        make_runtime(backend, allocators={name: Allocator()})
    assert len(closed) == 1


def test_an_allocator_may_serve_a_plug_in_or_an_absent_device(make_runtime):
    backend, allocators = mock_backend("mock", memories=[Device("device")]), {"device": Device("other")}
    rt = make_runtime(backend, allocators=allocators | {"cuda:7": Allocator()})
    assert_array_equal(rt.load(layers(), ["mock"]).run(X)["y"], layers_of(X))
    assert allocators["device"].live == 1


def test_a_steady_run_allocates_no_tensor(rt):
    ex, x = rt.load(layers()).execution(), np.repeat(X, 20_000, 0)
    ex.set_input(0, x)
    ex.set_output(0, np.empty_like(x))
    ex.run()
    tracemalloc.start()
    try:
        ex.run()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 10
    finally:
        tracemalloc.stop()


def test_release_memory_frees_one_networks_arenas(make_runtime):
    allocator = Allocator()
    rt = make_runtime(allocators={"host": allocator})
    net, other = rt.load(layers()), rt.load(layers())
    ex = net.execution()
    ex.set_input(0, X)
    for run in (ex.run, lambda: net.run(X), lambda: other.run(X)):
        run()
    assert not allocator.freed
    net.release_memory()
    assert (len(allocator.freed), net.memory["host"].arena_bytes) == (2, 0)
    assert other.memory["host"].arena_bytes
    assert_array_equal(ex.run()["y"], layers_of(X))
    assert len(allocator.given) == 4
    rt.close()
    assert allocator.is_balanced


def test_release_memory_spares_runs_in_flight(make_runtime, hold):
    allocator, text = Allocator(), "g (float[1, 4] x) => (float[1, 4] y) { a = Neg(x) y = test.Hold(a) }"
    net = make_runtime(allocators={"host": allocator}, workers=2).load(model(text), custom_ops={"Hold": hold})
    ex = net.execution()
    ex.set_input(0, X)
    ex.start()
    future = net.submit(X)
    hold.wait_for(2)
    net.release_memory()
    assert (len(allocator.given), allocator.freed) == (2, [])
    hold.released.set()
    assert_array_equal([ex.wait()["y"], future.result(PATIENCE)["y"]], [1 - X] * 2)


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_an_executions_arena_is_freed_once(make_runtime, is_closed):
    allocator = Allocator()
    net = make_runtime(allocators={"host": allocator}).load(layers())
    ex = net.execution()
    ex.set_input(0, X)
    ex.run()
    if is_closed:
        ex.close()
    else:
        del ex
    assert allocator.given and allocator.is_balanced
    net.close()
    assert allocator.is_balanced


@pytest.mark.parametrize(
    "spoil",
    [lambda b: b[:-1], lambda b: nnjit.empty(b.size + 1, np.uint8)[1:], bytes, lambda b: None],
    ids=["short", "misaligned", "read-only", "nothing"],
)
def test_a_bad_buffer_is_refused_and_given_back(make_runtime, spoil):
    allocator = Allocator(spoil)
    with pytest.raises(nnjit.BackendError, match="'host'"):
        make_runtime(allocators={"host": allocator}).load(layers()).run(X)
    assert allocator.given and allocator.is_balanced
