"""Convolutions and pools."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from nnjit.compiler.formats.tflite.emitter import Call, activate
from nnjit.compiler.formats.tflite.operators.arguments import sizes
from nnjit.compiler.formats.tflite.operators.matmuls import add_bias, weights_for
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import Dim, Value, ceil_div, dims, equal
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.movement import move_axis, reshape
from nnjit.compiler.ops.windows import Conv, Pool, Window, average_pool, conv_transpose
from nnjit.errors import require

_ACTIVATIONS = {
    "kTfLiteActNone": "NONE",
    "kTfLiteActRelu": "RELU",
    "kTfLiteActReluN1To1": "RELU_N1_TO_1",
    "kTfLiteActRelu6": "RELU6",
    "kTfLiteActTanh": "TANH",
}


def _window(
    x: Value, padding: str, kernel: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int] = ()
) -> Window:
    require(x.rank == len(kernel) + 2, f"needs an input of rank {len(kernel) + 2}, got {x}")
    require(padding in ("SAME", "VALID"), f"the padding {padding!r} is neither SAME nor VALID")
    window = Window.of(kernel, strides, dilations)
    return window.same(x.shape[1:-1]) if padding == "SAME" else window


def _convolve(x: Value, w: Value, padding: str, strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """For weights [*kernel, input channels / groups, output channels]."""
    require(w.rank == len(strides) + 2 and w.shape[-2] != 0, f"weights of {w.type} do not fit")
    window = _window(x, padding, w.shape[:-2], strides, dilations)
    return Conv.of(x, w, window=window, groups=int(x.shape[-1]) // int(w.shape[-2]))


@builtin("CONV_2D")
def conv_2d(
    x: Value, w: Value, bias: Value | None = None,
    *, padding: str, stride_w: int, stride_h: int, dilation_w: int, dilation_h: int, node: Call,
) -> Value:  # fmt: skip
    w = move_axis(weights_for(x, w, node), 0, -1)
    return add_bias(_convolve(x, w, padding, (stride_h, stride_w), (dilation_h, dilation_w)), bias, node)


@builtin("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value, w: Value, bias: Value | None = None,
    *, padding: str, stride_w: int, stride_h: int, dilation_w: int, dilation_h: int, node: Call,
) -> Value:  # fmt: skip
    """The shapes give the depth multiplier; the option of that name is often wrong."""
    require(w.rank == 4 and equal(w.shape[0], 1), f"needs weights [1, height, width, channels], got {w}")
    w = reshape(weights_for(x, w, node), (*w.shape[1:3], 1, w.shape[3]))
    return add_bias(_convolve(x, w, padding, (stride_h, stride_w), (dilation_h, dilation_w)), bias, node)


@builtin("CONV_3D")
def conv_3d(
    x: Value, w: Value, bias: Value | None = None,
    *, padding: str, stride_d: int, stride_w: int, stride_h: int,
    dilation_d: int, dilation_w: int, dilation_h: int, node: Call,
) -> Value:  # fmt: skip
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    return add_bias(_convolve(x, weights_for(x, w, node), padding, strides, dilations), bias, node)


@builtin("TRANSPOSE_CONV")
def transpose_conv(
    shape: Value, w: Value, x: Value, bias: Value | None = None,
    *, padding: str, stride_w: int, stride_h: int, node: Call,
) -> Value:  # fmt: skip
    w = move_axis(weights_for(x, w, node), 0, -1)
    return add_bias(_spread(x, w, shape, padding, (stride_h, stride_w)), bias, node, operands=(2, 1))


@builtin("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Value, w: Value, x: Value, bias: Value | None = None,
    *, padding: str, stride_d: int, stride_w: int, stride_h: int,
    dilation_d: int, dilation_w: int, dilation_h: int, node: Call,
) -> Value:  # fmt: skip
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    w = move_axis(weights_for(x, w, node), -2, -1)
    return add_bias(_spread(x, w, shape, padding, strides, dilations), bias, node, operands=(2, 1))


def _spread(
    x: Value, w: Value, shape: Value, padding: str, strides: Sequence[int], dilations: Sequence[int] = ()
) -> Value:
    """Transpose the convolution that would lead from `shape` back to `x`, with that one's padding."""
    require(x.rank == w.rank == len(strides) + 2, f"weights of rank {w.rank} do not fit {x}")
    window, pads = Window.of(w.shape[:-2], strides, dilations), []
    axes = zip(x.shape[1:-1], sizes(shape, x.rank)[1:-1], window.spans, strides, strict=True)
    for size, wanted, span, stride in axes:
        covered = (ceil_div(wanted, stride) - 1) * stride + span
        before = max(covered - wanted, 0) // 2 if padding == "SAME" else 0
        pads.append((before, (size - 1) * stride + span - before - wanted))
    return conv_transpose(x, w, replace(window, pads=tuple(pads)))


