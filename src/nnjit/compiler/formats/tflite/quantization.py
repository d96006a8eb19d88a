"""Between a tensor's stored integers and the real numbers that they stand for."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.model import Quantization
from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import DType, Value, constant, integer_range, is_float, is_integer, normalize_axis
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.errors import require


def parameters(quantization: Quantization, dtype: DType, rank: int) -> tuple[Value, Value]:
    """The scale and the zero point, shaped to broadcast."""
    scale, zero_point = np.asarray(quantization.scale, np.float32), np.asarray(quantization.zero_point)
    low, high = integer_range(dtype)
    require(low <= zero_point.min() <= zero_point.max() <= high, f"a zero point is outside {dtype.name}")
    if quantization.axis is not None:
        axis = normalize_axis(quantization.axis, rank)
        scale = scale.reshape([-1 if i == axis else 1 for i in range(rank)])
        is_uniform = zero_point.min() == zero_point.max()
        zero_point = np.asarray(zero_point.flat[0]) if is_uniform else zero_point.reshape(scale.shape)
    return constant(scale), constant(zero_point.astype(dtype))


def dequantize(x: Value, quantization: Quantization | None) -> Value:
    if quantization is None or not is_integer(x.dtype):
        return x
    return Dequantize.of(x, *parameters(quantization, x.dtype, x.rank))


def stored_as(tensor: Tensor, x: Value) -> Value:
    """An operator's result in the type of the tensor that receives it."""
    if is_float(x.dtype) and is_float(tensor.dtype):
        return cast(x, tensor.dtype)
    if is_float(x.dtype) and tensor.quantization and is_integer(tensor.dtype):
        require(np.all(tensor.quantization.scale), f"tensor {tensor.name!r} has a scale of 0")
        return Quantize.of(cast(x, np.float32), *parameters(tensor.quantization, tensor.dtype, x.rank))
    require(x.dtype == tensor.dtype, f"gives {x.dtype.name}, but {tensor.name!r} is {tensor.type_name}")
    return x


def requantize(x: Value, source: Tensor, target: Tensor) -> Value:
    """The content of `source` as `target` would store it."""
    if (source.dtype, source.quantization) == (target.dtype, target.quantization):
        return x
    return stored_as(target, dequantize(x, source.quantization))
