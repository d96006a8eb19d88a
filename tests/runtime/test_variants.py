import os
import time
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import nnjit
from nnjit.host import ARCHITECTURE, SYSTEM
from nnjit.runtime.cache import source_stamps
from tests.runtime.support import (
    HELD,
    NONZERO,
    WEIGHTS,
    X,
    affine,
    affine_of,
    layers,
    layers_of,
    model,
    run_script,
)

pytestmark = pytest.mark.usefixtures("cache_dir")


def entries(cache_dir):
    return sorted((cache_dir / "entries").iterdir())


def forbid_building(monkeypatch):
    monkeypatch.delattr("nnjit.compiler.formats.detect.open_model")
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")


def test_a_warm_load_parses_and_builds_nothing(rt, monkeypatch):
    cold = rt.load(layers(), hints={"Relu": "reference"})
    expected = cold.run(X, outputs=["hidden"])
    forbid_building(monkeypatch)
    warm = rt.load(layers(), hints={"Relu": "reference"})
    assert (cold.cached, warm.cached) == (False, True)
    for facts in ("inputs", "outputs", "graph", "metadata", "placement", "edges"):
        assert getattr(warm, facts) == getattr(cold, facts)
    assert_array_equal(warm.run(np.repeat(X, 5, 0))["y"], layers_of(np.repeat(X, 5, 0)))
    assert_array_equal(warm.run(X, outputs=["hidden"])["hidden"], expected["hidden"])


def test_plans_with_sizes_from_data_are_cached_too(rt, monkeypatch):
    inputs = [np.float32([1, 0, 2]), np.float32([0, 0])]
    expected = [rt.load(NONZERO).run(x)["doubled"] for x in inputs]
    forbid_building(monkeypatch)
    warm = rt.load(NONZERO)
    assert warm.cached and all(
        np.array_equal(warm.run(x)["doubled"], y) for x, y in zip(inputs, expected, strict=True)
    )


def test_a_warm_start_imports_no_heavy_package(rt, onnx_classifier):
    rt.load(onnx_classifier)
    script = """
        net = nnjit.load(sys.argv[1])
        net.run(np.ones((2, 3, 32, 32), np.float32))
        heavy = {"onnx", "ml_dtypes", "llvmlite", "nnjit.compiler", "google", "asyncio"}
        print(net.cached, sorted(heavy & sys.modules.keys()))
    """
    assert run_script(script, onnx_classifier) == "True []"


@pytest.mark.parametrize(
    "change",
    [
        {"precision": "float16"},
        {"backends": ["cpu"]},
        {"hints": {"Relu": "reference"}},
        {"shapes": {"x": (2, 4)}},
    ],
    ids=str,
)
def test_options_are_part_of_the_key(rt, change):
    assert [rt.load(layers(), **options).cached for options in ({}, change, change)] == [False, False, True]


def test_the_target_and_the_source_are_part_of_the_key(make_runtime, monkeypatch):
    make_runtime().load(affine())
    monkeypatch.setenv("NNJIT_TARGET", "baseline")
    assert [make_runtime().load(affine()).cached for _ in range(2)] == [False, True]
    monkeypatch.setattr("nnjit.runtime.source._own_digest", lambda _: "another version")
    assert not make_runtime().load(affine()).cached


def test_systems_that_share_a_cache_keep_their_code_apart(rt, monkeypatch):
    if ARCHITECTURE != "x86_64":
        pytest.skip("all systems share one convention here")
    nnjit.compile(affine(), systems=["linux" if SYSTEM == "windows" else "windows"])
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")
    with pytest.raises(nnjit.BackendError, match="compile_graph"):
        rt.load(affine())


def test_a_package_without_source_files_uses_the_cache(rt, tmp_path, monkeypatch):
    """As in a frozen program."""
    monkeypatch.setattr("nnjit.runtime.cache.__file__", str(tmp_path / "app.zip/nnjit/runtime/cache.py"))
    monkeypatch.setattr("nnjit.runtime.source.source_stamps", source_stamps.__wrapped__)
    assert [rt.load(affine()).cached for _ in range(2)] == [False, True]
    monkeypatch.setattr("nnjit.runtime.source.VERSION", "another version")
    assert not rt.load(affine()).cached