@custom("Convolution2DTransposeBias")
def convolution_2d_transpose_bias(x: Value, w: Value, bias: Value, *, node: Call) -> Value:
    """MediaPipe's. The options are a C structure, in which 1 is SAME."""
    options = node.operator.custom_options
    require(options and len(options) >= 12, "needs its padding and strides as three int32")
    require(x.rank == w.rank == 4, f"weights {w.type} do not fit {x}")
    padding, stride_w, stride_h = struct.unpack_from("<3i", options or b"")
    window, pads = Window.of(w.shape[1:3], (stride_h, stride_w)), []
    for size, taps, stride in zip(x.shape[1:3], window.kernel, window.strides, strict=True):
        total = max(taps - (size - 1) % stride - 1, 0) if padding == 1 else 0
        pads.append((total // 2, total - total // 2))
    y = conv_transpose(x, move_axis(weights_for(x, w, node), 0, -1), replace(window, pads=tuple(pads)))
    return add_bias(y, bias, node)


@builtin("AVERAGE_POOL_2D")
def average_pool_2d(
    x: Value, *, padding: str, stride_w: int, stride_h: int, filter_w: int, filter_h: int
) -> Value:
    return average_pool(x, _window(x, padding, (filter_h, filter_w), (stride_h, stride_w)))


@builtin("L2_POOL_2D")
def l2_pool_2d(
    x: Value, *, padding: str, stride_w: int, stride_h: int, filter_w: int, filter_h: int
) -> Value:
    return apply("sqrt", average_pool(x * x, _window(x, padding, (filter_h, filter_w), (stride_h, stride_w))))


@builtin("MAX_POOL_2D", Domain.OUTPUT)
def max_pool_2d(
    x: Value, *, padding: str, stride_w: int, stride_h: int, filter_w: int, filter_h: int
) -> Value:
    return Pool.of(
        x, window=_window(x, padding, (filter_h, filter_w), (stride_h, stride_w)), function="maximum"
    )


@custom("AveragePool3D")
def average_pool_3d(
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    activation: str = "kTfLiteActNone",
) -> Value:
    return _activate_by_name(average_pool(x, _window(x, padding, ksize[1:4], strides[1:4])), activation)


@custom("MaxPool3D")
def max_pool_3d(
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    activation: str = "kTfLiteActNone",
) -> Value:
    window = _window(x, padding, ksize[1:4], strides[1:4])
    return _activate_by_name(Pool.of(x, window=window, function="maximum"), activation)


def _activate_by_name(x: Value, name: str) -> Value:
    if name == "kTfLiteActSigmoid":
        return apply("sigmoid", x)
    require(name in _ACTIVATIONS, f"unknown activation {name!r}")
    return activate(x, _ACTIVATIONS[name])


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    require(x.rank and radius >= 0, f"cannot normalise {x} over a radius of {radius}")
    radius = min(radius, int(x.shape[-1]))
    window = Window.of([2 * radius + 1], pads=[(radius, radius)])
    squares = reshape(x * x, (dims.product(x.shape[:-1]), x.shape[-1], 1))
    total = reshape(Pool.of(squares, window=window, function="sum"), x.shape)
    return x * apply("pow", bias + alpha * total, -beta)
