"""Weights of a few bits, with a scale for each block."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Dim, Value, ceil_div, constant, is_float, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import (
    narrow,
    reshape,
    transpose,
    unsqueeze,
)
from nnjit.compiler.ops.products import matmul
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.errors import require

_UINT4 = 21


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
