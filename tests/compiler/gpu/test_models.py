"""Whole models on each GPU backend, with no fallback, against the reference backend."""

import numpy as np
import pytest

import nnjit
from tests.compilers import GPU_BACKENDS, gpu_compiler
from tests.random_graphs.growing import grow
from tests.random_graphs.judging import find_fault
from tests.random_graphs.onnx import Onnx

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


@pytest.mark.parametrize("name", ["resnet50-1", "mobilenetv2-1", "minilm-1x128", "vit_tiny_patch16_224-2"])
def test_exported(backend, tmp_path, name):
    pytest.importorskip("transformers" if "minilm" in name else "timm")
    from benchmarks.gpu import exported
    from benchmarks.gpu_models import case_named

    model, inputs = case_named(name).build()
    assert error_on(backend, exported(model, inputs, tmp_path), [x.numpy() for x in inputs.values()]) <= 1e-4


@pytest.mark.parametrize("seed", range(120))
def test_random_graphs(backend, seed):
    """These are judged by ONNX Runtime, and some have nodes that only the reference backend runs."""
    assert find_fault(grow(Onnx(), seed), [backend, "reference"]) is None
