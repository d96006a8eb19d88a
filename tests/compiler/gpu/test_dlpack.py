"""Tensors of PyTorch and CuPy as the inputs and outputs of the `cuda` backend."""

import numpy as np
import pytest

import nnjit
from nnjit.devices.cuda import dlpack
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
    assert dlpack.describe(part.__dlpack__()) == (part.ctypes.data, (2, 1, 4), None, dtype)
    assert dlpack.describe(whole[:, 0, ::2].__dlpack__()).strides == (4, 2)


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
