import gc
import io
import os
import pickle
import shutil
import sys
import threading
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    PATIENCE,
    WEIGHTS,
    Allocator,
    Device,
    X,
    affine,
    affine_of,
    is_refusing,
    layers,
    layers_of,
    mock_backend,
    model,
    wait_until,
)
from tests.tflite_writer import Writer


def test_the_content_decides_the_format(tmp_path, tflite_classifier):
    (tmp_path / "a.tflite").write_bytes(affine())
    shutil.copy(tflite_classifier, tmp_path / "b.onnx")
    assert_array_equal(nnjit.load(tmp_path / "a.tflite").run(X)["y"], affine_of(X))
    assert nnjit.load(str(tmp_path / "b.onnx"), ["reference"]).inputs[0].shape == (None, 32, 32, 3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"precision": "int4"},
        {"backends": []},
        {"hints": ["cpu"]},
        {"custom_ops": {"A": 1}},
        {"shapes": {"z": (1, 4)}},
        {"shapes": {"x": (-1, 4)}},
        {"signature": "main"},
    ],
    ids=str,
)
def test_bad_options(arguments):
    with pytest.raises(nnjit.InputError):
        nnjit.load(affine(), **arguments)


BAD_CALLS = {
    "plugin_path": lambda rt, net: nnjit.Runtime(plugin_path=5),
    "allocators": lambda rt, net: nnjit.Runtime(allocators=5),
    "a path": lambda rt, net: rt.load("a\0b"),
    "network": lambda rt, net: rt.unload([]),
    "subscriber": lambda rt, net: rt.timeline.subscribe(5),
    "outputs": lambda rt, net: net.run(X, outputs=5),
    "priority": lambda rt, net: net.submit(X, np.ones(2)),
    "timeout": lambda rt, net: net.execution().wait("1"),
    "shape": lambda rt, net: nnjit.empty((-1,)),
    "type": lambda rt, net: nnjit.empty(2, "pixel"),
}


@pytest.mark.parametrize("argument", BAD_CALLS)
def test_a_bad_argument_is_named(rt, argument):
    with pytest.raises(nnjit.InputError, match=argument):
        BAD_CALLS[argument](rt, rt.load(affine(), ["reference"]))


def test_what_is_no_model(tmp_path):
    with pytest.raises(FileNotFoundError):
        nnjit.load(tmp_path / "absent.onnx")
    with pytest.raises(nnjit.InputError, match="got int"):
        nnjit.load(3)


def test_threads_and_precision_reach_the_backend(make_runtime):
    seen = []

    def compile(self, partition):
        seen.append((partition.threads, partition.precision))
        return self.plain_compile(partition)

    rt = make_runtime(mock_backend("mock", compile=compile))
    assert rt.load(affine(), ["mock"], 3, "float16").run(X)["y"].dtype == np.float32
    rt.load(affine(), ["mock"])
    assert seen[0] == (3, "float16") and 1 <= seen[1][0] <= os.cpu_count() and seen[1][1] is None


def test_fixed_shapes_compile_all_at_load(rt, monkeypatch):
    net = rt.load(affine("n, m"), shapes={"x": (2, 3)})
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")
    assert (net.inputs[0].shape, net.outputs[0].shape) == ((2, 3), (2, 3))
    assert_array_equal(net.run(np.ones((2, 3)))["y"], np.full((2, 3), 3))
    with pytest.raises(nnjit.InputError, match=r"must be float32\[2, 3\]"):
        net.run(X)


def test_fixed_shapes_that_do_not_fit(rt):
    with pytest.raises(nnjit.InputError, match="cannot take the shapes"):
        rt.load(layers(), shapes={"x": (2, 3)})


def test_a_model_that_is_wrong_at_every_size_fails_at_load(rt):
    wrong = model("g (float[n, 3] x) => (float[n, 4] y) { [product] y = MatMul(x, w) }", w=WEIGHTS)
    with pytest.raises(nnjit.ModelError, match="product"):
        rt.load(wrong)


def test_ids_count_up_and_are_never_reused(rt):
    first, second = rt.load(affine()), rt.load(affine())
    rt.unload(second.id)
    third = rt.load(affine())
    assert (first.id, second.id, third.id) == (0, 1, 2) and rt.networks == {0: first, 2: third}
    with pytest.raises(TypeError):
        rt.networks[5] = first


def test_a_failed_load_leaves_nothing(make_runtime):
    device = Device("device")
    rt = make_runtime(mock_backend("mock", memories=[device], after_load=lambda self, network: 1 / 0))
    with pytest.raises(nnjit.BackendError):
        rt.load(layers(), ["mock"])
    assert (dict(rt.networks), rt.counters["loads"], device.live) == ({}, 0, 0) and device.uploads


