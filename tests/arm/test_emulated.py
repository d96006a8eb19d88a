"""Whole models and threads on emulated Arm cores. `make test-arm` runs these, and the kernel tests."""

import numpy as np
import pytest

import nnjit
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.matmuls import MatMul
from tests.arm import jobs
from tests.arm.emulator import CORES, FOLDER, emulator_for
from tests.compilers import open_compiler
from tests.guarded import Guarded
from tests.shipped_models import SHIPPED, STORED, answers, assert_same, stored_path

pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="needs QEMU: run `make test-arm`"),
    pytest.mark.parametrize("target", CORES),
]


@pytest.fixture
def run_there(target, cache_dir):
    """Compiles a model here, and runs it there from the cache."""

    def run_there(model, x, runs=1, **options):
        assert nnjit.compile(model, targets=[target], **options).has_code
        entries = set(cache_dir.rglob("*"))
        results = emulator_for(target).call(jobs.run_model, str(cache_dir), model, x, options, runs)
        assert set(cache_dir.rglob("*")) == entries, "the emulator missed the cache"
        return results

    return run_there


def run_here(model, x, backend):
    with nnjit.load(model, backends=[backend]) as network:
        return jobs.first_output(network, x)


def test_each_core_gets_its_target(target):
    assert emulator_for(target).call(jobs.best_target) == target


def test_products_flush_subnormals_and_the_caller_keeps_them(target):
    tiny, w = np.full((1, 20), 1e-30, "f"), constant(np.full((20, 3), 1e-10, "f"))
    with open_compiler(target) as compiler:
        (product,) = Guarded(compiler, lambda x: MatMul.of(x + x, w), tiny).run(tiny)
    assert not product.any()
    assert emulator_for(target).call(jobs.keeps_denormals)


def test_a_float_model_agrees_with_the_reference(run_there, corpus, rng):
    model, x = corpus / "tflite/mlperf_resnet8_f32.tflite", rng.uniform(0, 255, (1, 32, 32, 3)).astype("f")
    (result,) = run_there(model, x, threads=2)
    np.testing.assert_allclose(result, run_here(model, x, "reference"), rtol=1e-3, atol=1e-7)


def test_an_int8_model_gives_the_same_bits_as_here_in_concurrent_runs(run_there, corpus, rng):
    model, x = corpus / "tflite/mlperf_kws_int8.tflite", rng.integers(70, 100, (1, 49, 10, 1), np.int8)
    wanted = run_here(model, x, "cpu")
    assert len(np.unique(wanted)) > 2
    np.testing.assert_allclose(wanted.astype(int), run_here(model, x, "reference"), rtol=0, atol=1)
    np.testing.assert_array_equal(run_there(model, x, runs=12, threads=3), [wanted] * 12)


def test_llvm_compiles_there_too(target, cache_dir, corpus, rng):
    model, x = corpus / "tflite/tflm_micro_speech_int8.tflite", rng.integers(-128, -90, (1, 1960), np.int8)
    (result,) = emulator_for(target).call(jobs.run_model, str(cache_dir), model, x, {})
    np.testing.assert_array_equal(result, run_here(model, x, "cpu"))


@pytest.mark.parametrize("kind", STORED)
def test_every_released_saved_model_runs(target, kind):
    model, runs, is_exact = STORED[kind]()
    found = emulator_for(target).call(jobs.run_saved, stored_path(kind, "aarch64"), runs)
    assert_same(found, answers(model, runs), is_exact)


def test_one_saved_model_serves_both_architectures(target, tmp_path):
    model, runs, _ = SHIPPED["quantized"]()
    path = nnjit.compile(model, tmp_path / "m.nnjit", targets=["baseline", *CORES]).path
    assert_same(emulator_for(target).call(jobs.run_saved, path, runs), answers(path, runs))
