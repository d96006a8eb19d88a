"""Recurrent layers. Their states are variable tensors, which each run overwrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from nnjit.compiler.formats.tflite.emitter import Call, activate
from nnjit.compiler.formats.tflite.operators import lstm_slots as slots
from nnjit.compiler.formats.tflite.operators.integer_lstm import integer_lstm
from nnjit.compiler.formats.tflite.operators.products import weights_for
from nnjit.compiler.formats.tflite.quantization import dequantize
from nnjit.compiler.formats.tflite.registry import builtin
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.movement import concat, move_axis, reshape, squeeze, unsqueeze
from nnjit.compiler.ops.recurrent import GATES, Layer, LstmCell, lstm, rnn
from nnjit.errors import ModelError, require


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    x: Value, w: Value, recurrent: Value, bias: Value, state: Value,
    *, time_major: bool, cell_activation: str, node: Call,
) -> Value:  # fmt: skip
    require(x.rank == 3 and w.rank == recurrent.rank == 2, f"weights {w.type} do not fit {x}")
    x = x if time_major else move_axis(x, 1, 0)
    w, recurrent = weights_for(x, w, node, 1), weights_for(x, recurrent, node, 2)
    layer = Layer(move_axis(w, 0, 1), move_axis(recurrent, 0, 1), bias)
    first = reshape(state, (x.shape[1], w.shape[0]))
    outputs, last = rnn(x, layer, first, partial(activate, activation=cell_activation))
    node.update(4, reshape(last, state.shape))
    return outputs if time_major else move_axis(outputs, 0, 1)


@builtin("RNN")
def rnn_step(
    x: Value, w: Value, recurrent: Value, bias: Value, state: Value, *, cell_activation: str, node: Call
) -> Value:
    inputs = unsqueeze(x, 0), w, recurrent, bias, state
    return squeeze(sequence_rnn(*inputs, time_major=True, cell_activation=cell_activation, node=node), 0)


@builtin("LSTM", kernel_type=(0,))
def lstm_step(
    *inputs: Value | None,
    cell_activation: str,
    cell_clip: float,
    proj_clip: float,
    kernel_type: int,
    node: Call,
) -> Value:
    is_step = _required(inputs, 0).rank == 2
    outputs = _lstm(
        lambda x: unsqueeze(x, 0) if is_step else x, inputs, cell_activation, cell_clip, proj_clip, node
    )
    return squeeze(outputs, 0) if is_step else outputs


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", diagonal=(False,))
def sequence_lstm(
    *inputs: Value | None,
    cell_activation: str, cell_clip: float, proj_clip: float, time_major: bool, diagonal: bool, node: Call,
) -> Value:  # fmt: skip
    def swapped(x: Value) -> Value:
        return x if time_major else move_axis(x, 1, 0)

    return swapped(_lstm(swapped, inputs, cell_activation, cell_clip, proj_clip, node))


def _lstm(
    time_first: Callable[[Value], Value], inputs: Sequence[Value | None],
    activation: str, cell_clip: float, proj_clip: float, node: Call,
) -> Value:  # fmt: skip
    x = time_first(_required(inputs, 0))
    require(x.rank == 3 and len(inputs) in (20, 24), f"needs a sequence and 20 or 24 inputs, got {x}")
    hidden, memory = _required(inputs, slots.HIDDEN), _required(inputs, slots.MEMORY)
    if node.tensor(slots.MEMORY).is_quantized:
        return integer_lstm(node, time_first, cell_clip, proj_clip)

    def present(slot: int) -> bool:
        return slot < len(inputs) and inputs[slot] is not None

    def matrix(slot: int) -> Value:
        return move_axis(weights_for(x, _required(inputs, slot), node, slot), 0, -1)

    def vector(slot: int) -> Value:
        return dequantize(matrix(slot), node.tensor(slot).quantization)

    gates = range(0 if present(slots.INPUT_WEIGHTS) else 1, len(GATES))
    layer = Layer(
        concat([matrix(slots.INPUT_WEIGHTS + gate) for gate in gates], -1),
        concat([matrix(slots.RECURRENT_WEIGHTS + gate) for gate in gates], -1),
        concat([vector(slots.BIASES + gate) for gate in gates], -1),
    )
    kind = LstmCell(
        cell_activation=partial(activate, activation=activation),
        output_activation=partial(activate, activation=activation),
        coupled=None if present(slots.INPUT_WEIGHTS) else "input",
        peepholes={gate: vector(slot) for gate, slot in slots.PEEPHOLES.items() if present(slot)},
        norm_scales={
            GATES[gate]: vector(slots.NORM_SCALES + gate)
            for gate in gates
            if present(slots.NORM_SCALES + gate)
        },
        cell_clip=cell_clip,
        projection=matrix(slots.PROJECTION) if present(slots.PROJECTION) else None,
        projection_bias=vector(slots.PROJECTION_BIAS) if present(slots.PROJECTION_BIAS) else None,
        projection_clip=proj_clip,
    )
    batch, cells = x.shape[1], layer.input.shape[-1] // len(gates)
    first = reshape(hidden, (batch, layer.recurrent.shape[0])), reshape(memory, (batch, cells))
    outputs, last_hidden, last_memory = lstm(x, layer, *first, kind)
    node.update(slots.HIDDEN, reshape(last_hidden, hidden.shape))
    node.update(slots.MEMORY, reshape(last_memory, memory.shape))
    return outputs


def _required(inputs: Sequence[Value | None], slot: int) -> Value:
    x = inputs[slot] if slot < len(inputs) else None
    if x is None:
        raise ModelError(f"input {slot} is missing")
    return x
