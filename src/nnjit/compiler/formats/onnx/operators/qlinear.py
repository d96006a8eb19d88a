"""Operators on quantised tensors: each is its float operator between `Dequantize` and `Quantize`."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators import windows
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
    per_axis,
    quantize,
)
from nnjit.compiler.formats.onnx.operators.windows import AutoPad
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.matmuls import less_zero_point, matmul
from nnjit.errors import require


@onnx_op("QLinearConv")
def conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    operands = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0)
    bias = bias and dequantize(bias, x_scale * w_scale, axis=0)
    y = windows.conv(
        *operands, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return quantize(y, scale, zero)


@onnx_op("ConvInteger")
def integer_conv(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    operands = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    return windows.conv(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )


@onnx_op("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    a_scale, b_scale, scale = (cast(x, np.float32) for x in (a_scale, b_scale, scale))
    y = matmul(dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1))
    return quantize(y, scale, zero, axis=-2)


@onnx_op("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _centred(x: Value, zero: Value | None, axis: int) -> Value:
    require(x.dtype in (np.int8, np.uint8), f"needs 8-bit integers, got {x}")
    return less_zero_point(x, zero and per_axis(zero, axis, x.rank))
