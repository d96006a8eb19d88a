"""Recurrent layers. Their states are variable tensors, which each run overwrites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from nnjit.compiler.formats.tflite.emitter import Call, activate
from nnjit.compiler.formats.tflite.operators import lstm_slots as slots
from nnjit.compiler.formats.tflite.operators.integer_lstm import integer_basic_lstm, integer_lstm
from nnjit.compiler.formats.tflite.operators.matmuls import add_bias, weights_for
from nnjit.compiler.formats.tflite.quantization import dequantize, stored_as
from nnjit.compiler.formats.tflite.records import File, Operator
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.graph import Value, equal, is_float
from nnjit.compiler.ops.elementwise import apply, where
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import concat, flip, move_axis, narrow, reshape, split, squeeze, unsqueeze
from nnjit.compiler.ops.recurrent import GATES, Layer, LstmCell, lstm, rnn, sigmoid, tanh
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

_BASIC_KERNEL = 1


@builtin("RNN")
def rnn_step(x: Value, *operands: Value, cell_activation: str, node: Call) -> Value:
    return squeeze(_rnn(node, unsqueeze(x, 0), cell_activation), 0)


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(x: Value, *operands: Value, time_major: bool, cell_activation: str, node: Call) -> Value:
    return _swapped(_rnn(node, _swapped(x, time_major), cell_activation), time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    *inputs: Value | None, time_major: bool, cell_activation: str, merge_outputs: bool, node: Call
) -> list[Value]:
    require(len(inputs) == 12, f"needs 12 inputs, got {len(inputs)}")
    layer = partial(_rnn, activation=cell_activation)
    return _both_ways(node, layer, slots.RNN_DIRECTIONS, slots.RNN_AUXILIARY, time_major, merge_outputs)


def _rnn(node: Call, x: Value, activation: str) -> Value:
    """The inputs are the sequence, its weights, the recurrent ones, the bias and the state."""
    w, recurrent, state = _input_matrix(node, x, 1, 5), _matrix(node, x, 2), node.real(4)
    require(x.rank == 3 and w.rank == recurrent.rank == 2, f"weights {node.tensor(1).name!r} do not fit {x}")
    first = reshape(state, (x.shape[1], w.shape[1]))
    outputs, last = rnn(x, Layer(w, recurrent, node.real(3)), first, partial(activate, activation=activation))
    node.update(4, reshape(last, state.shape))
    return outputs


def _has_8_bit_gates(operator: Operator, file: File) -> str | None:
    return "8-bit gates" if len(operator.intermediates) == 12 else None


@builtin("LSTM", Domain.STORED, lacks=_has_8_bit_gates, kernel_type=(0, _BASIC_KERNEL))
def lstm_step(
    x: Value, *operands: Value | None,
    cell_activation: str, cell_clip: float, proj_clip: float, kernel_type: int, node: Call,
) -> Value | list[Value]:  # fmt: skip
    if kernel_type == _BASIC_KERNEL:
        return _basic_lstm(node)
    outputs = _lstm(node, unsqueeze(x, 0) if x.rank == 2 else x, cell_activation, cell_clip, proj_clip)
    return squeeze(outputs, 0) if x.rank == 2 else outputs


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", Domain.STORED)
def sequence_lstm(
    x: Value, *operands: Value | None,
    cell_activation: str, cell_clip: float, proj_clip: float, time_major: bool, node: Call,
) -> Value:  # fmt: skip
    return _swapped(_lstm(node, _swapped(x, time_major), cell_activation, cell_clip, proj_clip), time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM", Domain.STORED)
def bidirectional_lstm(
    *inputs: Value | None,
    cell_activation: str, cell_clip: float, proj_clip: float, merge_outputs: bool, time_major: bool,
    node: Call,
) -> list[Value]:  # fmt: skip
    require(len(inputs) == 48, f"needs 48 inputs, got {len(inputs)}")
    layer = partial(_lstm, activation=cell_activation, cell_clip=cell_clip, proj_clip=proj_clip)
    return _both_ways(node, layer, slots.LSTM_DIRECTIONS, slots.LSTM_AUXILIARY, time_major, merge_outputs)


def _lstm(node: Call, x: Value, activation: str, cell_clip: float, proj_clip: float) -> Value:
    require(x.rank == 3, f"needs a sequence of rank 3, got {x}")
    if node.tensor(slots.MEMORY).is_quantized:
        return integer_lstm(node, x, cell_clip, proj_clip)
    x = dequantize(x, node.tensor(0).quantization)
    hidden, memory = node.real(slots.HIDDEN), node.real(slots.MEMORY)

    def optional(slot: int) -> Value | None:
        return _matrix(node, x, slot) if node.has(slot) else None

    def recurrent(slot: int) -> Value:
        """A vector stands for a diagonal matrix."""
        w = _matrix(node, x, slot)
        square = (w.size, w.size)
        return where(apply("eq", positions(square, 0), positions(square, 1)), w, 0) if w.rank == 1 else w

    gates = range(0 if node.has(slots.INPUT_WEIGHTS) else 1, len(GATES))
    layer = Layer(
        concat(
            [_input_matrix(node, x, slots.INPUT_WEIGHTS + i, slots.AUXILIARY_WEIGHTS + i) for i in gates], -1
        ),
        concat([recurrent(slots.RECURRENT_WEIGHTS + gate) for gate in gates], -1),
        concat([_matrix(node, x, slots.BIASES + gate) for gate in gates], -1),
    )
    kind = LstmCell(
        cell_activation=partial(activate, activation=activation),
        output_activation=partial(activate, activation=activation),
        coupled=None if node.has(slots.INPUT_WEIGHTS) else "input",
        peepholes={gate: w for gate, slot in slots.PEEPHOLES.items() if (w := optional(slot))},
        norm_scales={GATES[gate]: w for gate in gates if (w := optional(slots.NORM_SCALES + gate))},
        cell_clip=cell_clip,
        projection=optional(slots.PROJECTION),
        projection_bias=optional(slots.PROJECTION_BIAS),
        projection_clip=proj_clip,
    )
    batch, cells = x.shape[1], layer.input.shape[-1] // len(gates)
    first = reshape(hidden, (batch, layer.recurrent.shape[0])), reshape(memory, (batch, cells))
    outputs, last_hidden, last_memory = lstm(x, layer, *first, kind)
    node.update(slots.HIDDEN, reshape(last_hidden, hidden.shape))
    node.update(slots.MEMORY, reshape(last_memory, memory.shape))
    return outputs


def _basic_lstm(node: Call) -> list[Value]:
    """One step, with one matrix for all gates. It gives both states, and the product's two ends."""
    x, hidden, w, bias, memory = (node.read(node.tensor(slot)) for slot in range(5))
    joined = concat([x, hidden], -1)
    if is_float(x.dtype):
        sums = matmul(joined, move_axis(w, 0, -1)) + bias
        opening, candidate, forget, output = split(sums, -1, [memory.shape[-1]] * 4)
        memory = sigmoid(opening) * tanh(candidate) + sigmoid(forget) * memory
        hidden = sigmoid(output) * tanh(memory)
    else:
        hidden, memory, sums = integer_basic_lstm(node, joined)
    node.update(1, hidden)
    node.update(4, memory)
    return [hidden, memory, joined, sums]


