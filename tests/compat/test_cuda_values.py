"""`OrtValue`s on `cuda`: on a device where there is one, and everywhere on a mock of its driver."""

import ctypes
import gc
from types import SimpleNamespace
from unittest import mock

import cuda.bindings
import ml_dtypes
import numpy as np
import pytest

import nnjit
import nnjit.compat.onnxruntime as ort
from nnjit import dlpack
from nnjit.compat.onnxruntime import cuda as values_on_cuda
from nnjit.compat.onnxruntime.cuda import CudaTensor
from tests.compilers import gpu_compiler
from tests.runtime.support import model

MODEL = model("""g (float[n, 2] x) => (float[n, 2] negated, float[n, 2] doubled, int64[2, m] where) {
    negated = Neg(x)  doubled = Add(x, x)  where = NonZero(x)
}""")
X = np.float32([[0, 2], [3, 4]])


@pytest.fixture
def mock_driver(monkeypatch):
    """Its device's memory is the host's. The fixture's value has the live allocations."""
    live = {}

    def allocate(nbytes):
        memory = np.empty(nbytes, np.uint8)
        live[memory.ctypes.data] = memory
        return memory.ctypes.data

    functions = {"cuMemAlloc": allocate, "cuMemFree": live.pop, "cuMemcpy": ctypes.memmove}
    for name in [
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuCtxPopCurrent",
        "cuStreamSynchronize",
    ]:
        functions[name] = lambda *arguments: 0
    driver = {name: lambda *arguments, f=f: (0, f(*arguments)) for name, f in functions.items()}
    monkeypatch.setattr(cuda.bindings, "driver", SimpleNamespace(**driver), raising=False)
    monkeypatch.setattr(values_on_cuda, "require_backend", lambda name: None)
    monkeypatch.setattr(values_on_cuda, "_device", values_on_cuda._Device)
    return live


@pytest.fixture(params=["mock", "device"])
def device(request):
    request.getfixturevalue("mock_driver") if request.param == "mock" else gpu_compiler("cuda")
    return request.param


@pytest.fixture(params=["CPUExecutionProvider", "CUDAExecutionProvider"])
def session(request, device, monkeypatch):
    if device == "device" or request.param == "CPUExecutionProvider":
        return ort.InferenceSession(MODEL, providers=[request.param])
    session = ort.InferenceSession(MODEL)  # The `cpu` backend acts as the device, and takes its tensors.
    session._device = 0
    monkeypatch.setattr(dlpack, "CUDA", dlpack.HOST[0])
    return session


def on_cuda(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_a_value(device):
    value, zeros = on_cuda(X), ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32, "cuda", 0)
    assert (value.device_name(), value.shape(), value.data_type()) == ("cuda", [2, 2], "tensor(float)")
    assert value.numpy().tolist() == X.tolist() and not zeros.numpy().any()
    zeros.update_inplace(value)
    value.update_inplace(X.T)
    assert (zeros.numpy().tolist(), value.numpy().tolist()) == (X.tolist(), X.T.tolist())
    assert ort.OrtValue.from_dlpack(value).data_ptr() == value.data_ptr()
    assert ort.OrtValue.from_dlpack(on_cuda(X[:0])).numpy().shape == (0, 2)


def test_a_run(session):
    assert session.run(["negated"], {"x": on_cuda(X)})[0].tolist() == (-X).tolist()
    binding = session.io_binding()
    for x in (X, X[:1], X):
        given, doubled = on_cuda(x), on_cuda(0 * x)
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, given.data_ptr())
        binding.bind_output("negated", "cuda")
        binding.bind_output("doubled", "cuda", 0, np.float32, x.shape, doubled.data_ptr())
        binding.bind_output("where", "cuda")
        with mock.patch.object(CudaTensor, "fill", autospec=True, side_effect=CudaTensor.fill) as fill:
            session.run_with_iobinding(binding)
        assert fill.call_count == (3 if session._device is None else 1)  # Data decides the size of `where`.
        assert [value.device_name() for value in binding.get_outputs()] == ["cuda"] * 3
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), [-x, 2 * x, np.array(x.nonzero())])
        assert doubled.numpy().tolist() == (2 * x).tolist()


def test_an_output_may_be_bound_to_its_input(session):
    value, binding = on_cuda(X), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("doubled", value)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert value.numpy().tolist() == (4 * X).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, ml_dtypes.bfloat16])
def test_an_export_keeps_the_memory_until_it_is_dropped(mock_driver, dtype):
    value = on_cuda(X.astype(dtype))
    address, tensor = value.data_ptr(), dlpack.export(value, stream=1)
    del value
    assert (tensor.device_type, tensor.address, tensor.shape) == (dlpack.CUDA, address, (2, 2))
    assert tensor.dtype == dtype and [*mock_driver] == [address]
    del tensor
    gc.collect()
    assert not mock_driver


def test_without_a_device_the_error_says_why():
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("there is a device")
    with pytest.raises(nnjit.UnsupportedError, match=r"'cuda' is not available: .+"):
        on_cuda(X)