def test_backends_are_described(rt):
    assert list(rt.backends)[:2] == ["cpu", "reference"]
    assert all(info.device and info.version == nnjit.__version__ for info in rt.backends.values())
    assert rt.backends["cpu"].origin == "built-in"
    assert {*rt.backends, *rt.unavailable} == {"cpu", "reference", "cuda", "opencl"}
    assert all(rt.unavailable.values()) and not rt.backends.keys() & rt.unavailable.keys()


def test_a_network_describes_its_model(rt):
    proto = onnx.load_from_string(affine("batch, 4"))
    onnx.helper.set_model_props(proto, {"licence": "MIT"})
    net = rt.load(proto.SerializeToString())
    (x,), (y,) = net.inputs, net.outputs
    assert (x.name, x.shape, x.dtype, x.quantization, x.dim_names[0]) == (
        "x",
        (None, 4),
        np.float32,
        None,
        "batch",
    )
    assert (y.name, y.shape) == ("y", (None, 4)) and "MIT" in repr(dict(net.metadata))
    assert [(node.name, node.op) for node in net.graph.nodes] == [
        ("scale", "Mul"),
        ("clip", "Relu"),
        ("shift", "Add"),
    ]
    with pytest.raises(AttributeError):
        net.graph.nodes[0].op = "Div"


def test_tflite_tensors_have_an_index_and_a_quantization(rt):
    writer = Writer()
    writer.tensor("unused")
    writer.output(writer.op("DEQUANTIZE", writer.input("x", (2,), "int8", (0.5, 3)), shape=(2,)))
    (info,) = rt.load(writer.to_bytes()).inputs
    assert (info.index, info.quantization) == (1, nnjit.Quantization(0.5, 3, None))


@pytest.mark.parametrize("megabytes", ["0", "100"], ids=["uncached", "cached"])
def test_a_network_needs_neither_the_file_nor_the_bytes(rt, tmp_path, monkeypatch, megabytes):
    monkeypatch.setenv("NNJIT_CACHE_MB", megabytes)
    data, path = bytearray(layers()), tmp_path / "model" / "layers.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load_from_string(layers()), path, save_as_external_data=True, location="w", size_threshold=0
    )
    nets = [rt.load(data), rt.load(path), rt.load(path)]
    data[:] = bytes(len(data))
    shutil.rmtree(path.parent)
    for net in nets:
        assert_array_equal(net.run(X, outputs=["hidden"])["hidden"], X @ WEIGHTS)


ONES = np.ones((1, 1100), np.float32)


def large(weight):
    """A model of over 4 MB, whose file is mapped."""
    text = "g (float[1, 1100] x) => (float[1, 1000] y) { h = MatMul(x, w) y = Neg(h) }"
    return model(text, w=np.full((1100, 1000), weight, np.float32))


