"""Looking behind constant weights, to how the model stores them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnjit.graph import Array, Node, Value
from nnjit.ops.movement import Pad, Reshape, Slice, Transpose
from nnjit.ops.quantization import Dequantize
from nnjit.optimize.driver import Declined
from nnjit.optimize.matching import function_of, uniform


class IntegerWeights(NamedTuple):
    steps: Array
    """The stored integers less their zero point, as int8 if they fit and else as int16."""
    scale: Array
    """One for all, or one for each index of the last axis."""


def _trace_back(w: Value) -> tuple[Value, list[Node]]:
    """The constant that `w` is rearranged from, and the nodes that do so, in order."""
    moves: list[Node] = []
    while (node := w.producer) and (
        isinstance(node.op, Reshape | Transpose | Slice)
        or (isinstance(node.op, Pad) and uniform(node.inputs[1]) == 0)
    ):
        moves.insert(0, node)
        w = node.inputs[0]
    return w, moves


def is_dequantized(w: Value) -> bool:
    return isinstance(_trace_back(w)[0].op, Dequantize)


def is_stored_narrow(w: Value) -> bool:
    """Whether a backend could keep `w` in fewer bytes, as long as no rule computes with it."""
    source = _trace_back(w)[0]
    if source.producer and function_of(source.producer) == "cast":
        return source.producer.inputs[0].dtype.itemsize < w.dtype.itemsize
    return isinstance(source.op, Dequantize)


def integer_weights(w: Value) -> IntegerWeights | Declined:
    """The integers behind a constant that is dequantised, or that is itself made of small integers."""
    if not w.is_constant:
        return Declined("the weights are not constant")
    if w.dtype == np.int32:
        return _narrowed(w.array, np.ones((), np.float32))
    source, moves = _trace_back(w)
    if not source.producer or not isinstance(source.op, Dequantize):
        return Declined("the weights are not quantised")
    stored, scale, zero_point = (x.array for x in source.producer.inputs)
    if stored.itemsize > 1:
        return Declined(f"the weights are {stored.dtype}")
    if stored.dtype != np.int8 or zero_point.any():
        stored = stored.astype(np.int16) - zero_point.astype(np.int16)
    per_column = scale.reshape(()) if scale.size == 1 else _column_scales(scale, stored.shape, moves)
    if per_column is None:
        return Declined("the weights' scale varies within an output channel")
    return _narrowed(_replay(moves, stored, 0), per_column)


def _narrowed(steps: Array, scale: Array) -> IntegerWeights | Declined:
    if steps.dtype == np.int8:
        return IntegerWeights(steps, scale)
    low, high = steps.min(initial=0), steps.max(initial=0)
    if low < -255 or high > 255:
        return Declined("the weights have more than 8 bits")
    return IntegerWeights(steps.astype(np.int8 if low >= -128 and high <= 127 else np.int16), scale)


def _replay(moves: list[Node], array: Array, fill: float) -> Array:
    for node in moves:
        array = node.op.reference(array, *[np.asarray(fill, array.dtype)] * isinstance(node.op, Pad))
    return array


def _column_scales(scale: Array, shape: tuple[int, ...], moves: list[Node]) -> Array | None:
    each = _replay(moves, np.broadcast_to(scale, shape), np.nan)  # Padding fits any scale.
    distinct = each[tuple(slice(None if stride else 1) for stride in each.strides[:-1])]
    rows = distinct.reshape(-1, distinct.shape[-1])
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    return np.nan_to_num(low, nan=1) if np.array_equal(low, high, equal_nan=True) else None
