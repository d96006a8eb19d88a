"""Depthwise convolutions along time, which carry their last inputs from one run to the next."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.microsoft.packing import Packing
from nnjit.compiler.formats.onnx.operators.activations import swish
from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, constant, equal, product, same_shape
from nnjit.compiler.ops.movement import Iota, concat, full, move_axis, narrow, reshape, transpose, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.errors import require

_Activation = Literal["none", "silu", "swish"]


@onnx_op("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: _Activation = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[Value, Value]:
    require(x.rank == 3 or (x.rank > 3 and channels_last), f"needs sequences of channels, got {x.type}")
    if not channels_last:
        x, past = move_axis(x, 1, 2), past and move_axis(past, 1, 2)
    (batch, length, *channels), history = x.shape, _history(w, dilation)
    shape = (batch, history, *channels)
    require(not past or same_shape(past.shape, shape), f"{past} is not the last {history} inputs")
    whole = concat([past or full(shape, 0, x.dtype), x], 1)
    rows = reshape(whole, (batch, history + length, product(channels)))
    window = Window.of(w.shape[2:], dilations=[dilation])
    y = Conv.of(rows, transpose(w, (2, 1, 0)), window=window, groups=int(w.shape[0]))
    y, present = reshape(_finish(y, bias, activation), x.shape), narrow(whole, 1, length, history)
    return (y, present) if channels_last else (move_axis(y, 2, 1), move_axis(present, 2, 1))


@onnx_op("VarlenCausalConvWithState", domain=MICROSOFT)
def packed_causal_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None,
    past: Value,
    capture_counts: Value | None = None,
    kernel_delta: None = None,
    previous_mask: None = None,
    *,
    activation: _Activation = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Value, Value, Value]:
    require(x.rank == 2, f"needs [tokens, channels], got {x.type}")
    packing, history = Packing.of(offsets, x.shape[0]), _history(w, dilation)
    require(
        same_shape(past.shape, (packing.count, x.shape[1], history)),
        f"{past} is not the last {history} inputs",
    )
    past = move_axis(past, 1, 2)
    windows = packing.windows(x, past, constant(range(-history, 1, dilation), np.int64))
    y = reduce("sum", windows * transpose(w, (1, 2, 0)), [1], keep=False)
    firsts = packing.read(x, unsqueeze(Iota.of(length=state_update_capacity), 0))
    present = move_axis(packing.present(x, past), 2, 1)
    return _finish(y, bias, activation), present, packing.captured(firsts, capture_counts)


def _history(w: Value, dilation: int) -> int:
    """Return how many earlier inputs an output depends on."""
    require(w.rank == 3 and equal(w.shape[1], 1), f"needs weights of [channels, 1, taps], got {w.type}")
    return Window.of(w.shape[2:], dilations=[dilation]).spans[0] - 1


def _finish(y: Value, bias: Value | None, activation: _Activation) -> Value:
    return plus(y, bias) if activation == "none" else swish(plus(y, bias))
