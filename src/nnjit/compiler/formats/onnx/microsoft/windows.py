"""Convolutions and pools."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators.activations import named_activation
from nnjit.compiler.formats.onnx.operators.arguments import integers, plus
from nnjit.compiler.formats.onnx.operators.windows import (
    AutoPad,
    channels_first,
    channels_last,
    conv,
    conv_transpose,
    max_pool,
    window_over,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Floats, Ints, onnx_op
from nnjit.compiler.graph import Value, product, same_shape
from nnjit.compiler.ops.elementwise import apply, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import full, narrow, pad, reshape
from nnjit.errors import require


@onnx_op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = plus(
        conv(x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides),
        residual,
    )
    parameters = {"alpha": list(activation_params[:1]), "beta": list(activation_params[1:])}
    return named_activation(activation, parameters)(y) if activation else y


@onnx_op("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_pads(
    x: Value,
    w: Value,
    pads: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    strides: Ints = (),
) -> Value:
    return conv_transpose(
        x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, output_padding=output_padding,
        pads=integers(pads), strides=strides,
    )  # fmt: skip


@onnx_op("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    (y,) = max_pool(
        channels_first(x), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        dilations=dilations, pads=pads, strides=strides, outputs=1,
    )  # fmt: skip
    return channels_last(y)


@onnx_op("MaxpoolWithMask", domain=MICROSOFT)
def masked_max_pool(
    x: Value,
    mask: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    """Each row of a window ends at its first zero in the mask."""
    window = window_over(x.shape[2:], kernel_shape, strides, (), pads, auto_pad)
    require(
        same_shape(mask.shape[2:], x.shape[2:]) and mask.size, f"the mask {mask.type} does not fit {x.type}"
    )
    # ONNX Runtime counts in cells, not in planes, to find where a plane's mask starts.
    shape = (product(x.shape[:2]), product(x.shape[2:]))
    cells = apply("mod", positions(shape, 0) * shape[1], product(mask.shape[:2])) + positions(shape, 1)
    is_open = apply("ne", gather(reshape(mask, [mask.size]), cells, 0), 0)
    if x.rank > 3:
        is_open = is_open | apply("eq", positions(shape, 1), 0)
    lowest, padding = float(np.finfo(x.dtype).min), [(0, 0), (0, 0), *window.pads]
    count = window.output_space(channels_last(x).type)[-1]
    is_open, x = pad(reshape(is_open, x.shape), padding, fill=True), pad(x, padding, fill=lowest)
    rows = full((), lowest, x.dtype)
    for tap in reversed(range(window.kernel[-1])):
        goes_on, met = (narrow(y, -1, tap, count, window.strides[-1]) for y in (is_open, x))
        rows = where(goes_on, apply("max", rows, met), lowest)
    return max_pool(
        rows, kernel_shape=(*window.kernel[:-1], 1), strides=(*window.strides[:-1], 1), outputs=1
    )[0]