@builtin("SVDF")
def svdf(
    x: Value, features: Value, filters: Value, bias: Value | None, state: Value,
    *, rank: int, cell_activation: str, node: Call,
) -> Value:  # fmt: skip
    """Each feature of `x` joins a queue, which a filter weighs. Each `rank` of those add up to an output."""
    fits = x.rank == features.rank == filters.rank == 2 and rank > 0 and equal(filters.shape[0] % rank, 0)
    require(fits, f"weights {features.type} and {filters.type} of rank {rank} do not fit {x}")
    (count, length), batch, queues = filters.shape, x.shape[0], node.tensor(4)
    newest = stored_as(queues, unsqueeze(matmul(x, _matrix(node, x, 1)), -1))
    older = narrow(reshape(node.read(queues), (batch, count, length)), 2, 1, length - 1)
    node.update(4, reshape(concat([older, newest], 2), state.shape))
    weighed = reshape(node.real(4), (batch, count, length)) * weights_for(x, filters, node, 2)
    y = reduce("sum", reshape(weighed, (batch, count // rank, rank * length)), [2], keep=False)
    y = add_bias(y, bias, node, operands=(4, 2))
    # The integer kernel insists on RELU, but leaves it to the range of the output.
    return y if queues.is_quantized else activate(y, cell_activation)


def _both_ways(
    node: Call, layer: Callable[[Call, Value], Value], directions: Iterable[Sequence[int]], auxiliary: int,
    time_major: bool, merge_outputs: bool,
) -> list[Value]:  # fmt: skip
    """Run a one-way layer forwards and backwards, each time on the inputs that its direction lists.

    An auxiliary sequence with weights of its own joins both directions. Without, it is the backward input.
    """
    forward = backward = node.real(0)
    if node.has(auxiliary):
        backward = node.real(auxiliary)
        if any(node.inputs[auxiliary + 1 :]):
            forward = backward = concat([forward, backward], -1)
    tensors = [*node.inputs, None]  # Slot -1 is an absent input.
    ahead, back = (
        replace(node, operator=replace(node.operator, inputs=tuple(tensors[slot] for slot in direction)))
        for direction in directions
    )
    forward, backward = _swapped(forward, time_major), _swapped(backward, time_major)
    outputs = [
        _swapped(y, time_major) for y in (layer(ahead, forward), flip(layer(back, flip(backward, 0)), 0))
    ]
    return [concat(outputs, -1)] if merge_outputs else outputs


def _swapped(x: Value, time_major: bool) -> Value:
    return x if time_major else move_axis(x, 1, 0)


def _matrix(node: Call, x: Value, slot: int) -> Value:
    """Return the real weights in `slot`, with their outputs last."""
    return move_axis(weights_for(x, node.real(slot), node, slot), 0, -1)


def _input_matrix(node: Call, x: Value, slot: int, auxiliary: int) -> Value:
    """Return the weights of the input, and below them any of an auxiliary input."""
    return concat([_matrix(node, x, each) for each in (slot, auxiliary) if each == slot or node.has(each)], 0)
