"""One program for Debian's PyArmNN and for the drop-in, and then what that release of PyArmNN lacks."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnjit.compat.pyarmnn as ann
from tests.sample_models import assert_classified
from tests.tflite_writer import RELU, SAME, Writer, options

DEBIAN_PYTHON = "/usr/bin/python3"


@pytest.fixture(scope="module")
def side_by_side():
    """A function that runs the program both ways, compares what it found, and returns both ways' outputs."""
    command = [DEBIAN_PYTHON, "-c", "import pyarmnn"]
    if not Path(DEBIAN_PYTHON).exists() or subprocess.run(command, capture_output=True).returncode:
        assert "pyarmnn" not in os.environ.get("NNJIT_REQUIRE", "").split(",")
        pytest.skip("Debian's python3-pyarmnn is not installed")

    def run(model):
        program = Path(__file__).with_name("pyarmnn_program.py"), model
        theirs, ours = (
            json.loads(subprocess.check_output([*python, *program]).splitlines()[-1])
            for python in ([DEBIAN_PYTHON], [sys.executable, "-m", "nnjit.compat"])
        )
        assert theirs["runtime"].startswith("pyarmnn") and ours["runtime"].startswith("nnjit")
        assert ours["facts"] == theirs["facts"] and all(ours["facts"]["failures"])
        assert np.ptp(theirs["outputs"]) > 0
        return ours["outputs"], theirs["outputs"]

    return run


@pytest.mark.parametrize("is_quantised", [False, True])
def test_one_program_on_both(side_by_side, is_quantised, rng, tmp_path):
    writer, weights, bias = Writer(), rng.integers(0, 256, (4, 3, 3, 3)), rng.integers(-99, 99, 4)
    if is_quantised:
        kind = {"dtype": "uint8", "quantization": (1 / 64, 3)}
        weights = writer.constant(np.uint8(weights), (1 / 512, 120))
        bias = writer.constant(np.int32(bias), (1 / 64 / 512, 0))
    else:
        kind, weights, bias = {}, np.float32(weights / 256 - 0.5), np.float32(bias / 99)
    window = options("Conv2D", padding=SAME, strideW=1, strideH=1, fusedActivationFunction=RELU)
    image = writer.input("image", (1, 7, 9, 3), **kind)
    writer.output(writer.op("CONV_2D", image, weights, bias, options=window, shape=(1, 7, 9, 4), **kind))
    (tmp_path / "model.tflite").write_bytes(writer.to_bytes())
    np.testing.assert_allclose(*side_by_side(tmp_path / "model.tflite"), atol=1 if is_quantised else 1e-5)


@pytest.mark.slow
def test_one_program_on_both_with_a_trained_model(side_by_side, corpus):
    np.testing.assert_allclose(*side_by_side(corpus / "tflite/mlperf_resnet8_f32.tflite"), atol=1e-5)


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


def test_threads_execute_in_their_own_working_memory_or_take_turns(program, rng):
    runtime, image, scores = program

    def work(handle, images):
        inputs, outputs = ann.make_input_tensors([image], [images]), ann.make_output_tensors([scores])
        runtime.Execute(handle, inputs, outputs)
        return ann.workload_tensors_to_ndarray(outputs)[0]

    handles = [runtime.CreateWorkingMemHandle(0) for _ in range(2)]
    images = rng.random((40, 3, 32, 32), np.float32)
    with ThreadPoolExecutor(4) as pool:
        assert_classified(np.concatenate([*pool.map(work, handles * 20, images)]), images)
    runtime.UnloadNetwork(handles[0].GetNetworkId())
    with pytest.raises(RuntimeError, match="no network"):
        work(handles[0], images[0])


def test_imported_tensors(program, rng):
    runtime, image, scores = program
    handle, images = runtime.CreateWorkingMemHandle(0), np.zeros((1, 3, 32, 32), np.float32)
    inputs, outputs = ann.make_input_tensors([image], [images]), ann.make_output_tensors([scores])
    input_ids = runtime.ImportInputs(0, inputs, ann.MemorySource_Malloc)
    output_ids = runtime.ImportOutputs(0, outputs)
    for run, where in [(runtime.Execute, handle), (runtime.EnqueueWorkload, 0)]:
        images[...] = rng.random(images.shape)
        run(where, [], [], input_ids, output_ids)
        assert_classified(*ann.workload_tensors_to_ndarray(outputs), images)
    with pytest.raises(RuntimeError, match="twice"):
        runtime.Execute(handle, inputs, outputs, input_ids)
    with pytest.raises(RuntimeError, match="'scores' must be"):
        runtime.ImportOutputs(0, inputs)
    runtime.ClearImportedInputs(0, input_ids)
    runtime.ClearImportedOutputs(0, output_ids)
    for wrong in (
        lambda: runtime.Execute(handle, [], outputs, input_ids),
        lambda: runtime.Execute(handle, inputs, [], [], output_ids),
        lambda: runtime.ClearImportedInputs(0, input_ids),
    ):
        with pytest.raises(RuntimeError, match="is imported with the id 0"):
            wrong()


def test_the_debug_callback(program):
    (runtime, image, scores), seen = program, []
    inputs = ann.make_input_tensors([image], [np.ones(3072, np.float32)])
    runtime.RegisterDebugCallback(0, lambda *arguments: seen.append(arguments))
    runtime.EnqueueWorkload(0, inputs, outputs := ann.make_output_tensors([scores]))
    assert len(seen) > 1 and all(layer.name and layer.op and slot == 0 for layer, slot, _ in seen)
    np.testing.assert_equal([seen[-1][2]], ann.workload_tensors_to_ndarray(outputs))


def test_backend_options(onnx_classifier):
    cpu, runtime = ann.BackendOptions(ann.BackendId("CpuAcc")), ann.IRuntime(ann.CreationOptions())
    cpu.AddOption(ann.BackendOption("NumberOfThreads", 1))
    copy = ann.BackendOptions(cpu)
    cpu.AddOption(ann.BackendOption("FastMathEnabled", True))
    assert (len(copy), cpu.GetOptionCount(), cpu[1].GetName()) == (1, 2, "FastMathEnabled")
    settings = ann.OptimizerOptions(False, False, False, ann.ShapeInferenceMethod_ValidateOnly, True, [cpu])
    network = ann.IOnnxParser().CreateNetworkFromBinaryFile(onnx_classifier)
    optimized, messages = ann.Optimize(network, [copy.GetBackendId()], runtime.GetDeviceSpec(), settings)
    assert messages == ("the option FastMathEnabled of CpuAcc is ignored",)
    net_id, _ = runtime.LoadNetwork(optimized)
    assert runtime._runtime.networks[net_id].threads == 1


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
