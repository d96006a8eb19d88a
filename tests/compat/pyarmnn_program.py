"""A PyArmNN program that prints what it finds, as JSON: `pyarmnn_program.py MODEL`."""

import json
import sys

import numpy as np
import pyarmnn as ann

TYPES = {getattr(ann, f"DataType_{name}"): name for name in ("Float32", "QAsymmU8", "QAsymmS8", "Signed32")}


def described(info):
    quantization = info.IsQuantized() and [info.GetQuantizationScale(), info.GetQuantizationOffset()]
    sizes = [info.GetNumDimensions(), info.GetNumElements(), info.GetNumBytes()]
    return [list(info.GetShape()), TYPES[info.GetDataType()], quantization, sizes]


def failure(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__
    return None


parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile(sys.argv[1])
runtime = ann.IRuntime(ann.CreationOptions())
backends = [ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
optimized, _ = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
net_id, message = runtime.LoadNetwork(optimized)

graph = parser.GetSubgraphCount() - 1
names = parser.GetSubgraphInputTensorNames(graph), parser.GetSubgraphOutputTensorNames(graph)
(image_id, image) = binding = parser.GetNetworkInputBindingInfo(graph, names[0][0])
results = [parser.GetNetworkOutputBindingInfo(graph, name) for name in names[1]]

pixels = np.arange(image.GetNumElements()) * 37 % 251
pixels = pixels.astype(np.uint8) if image.IsQuantized() else np.float32(pixels / 251)
inputs, outputs = ann.make_input_tensors([binding], [pixels]), ann.make_output_tensors(results)
profiler = runtime.GetProfiler(net_id)
profiler.EnableProfiling(True)
runtime.EnqueueWorkload(net_id, inputs, outputs)

changed = ann.TensorInfo(image)
changed.SetShape(ann.TensorShape((2, 3)))
changed.SetDataType(ann.DataType_QAsymmS8)
changed.SetQuantizationScale(0.5)
changed.SetQuantizationOffset(-3)

facts = {
    "loaded": [net_id, message, names],
    "infos": [*map(described, [image, changed, *(info for _, info in results)])],
    "runtime's": described(runtime.GetInputTensorInfo(net_id, image_id)),
    "match": [image.IsTypeSpaceMatch(other) for other in (image, changed)],
    "tensors": [
        [x.GetNumDimensions(), x.GetNumBytes()] for x in (inputs[0][1], ann.ConstTensor(outputs[0][1]))
    ],
    "backends": [[backend.Get(), backend.IsCpuRef()] for backend in backends],
    "profiled": [profiler.IsProfilingEnabled(), bool(json.loads(profiler.as_json()))],
    "quantised": [ann.quantize(x, 0.5, 10, "int8") for x in (1.25, -1.25, 0.2, 1e9, -1e9)],
    "dequantised": ann.dequantize(3, 0.5, 10, "uint8"),
    "failures": [
        failure(ann.make_input_tensors, [binding], [pixels.astype(np.float64)]),
        failure(ann.make_input_tensors, [binding], [pixels[1:]]),
        failure(ann.make_input_tensors, [binding], [pixels, pixels]),
        failure(parser.GetNetworkInputBindingInfo, graph, "nothing"),
        failure(ann.ITfLiteParser().CreateNetworkFromBinaryFile, "absent.tflite"),
        failure(runtime.EnqueueWorkload, net_id, [], outputs),
        failure(ann.quantize, 1, 1, 0, "uint16"),
        failure(ann.dequantize, 300, 1, 0, "uint8"),
    ],
}
arrays = [array.tolist() for array in ann.workload_tensors_to_ndarray(outputs)]
runtime.UnloadNetwork(net_id)
print(json.dumps({"facts": facts, "outputs": arrays, "runtime": ann.IRuntime.__module__}))
