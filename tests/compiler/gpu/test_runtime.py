"""The GPU backends behind the public API."""

import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnjit
from nnjit.compiler.gpu import compiler
from nnjit.devices.opencl import backend as opencl
from nnjit.generation import Generator
from tests.compilers import gpu_compiler
from tests.generation.decoders import WORDS, logits_after, write_folder
from tests.runtime.support import OFFERED, Device, Opaque, layers, layers_of, mock_backend, model, run_script

GATHER = model("pick (float[5, 4] x, int64[2] i) => (float[2, 4] y) { [pick] y = Gather(x, i) }")


@pytest.fixture(params=["cuda", "opencl", "opencl apart"])
def backend(request, monkeypatch):
    """The last is a device with memory of its own, whichever kind this machine has."""

    class Apart(opencl.Context):
        def __init__(self, number):
            super().__init__(number)
            self.shares_host_memory = False

    if request.param == "opencl apart":
        monkeypatch.setattr(opencl, "Context", Apart)
    name = request.param.split()[0]
    gpu_compiler(name)
    return name


@pytest.fixture
def runtime():
    with nnjit.Runtime() as runtime:
        yield runtime


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, (count, 4)).astype("f")


def test_one_plan_serves_any_size_and_is_cached(runtime, backend, cache_dir):
    for is_cached in (False, True):
        with runtime.load(layers(), backends=[backend]) as net:
            assert net.cached == is_cached
            # The last size goes round the ring of pinned memory.
            for count in (1, 0, 700, 3, *[300_000] * (backend == "cuda")):
                np.testing.assert_array_equal(net.run(rows(count))["y"], layers_of(rows(count)))


def test_runs_overlap(runtime, backend):
    net = runtime.load(layers(), backends=[backend])
    inputs = [rows(50 + seed % 3, seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(net.run, inputs), strict=True):
            np.testing.assert_array_equal(result["y"], layers_of(x))


def test_a_node_may_run_on_the_cpu_between_two_partitions(runtime, backend):
    net = runtime.load(layers(), backends=[backend, "cpu"], hints={"relu": "cpu"})
    np.testing.assert_array_equal(net.run(rows(9))["y"], layers_of(rows(9)))
    assert [entry.backend for entry in net.placement] == [backend, "cpu", backend]
    is_shared = gpu_compiler(backend).memories[0].name == "host"
    assert [edge.strategy for edge in net.edges] == ["direct" if is_shared else "copy"] * 2


def test_opencl_buffers_over_host_memory_never_overlap(runtime, monkeypatch):
    """OpenCL leaves that undefined. Here operands lie in the arena, and two inputs share their bytes."""
    if gpu_compiler("opencl").memories[0].name != "host":
        pytest.skip("the device has memory of its own")
    import pyopencl

    live = weakref.WeakSet()

    class Buffer(pyopencl.Buffer):
        def __init__(self, context, flags, size=0, hostbuf=None):
            super().__init__(context, flags, size, hostbuf)
            if flags & pyopencl.mem_flags.USE_HOST_PTR:
                self.content = np.frombuffer(hostbuf, np.uint8)
                assert not any(np.shares_memory(self.content, other.content) for other in live)
                live.add(self)

    monkeypatch.setattr(pyopencl, "Buffer", Buffer)
    text = """g (float[4, 4] a, float[4, 4] b) => (float[4, 4] y) {
        c = MatMul(a, b) d = MatMul(c, b) e = Relu(d) f = MatMul(e, a) g = MatMul(f, e) y = Relu(g)
    }"""
    net, x = runtime.load(model(text), backends=["opencl", "cpu"], hints={"Relu": "cpu"}), rows(6)
    for a, b in [(x[:4], x[2:]), (x[1:5], x[1:5])]:
        e = np.maximum(a @ b @ b, 0)
        np.testing.assert_array_equal(net.run([a, b])["y"], np.maximum(e @ a @ e, 0))


def test_a_plugin_can_import_a_tensor_with_no_copy(backend, tmp_path):
    (memory,) = gpu_compiler(backend).memories
    if memory.name == "host":
        pytest.skip("the device has no memory of its own")

    class Reader(Device):
        def import_tensor(self, handle, mechanism, shape, dtype):
            array = np.empty(shape, dtype)
            if mechanism == "CUDA pointer":
                memory.download(memory.import_tensor(handle, mechanism, shape, dtype), array)
            else:
                import pyopencl

                buffer, offset = handle
                pyopencl.enqueue_copy(pyopencl.CommandQueue(buffer.context), array, buffer, src_offset=offset)
            return Opaque(array)

    OFFERED["reader"] = mock_backend("reader", ["max"], [Reader("reader", imports=memory.exports)])
    (tmp_path / "reader.py").write_text(
        "from tests.runtime.support import OFFERED\nbackend = OFFERED['reader']"
    )
    with nnjit.Runtime(plugin_path=[tmp_path]) as runtime:
        net = runtime.load(layers(), backends=["reader", backend])
        np.testing.assert_array_equal(net.run(rows(9))["y"], layers_of(rows(9)))
        assert [edge.strategy for edge in net.edges] == ["export", "copy"]


@pytest.mark.parametrize(
    ("layout", "cache_dtype"),
    [
        ("genai", None),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("optimum", None), ("genai", "float16")]),
    ],
)
def test_a_generator_keeps_its_cache_on_the_device(backend, tmp_path, monkeypatch, rng, layout, cache_dtype):
    monkeypatch.setattr("nnjit.runtime.carrying._LEAST_DEVICE_CAPACITY", 64)
    monkeypatch.setattr("nnjit.runtime.runtime._default", {})  # It would keep an earlier test's backend.
    with Generator(write_folder(tmp_path, layout), backends=[backend], cache_dtype=cache_dtype) as generator:
        # The third step outgrows the cache.
        for kept, count in [(0, 5), (5, 1), (6, 70), (76, 2), (3, 1), (0, 1)]:
            generator.rewind(kept)
            logits = generator.step(rng.integers(0, len(WORDS), count))
            wanted = logits_after(list(generator.tokens))
            np.testing.assert_allclose(logits, wanted, rtol=0, atol=5e-3 if cache_dtype else 1e-4)
        (variant,) = generator._network._runner.variants.linked
    assert all(plan["is_shared"] for plan in variant.carried)
    (memory,) = gpu_compiler(backend).memories
    assert {variant.inputs[plan["input"]].memory for plan in variant.carried} == {memory.name}


