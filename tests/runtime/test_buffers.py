import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    NONZERO,
    PATIENCE,
    Device,
    Opaque,
    X,
    affine,
    affine_of,
    mock_backend,
    wait_until,
)


def test_empty_is_aligned():
    for shape in [(), 3, (2, 5), (0, 4)]:
        array = nnjit.empty(shape, np.float16)
        assert array.ctypes.data % 64 == 0 and array.flags.writeable and array.shape == np.empty(shape).shape


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(OnlyDLPack):
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class Pinned(OnlyDLPack):
    """As PyTorch describes a tensor after `pin_memory`."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack_device__ = lambda: (3, 0)


def plain_bytes(array):
    return (np.ctypeslib.ctypes.c_ubyte * array.nbytes).from_buffer(array)


@pytest.mark.parametrize("wrap", [OnlyDLPack, Unversioned, Pinned])
@pytest.mark.parametrize("step", [1, -2])
def test_a_dlpack_tensor_on_the_host_serves_as_input_and_output(rt, wrap, step):
    ex, y = rt.load(affine()).execution(), np.zeros((1, 4 * abs(step)), np.float32)[:, ::step]
    ex.set_input(0, wrap(X.repeat(abs(step), 1)[:, ::step]))
    ex.set_output(0, wrap(y))
    ex.run()
    assert_array_equal(y, affine_of(X[:, :: np.sign(step)]))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy exports no read-only array")
def test_a_read_only_dlpack_tensor_is_no_output(rt):
    ex, frozen = rt.load(affine()).execution(), OnlyDLPack(np.broadcast_to(X, X.shape))
    ex.set_input(0, frozen)
    assert_array_equal(ex.run()["y"], affine_of(X))
    with pytest.raises(nnjit.InputError, match="read-only"):
        ex.set_output(0, frozen)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, Unversioned, Pinned, plain_bytes])
def test_a_buffer_goes_wherever_an_array_goes(rt, wrap):
    net, x, y = rt.load(affine()), X.copy(), np.zeros((1, 4), np.float32)
    source, target, ex = net.import_buffer(wrap(x)), net.import_buffer(wrap(y)), net.execution()
    ex.set_input(0, source)
    ex.set_output(0, target)
    for _ in range(2):
        x += 1
        ex.run()
        assert_array_equal(
            [y, net.run(source)["y"], net.submit([source]).result(PATIENCE)["y"]], [affine_of(x)] * 3
        )
    assert [transfer.strategy for transfer in ex.transfers] == ["direct", "direct"]


def test_submit_does_not_copy_a_buffer_and_close_waits_for_it(make_runtime, hold, threads):
    net, x = hold.load(make_runtime(workers=1)), X.copy()
    buffer = net.import_buffer(x)
    _, queued = net.submit(X), net.submit(buffer)
    x[...] = 7
    closing = threads.submit(buffer.close)
    wait_until(lambda: buffer._gate.is_closed)
    assert not closing.done()
    hold.released.set()
    closing.result(PATIENCE)
    assert queued.result(0)["y"].tolist() == [[8] * 4]


def test_a_buffer_keeps_its_source_until_it_closes(rt):
    net, arrays = rt.load(affine()), [X.copy(), X.copy()]
    sources, buffers = [*map(weakref.ref, arrays)], [*map(net.import_buffer, arrays)]
    del arrays
    with buffers[0]:
        assert_array_equal(net.run(buffers[0])["y"], affine_of(X))
    assert [source() is None for source in sources] == [True, False]
    net.close()
    assert sources[1]() is None


def test_a_closed_or_foreign_buffer(rt, make_runtime):
    net, other = rt.load(affine()), make_runtime().load(affine())
    buffer, ex = net.import_buffer(X), net.execution()
    ex.set_input(0, buffer)
    ex.run()
    with pytest.raises(nnjit.StateError, match="another runtime"):
        other.run(buffer)
    buffer.close()
    buffer.close()
    for use in (
        lambda: net.run(buffer),
        lambda: net.submit(buffer),
        ex.run,
        ex.start,
        lambda: ex.set_input(0, buffer),
    ):
        with pytest.raises(nnjit.StateError, match="closed"):
            use()


@pytest.mark.parametrize("source", [[1.0], "text", Opaque(X)], ids=["list", "text", "unreachable device"])
def test_what_cannot_be_imported(rt, source):
    with pytest.raises(nnjit.InputError):
        rt.load(affine()).import_buffer(source)


def test_misaligned_memory_is_copied(rt):
    net = rt.load(affine())
    x, y = (nnjit.empty(17, np.uint8)[1:].view(np.float32).reshape(1, 4) for _ in range(2))
    x[...], ex = X, net.execution()
    ex.set_input(0, net.import_buffer(x))
    ex.set_output(0, y)
    ex.run()
    assert_array_equal(y, affine_of(X))
    assert [(t.key, t.strategy, t.reason) for t in ex.transfers] == [
        (key, "copy", "it is misaligned") for key in "xy"
    ]


def test_device_buffers_are_used_in_place(make_runtime):
    device = Device("device")
    net = make_runtime(mock_backend("mock", memories=[device])).load(affine(), ["mock"])
    x, y, ex = X.copy(), np.zeros(6, np.float32), net.execution()
    ex.set_input(0, X)
    ex.run()
    assert [(t.strategy, t.reason) for t in ex.transfers] == [
        ("copy", "a backend uses it in memory 'device'")
    ] * 2
    ex.set_input(0, net.import_buffer(Opaque(x)))
    ex.set_output(0, target := net.import_buffer(Opaque(y)))
    ex.run()
    copies = device.uploads, device.downloads
    x += 1
    assert ex.run()["y"] is target and (device.uploads, device.downloads) == copies
    assert y.tolist() == [*affine_of(x).flat, 0, 0] and {t.strategy for t in ex.transfers} == {"direct"}


def test_runs_on_the_same_device_buffers_skip_the_checks(make_runtime, monkeypatch):
    rt = make_runtime(mock_backend("mock", memories=[Device("device")]))
    net = rt.load(affine(), ["mock"])
    x, y, ex = X.copy(), np.zeros_like(X), net.execution()
    ex.set_input(0, net.import_buffer(Opaque(x)))
    ex.set_output(0, target := net.import_buffer(Opaque(y)))

    def run_on_new_content():
        x[...] += 1
        assert ex.run() == {"y": target}
        assert_array_equal(y, affine_of(x))

    run_on_new_content()
    with monkeypatch.context() as patch:
        patch.setattr("nnjit.runtime.ports.Ports.feed", None)
        run_on_new_content()
        run_on_new_content()
    net.release_memory()
    run_on_new_content()
    ex.set_input(0, net.import_buffer(Opaque(x := X * 3)))
    run_on_new_content()
    run_on_new_content()
    assert rt.counters["inferences"] == 6
    target.close()
    with pytest.raises(nnjit.StateError, match="closed"):
        ex.run()


@pytest.mark.parametrize(("skipped", "expected"), [(4, ("direct", "")), (1, ("copy", "it is misaligned"))])
def test_a_device_tensor_that_its_backend_must_realign_counts_as_copied(make_runtime, skipped, expected):
    device = Device("device")
    device._operand_alignment = 16
    ex = make_runtime(mock_backend("mock", memories=[device])).load(affine(), ["mock"]).execution()
    x, y = (nnjit.empty(4 + skipped)[skipped:].reshape(1, 4) for _ in range(2))
    x[...] = X
    ex.set_input(0, Opaque(x))
    ex.set_output(0, Opaque(y))
    ex.run()
    assert_array_equal(y, affine_of(X))
    assert [(t.strategy, t.reason) for t in ex.transfers] == [expected] * 2


def test_device_buffers_serve_host_backends_by_copies(make_runtime):
    rt = make_runtime(mock_backend("mock", (), [Device("device")]))
    net, doubled, where = (
        rt.load(NONZERO, ["mock", "reference"]),
        np.zeros(3, np.float32),
        np.zeros(3, np.int64),
    )
    ex = net.execution()
    ex.set_input(0, net.import_buffer(Opaque(np.float32([1, 0, 2]))))
    ex.set_output("doubled", net.import_buffer(Opaque(doubled)))
    ex.set_output("where", net.import_buffer(Opaque(where)))
    ex.run()
    assert (where.tolist(), doubled.tolist()) == ([0, 2, 0], [2, 4, 0])
    assert {transfer.strategy for transfer in ex.transfers} == {"copy"}


def test_a_pipeline_of_two_networks_copies_nothing(rt):
    first, second = (rt.load(affine()).execution() for _ in range(2))
    between = rt.load(affine()).import_buffer(bytearray(4096))
    first.run(X, out=between)
    assert_array_equal(second.run(between)["y"], affine_of(affine_of(X)))
    assert {transfer.strategy for ex in (first, second) for transfer in ex.transfers} == {"direct"}


def test_a_buffer_on_a_device_that_a_network_does_not_use_is_copied(make_runtime):
    rt = make_runtime(mock_backend("mock", memories=[Device("device")]))
    importer, net, y = rt.load(affine(), ["mock"]), rt.load(affine()), np.zeros_like(X)
    source, target, ex = importer.import_buffer(Opaque(X)), importer.import_buffer(Opaque(y)), net.execution()
    ex.run(source, out=target)
    assert_array_equal([y, net.run(source)["y"]], [affine_of(X)] * 2)
    assert {t.reason for t in ex.transfers} == {"no backend of this network uses memory 'device'"}
