"""Normalisations with the work before them fused in."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.onnx.operators.activations import swish
from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.normalization import layer_normalization, rms_normalization
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.movement import reshape
from nnjit.errors import require


@onnx_op("SkipLayerNormalization", domain=MICROSOFT, statistics=(1, 2))
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = plus(x, bias) + skip
    return *layer_normalization(total, scale, shift, epsilon=epsilon, outputs=3), total


@onnx_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT, statistics=(1, 2))
def skip_rms_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = plus(x, bias) + skip
    y, inverse_spread = rms_normalization(total, scale, epsilon=epsilon, outputs=2)
    return y, inverse_spread * 0, inverse_spread, total


@onnx_op("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_normalization(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of features as long as `scale` is normalised apart."""
    require(x.rank and scale.size, f"cannot normalise {x.type} in runs of {scale.size}")
    runs = reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    y = reshape(rms_normalization(runs, scale, epsilon=epsilon)[0], x.shape)
    return y * (apply("sigmoid", gate) if activation == "sigmoid" else swish(gate))
