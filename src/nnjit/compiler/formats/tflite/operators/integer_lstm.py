"""The fully quantised LSTM, which rounds wherever TFLite's does: its state would amplify any difference.

Numbers here count steps. A gate's sum has 12 fractional bits and its opening 15, both within 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.fixed_point import LOWEST, ONE, sigmoid_table, tanh_table
from nnjit.compiler.formats.tflite.operators import lstm_slots as slots
from nnjit.compiler.formats.tflite.quantization import dequantize
from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import Array, Value, constant, integer_range
from nnjit.compiler.ops.elementwise import apply, cast, clip, clip_magnitude
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import concat, move_axis, reshape, split
from nnjit.compiler.ops.recurrent import GATES, NORM_EPSILON, Gate, Layer, recur
from nnjit.compiler.ops.reduction import normalize
from nnjit.errors import ModelError, require
from nnjit.types import Quantization

_SUM_STEP, _OPENING_STEP = np.float32(2**-12), np.float32(2**-15)


def integer_lstm(node: Call, x: Value, cell_clip: float, projection_clip: float) -> Value:
    """Return every step's output as real numbers, for the stored sequence `x` [time, batch, features]."""
    cell = _Cell(node, cell_clip, projection_clip)
    layer = Layer(cell.matrix(slots.INPUT_WEIGHTS), cell.matrix(slots.RECURRENT_WEIGHTS))
    hidden, memory = (node.values[node.tensor(slot)] for slot in (slots.HIDDEN, slots.MEMORY))
    first = [
        reshape(hidden, (x.shape[1], layer.recurrent.shape[0])),
        reshape(memory, (x.shape[1], cell.size)),
    ]
    weights = [layer.recurrent, *cell.operands.values()]

    def step(projected: Value, states: list[Value], inner: Callable[[Value], Value]) -> list[Value]:
        operands = {slot: inner(value) for slot, value in cell.operands.items()}
        recurred = cell.sums(states[0], slots.HIDDEN, inner(layer.recurrent), slots.RECURRENT_WEIGHTS)
        return cell.step(_saturated(projected + recurred), states[1], operands)

    bias = None if cell.is_normalised else concat([cell.operands[slots.BIASES + i] for i in cell.gates], 0)
    projected = _saturated(cell.sums(x, 0, layer.input, slots.INPUT_WEIGHTS, bias))
    outputs, last = recur(step, projected, layer, first, weights)
    node.update(slots.HIDDEN, reshape(last[0], hidden.shape))
    node.update(slots.MEMORY, reshape(last[1], memory.shape))
    return dequantize(outputs, node.tensor(slots.HIDDEN).quantization)


def integer_basic_lstm(node: Call, joined: Value) -> tuple[Value, Value, Value]:
    """Return the stored states after one step of the basic kernel, and the gates' sums.

    Its input and hidden state are uint8 with 7 fractional bits, and its memory has 11.
    """
    w, bias, memory = (node.tensor(slot) for slot in (2, 3, 4))
    require(round(math.log2(_scale(memory))) == -11, "the cell state's scale must be 2^-11")
    matrix = move_axis(_centered(node.read(w), _quantization(w)), 0, -1)
    total = _product(joined, Quantization(2**-7, 128), matrix, node.read(bias))
    sums, old = (
        _saturated(_rescaled(total, _scale(bias) / _SUM_STEP, halves_up=True)),
        cast(node.read(memory), np.int32),
    )
    tables = sigmoid_table(), tanh_table(3), sigmoid_table(), sigmoid_table()
    opening, candidate, forget, output = map(_looked_up, tables, split(sums, -1, [old.shape[-1]] * 4))

    def times(a: Value, b: Value) -> Value:
        return (a * b + 2**14) >> 15

    new = _saturated(_shifted(times(opening, candidate), 4) + times(forget, old))
    hidden = _shifted(times(output, _looked_up(tanh_table(3), _saturated(new * 2))), 8)
    return cast(clip(hidden + 128, 0, 255), np.uint8), cast(new, np.int16), cast(sums, np.int16)