@pytest.fixture
def large_file(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr("nnjit.runtime.source.unsettled_ns", lambda _: 0)
    (path := tmp_path / "large.onnx").write_bytes(large(1))
    os.utime(path, (0, 0))  # So that the next write shows, however soon it comes.
    return path


def replace(path):
    path.with_suffix(".new").write_bytes(large(2))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("change", [os.unlink, os.utime, replace], ids=["deleted", "touched", "replaced"])
def test_a_large_file_may_be_deleted_or_replaced(rt, large_file, change):
    net = rt.load(large_file)
    change(large_file)
    assert_array_equal(net.run(ONES, outputs=["h"])["h"], 1100)


@pytest.mark.skipif(sys.platform == "win32", reason="there the file is copied, not mapped")
@pytest.mark.parametrize("is_cut", [False, True], ids=["other weights", "cut short"])
def test_a_large_file_that_is_overwritten_stops_only_what_must_read_it(rt, large_file, is_cut):
    net = rt.load(large_file)
    (weights,) = [tensor.content for tensor in net.tensors() if tensor.content is not None]
    large_file.write_bytes(b"short" if is_cut else large(2))
    for read in (lambda: net.run(ONES, outputs=["h"]), net.tensors, lambda: pickle.dumps(net)):
        with pytest.raises(nnjit.StateError, match=r"large\.onnx has been overwritten"):
            read()
    assert_array_equal(net.run(ONES)["y"], -1100)
    assert (weights == 1).all()


def closed_stream():
    with io.StringIO() as stream:
        return stream


@pytest.mark.parametrize(
    "stream", [None, closed_stream(), SimpleNamespace(write=len)], ids=["absent", "closed", "a logger"]
)
def test_a_load_needs_no_standard_error(rt, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        net = rt.load(affine())
    assert_array_equal(net.run(X)["y"], affine_of(X))


def test_closing(rt, make_runtime):
    with rt.load(affine()) as net:
        result, execution = net.run(X), net.execution()
    net.close()
    rt.unload(net)
    assert rt.counters["unloads"] == 1 and not rt.networks
    assert_array_equal(result["y"], affine_of(X))
    uses = [
        lambda: net.run(X),
        lambda: net.submit(X),
        net.execution,
        execution.run,
        net.release_memory,
        lambda: net.import_buffer(X),
        lambda: rt.unload(net.id),
        lambda: rt.unload(99),
        lambda: make_runtime().unload(net),
    ]
    for use in uses:
        with pytest.raises(nnjit.StateError):
            use()


def test_unloading_waits_for_running_and_queued_runs(make_runtime, hold, threads):
    net = hold.load(make_runtime(workers=1))
    runs = [threads.submit(net.run, X), net.submit(X), net.submit(X)]
    hold.wait_for(2)
    closing = threads.submit(net.close)
    wait_until(lambda: is_refusing(net))
    with pytest.raises(nnjit.StateError):
        net.run(X)
    assert not closing.done()
    hold.released.set()
    closing.result(PATIENCE)
    assert all(future.done() for future in runs[1:])
    for future in runs:
        assert_array_equal(future.result(PATIENCE)["y"], X + 1)


@pytest.mark.parametrize("closed", ["network", "runtime"])
def test_closing_from_a_callback_is_refused(rt, closed):
    net = rt.load(affine(), ["reference"])
    net.set_debug_callback(lambda *_: (net if closed == "network" else rt).close())
    with pytest.raises(nnjit.StateError, match="callback"):
        net.run(X)
    assert isinstance(net.submit(X).exception(PATIENCE), nnjit.StateError)
    net.set_debug_callback(None)
    assert_array_equal(net.run(X)["y"], affine_of(X))


def test_a_worker_cannot_wait_for_another_networks_queue(make_runtime, hold):
    rt = make_runtime(workers=1)
    net, other, refusal = hold.load(rt), rt.load(affine(), ["reference"]), Future()

    def close_other(_):
        with pytest.raises(nnjit.StateError):
            other.close()
        refusal.set_result(True)

    net.submit(X).add_done_callback(close_other)
    queued = other.submit(X)
    hold.released.set()
    assert refusal.result(PATIENCE) and queued.result(PATIENCE)


def test_unloading_frees_code_and_weights(rt):
    net = rt.load(layers())
    net.run(X)
    code = weakref.ref(net._runner.variants.linked[0].code)
    blob = weakref.ref(net._runner.variants.linked[0].image.blobs[0])
    net.close()
    assert code() is None and blob() is None


def test_a_dropped_network_of_the_default_runtime_is_freed():
    net = nnjit.load(layers())
    net.run(X)
    variant = weakref.ref(net._runner.variants.linked[0])
    del net
    assert variant() is None


def test_closing_a_runtime(make_runtime):
    closed = []
    rt = make_runtime(mock_backend("mock", close=lambda self: closed.append(self)))
    net, before = rt.load(affine()), set(threading.enumerate())
    result = net.submit(X).result(PATIENCE)
    rt.close()
    rt.close()
    assert len(closed) == 1 and not rt.networks and set(threading.enumerate()) <= before
    assert_array_equal(result["y"], affine_of(X))
    for use in (lambda: rt.load(affine()), lambda: net.run(X)):
        with pytest.raises(nnjit.StateError):
            use()


def test_a_forgotten_runtime_stops_its_workers():
    before = set(threading.enumerate())
    nnjit.Runtime().load(affine()).submit(X).result(PATIENCE)
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


def test_two_runtimes_share_nothing(make_runtime):
    allocator = Allocator()
    first, second = make_runtime(mock_backend("mock"), allocators={"host": allocator}), make_runtime()
    net = second.load(layers())
    first.load(layers()).run(X)
    first.close()
    assert_array_equal(net.run(X)["y"], layers_of(X))
    assert net.id == 0 and len(allocator.given) == 1 and "mock" not in second.backends
    assert (first.counters["inferences"], second.counters["unloads"]) == (1, 0)


def test_the_family_of_errors():
    for error in (
        nnjit.ModelError,
        nnjit.UnsupportedError,
        nnjit.InputError,
        nnjit.StateError,
        nnjit.BackendError,
    ):
        assert issubclass(error, nnjit.Error)
    assert issubclass(nnjit.OutputSizeError, nnjit.InputError) and issubclass(nnjit.InputError, ValueError)
    assert issubclass(nnjit.Warning, Warning)
