"""Whole models on each GPU backend, with no fallback, against the reference backend."""

import numpy as np
import pytest

import nnjit
from tests.compiler.optimize.random_models import RandomModel
from tests.compiler.optimize.test_random_models import assert_same, imported
from tests.compilers import GPU_BACKENDS, gpu_compiler

pytestmark = pytest.mark.slow


@pytest.fixture(params=GPU_BACKENDS)
def backend(request):
    gpu_compiler(request.param)
    return request.param


def error_on(backend, path, inputs):
    """The largest difference, relative to the largest result."""
    with nnjit.load(path, backends=[backend]) as net, nnjit.load(path, backends=["reference"]) as reference:
        pairs = zip(net.run(inputs).values(), reference.run(inputs).values(), strict=True)
        return max(
            np.abs(result.astype("d") - wanted).max() / np.abs(wanted.astype("d")).max()
            for result, wanted in pairs
        )


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "scale", "tolerance"),
    [
        ("onnx/yolox_nano.onnx", (1, 3, 416, 416), "float32", 255, 1e-4),
        ("tflite/deeplabv3_257_f32.tflite", (1, 257, 257, 3), "float32", 1, 1e-4),
        ("tflite/mlperf_vww_int8.tflite", (1, 96, 96, 3), "int8", 127, 0.02),
    ],
)
def test_corpus(backend, corpus, rng, name, shape, dtype, scale, tolerance):
    assert error_on(backend, corpus / name, (rng.random(shape) * scale).astype(dtype)) <= tolerance


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "minilm", "vit_tiny_patch16_224"])
def test_exported(backend, tmp_path, name):
    pytest.importorskip("transformers" if name == "minilm" else "timm")
    from benchmarks.gpu import make_inputs, save

    save(name, path := tmp_path / "model.onnx")
    assert error_on(backend, path, [x.numpy() for x in make_inputs(name, 2).values()]) <= 1e-4


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 30, 10))
def test_random_models(backend, first_seed, is_open, is_quantized):
    for seed in range(first_seed, first_seed + 10):
        model = RandomModel(seed, is_open=is_open, is_quantized=is_quantized)
        with nnjit.load(model.serialize(), backends=[backend]) as net:
            for x in model.feeds():
                traced = imported(model, x)
                assert_same(
                    model, net.run(x).values(), traced.graph.evaluate([x], traced.assumptions.examples)
                )
