"""Matmuls."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators.activations import named_activation
from nnjit.compiler.formats.onnx.operators.matmuls import gemm, matmul
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.movement import (
    move_axis,
)


@onnx_op("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {key: [x] for key, x in given.items() if x is not None}
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return named_activation(activation, parameters)(y) if activation else y


@onnx_op("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = move_axis(a, 0, -2) if transBatchA else a, move_axis(b, 0, -2) if transBatchB else b
    a, b = (move_axis(x, -1, -2) if wanted and x.rank > 1 else x for x, wanted in ((a, transA), (b, transB)))
    return matmul(a, b) if alpha == 1 else matmul(a, b) * alpha


@onnx_op("MatMulInteger16", domain=MICROSOFT)
def matmul_of_int16(a: Value, b: Value) -> Value:
    dtype = np.uint32 if a.dtype == b.dtype == np.uint16 else np.int32
    return matmul(cast(a, dtype), cast(b, dtype))
