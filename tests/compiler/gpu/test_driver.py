"""The `cuda` backend's graphs and errors, on a mock driver."""

import shutil

import numpy as np
import pytest

import nnjit
from nnjit.compiler.gpu import layers, tiling
from nnjit.devices.cuda import graphs
from tests.compiler.gpu.mock_driver import MockDriver, Refusal
from tests.runtime.support import model

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

LOOKUP = model("""
    lookup (float16[9, 16] table, int64[n] i, float16[8, 16] w) => (float16[n, 8] y) {
        [pick] x = Gather(table, i)
        t = Transpose(w)
        y = MatMul(x, t)
    }""")
OUTER = model("""
    outer (float[n, 1] x) => (float[n, n] y) {
        t = Transpose(x)
        y = Mul(x, t)
    }""")


@pytest.fixture
def driver(monkeypatch, cache_dir):
    return MockDriver(monkeypatch, memory=8 << 20)


@pytest.fixture
def runtime(driver):
    with nnjit.Runtime() as runtime:
        yield runtime


def assert_works(net):
    np.testing.assert_array_equal(net.run(np.full((2, 1), 3, "f"))["y"], np.full((2, 2), 9))


def test_a_shape_gets_a_graph_when_it_returns(driver, runtime, monkeypatch, rng):
    persistent = tiling.Tiling(np.dtype("f2"), 64, 32, 4, 1, 1, 64, 3, 1, True, 2)
    monkeypatch.setattr(layers, "tilings_by_rows", lambda device, problem: [(1, persistent)])
    net, (table, w) = (
        runtime.load(LOOKUP, backends=["cuda"], precision="float16"),
        (rng.integers(-4, 5, (n, 16)).astype("e") for n in (9, 8)),
    )

    def graphs_after(*counts):
        for count in counts:
            i = rng.integers(0, 9, count)
            np.testing.assert_array_equal(net.run({"table": table, "i": i, "w": w})["y"], table[i] @ w.T)
        return driver.calls["cuGraphInstantiate"]

    assert graphs_after(70) == 0 and driver.calls["cuLaunchKernelEx"]
    assert graphs_after(3, 70, 3) == 1, "a few calls are quicker to update"
    monkeypatch.setattr(graphs, "_FEW_CALLS", 0)
    assert graphs_after(5, 6, 7) == 1
    assert graphs_after(5) == 2
    before = driver.calls.copy()
    assert graphs_after(3, 5) == 2
    assert not {"cuGraphExecKernelNodeSetParams", "cuLaunchKernelEx"} & (driver.calls - before).keys()
    monkeypatch.setattr(graphs, "_MOST_REPLAYS", 2)
    assert graphs_after(7, 6, 5) == 2, "without room, the oldest graph is updated"
    assert graphs_after(900, 5) == 2, "the arena has moved"
    assert driver.calls["cuTensorMapEncodeTiled"]
    with pytest.raises(nnjit.InputError, match="pick"):
        net.run({"table": table, "i": np.array([9]), "w": w})


def test_a_full_device_fails_only_that_run(runtime):
    net, other = (runtime.load(OUTER, backends=["cuda"]) for _ in range(2))
    with pytest.raises(nnjit.BackendError, match=r"out of memory, with \d of 8 MB free.*smaller batch"):
        net.run(np.ones((1500, 1), "f"))
    assert_works(net)
    assert_works(other)


def test_a_lost_device_leaves_the_other_backends(driver, runtime):
    net, other = (runtime.load(OUTER, backends=[name]) for name in ("cuda", "cpu"))
    assert_works(net)
    driver.fault = "ECC_UNCORRECTABLE"
    for _ in range(2):
        with pytest.raises(nnjit.BackendError, match=r"device 0 is lost.*ECC_UNCORRECTABLE.*new process"):
            assert_works(net)
    net.close()
    assert_works(other)


def test_an_old_card_is_named(driver, runtime):
    driver.capability = 75
    with pytest.raises(nnjit.BackendError, match=r"a mock GPU has compute capability 7\.5.*'opencl'"):
        runtime.load(OUTER, backends=["cuda"])
    with pytest.warns(nnjit.Warning, match="compute capability"):
        assert_works(runtime.load(OUTER, backends=["cuda", "cpu"]))


def test_the_copy_engine_gets_a_convolution_s_windows(driver, runtime, monkeypatch, rng):
    persistent = tiling.Tiling(np.dtype("f2"), 64, 32, 4, 1, 1, 64, 3, 1, True, 2)
    monkeypatch.setattr(layers, "choose_tiling", lambda device, problem: persistent)
    w, x = (rng.integers(-2, 3, shape).astype("f") for shape in [(8, 64, 2, 3), (1, 64, 5, 9)])
    text = "g (float[1, 64, 5, 9] x) => (y) { y = Conv <strides = [1, 2], pads = [1, 2, 0, 1]> (x, w) }"
    net, reference = (runtime.load(model(text, w=w), [x], precision="float16") for x in ("cuda", "reference"))
    for _ in range(2):
        np.testing.assert_array_equal(net.run(x)["y"], reference.run(x)["y"])
    assert driver.calls["cuTensorMapEncodeIm2col"] == 2


def test_a_refused_launch_names_the_driver_s_function(driver, runtime, monkeypatch):
    def refuse(self, config, function, arguments, extra):
        raise Refusal("INVALID_VALUE")

    net = runtime.load(OUTER, backends=["cuda"])
    with monkeypatch.context() as patch:
        patch.setattr(MockDriver, "cuLaunchKernelEx", refuse)
        with pytest.raises(nnjit.BackendError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
            assert_works(net)
    assert_works(net)
