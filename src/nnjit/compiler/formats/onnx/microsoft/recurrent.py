"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nnjit.compiler.formats.onnx.operators.activations import named_activation
from nnjit.compiler.formats.onnx.operators.arguments import along
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
    dynamic_quantize,
)
from nnjit.compiler.formats.onnx.operators.recurrent import Direction, lstm
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Floats, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import (
    concat,
    full,
    narrow,
    select,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from nnjit.compiler.ops.recurrent import Layer, recur
from nnjit.compiler.ops.reduction import reduce, softmax
from nnjit.errors import require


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
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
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
        dequantize(*dynamic_quantize(x)), *weights, *rest, activation_alpha=activation_alpha,
        activation_beta=activation_beta, activations=activations, clip=clip, direction=direction,
        input_forget=input_forget,
    )  # fmt: skip


@onnx_op("AttnLSTM", domain=MICROSOFT)
def attending_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    query_weights: Value,
    key_weights: Value,
    score_weights: Value,
    memory: Value,
    memory_lengths: Value | None = None,
    attention_weights: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """An LSTM whose input goes on with what additive attention last read from `memory`."""
    require(x.rank == w.rank == r.rank == memory.rank == 3, f"weights {w.type} do not fit {x.type}")
    batch, places = x.shape[1], positions(memory.shape, 1)
    is_filled = places < along(cast(memory_lengths, np.int64), 0, 3) if memory_lengths else places >= 0
    hidden, cell = (state or full((r.shape[0], batch, r.shape[2]), 0, x.dtype) for state in (hidden, cell))

    def one_direction(index: int) -> list[Value]:
        unused = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
        for name in activations[: 3 * index]:  # The first direction takes its parameters first.
            named_activation(name, unused)
        alphas, betas = tuple(unused["alpha"]), tuple(unused["beta"])
        weights = narrow(w, 0, index, 1), narrow(r, 0, index, 1)
        own_bias, own_peepholes = (y and narrow(y, 0, index, 1) for y in (bias, peepholes))
        querying, scoring = select(query_weights, 0, index), select(score_weights, 0, index)
        keys = matmul(memory, select(key_weights, 0, index))
        mixing = attention_weights and select(attention_weights, 0, index)

        def step(item: Value, states: list[Value], inner: Callable[[Value], Value]) -> list[Value]:
            _, *both = lstm(
                unsqueeze(concat([item, states[2]], 1), 0), inner(weights[0]), inner(weights[1]),
                own_bias and inner(own_bias), None, unsqueeze(states[0], 0), unsqueeze(states[1], 0),
                own_peepholes and inner(own_peepholes), activation_alpha=alphas, activation_beta=betas,
                activations=activations[3 * index : 3 * index + 3], clip=clip, input_forget=input_forget,
            )  # fmt: skip
            hidden, cell = (squeeze(state, 0) for state in both)
            energies = apply("tanh", inner(keys) + unsqueeze(matmul(hidden, inner(querying)), 1))
            scores = where(inner(is_filled), reduce("sum", energies * inner(scoring), [2]), -math.inf)
            read = reduce("sum", softmax(scores, 1) * inner(memory), [1], keep=False)
            return [hidden, cell, matmul(concat([hidden, read], 1), inner(mixing)) if mixing else read]

        unread = full((batch, w.shape[2] - x.shape[2]), 0, x.dtype)
        layer = Layer(*weights, reverse=direction == "reverse" or index == 1, lengths=lengths)
        shared = [*weights, own_bias, own_peepholes, querying, scoring, keys, mixing, memory, is_filled]
        y, last = recur(step, x, layer, [select(hidden, 0, index), select(cell, 0, index), unread], shared)
        return [y, *last[:2]]

    y, *last = zip(*map(one_direction, range(2 if direction == "bidirectional" else 1)), strict=True)
    return stack(y, 1), *(stack(state, 0) for state in last)
