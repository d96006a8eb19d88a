"""PyArmNN is built from source with Arm NN, so this program runs against the drop-in alone."""

import json

import numpy as np
import pytest

import nnjit.compat.pyarmnn as ann
from tests.sample_models import assert_classified


def load(network, backends=("CpuAcc", "CpuRef")):
    runtime = ann.IRuntime(ann.CreationOptions())
    ids = list(map(ann.BackendId, backends))
    optimized, messages = ann.Optimize(network, ids, runtime.GetDeviceSpec(), ann.OptimizerOptions())
    assert messages == ()
    assert runtime.LoadNetwork(optimized) == (0, "")
    return runtime


@pytest.fixture
def program(onnx_classifier):
    parser = ann.IOnnxParser()
    runtime = load(parser.CreateNetworkFromBinaryFile(str(onnx_classifier)))
    return runtime, parser.GetNetworkInputBindingInfo("image"), parser.GetNetworkOutputBindingInfo("scores")


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef"])
def test_a_usual_program(tflite_classifier, rng, backend):
    parser = ann.ITfLiteParser(ann.TfLiteParserOptions())
    runtime = load(parser.CreateNetworkFromBinaryFile(str(tflite_classifier)), [backend])
    graph = parser.GetSubgraphCount() - 1
    image = parser.GetNetworkInputBindingInfo(graph, *parser.GetSubgraphInputTensorNames(graph))
    scores = parser.GetNetworkOutputBindingInfo(graph, *parser.GetSubgraphOutputTensorNames(graph))
    outputs = ann.make_output_tensors([scores])
    (view,) = ann.workload_tensors_to_ndarray(outputs)
    for images in rng.random((2, 1, 32, 32, 3), np.float32):
        runtime.EnqueueWorkload(0, ann.make_input_tensors([image], [images.ravel()]), outputs)
        assert_classified(view, images.transpose(0, 3, 1, 2))
    assert outputs[0][1].get_memory_area().shape == (10,)


def test_descriptions(program):
    runtime, (image_id, image), (scores_id, scores) = program
    assert (runtime.GetInputTensorInfo(0, image_id), runtime.GetOutputTensorInfo(0, scores_id)) == (
        image,
        scores,
    )
    assert list(image.GetShape()) == [1, 3, 32, 32] and image.GetShape()[1] == 3
    assert (image.GetNumDimensions(), image.GetNumElements(), image.GetNumBytes()) == (4, 3072, 12288)
    assert (image.GetDataType(), image.IsQuantized()) == (ann.DataType_Float32, False)
    assert (image.GetQuantizationScale(), image.GetQuantizationOffset()) == (1, 0)
    image.SetConstant()
    assert image.IsConstant() and not scores.IsConstant()
    assert "CpuAcc" in str(runtime.GetDeviceSpec()) and str(ann.BackendId("GpuAcc")) == "GpuAcc"
    assert ann.GetVersion() == ann.ARMNN_VERSION == ann.__version__


def test_a_quantised_detector(corpus):
    parser = ann.ITfLiteParser()
    parser.CreateNetworkFromBinaryFile(str(corpus / "tflite/ssd_mobilenet_v1_coco_uint8.tflite"))
    _, image = parser.GetNetworkInputBindingInfo(0, *parser.GetSubgraphInputTensorNames(0))
    assert (image.GetDataType(), image.IsQuantized()) == (ann.DataType_QAsymmU8, True)
    assert (image.GetQuantizationScale(), image.GetQuantizationOffset()) == (1 / 128, 128)
    outputs = [
        parser.GetNetworkOutputBindingInfo(0, name)[1] for name in parser.GetSubgraphOutputTensorNames(0)
    ]
    assert [tuple(info.GetShape()) for info in outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]


def test_errors(program, onnx_classifier, tmp_path):
    runtime, image, scores = program
    images, parser = np.zeros(3072, np.float32), ann.IOnnxParser()
    network, inputs = (
        parser.CreateNetworkFromBinaryFile(onnx_classifier),
        ann.make_input_tensors([image], [images]),
    )
    for error, wrong in [
        (TypeError, lambda: ann.make_input_tensors([image], [images.astype(np.float64)])),
        (ValueError, lambda: ann.make_input_tensors([image], [images[1:]])),
        (ValueError, lambda: ann.make_input_tensors([image], [images, images])),
        (RuntimeError, lambda: parser.GetNetworkInputBindingInfo("scores")),
        (RuntimeError, lambda: parser.CreateNetworkFromBinaryFile(str(tmp_path / "absent"))),
        (RuntimeError, lambda: ann.Optimize(network, [ann.BackendId("Npu")], runtime.GetDeviceSpec())),
        (RuntimeError, lambda: runtime.EnqueueWorkload(0, [], ann.make_output_tensors([scores]))),
        (RuntimeError, lambda: runtime.EnqueueWorkload(0, inputs, [(0, ann.Tensor(image[1]))])),
        (RuntimeError, lambda: runtime.EnqueueWorkload(1, inputs, [])),
    ]:
        with pytest.raises(error):
            wrong()
    _, messages = ann.Optimize(
        network, [ann.BackendId("Npu"), ann.BackendId("CpuRef")], runtime.GetDeviceSpec()
    )
    assert messages == ("the backend Npu is not available",)
    runtime.UnloadNetwork(0)
    with pytest.raises(RuntimeError):
        runtime.UnloadNetwork(0)


def test_profiling(program):
    runtime, (id, info), scores = program
    profiler = runtime.GetProfiler(0)
    assert not profiler.IsProfilingEnabled()
    profiler.EnableProfiling(True)
    for _ in range(2):
        inputs = [(id, ann.ConstTensor(info, np.zeros(3072, np.float32)))]
        runtime.EnqueueWorkload(0, inputs, ann.make_output_tensors([scores]))
    runs, steps = ann.get_profiling_data(profiler)
    assert runs["time_unit"] == "us" and len(runs["execution_time"]) == 2
    assert {(step["backend"], len(step["execution_time"])) for step in steps.values()} == {("CpuAcc", 2)}
    assert json.loads(profiler.as_json())["inference_data"] == runs and "2 runs" in profiler.event_log()


def test_quantising_numbers():
    assert [ann.quantize(x, 0.5, 10, "int8") for x in (1.25, -1.25, 1e9, -np.inf)] == [13, 7, 127, -128]
    assert ann.dequantize(np.uint8(3), 0.5, 10, "uint8") == -3.5
    for wrong in (lambda: ann.quantize(1, 1, 0, "uint16"), lambda: ann.dequantize(300, 1, 0, "uint8")):
        with pytest.raises(ValueError):
            wrong()
