"""Matmuls."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Value, broadcast_shapes, is_float, same_shape
from nnjit.compiler.ops import einsum, matmuls
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.linalg import Determinant
from nnjit.compiler.ops.movement import move_axis, unsqueeze
from nnjit.errors import require


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return cast(matmuls.matmul(a, b), a.dtype)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(b.rank == 2, f"its second operand must be a matrix, got {b.type}")
    y = _scaled(matmul(_transposed(a, transA), _transposed(b, transB)), alpha)
    if c and beta:
        fits = same_shape(broadcast_shapes(y.shape, c.shape), y.shape)
        require(fits, f"cannot add {c.type} to a product of {y.type}")
        addend = _scaled(c, beta)
        y = y + addend if y.dtype == addend.dtype else cast(y, np.float64) + cast(addend, np.float64)
    return cast(y, a.dtype)


@onnx_op("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum.einsum(equation, operands)


@onnx_op("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    require(
        (x.rank, weights.rank, groups.rank) == (2, 3, 2),
        f"cannot multiply {x.type} by groups of {weights.type}",
    )
    y = matmuls.GatherMatMul.of(unsqueeze(x, 1), move_axis(weights, 1, 2) if transB else weights, groups)
    return y + gather(bias, groups, 0) if bias else y


@onnx_op("Det")
def determinant(x: Value) -> Value:
    return Determinant.of(x)


def _transposed(x: Value, wanted: int) -> Value:
    return move_axis(x, -1, -2) if wanted and x.rank > 1 else x


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return (x if is_float(x.dtype) else cast(x, np.float64)) * factor
