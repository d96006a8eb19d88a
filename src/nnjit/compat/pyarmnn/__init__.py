"""`import nnjit.compat.pyarmnn as ann` in place of `import pyarmnn as ann`."""

import nnjit
from nnjit.compat.pyarmnn.options import (
    BackendId,
    BackendOption,
    BackendOptions,
    CreationOptions,
    INetworkProperties,
    MemorySource_Malloc,
    MemorySource_Undefined,
    OptimizerOptions,
    ShapeInferenceMethod_InferAndValidate,
    ShapeInferenceMethod_ValidateOnly,
)
from nnjit.compat.pyarmnn.parsers import IOnnxParser, ITfLiteParser, TfLiteParserOptions
from nnjit.compat.pyarmnn.profiling import IProfiler, ProfilerData, get_profiling_data
from nnjit.compat.pyarmnn.quantization import dequantize, quantize
from nnjit.compat.pyarmnn.runtime import IDeviceSpec, IOptimizedNetwork, IRuntime, Optimize
from nnjit.compat.pyarmnn.tensors import (
    ConstTensor,
    Tensor,
    TensorInfo,
    TensorShape,
    make_input_tensors,
    make_output_tensors,
    workload_tensors_to_ndarray,
)

__all__ = [
    "ARMNN_VERSION", "BackendId", "BackendOption", "BackendOptions", "ConstTensor", "CreationOptions",
    "DataType_Boolean", "DataType_Float16", "DataType_Float32", "DataType_QAsymmS8", "DataType_QAsymmU8",
    "DataType_QSymmS8", "DataType_QSymmS16", "DataType_Signed32", "GetVersion", "IDeviceSpec",
    "INetworkProperties", "IOnnxParser", "IOptimizedNetwork", "IProfiler", "IRuntime", "ITfLiteParser",
    "MemorySource_Malloc", "MemorySource_Undefined", "Optimize", "OptimizerOptions", "ProfilerData",
    "ShapeInferenceMethod_InferAndValidate", "ShapeInferenceMethod_ValidateOnly", "Tensor", "TensorInfo",
    "TensorShape", "TfLiteParserOptions", "dequantize", "get_profiling_data", "make_input_tensors",
    "make_output_tensors", "quantize", "workload_tensors_to_ndarray",
]  # fmt: skip

ARMNN_VERSION = __version__ = nnjit.__version__

DataType_Float16, DataType_Float32, DataType_QAsymmU8, DataType_Signed32 = range(4)
DataType_Boolean, DataType_QSymmS16, DataType_QSymmS8, DataType_QAsymmS8 = range(4, 8)


def GetVersion() -> str:
    return ARMNN_VERSION