class _Cell:
    def __init__(self, node: Call, cell_clip: float, projection_clip: float) -> None:
        self._node = node
        stored = {slot: node.values[tensor] for slot, tensor in enumerate(node.inputs) if tensor}
        self.operands = {
            slot: value
            for slot, value in stored.items()
            if slot >= slots.PEEPHOLES["input"] and slot not in (slots.HIDDEN, slots.MEMORY)
        }
        """What a step reads beside its states and the recurrent weights, by slot."""
        self.gates = range(0 if slots.INPUT_WEIGHTS in stored else 1, len(GATES))
        self.size = stored[slots.INPUT_WEIGHTS + 1].shape[0]
        self.is_normalised = slots.NORM_SCALES + 1 in stored
        self._memory_bits = -round(math.log2(self._scale(slots.MEMORY)))
        require(9 <= self._memory_bits <= 15, "the cell state's scale must be from 2^-15 to 2^-9")
        self._memory_limit = int(min(float(cell_clip / self._scale(slots.MEMORY)), ONE))
        self._projection_limit = int(min(float(projection_clip / self._scale(slots.HIDDEN)), ONE))

    def matrix(self, first_slot: int) -> Value:
        return concat([self._weights(first_slot + i, self._stored(first_slot + i)) for i in self.gates], -1)

    def sums(self, x: Value, slot: int, matrix: Value, first_slot: int, bias: Value | None = None) -> Value:
        """The share of `x` in the sums of all gates."""
        scales = [self._scale(first_slot + i) * self._scale(slot) / self._sum_step(i) for i in self.gates]
        total = _product(x, _quantization(self._node.tensor(slot)), matrix, bias)
        return _rescaled(total, np.repeat(scales, int(self.size)))

    def step(self, sums: Value, memory: Value, operands: Mapping[int, Value]) -> list[Value]:
        totals = dict(zip(self.gates, split(sums, -1, [self.size] * len(self.gates)), strict=True))

        def opening(gate: Gate, memory: Value) -> Value:
            index = GATES.index(gate)
            if index not in totals:
                return ONE - opening("forget", memory)
            total = totals[index]
            if (slot := slots.PEEPHOLES.get(gate, -1)) in operands:
                scale = self._scale(slot) * self._scale(slots.MEMORY) / self._sum_step(index)
                total = _saturated(total + _rescaled(memory * cast(operands[slot], np.int32), scale))
            if self.is_normalised:
                total = self._normalised(total, index, operands)
            return _looked_up(tanh_table(3) if gate == "cell" else sigmoid_table(), total)

        old = cast(memory, np.int32)
        added = _shifted(opening("input", old) * opening("cell", old), 30 - self._memory_bits)
        new = clip_magnitude(
            _saturated(_shifted(opening("forget", old) * old, 15) + added), self._memory_limit
        )
        shown = opening("output", new) * _looked_up(tanh_table(15 - self._memory_bits), new)
        return [self._hidden(shown, operands), cast(new, memory.dtype)]

    def _normalised(self, total: Value, index: int, operands: Mapping[int, Value]) -> Value:
        """The normalised number has 10 fractional bits until it has its weight and bias."""
        weight, bias = (cast(operands[slot + index], np.int64) for slot in (slots.NORM_SCALES, slots.BIASES))
        unit = cast(apply("round", normalize(cast(total, np.float32), [-1], NORM_EPSILON) * 1024), np.int64)
        scale = self._scale(slots.NORM_SCALES + index) / _SUM_STEP
        return _saturated(_rescaled(_shifted(unit * weight + bias, 10), scale))

    def _hidden(self, shown: Value, operands: Mapping[int, Value]) -> Value:
        state = self._node.tensor(slots.HIDDEN)
        if slots.PROJECTION not in operands:
            return _requantized(shown, _OPENING_STEP**2, state)
        inner = self._intermediate(4)
        narrow = _requantized(shown, _OPENING_STEP**2, inner)
        matrix = self._weights(slots.PROJECTION, operands[slots.PROJECTION])
        total = _product(narrow, _quantization(inner), matrix, operands.get(slots.PROJECTION_BIAS))
        hidden = _requantized(total, self._scale(slots.PROJECTION) * _scale(inner), state)
        return clip_magnitude(hidden, min(self._projection_limit, integer_range(state.dtype)[1]))

    def _sum_step(self, index: int) -> np.float32:
        return _scale(self._intermediate(index)) if self.is_normalised else _SUM_STEP

    def _intermediate(self, index: int) -> Tensor:
        """The four gates' sums, then the hidden state ahead of its projection."""
        tensors = self._node.operator.intermediates
        require(len(tensors) == 5, f"needs the scales of 5 intermediate tensors, got {len(tensors)}")
        return tensors[index]

    def _stored(self, slot: int) -> Value:
        return self._node.values[self._node.tensor(slot)]

    def _weights(self, slot: int, stored: Value) -> Value:
        return move_axis(_centered(stored, _quantization(self._node.tensor(slot))), 0, -1)

    def _scale(self, slot: int) -> np.float32:
        return _scale(self._node.tensor(slot))


def _quantization(tensor: Tensor) -> Quantization:
    found = tensor.quantization
    if found is None or found.axis is not None or found.scale <= 0:
        raise ModelError(f"tensor {tensor.name!r} needs one scale")
    return found


def _scale(tensor: Tensor) -> np.float32:
    return np.float32(_quantization(tensor).scale)


def _centered(x: Value, quantization: Quantization) -> Value:
    return cast(x, np.float32) - float(quantization.zero_point)


def _product(x: Value, quantization: Quantization, matrix: Value, bias: Value | None) -> Value:
    """Float32 adds whole numbers exactly up to 2^24, and a sum beyond that saturates its gate."""
    total = cast(matmul(_centered(x, quantization), matrix), np.int64)
    return total + cast(bias, np.int64) if bias else total


def _rescaled(x: Value, scale: Array | np.float32, *, halves_up: bool = False) -> Value:
    """`x * scale`, rounded twice: after a 31-bit multiplier, and after a shift."""
    fraction, exponent = np.frexp(np.clip(np.asarray(scale, np.float64), 2.0**-32, 2.0**16))
    multiplier = np.rint(np.ldexp(fraction, 31 + np.maximum(exponent, 0))).astype(np.int64)
    high = apply("shr", cast(x, np.int64) * constant(multiplier) + 2**30, 31)
    return cast(_shifted(high, np.maximum(-exponent, 0), halves_up=halves_up), np.int32)


def _shifted(x: Value, bits: Array | int, *, halves_up: bool = False) -> Value:
    """Return `x / 2^bits`. Halves go away from zero, or up as they do in ruy's products."""
    if not np.any(bits):
        return x
    half = constant((1 << np.asarray(bits, np.int64)) >> 1, x.dtype)
    raised = x + half if halves_up else x + half - cast(x < 0, x.dtype) * apply("min", half, 1)
    return apply("shr", raised, constant(bits, x.dtype))


def _requantized(x: Value, step: np.float32, target: Tensor) -> Value:
    steps = _rescaled(x, step / _scale(target)) + int(_quantization(target).zero_point)
    return cast(clip(steps, *integer_range(target.dtype)), target.dtype)


def _looked_up(table: Array, x: Value) -> Value:
    return cast(gather(constant(table), x - LOWEST, 0), np.int32)


def _saturated(x: Value) -> Value:
    return clip(x, LOWEST, ONE)
