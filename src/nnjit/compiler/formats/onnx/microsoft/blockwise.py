"""Weights of a few bits, with a scale for each block."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import integers, plus
from nnjit.compiler.formats.onnx.operators.quantization import dequantize
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, ceil_div, constant, equal, is_float, normalize_axis
from nnjit.compiler.ops.bits import unpack, words
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks, is_usual_block, real_weights
from nnjit.compiler.ops.elementwise import cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import flip, full, narrow, pad, reshape, split, transpose, unsqueeze
from nnjit.compiler.ops.selection import top_k
from nnjit.errors import require

_FP4 = np.outer([1, -1], [0, 1, 128, 192, 64, 96, 32, 48]).ravel() / 192
_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
"""The sixteen levels of bitsandbytes' 4-bit floats, and of its quantiles of a normal distribution."""


@onnx_op("MatMulNBits", domain=MICROSOFT)
def matmul_narrow_weights(
    a: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    owners: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`owners` names the block whose scale each row of the weights takes. Empty weights count as zeros."""
    require(block_size > 0 and N > 0, f"cannot split {K} by {N} weights into blocks of {block_size}")
    if not packed.size:
        return plus(full((*a.shape[:-1], N), 0, a.dtype), bias)
    blocks = ceil_div(K, block_size)
    packed, scales = reshape(packed, (N, blocks, -1)), reshape(scales, (N, blocks, 1))
    if zero_points and not is_float(zero_points.dtype):
        zero_points = unpack(reshape(zero_points, (N, -1)), bits, blocks)
    zero_points = zero_points and reshape(zero_points, scales.shape)
    is_whole = not owners and packed.shape[2] * 8 == block_size * bits and a.shape[-1:] == (K,)
    if is_whole and a.dtype == scales.dtype and _is_regular(packed, block_size, scales, zero_points):
        factors = (reshape(x, (N, blocks)) for x in (scales, zero_points) if x)
        return plus(BlockMatMul.of(a, packed, *factors, bits=bits, may_round=accuracy_level == 4), bias)
    codes = unpack(packed, bits, block_size)
    if owners:
        # Sorting the rows by block makes the blocks whole again, so that the weights can stay narrow.
        owners, order = top_k(narrow(owners, 0, 0, K), K, largest=False)
        a, codes = gather(a, order, -1), gather(reshape(codes, (N, -1, 1)), order, 1)
        scales, zero_points = gather(scales, owners, 1), zero_points and gather(zero_points, owners, 1)
    rows = narrow(reshape(real_weights(codes, bits, scales, zero_points), (N, -1)), 1, 0, K)
    return plus(matmul(a, transpose(rows, (1, 0))), bias)


@onnx_op("MatMulBnb4", domain=MICROSOFT)
def matmul_by_levels(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Each code picks one of sixteen levels. Blocks run on from row to row, and high bits come first."""
    require(
        block_size > 0 and N > 0 and K > 0, f"cannot split {K} by {N} weights into blocks of {block_size}"
    )
    blocks = ceil_div(N * K, block_size)
    codes = reshape(flip(unpack(reshape(packed, (-1, 1)), 4), 1), [-1])
    codes = pad(narrow(codes, 0, 0, N * K), [(0, blocks * block_size - N * K)])
    levels = gather(
        constant(_NF4 if quant_type else _FP4, scales.dtype), reshape(codes, (blocks, block_size)), 0
    )
    weights = levels * narrow(reshape(scales, (-1, 1)), 0, 0, blocks)
    weights = reshape(narrow(reshape(weights, [-1]), 0, 0, N * K), (N, K))
    return matmul(a, transpose(weights, (1, 0)) if transB else weights)


@onnx_op("MatMulFpQ4", domain=MICROSOFT)
def matmul_by_blobs(a: Value, blobs: Value, shape: Value, *, blk_quant_type: int = 1) -> Value:
    """Each block of 32 weights holds its float32 scale, perhaps a zero point, and then its codes."""
    sizes = integers(shape)
    require(len(sizes) == 2 and min(sizes) > 0, f"weights cannot have the shape {list(sizes)}")
    (depth, columns), lengths = sizes, [4, int(blk_quant_type != 0), 16]
    scales, zeros, codes = split(reshape(blobs, (columns, ceil_div(depth, 32), sum(lengths))), -1, lengths)
    weights = real_weights(
        unpack(codes, 4, run=16), 4, words(scales, np.float32), zeros if zeros.size else None
    )
    return matmul(a, transpose(narrow(reshape(weights, (columns, -1)), 1, 0, depth), (1, 0)))


@onnx_op("GatherBlockQuantized", domain=MICROSOFT, typed_by=2)
def gather_narrow_rows(
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    axis, blocked = normalize_axis(gather_axis, table.rank), normalize_axis(quantize_axis, table.rank)
    require(scales.rank == table.rank, f"blocks of {table.type} cannot have the scales {scales.type}")
    count, block_size = table.shape[axis], block_size or int(table.shape[blocked])
    indices = cast(indices, np.int64)
    indices = where(indices < 0, indices + count, indices)
    is_inside = (indices >= 0) & (indices < count)
    indices = where(is_inside, indices, 0)
    is_inside = unsqueeze(is_inside, *range(axis + 1 - table.rank, 0))
    if (axis, blocked, table.rank) == (0, 1, 2) and _is_regular(table, block_size, scales, zero_points):
        blocks, nbytes = scales.shape[1], block_size * bits // 8
        if table.shape == (scales.shape[0], blocks * nbytes):
            points = [unpack(zero_points, bits, blocks)] if zero_points else []
            y = GatherBlocks.of(indices, reshape(table, (count, blocks, nbytes)), scales, *points, bits=bits)
            return where(is_inside, y, 0)
    owners = (
        indices / block_size
        if axis == blocked
        else indices
        if equal(scales.shape[axis], count)
        else indices * 0
    )
    rows, factors = gather(table, indices, axis), gather(scales, owners, axis)
    zeros = zero_points and gather(zero_points, owners, axis)
    if table.dtype == np.uint8:
        require(
            axis < blocked == table.rank - 1,
            "bytes must be quantised along their last axis, and gathered along another",
        )
        rows = unpack(rows, bits)
        zeros = unpack(zeros, bits, factors.shape[-1]) if zeros else constant(2 ** (bits - 1), np.uint8)
    if axis == blocked:
        y = dequantize(rows, factors, zeros, axis=-1, block_size=min(rows.rank, 1))
    else:
        y = dequantize(
            rows,
            factors,
            zeros,
            axis=blocked if blocked < axis else blocked - table.rank,
            block_size=block_size,
        )
    return where(is_inside, y, 0)


def _is_regular(packed: Value, block_size: int, scales: Value, zero_points: Value | None) -> bool:
    """Whether these are constant blocks of the kind that quantisers write, which have operators."""
    is_constant = all(x.is_constant for x in (packed, scales, zero_points) if x)
    has_types = packed.dtype == np.uint8 and scales.dtype == np.float32
    has_types = has_types and (not zero_points or zero_points.dtype in (np.uint8, np.float32))
    return is_constant and has_types and packed.size > 0 and is_usual_block(block_size)
