"""Recurrent layers. Their states are variable tensors, which each run overwrites."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nnjit.errors import require
from nnjit.formats.tflite.emitter import Call, activate
from nnjit.formats.tflite.operators.products import weights_for
from nnjit.formats.tflite.quantization import dequantize, stored_as
from nnjit.formats.tflite.registry import builtin
from nnjit.graph import Value, integer_range
from nnjit.ops.movement import concat, move_axis, reshape, squeeze, unsqueeze
from nnjit.ops.recurrent import GATES, Gate, Layer, LstmCell, lstm, rnn

# The slots of an LSTM's inputs. Each group has one for each gate, but the cell gate has no peephole.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORM_SCALES = 1, 5, 12, 20
_PEEPHOLES: dict[Gate, int] = {"input": 9, "forget": 10, "output": 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _MEMORY = 16, 17, 18, 19

_GATE_RANGE = 8.0
"""An integer LSTM holds its gates' sums with 3 whole bits and 12 fractional ones."""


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
    outputs = sequence_rnn(
        unsqueeze(x, 0),
        w,
        recurrent,
        bias,
        state,
        time_major=True,
        cell_activation=cell_activation,
        node=node,
    )
    return squeeze(outputs, 0)


@builtin("LSTM", kernel_type=(0,))
def lstm_step(
    *inputs: Value | None,
    cell_activation: str,
    cell_clip: float,
    proj_clip: float,
    kernel_type: int,
    node: Call,
) -> Value:
    x = _required(inputs, 0)
    outputs = _lstm(
        unsqueeze(x, 0) if x.rank == 2 else x, inputs, cell_activation, cell_clip, proj_clip, node
    )
    return squeeze(outputs, 0) if x.rank == 2 else outputs


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", diagonal=(False,))
def sequence_lstm(
    *inputs: Value | None,
    cell_activation: str, cell_clip: float, proj_clip: float, time_major: bool, diagonal: bool, node: Call,
) -> Value:  # fmt: skip
    x = _required(inputs, 0)
    outputs = _lstm(
        x if time_major else move_axis(x, 1, 0), inputs, cell_activation, cell_clip, proj_clip, node
    )
    return outputs if time_major else move_axis(outputs, 0, 1)


def _lstm(
    x: Value, inputs: Sequence[Value | None], activation: str, cell_clip: float, proj_clip: float, node: Call
) -> Value:
    require(x.rank == 3 and len(inputs) in (20, 24), f"needs a sequence and 20 or 24 inputs, got {x}")

    def present(slot: int) -> bool:
        return slot < len(inputs) and inputs[slot] is not None

    def matrix(slot: int) -> Value:
        return move_axis(weights_for(x, _required(inputs, slot), node, slot), 0, -1)

    def vector(slot: int) -> Value:
        return dequantize(matrix(slot), node.tensor(slot).quantization)

    def as_stored(slot: int, state: Value) -> Value:
        return dequantize(stored_as(node.tensor(slot), state), node.tensor(slot).quantization)

    gates = range(0 if present(_INPUT_WEIGHTS) else 1, len(GATES))
    layer = Layer(
        concat([matrix(_INPUT_WEIGHTS + gate) for gate in gates], -1),
        concat([matrix(_RECURRENT_WEIGHTS + gate) for gate in gates], -1),
        concat([vector(_BIASES + gate) for gate in gates], -1),
    )
    hidden, memory = _required(inputs, _HIDDEN), _required(inputs, _MEMORY)
    if (stored := node.tensor(_MEMORY)).quantization and stored.is_quantized:
        widest = integer_range(stored.dtype)[1] * float(stored.quantization.scale)
        cell_clip = min(cell_clip, widest) if cell_clip > 0 else widest
    kind = LstmCell(
        cell_activation=partial(activate, activation=activation),
        output_activation=partial(activate, activation=activation),
        coupled=None if present(_INPUT_WEIGHTS) else "input",
        peepholes={gate: vector(slot) for gate, slot in _PEEPHOLES.items() if present(slot)},
        norm_scales={
            GATES[gate]: vector(_NORM_SCALES + gate) for gate in gates if present(_NORM_SCALES + gate)
        },
        cell_clip=cell_clip,
        projection=matrix(_PROJECTION) if present(_PROJECTION) else None,
        projection_bias=vector(_PROJECTION_BIAS) if present(_PROJECTION_BIAS) else None,
        projection_clip=proj_clip,
        input_clip=_GATE_RANGE if stored.is_quantized and not present(_NORM_SCALES + 1) else 0,
        round_hidden=partial(as_stored, _HIDDEN),
    )
    batch, cells = x.shape[1], layer.input.shape[-1] // len(gates)
    first = reshape(hidden, (batch, layer.recurrent.shape[0])), reshape(memory, (batch, cells))
    outputs, last_hidden, last_memory = lstm(x, layer, *first, kind)
    node.update(_HIDDEN, reshape(last_hidden, hidden.shape))
    node.update(_MEMORY, reshape(last_memory, memory.shape))
    return outputs


def _required(inputs: Sequence[Value | None], slot: int) -> Value:
    x = inputs[slot] if slot < len(inputs) else None
    require(x is not None, f"input {slot} is missing")
    assert x is not None
    return x