@pytest.mark.parametrize("is_external", [False, True], ids=["one file", "external data"])
def test_a_file_that_changes_in_place_is_a_miss(rt, tmp_path, monkeypatch, is_external):
    path = tmp_path / "model.onnx"
    onnx.save(
        onnx.load_from_string(layers()),
        path,
        save_as_external_data=is_external,
        location="w",
        size_threshold=0,
    )
    changed = tmp_path / "w" if is_external else path
    time.sleep(0.03)
    rt.load(path)
    with monkeypatch.context() as patch:
        patch.delattr("nnjit.runtime.source.digest_of")
        assert rt.load(path).cached, "a known file is not hashed again"
    status = changed.stat()
    changed.write_bytes(changed.read_bytes().replace(WEIGHTS.tobytes(), (2 * WEIGHTS).tobytes()))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(rt.load(path).run(X)["y"], 4 * layers_of(X))


def test_custom_operators_are_never_cached(rt):
    for factor in (2, 3):
        assert_array_equal(
            rt.load(HELD, custom_ops={"Hold": lambda x, _, k=factor: [k * x[0]]}).run(X)["y"], factor * X
        )


@pytest.mark.parametrize("megabytes", ["0", "100"], ids=["uncached", "cached"])
def test_variants_share_their_weights(rt, monkeypatch, megabytes):
    monkeypatch.setenv("NNJIT_CACHE_MB", megabytes)
    w = np.random.default_rng(0).random((512, 512), np.float32)
    net = rt.load(model("g (float[1, 512] x) => (float[1, 512] y) { h = MatMul(x, w) y = Sin(h) }", w=w))
    net.run(w[:1], outputs=["h", "y"])
    assert (
        len(net._runner.variants.linked) == 2 and w.nbytes <= net.memory["host"].weight_bytes < 1.5 * w.nbytes
    )


def test_a_large_model_leaves_no_copy_on_the_heap(rt):
    w = np.random.default_rng(0).random((1200, 1200), np.float32)
    data = model("g (float[1, 1200] x) => (float[1, 1200] y) { y = MatMul(x, w) }", w=w)
    rt.load(layers())
    tracemalloc.start()
    try:
        net = rt.load(bytearray(data))
        assert tracemalloc.get_traced_memory()[0] < w.nbytes // 2
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(net.run(w[:1])["y"], w[:1] @ w, 1e-4)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b[: len(b) // 2]], ids=["flipped", "cut"]
)
def test_damage_to_any_entry_is_a_miss(rt, cache_dir, tmp_path, monkeypatch, damage):
    monkeypatch.setattr("nnjit.runtime.source.unsettled_ns", lambda _: 0)
    (path := tmp_path / "model.onnx").write_bytes(affine())
    rt.load(path)
    for entry in entries(cache_dir):
        entry.write_bytes(damage(entry.read_bytes()))
        net = rt.load(path)
        assert_array_equal(net.run(X)["y"], affine_of(X))
        assert net.execution().set_input_shape(0, (2, 2)) is None, "the model itself can still be read"
        assert rt.load(path).cached


def test_a_cache_that_cannot_be_written(rt, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    for _ in range(2):
        net = rt.load(affine())
        assert not net.cached and np.array_equal(net.run(X)["y"], affine_of(X))


def test_racing_loads(make_runtime, threads):
    nets = list(threads.map(lambda rt: rt.load(affine()), [make_runtime() for _ in range(4)]))
    assert (
        all(np.array_equal(net.run(X)["y"], affine_of(X)) for net in nets)
        and make_runtime().load(affine()).cached
    )


def test_the_cache_can_be_filled_ahead_of_time(rt, onnx_classifier):
    assert nnjit.compile(onnx_classifier, threads=1).has_code
    assert all(rt.load(onnx_classifier, threads=threads).cached for threads in (1, 2, 7)), (
        "for any thread count"
    )


def test_one_target_needs_no_list():
    assert [*nnjit.compile(affine(), targets="baseline").seconds] == ["baseline"]


def test_a_fault_inside_the_compiler_is_an_nnjit_error(make_runtime, cache_dir, monkeypatch):
    monkeypatch.setattr("nnjit.compiler.optimize.optimize", lambda graph, **_: int("one"))
    with pytest.raises(nnjit.BackendError, match="compiling the model failed: ValueError"):
        make_runtime().load(affine("3, 4"))
