"""Tensors of PyTorch and CuPy as the inputs and outputs of the `cuda` backend."""

import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import nnjit
from nnjit import dlpack
from nnjit.devices.cuda.memory import CudaMemory
from tests.compilers import gpu_compiler
from tests.runtime.support import layers, layers_of

X = np.float32(np.arange(4000).reshape(-1, 4) % 7 - 3)


@pytest.fixture
def net():
    gpu_compiler("cuda")
    with nnjit.load(layers(), backends=["cuda"]) as net:
        yield net


@pytest.fixture
def torch(net):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool", "float16"])
def test_descriptions(dtype):
    whole = np.zeros((3, 1, 4), dtype)
    part = whole[1:]
    assert dlpack.export(part)[1:] == (1, part.ctypes.data, (2, 1, 4), None, dtype, False)
    assert dlpack.export(whole[:, 0, ::2]).strides == (4, 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_host_array_keeps_its_tensor_alive(shape):
    source = np.full(shape, 7, np.complex64)
    watch, array = weakref.ref(source), dlpack.host_array(source)
    del source
    np.testing.assert_array_equal(array, np.full(shape, 7, np.complex64), strict=True)
    assert watch() is not None or not array.size
    del array
    assert watch() is None


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_tensor_is_exported_with_its_own_device_current(monkeypatch, library):
    """On mocks. PyTorch has its own idea of the current device, and the others ask the driver."""
    current = {"torch": [0], "cupy": [0]}

    @contextmanager
    def torch_device(number):
        current["torch"].append(number)
        yield
        current["torch"].pop()

    class Context:
        number = 1

        def __enter__(self):
            current["cupy"].append(self.number)

        def __exit__(self, *exception):
            current["cupy"].pop()

    class Tensor:
        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, stream):
            if current[library][-1] != 1:
                raise BufferError("the tensor is not on the current device")
            return X.__dlpack__()

    torch = SimpleNamespace(
        Tensor=Tensor if library == "torch" else (), cuda=SimpleNamespace(device=torch_device)
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    span, shape, _ = CudaMemory(Context()).import_dlpack(Tensor())
    assert (span.address, shape, current) == (X.ctypes.data, X.shape, {"torch": [0], "cupy": [0]})


@pytest.mark.parametrize(("offset", "expected"), [(0, "direct"), (1, "copy")], ids=["aligned", "misaligned"])
def test_tensors_are_used_in_place_and_can_be_rebound(net, torch, offset, expected):
    execution, held = net.execution(), []
    for factor in (1, 2, 3):
        x, y = (torch.zeros(X.size + offset, device="cuda")[offset:].view(X.shape) for _ in range(2))
        held += x.copy_(torch.from_numpy(X * factor)), y
        execution.set_input("x", x)
        execution.set_output("y", y)
        execution.run()
        np.testing.assert_array_equal(y.cpu(), layers_of(X * factor))
        assert [transfer.strategy for transfer in execution.transfers] == 2 * [expected]


@pytest.mark.parametrize("how", ["imported", "default stream", "other stream"])
def test_a_run_waits_for_the_work_that_makes_its_input(net, torch, how):
    x, fresh = torch.zeros(X.shape, device="cuda"), torch.from_numpy(X).cuda()
    execution = net.execution()
    execution.set_input("x", net.import_buffer(x) if how == "imported" else x)
    execution.run()
    with torch.cuda.stream(torch.cuda.Stream() if how == "other stream" else None):
        torch.cuda._sleep(100_000_000)
        x.copy_(fresh)
        np.testing.assert_array_equal(execution.run()["y"], layers_of(X))


@pytest.mark.parametrize("binds_output", [False, True])
def test_repeated_runs_follow_a_bound_tensor_without_exporting_it(net, torch, monkeypatch, binds_output):
    def result():
        outputs = execution.run()
        return y.cpu() if binds_output else outputs["y"]

    fresh, exports, export = torch.from_numpy(X).cuda(), [], dlpack.export
    x, y, execution = torch.zeros_like(fresh), torch.zeros_like(fresh), net.execution()
    execution.set_input("x", x)
    execution.set_output("y", y if binds_output else None)
    execution.run()
    monkeypatch.setattr(
        dlpack, "export", lambda *given, **options: exports.append(1) or export(*given, **options)
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(fresh)
        np.testing.assert_array_equal(result(), layers_of(X))
    assert not exports
    x.set_(fresh * 2)
    np.testing.assert_array_equal(result(), layers_of(X * 2))
    x.t_()
    with pytest.raises(nnjit.InputError, match="contiguous"):
        execution.run()


@pytest.mark.parametrize("is_pinned", [False, True])
def test_large_arrays_cross_the_bus_whole(net, torch, is_pinned):
    """Several threads copy one that is not pinned, and each goes round its ring."""
    x, y = (torch.empty(3_000_001, 4, pin_memory=is_pinned).numpy() for _ in range(2))
    x[:] = np.random.default_rng(0).integers(-3, 4, x.shape)
    net.run(x, out=y)
    np.testing.assert_array_equal(y, layers_of(x))


def test_run_and_submit_take_device_tensors(net, torch):
    x = torch.from_numpy(X).cuda()
    for results in (net.run(x), net.submit(x).result(), net.run(x.double())):
        np.testing.assert_array_equal(results["y"], layers_of(X))
    with pytest.raises(nnjit.InputError, match="contiguous"):
        net.run(x[::2])


def test_cupy_arrays_and_allocators(net):
    cupy = pytest.importorskip("cupy")

    class Pool:
        def allocate(self, nbytes, alignment):
            return cupy.empty(nbytes, "uint8")

        def free(self, buffer):
            freed.append(buffer)

    freed, y = [], cupy.empty(X.shape, "f")
    with nnjit.Runtime(allocators={"cuda:0": Pool()}) as runtime:
        execution = runtime.load(layers(), backends=["cuda"]).execution()
        execution.set_input("x", cupy.asarray(X))
        execution.set_output("y", y)
        execution.run()
    np.testing.assert_array_equal(y.get(), layers_of(X))
    assert len(freed) == 1
