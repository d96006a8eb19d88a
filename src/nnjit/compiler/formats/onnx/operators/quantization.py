"""Quantising and dequantising: for each tensor, each index of an axis, or each block."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnjit.compiler.formats.onnx.operators.casts import convert
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Value, constant, equal, is_float, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast, clip, where, widened
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, reshape, unsqueeze
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require


@onnx_op("QuantizeLinear", typed_by=None)
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    def build(x: Value, scale: Value, zero: Value) -> Value:
        if not is_float(zero.dtype):
            return Quantize.of(x, scale, zero)
        steps, offset = x / scale, cast(zero, x.dtype)
        shifted = where(apply("eq", offset, 0), steps, steps + offset)  # Adding 0 would turn -0.0 into 0.
        return convert(shifted, zero.dtype, saturate)

    dtype = element_type(precision) if precision else scale.dtype
    dtype = dtype if is_float(dtype) and dtype.itemsize > 1 else np.dtype(np.float32)
    zero = zero_point or constant(0, element_type(output_dtype) if output_dtype else np.uint8)
    return _with_parameters(build, cast(x, dtype), cast(scale, dtype), zero, axis, block_size)


@onnx_op("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    def build(x: Value, scale: Value, zero: Value) -> Value:
        if not is_float(x.dtype):
            return Dequantize.of(x, scale, zero)
        return cast((widened(x) - widened(zero)) * cast(scale, np.float32), scale.dtype)

    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    factors = scale if scale.dtype == dtype else cast(scale, np.float32)
    return cast(
        _with_parameters(build, x, factors, zero_point or constant(0, x.dtype), axis, block_size), dtype
    )


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low = clip(reduce("minimum", x, range(x.rank), keep=False), None, 0)
    high = clip(reduce("maximum", x, range(x.rank), keep=False), 0, None)
    scale = where(apply("eq", high, low), 1, (high - low) / 255)
    zero_point = Quantize.of(-low, scale, constant(0, np.uint8))
    return Quantize.of(x, scale, zero_point), scale, zero_point


def _with_parameters(
    build: Callable[[Value, Value, Value], Value], x: Value, scale: Value, zero: Value, axis: int, block: int
) -> Value:
    """Call `build` with shapes in which the scale and the zero point broadcast against `x`."""
    if block <= 0:
        return build(x, per_axis(scale, axis, x.rank), per_axis(zero, axis, x.rank))
    axis = normalize_axis(axis, x.rank)
    size = x.shape[axis]
    require(scale.rank == x.rank, f"blocks of {x.type} cannot have the scale {scale.type}")
    if equal(size, scale.shape[axis] * block):
        blocks = reshape(x, (*x.shape[:axis], scale.shape[axis], block, *x.shape[axis + 1 :]))
        scale, zero = (unsqueeze(y, axis + 1) if y.rank == x.rank else reshape(y, ()) for y in (scale, zero))
        return reshape(build(blocks, scale, zero), x.shape)
    owners = Iota.of(length=size) / block
    scale, zero = (gather(y, owners, axis) if y.rank == x.rank else reshape(y, ()) for y in (scale, zero))
    return build(x, scale, zero)


def per_axis(parameter: Value, axis: int, rank: int) -> Value:
    """A single number as a scalar, and a vector with the tensor's rank. Others broadcast as they are."""
    if equal(parameter.size, 1):
        return reshape(parameter, ())
    if parameter.rank > 1:
        return parameter
    return reshape(parameter, [parameter.size if i == normalize_axis(axis, rank) else 1 for i in range(rank)])
