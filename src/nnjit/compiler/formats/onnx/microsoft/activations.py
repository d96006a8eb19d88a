"""Activation functions."""

from __future__ import annotations

from nnjit.compiler.formats.onnx.operators.activations import gelu, swish
from nnjit.compiler.formats.onnx.operators.arguments import plus, scalar
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import cast

onnx_op("Gelu", domain=MICROSOFT)(gelu)


@onnx_op("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return gelu(x + bias)


@onnx_op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(plus(x, bias), approximate="tanh")


@onnx_op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@onnx_op("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return swish(x * (cast(scalar(scale), x.dtype) if scale else alpha))
