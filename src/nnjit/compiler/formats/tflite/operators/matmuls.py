"""Matmuls, and what they share with convolutions: weights and biases of other types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.compiler.formats.tflite import flexbuffer
from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.casts import reinterpret
from nnjit.compiler.formats.tflite.quantization import dequantize
from nnjit.compiler.formats.tflite.records import File, Operator
from nnjit.compiler.formats.tflite.registry import builtin, custom
from nnjit.compiler.graph import Value, constant, equal, is_float, is_integer
from nnjit.compiler.ops.einsum import einsum
from nnjit.compiler.ops.elementwise import apply, cast, clip
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import full, move_axis, reshape, transpose
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require
from nnjit.types import Quantization

_SHUFFLED_4X16_INT8, _SHUFFLED_16X1_FLOAT32 = 1, 127
_CENTERED_SPEC = "cint2_fp32_int4_e8m0_drq"  # Its weights lie half a step above their integers.
_QUANT_SPECS = ("int2_fp32_int4_e8m0_drq", _CENTERED_SPEC)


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
    elif is_float(y.dtype) and is_integer(bias.dtype):  # Weights in blocks have no one scale.
        bias = dequantize(bias, node.tensor(len(node.inputs) - 1).quantization)
    return y + (cast(bias, y.dtype) if is_float(bias.dtype) else bias)


def _unknown_quant_spec(operator: Operator, file: File) -> str | None:
    spec = _read_spec(operator.options["quant_spec"])
    return f"the quant_spec {spec.get('spec')!r}" if spec and spec.get("spec") not in _QUANT_SPECS else None


def _read_spec(quant_spec: Sequence[int] | None) -> dict[str, Any]:
    return flexbuffer.read_map(memoryview(bytes(quant_spec or ())))


def _rounded_to_4_bits(x: Value, dilation: float) -> Value:
    """Round each 32 activations to int4, with the least power of 2 as their scale that covers them."""
    blocks = reshape(x, (-1, 32))
    least = clip(reduce("maximum", apply("abs", blocks), [1]) / (7 + dilation), 2.0**-126, None)
    scale = reinterpret(reinterpret(least, np.dtype(np.int32)) + (2**23 - 1) & -(2**23), least.dtype)
    return reshape(clip(apply("round", blocks / scale), -8, 7) * scale, x.shape)


@builtin(
    "FULLY_CONNECTED",
    lacks=_unknown_quant_spec,
    weights_format=(0, _SHUFFLED_4X16_INT8, _SHUFFLED_16X1_FLOAT32),
)
def fully_connected(
    x: Value, w: Value, bias: Value | None = None,
    *, weights_format: int, keep_num_dims: bool, quant_spec: Sequence[int] | None, node: Call,
) -> list[Value]:  # fmt: skip
    """With shuffled integer weights, a second output is LiteRT's working memory."""
    require(w.rank == 2, f"needs a matrix of weights, got {w}")
    rows, depth = w.shape
    w = weights_for(x, w, node)
    if weights_format == _SHUFFLED_16X1_FLOAT32:
        w = reshape(transpose(reshape(w, (rows // 16, depth, 16)), (0, 2, 1)), (rows, depth))
    elif weights_format == _SHUFFLED_4X16_INT8:
        tiles = reshape(node.read(node.tensor(1)) ^ 0x80, (rows // 4, depth // 16, 4, 16))
        w = dequantize(reshape(transpose(tiles, (0, 2, 1, 3)), (rows, depth)), node.tensor(1).quantization)
    if spec := _read_spec(quant_spec):
        x = _rounded_to_4_bits(x, float(spec["act_dilation"]))
    if keep_num_dims:
        require(x.rank and equal(x.shape[-1], depth), f"weights {w.type} do not fit {x}")
    operand = x if keep_num_dims and x.rank > 1 else reshape(x, (-1, depth))
    y = MatMul.of(operand, transpose(w, (1, 0)))
    if spec.get("spec") == _CENTERED_SPEC and (quantization := node.tensor(1).quantization):
        y = y + reduce("sum", operand, [-1]) * constant(quantization.scale, y.dtype) * 0.5
    y = add_bias(y, bias, node)
    scratch = [full(x.shape, 0, tensor.dtype) for tensor in node.outputs[1:2]]
    return [reshape(y, (*x.shape[:-1], rows)) if keep_num_dims else y, *scratch]


@builtin("BATCH_MATMUL")
@custom("BatchMatMulV2")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, node: Call) -> Value:
    """An int32 result sums the products of the stored integers, whatever their quantisation."""
    if node.output.dtype == np.int32:
        a, b = node.read(node.tensor(0)), node.read(node.tensor(1))
    return MatMul.of(move_axis(a, -1, -2) if adj_x else a, move_axis(b, -1, -2) if adj_y else b)


@custom("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)
