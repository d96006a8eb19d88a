"""Recurrent layers."""

from __future__ import annotations

from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
    dynamic_quantize,
)
from nnjit.compiler.formats.onnx.operators.recurrent import Direction, lstm
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.movement import (
    select,
    stack,
    transpose,
)


@onnx_op("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamically_quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """The state stays in float between steps, where ONNX Runtime rounds it to 8 bits."""

    def real(weights: Value, scale: Value, zero: Value) -> Value:
        parts = [
            dequantize(*(select(y, 0, i) for y in (weights, scale, zero)), axis=1)
            for i in range(int(w.shape[0]))
        ]
        return transpose(stack(parts, 0), (0, 2, 1))

    weights = real(w, w_scale, w_zero), real(r, r_scale, r_zero)
    rest = (bias, lengths, hidden, memory, peepholes)
    return lstm(
        dequantize(*dynamic_quantize(x)), *weights, *rest, direction=direction, input_forget=input_forget
    )
