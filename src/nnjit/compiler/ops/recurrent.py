"""Recurrent layers on `scan`. Sequences are [time, batch, features], and states [batch, features].

One matmul projects the inputs of all time steps. Each step then needs only the matmul with its state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import apply, cast, clip_magnitude, where
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import Iota, flip, narrow, reshape, split
from nnjit.compiler.ops.reduction import normalize
from nnjit.errors import require

Activation: TypeAlias = Callable[[Value], Value]
Gate: TypeAlias = Literal["input", "forget", "cell", "output"]
_Cell: TypeAlias = Callable[[Value, list[Value], Callable[[Value], Value]], list[Value]]

GATES: tuple[Gate, ...] = ("input", "forget", "cell", "output")
NORM_EPSILON = 1e-8
sigmoid: Activation = partial(apply, "sigmoid")
tanh: Activation = partial(apply, "tanh")


@dataclass(frozen=True)
class Layer:
    """The weights and the direction of one layer. The columns hold the gates side by side."""

    input: Value
    """[input features, gates * cells]"""
    recurrent: Value
    """[state features, gates * cells]"""
    bias: Value | None = None
    reverse: bool = False
    lengths: Value | None = None
    """[batch]. Past its length, a sequence keeps its state and gives zeros."""


@dataclass(frozen=True)
class LstmCell:
    """What the kinds of LSTM differ in. A clip of 0 is none."""

    gate_activation: Activation = sigmoid
    cell_activation: Activation = tanh
    output_activation: Activation = tanh
    coupled: Literal["input", "forget"] | None = None
    """This gate has no columns: it is one minus the other."""
    peepholes: Mapping[Gate, Value] = field(default_factory=dict)
    norm_scales: Mapping[Gate, Value] = field(default_factory=dict)
    """With these, each gate is normalised and scaled, and only then gets its bias."""
    cell_clip: float = 0.0
    projection: Value | None = None
    """[cells, state features]"""
    projection_bias: Value | None = None
    projection_clip: float = 0.0


def rnn(x: Value, layer: Layer, state: Value, activation: Activation = tanh) -> tuple[Value, Value]:
    """Every step's output, and the last state."""

    def cell(projected: Value, states: list[Value], inner: Callable[[Value], Value]) -> list[Value]:
        return [activation(matmul(states[0], inner(layer.recurrent)) + projected)]

    outputs, (last,) = recur(cell, _affine(x, layer.input, layer.bias), layer, [state], [layer.recurrent])
    return outputs, last


def gru(
    x: Value,
    layer: Layer,
    state: Value,
    recurrent_bias: Value | None = None,
    *,
    reset_after_product: bool = False,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
) -> tuple[Value, Value]:
    """Every step's output, and the last state. The gates are update, reset and candidate."""
    cells = state.shape[-1]
    sizes = [3 * cells] if reset_after_product else [2 * cells, cells]
    weights = split(layer.recurrent, -1, sizes)
    projected = _affine(x, layer.input, layer.bias)
    if recurrent_bias is not None and not reset_after_product:
        projected, recurrent_bias = projected + recurrent_bias, None

    def cell(item: Value, states: list[Value], inner: Callable[[Value], Value]) -> list[Value]:
        (hidden,) = states
        recurred = _affine(hidden, inner(weights[0]), recurrent_bias and inner(recurrent_bias))
        update, reset = (
            gate_activation(narrow(item, -1, start, cells) + narrow(recurred, -1, start, cells))
            for start in (0, cells)
        )
        if reset_after_product:
            remembered = reset * narrow(recurred, -1, 2 * cells, cells)
        else:
            remembered = matmul(reset * hidden, inner(weights[1]))
        candidate = activation(narrow(item, -1, 2 * cells, cells) + remembered)
        return [(1 - update) * candidate + update * hidden]

    outputs, (last,) = recur(cell, projected, layer, [state], [*weights, recurrent_bias])
    return outputs, last


def lstm(x: Value, layer: Layer, hidden: Value, memory: Value, kind: LstmCell) -> tuple[Value, Value, Value]:
    """Every step's output, and the last hidden and cell states. The gates are in the order of `GATES`."""
    gates = [gate for gate in GATES if gate != kind.coupled]
    sizes = [memory.shape[-1]] * len(gates)
    late_bias = layer.bias if kind.norm_scales else None
    late_biases = dict(zip(gates, split(late_bias, -1, sizes), strict=True)) if late_bias else {}

    def cell(projected: Value, states: list[Value], inner: Callable[[Value], Value]) -> list[Value]:
        hidden, memory = states
        totals = split(matmul(hidden, inner(layer.recurrent)) + projected, -1, sizes)

        def opening(gate: Gate, memory: Value) -> Value:
            if gate == kind.coupled:
                return 1 - opening("forget" if gate == "input" else "input", memory)
            total = totals[gates.index(gate)]
            if gate in kind.peepholes:
                total = total + memory * inner(kind.peepholes[gate])
            if gate in kind.norm_scales:
                total = normalize(total, [-1], NORM_EPSILON) * inner(kind.norm_scales[gate])
            if late_biases:
                total = total + inner(late_biases[gate])
            return kind.cell_activation(total) if gate == "cell" else kind.gate_activation(total)

        memory = opening("forget", memory) * memory + opening("input", memory) * opening("cell", memory)
        memory = clip_magnitude(memory, kind.cell_clip)
        hidden = opening("output", memory) * kind.output_activation(memory)
        if kind.projection:
            bias = kind.projection_bias and inner(kind.projection_bias)
            hidden = clip_magnitude(_affine(hidden, inner(kind.projection), bias), kind.projection_clip)
        return [hidden, memory]

    weights = [layer.recurrent, kind.projection, kind.projection_bias]
    weights += [*kind.peepholes.values(), *kind.norm_scales.values(), *late_biases.values()]
    projected = _affine(x, layer.input, None if late_bias else layer.bias)
    outputs, (hidden, memory) = recur(cell, projected, layer, [hidden, memory], weights)
    return outputs, hidden, memory


def recur(
    cell: _Cell, projected: Value, layer: Layer, states: Sequence[Value], weights: Sequence[Value | None]
) -> tuple[Value, list[Value]]:
    """Run `cell` over time. It reaches each of `weights` through its last argument."""
    require(projected.rank == 3, f"needs a sequence of [time, batch, features], got {projected.type}")
    shared = [value for value in weights if value]
    sequences = [projected]
    if layer.lengths:
        times = reshape(Iota.of(length=projected.shape[0]), (projected.shape[0], 1, 1))
        sequences.append(times < reshape(cast(layer.lengths, np.int64), (projected.shape[1], 1)))

    def step(old: list[Value], items: list[Value], inner: list[Value]) -> tuple[list[Value], list[Value]]:
        new = cell(items[0], old, dict(zip(shared, inner, strict=True)).__getitem__)
        if not layer.lengths:
            return new, new[:1]
        return [where(items[1], *pair) for pair in zip(new, old, strict=True)], [where(items[1], new[0], 0)]

    last, (outputs,) = scan(step, states, [flip(x, 0) if layer.reverse else x for x in sequences], shared)
    return flip(outputs, 0) if layer.reverse else outputs, last


def _affine(x: Value, weights: Value, bias: Value | None) -> Value:
    return matmul(x, weights) + bias if bias else matmul(x, weights)
