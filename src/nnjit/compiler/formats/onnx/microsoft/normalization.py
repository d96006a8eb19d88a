"""Normalisations with the work before them fused in."""

from __future__ import annotations

from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.normalization import layer_normalization, rms_normalization
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value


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
