"""Matrix products, and what they share with convolutions: weights and biases of other types."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.model import Quantization
from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.quantization import dequantize
from nnjit.compiler.formats.tflite.registry import builtin, custom
from nnjit.compiler.graph import Value, constant, equal, is_float, is_integer
from nnjit.compiler.ops.einsum import einsum
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.movement import move_axis, reshape, transpose
from nnjit.compiler.ops.products import MatMul
from nnjit.errors import require

_SHUFFLED_16X1_FLOAT32 = 127


def weights_for(x: Value, w: Value, node: Call, slot: int = 1) -> Value:
    """The weights in the type of the activations."""
    tensor = node.tensor(slot)
    meets_floats = not any(t.is_quantized and not t.is_constant for t in filter(None, node.inputs))
    quantization = tensor.quantization
    is_symmetric = quantization is not None and not np.any(quantization.zero_point)
    if meets_floats and is_symmetric and tensor.is_constant and tensor.dtype == np.uint8:
        # The first dynamic-range converter had no int8 type, and labelled its signed weights uint8.
        w = dequantize(constant(tensor.content.view(np.int8)), quantization)
    return cast(w, x.dtype) if is_float(w.dtype) and is_float(x.dtype) else w


def add_bias(y: Value, bias: Value | None, node: Call, operands: tuple[int, int] = (0, 1)) -> Value:
    """An integer bias counts in steps of the product of the operands' scales, whatever it declares."""
    if bias is None or bias.size == 0:
        return y
    require(equal(bias.size, y.shape[-1]), f"needs a bias for each of {y.shape[-1]} channels, got {bias}")
    bias = reshape(bias, [-1])
    a, b = (node.tensor(slot).quantization for slot in operands)
    if a and b and is_integer(bias.dtype):
        scale = np.float32(a.scale) * np.asarray(b.scale, np.float32)
        bias = dequantize(bias, Quantization(scale, 0, 0 if scale.ndim else None))
    return y + (cast(bias, y.dtype) if is_float(bias.dtype) else bias)


@builtin("FULLY_CONNECTED", weights_format=(0, _SHUFFLED_16X1_FLOAT32))
def fully_connected(
    x: Value, w: Value, bias: Value | None = None, *, weights_format: int, keep_num_dims: bool, node: Call
) -> Value:
    require(w.rank == 2, f"needs a matrix of weights, got {w}")
    rows, depth = w.shape
    w = weights_for(x, w, node)
    if weights_format == _SHUFFLED_16X1_FLOAT32:
        w = reshape(transpose(reshape(w, (rows // 16, depth, 16)), (0, 2, 1)), (rows, depth))
    if keep_num_dims:
        require(x.rank and equal(x.shape[-1], depth), f"weights {w.type} do not fit {x}")
    operand = x if keep_num_dims and x.rank > 1 else reshape(x, (-1, depth))
    y = add_bias(MatMul.of(operand, transpose(w, (1, 0))), bias, node)
    return reshape(y, (*x.shape[:-1], rows)) if keep_num_dims else y


@builtin("BATCH_MATMUL")
@custom("BatchMatMulV2")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
    return MatMul.of(move_axis(a, -1, -2) if adj_x else a, move_axis(b, -1, -2) if adj_y else b)


@custom("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)
