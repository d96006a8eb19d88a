"""Operators on quantised tensors: each is its float operator between `Dequantize` and `Quantize`."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators import activations, matmuls, windows
from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.qlinear import conv, integer_matmul
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
    dynamic_quantize,
    per_axis,
    quantize,
)
from nnjit.compiler.formats.onnx.operators.reductions import over_trailing_axes
from nnjit.compiler.formats.onnx.operators.windows import AutoPad
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Ints, onnx_op
from nnjit.compiler.graph import Value, constant
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.movement import concat, pad
from nnjit.compiler.ops.reduction import reduce, softmax
from nnjit.errors import require

onnx_op("QuantizeLinear", domain=MICROSOFT, typed_by=None)(quantize)
onnx_op("DequantizeLinear", domain=MICROSOFT)(dequantize)


@onnx_op("QLinearConv", domain=MICROSOFT)
def conv_in_either_layout(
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
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    x = windows.channels_first(x) if channels_last else x
    y = conv(
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias,
        auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides,
    )  # fmt: skip
    return windows.channels_last(y) if channels_last else y


@onnx_op("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_integer_matmul(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = cast(integer_matmul(a, b, a_zero, b_zero), np.float32)
    factor = per_axis(a_scale, -2, y.rank) * per_axis(b_scale, -1, y.rank)
    return cast(plus(y * cast(factor, np.float32), bias), a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamically_quantized_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(a)
    return scaled_integer_matmul(codes, b, scale, b_scale, zero, b_zero, bias)


@onnx_op("QGemm", domain=MICROSOFT)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, axis=0 if transB else 1)
    bias = c and dequantize(c, a_scale * b_scale, axis=-1)
    y = matmuls.gemm(*operands, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _like(a, y, scale, zero) if scale else y


def _register_binary(name: str, function: str) -> None:
    @onnx_op(name, domain=MICROSOFT)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        return _like(
            a, apply(function, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero
        )


_register_binary("QLinearAdd", "add")


_register_binary("QLinearMul", "mul")


@onnx_op("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    return _like(x, apply("sigmoid", dequantize(x, x_scale, x_zero)), scale, zero)


@onnx_op("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(x, activations.leaky_relu(dequantize(x, x_scale, x_zero), alpha=alpha), scale, zero)


@onnx_op("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    return quantize(
        softmax(real, axis) if opset >= 13 else over_trailing_axes(softmax, real, axis), scale, zero
    )


@onnx_op("QLinearConcat", domain=MICROSOFT)
def quantized_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    require(len(triples) % 3 == 0, "needs a scale and a zero point for each part")
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(concat(parts, axis), scale, zero)


@onnx_op("QLinearWhere", domain=MICROSOFT)
def choose(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    return quantize(
        where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero
    )


@onnx_op("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(reduce("mean", dequantize(x, x_scale, x_zero), space), scale, zero)


@onnx_op("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Unlike in `AveragePool`, the cells that `ceil_mode` adds count as padding."""
    real = dequantize(windows.channels_first(x) if channels_last else x, x_scale, x_zero)
    y = windows.average_pool(
        real, kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, pads=pads, strides=strides
    )
    if count_include_pad:
        window = windows.window_over(real.shape[2:], kernel_shape, strides, (), pads, auto_pad)
        axes = zip(real.shape[2:], y.shape[2:], window.kernel, window.strides, window.pads, strict=True)
        reached = [
            (before, (n - 1) * stride + taps - before - size) for size, n, taps, stride, (before, _) in axes
        ]
        y = windows.average_pool(
            pad(real, [(0, 0), (0, 0), *reached]), kernel_shape=kernel_shape, strides=strides
        )
    return _like(x, windows.channels_last(y) if channels_last else y, scale, zero)


def _like(model: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """`y` quantised. Without a zero point, it gets the type of `model`."""
    return quantize(y, scale, zero or constant(0, model.dtype))
