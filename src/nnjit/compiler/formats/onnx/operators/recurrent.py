"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nnjit.compiler.formats.onnx.operators.activations import named_activation
from nnjit.compiler.formats.onnx.operators.arguments import along
from nnjit.compiler.formats.onnx.registry import Floats, onnx_op
from nnjit.compiler.graph import Value, equal, same_shape
from nnjit.compiler.ops import recurrent
from nnjit.compiler.ops.elementwise import clip, where
from nnjit.compiler.ops.movement import concat, full, move_axis, select, split, stack, transpose
from nnjit.compiler.ops.recurrent import Activation, Layer, LstmCell
from nnjit.errors import require

Direction = Literal["forward", "reverse", "bidirectional"]


@dataclass(frozen=True)
class _Pass:
    """One direction of an operator, with the gates in the file's order."""

    index: int
    x: Value
    layer: Layer
    recurrent_bias: Value | None
    states: list[Value]

    @property
    def merged(self) -> Layer:
        """The layer with both biases as one."""
        bias = self.layer.bias + self.recurrent_bias if self.layer.bias and self.recurrent_bias else None
        return replace(self.layer, bias=bias)


@onnx_op("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(activations or ["Tanh"] * 2, activation_alpha, activation_beta)

    def run(part: _Pass) -> Sequence[Value]:
        return recurrent.rnn(part.x, part.merged, part.states[0], _clipped(functions[part.index], clip))

    return _each_direction(run, x, w, r, bias, lengths, [hidden], 1, direction, layout)


@onnx_op("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(activations or ["Sigmoid", "Tanh"] * 2, activation_alpha, activation_beta)

    def run(part: _Pass) -> Sequence[Value]:
        gate, candidate = (_clipped(f, clip) for f in functions[2 * part.index : 2 * part.index + 2])
        return recurrent.gru(
            part.x,
            part.layer,
            part.states[0],
            part.recurrent_bias,
            reset_after_product=bool(linear_before_reset),
            gate_activation=gate,
            activation=candidate,
        )

    return _each_direction(run, x, w, r, bias, lengths, [hidden], 3, direction, layout)


@onnx_op("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(
        activations or ["Sigmoid", "Tanh", "Tanh"] * 2, activation_alpha, activation_beta
    )

    def reordered(columns: Value) -> Value:
        input_gate, output, forget, cell = split(columns, -1, [r.shape[-1]] * 4)
        return concat([input_gate, *([] if input_forget else [forget]), cell, output], -1)

    def run(part: _Pass) -> Sequence[Value]:
        gate, cell, output = functions[3 * part.index : 3 * part.index + 3]
        kind = LstmCell(
            _clipped(gate, clip), _clipped(cell, clip), output, "forget" if input_forget else None
        )
        if peepholes:
            by_input, by_output, by_forget = split(select(peepholes, 0, part.index), 0, [r.shape[-1]] * 3)
            kind = replace(kind, peepholes={"input": by_input, "output": by_output, "forget": by_forget})
        layer = part.merged
        layer = replace(layer, input=reordered(layer.input), recurrent=reordered(layer.recurrent))
        layer = replace(layer, bias=layer.bias and reordered(layer.bias))
        return recurrent.lstm(part.x, layer, part.states[0], part.states[1], kind)

    return _each_direction(run, x, w, r, bias, lengths, [hidden, memory], 4, direction, layout)


def _each_direction(
    run: Callable[[_Pass], Sequence[Value]],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    states: Sequence[Value | None],
    gates: int,
    direction: Direction,
    batch_first: int,
) -> tuple[Value, ...]:
    count = 2 if direction == "bidirectional" else 1
    fits = x.rank == w.rank == r.rank == 3 and same_shape(w.shape[:2], r.shape[:2])
    fits = fits and equal(r.shape[0], count) and equal(r.shape[1], gates * r.shape[2])
    require(fits, f"weights {w.type} and {r.type} do not fit a {direction} layer on {x.type}")
    if batch_first:
        x, states = move_axis(x, 0, 1), [state and move_axis(state, 0, 1) for state in states]
    shape = (count, x.shape[1], r.shape[2])
    initial = [state or full(shape, 0, x.dtype) for state in states]
    for state in initial:
        require(same_shape(state.shape, shape), f"needs a state of {list(shape)}, got {state.type}")
    results = []
    for index in range(count):
        first, second = split(select(bias, 0, index), 0, [r.shape[1]] * 2) if bias else (None, None)
        inner, outer = (transpose(select(weights, 0, index), (1, 0)) for weights in (w, r))
        layer = Layer(inner, outer, first, direction == "reverse" or index == 1, lengths)
        results.append(run(_Pass(index, x, layer, second, [select(state, 0, index) for state in initial])))
    outputs, *last = zip(*results, strict=True)
    y, finals = stack(outputs, 1), [stack(state, 0) for state in last]
    if lengths:  # ONNX does not say what state an empty sequence leaves. ONNX Runtime gives zeros.
        finals = [where(along(lengths, 1, 3) > 0, state, 0) for state in finals]
    return (
        (move_axis(y, 2, 0), *(move_axis(state, 1, 0) for state in finals)) if batch_first else (y, *finals)
    )


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    parameters = {"alpha": list(alphas), "beta": list(betas)}
    return [named_activation(name, parameters) for name in names]


def _clipped(activation: Activation, limit: float | None) -> Activation:
    return activation if limit is None else lambda x: activation(clip(x, -limit, limit))
