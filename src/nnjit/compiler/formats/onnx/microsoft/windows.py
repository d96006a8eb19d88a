"""Convolutions and pools."""

from __future__ import annotations

from nnjit.compiler.formats.onnx.operators.activations import named_activation
from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.windows import AutoPad, conv
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Floats, Ints, onnx_op
from nnjit.compiler.graph import Value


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
