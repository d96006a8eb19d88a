"""Quantising and dequantising: for each tensor, each index of an axis, or each block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.casts import convert
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Dim, Value, ceil_div, constant, equal, is_float, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast, clip, where, widened
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, narrow, reshape, transpose, unsqueeze
from nnjit.compiler.ops.products import matmul
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

_UINT4 = 21


@onnx_op("QuantizeLinear", typed_by=None)
@onnx_op("QuantizeLinear", domain=MICROSOFT, typed_by=None)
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
@onnx_op("DequantizeLinear", domain=MICROSOFT)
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


@onnx_op("MatMulNBits", domain=MICROSOFT)
def matmul_narrow_weights(
    a: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    block_order: None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    require(block_size > 0 and N > 0, f"cannot split {K} by {N} weights into blocks of {block_size}")
    blocks = ceil_div(K, block_size)
    codes = _unpacked(reshape(packed, (N, blocks, -1)), bits, block_size)
    scales = reshape(scales, (N, blocks, 1))
    if zero_points and is_float(zero_points.dtype):
        weights = (cast(codes, scales.dtype) - reshape(zero_points, scales.shape)) * scales
    elif zero_points:
        zeros = _unpacked(reshape(zero_points, (N, -1)), bits, blocks)
        weights = Dequantize.of(codes, scales, unsqueeze(zeros, -1))
    else:
        weights = Dequantize.of(codes, scales, constant(2 ** (bits - 1), codes.dtype))
    rows = narrow(reshape(weights, (N, blocks * block_size)), 1, 0, K)
    return plus(matmul(a, transpose(rows, (1, 0))), bias)


@onnx_op("GatherBlockQuantized", domain=MICROSOFT)
def gather_narrow_rows(
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: int = 1,
) -> Value:
    axis = normalize_axis(quantize_axis, table.rank)
    require(axis > 0, "cannot gather along the quantised axis")
    rows, factors = gather(table, indices, 0), gather(scales, indices, 0)
    zeros = zero_points and gather(zero_points, indices, 0)
    if table.dtype == np.uint8:
        rows = _unpacked(rows, bits, rows.shape[-1] * (8 // bits))
        zeros = _unpacked(zeros, bits, factors.shape[-1]) if zeros else constant(2 ** (bits - 1), rows.dtype)
    return dequantize(rows, factors, zeros, axis=axis - table.rank, block_size=block_size)


def _unpacked(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` fields of the bytes on the last axis, lowest bits first. Weights stay narrow."""
    require(packed.dtype == np.uint8, f"packed weights must be uint8, got {packed}")
    if bits == 8:
        return narrow(packed, -1, 0, count)
    fields = apply("shr", unsqueeze(packed, -1), np.arange(0, 8, bits)) & (2**bits - 1)
    codes = narrow(reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits))), -1, 0, count)
    return cast(codes, element_type(_UINT4)) if codes.is_constant else codes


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