def test_the_profiler_has_device_times(runtime, backend):
    net = runtime.load(layers(), backends=[backend])
    with net.profiler as profiler:
        net.run(rows(9))
    steps = [event for event in profiler.events if event.kind == "step"]
    assert [(step.backend, "second" in step.nodes) for step in steps] == [(backend, False), (backend, True)]
    assert steps[0].start < steps[0].start + steps[0].duration <= steps[1].start


def test_a_timeout_or_a_bad_index_fails_only_that_run(runtime, backend):
    net = runtime.load(GATHER, backends=[backend])
    with pytest.raises(TimeoutError):
        net.run([rows(5), [0, 1]], timeout=1e-9)
    with pytest.raises(nnjit.InputError, match="out of range"):
        net.run([rows(5), [0, 5]])
    np.testing.assert_array_equal(net.run([rows(5), [4, -5]], timeout=60)["y"], rows(5)[[4, 0]])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_narrows_only_the_inside(runtime, backend, precision):
    x = rows(9) / 3
    result = runtime.load(layers(), backends=[backend], precision=precision).run(x)["y"]
    error = np.abs(result - layers_of(x)).max() / np.abs(result).max()
    assert result.dtype == np.float32
    assert 1e-6 < error < {"float16": 2.0**-10, "bfloat16": 2.0**-7}[precision]


def test_names_from_a_model_never_enter_the_source(runtime, backend, cache_dir, monkeypatch):
    units, join = [], compiler.translation_unit
    monkeypatch.setattr(compiler, "translation_unit", lambda *given: units.append(join(*given)) or units[-1])
    text = """g (float[SIZE____, 4] INPUT___, int64[2] i) => (float[2, 4] OUTPUT__) {
        [NODE____] INNER___ = Softmax<axis=0>(INPUT___)  OUTPUT__ = Gather(INNER___, i)
    }"""
    content = re.sub(rb"([A-Z]{4})[A-Z_]{3}_", rb'\1\n#"}', model(text))
    net = runtime.load(content, backends=[backend])
    assert net.inputs[0].name == 'INPU\n#"}' and net.run([rows(3), [0, 2]])['OUTP\n#"}'].shape == (2, 4)
    assert units and not any('#"}' in unit for unit in units)


def test_a_failed_compile_is_an_error_that_the_process_survives(runtime, backend, cache_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "translation_unit", lambda *arguments: "no C")
        with pytest.raises(nnjit.BackendError, match="compil"):
            runtime.load(layers(7), backends=[backend]).run(rows(7))
    net = runtime.load(layers(), backends=[backend])
    np.testing.assert_array_equal(net.run(rows(7))["y"], layers_of(rows(7)))


def test_a_full_device_is_an_error(backend):
    (memory,) = gpu_compiler(backend).memories
    if memory.name == "host":
        pytest.skip("the device has no memory of its own")
    with pytest.raises(nnjit.BackendError, match="smaller batch"):
        memory.allocate(1 << 45, 64)
    memory.free(memory.allocate(1 << 10, 64))


def test_a_device_that_is_not_there(runtime, backend):
    with pytest.raises(nnjit.BackendError, match="device 99"):
        runtime.load(layers(), backends=[f"{backend}:99"])


def test_a_missing_package_is_named():
    script = """
        import sys
        sys.modules["cuda"] = sys.modules["pyopencl"] = None
        import nnjit
        reasons = nnjit.Runtime().unavailable
        assert all(f'pip install ".[{name}]"' in reasons[name] for name in ("cuda", "opencl")), reasons
    """
    run_script(script)
