"""Looking behind constant weights, to how the model stores them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.compiler.graph import Array, Node, Value
from nnjit.compiler.graph.values import dependency_order
from nnjit.compiler.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.compiler.optimize.driver import Declined
from nnjit.compiler.optimize.matching import function_of, uniform

LARGEST_STEP = 255
_SMALLEST_BLOCK = 16


class IntegerWeights(NamedTuple):
    steps: Array
    """The stored integers less their zero point, as int8 if they fit and else as int16."""
    scale: Array
    """One for all, or one for each index of the last axis."""


def _is_source(value: Value) -> bool:
    if value.producer and isinstance(value.op, Pad):
        return uniform(value.producer.inputs[1]) != 0
    return not isinstance(value.op, Reshape | Transpose | Slice | Concat)


def _moved(node: Node) -> Sequence[Value]:
    return node.inputs[:1] if isinstance(node.op, Pad) else node.inputs


def _trace_back(w: Value) -> tuple[list[Value], list[Node]]:
    """The values that `w` is arranged from, and the nodes that do so, in order."""
    if not w.producer or _is_source(w):
        return [w], []
    moves = dependency_order([w.producer], lambda x: _is_source(x) or x.rank == 0)
    return [x for node in moves for x in _moved(node) if _is_source(x) or x.rank == 0], moves


def is_dequantized(w: Value) -> bool:
    return all(isinstance(source.op, Dequantize) for source in _trace_back(w)[0])


def is_stored_narrow(w: Value) -> bool:
    """Whether a backend could keep `w` in fewer bytes, as long as no rule computes with it."""
    widened = [source.producer for source in _trace_back(w)[0]]
    return all(
        node is not None
        and (isinstance(node.op, Dequantize) or function_of(node) == "cast")
        and node.inputs[0].dtype.itemsize < w.dtype.itemsize
        for node in widened
    )


def integer_weights(w: Value) -> IntegerWeights | Declined:
    """The integers behind a constant that is dequantised, or that is itself made of small integers."""
    if not w.is_constant:
        return Declined("the weights are not constant")
    if w.dtype == np.int32:
        return _narrowed(w.array, np.ones((), np.float32))
    sources, moves = _trace_back(w)
    steps, scales = {}, {}
    for source in sources:
        if not source.producer or not isinstance(source.op, Dequantize):
            return Declined("the weights are not quantised")
        stored, scale, zero_point = (x.array for x in source.producer.inputs)
        if stored.itemsize > 1:
            return Declined(f"the weights are {stored.dtype}")
        if not np.isfinite(scale).all():
            return Declined("the weights' scale is not finite")
        is_ready = stored.dtype == np.int8 and not zero_point.any()
        steps[source] = stored if is_ready else stored.astype(np.int16) - zero_point.astype(np.int16)
        scales[source] = np.broadcast_to(scale, stored.shape)
    per_column = _column_scales(_replay(w, moves, scales, np.nan))  # Padding fits any scale.
    if per_column is None:
        return Declined("the weights' scale varies within an output channel")
    return _narrowed(_replay(w, moves, steps, 0), per_column)


class BlockWeights(NamedTuple):
    """weight = code * scale + offset."""

    codes: Array
    """uint8 [depth, columns]."""
    scales: Array
    """[blocks, columns], for equal blocks of the depth."""
    offsets: Array


def block_weights(w: Value) -> BlockWeights | None:
    """A matrix that is dequantised in blocks of a multiple of 4 along its depth, or in one such block."""
    sources, moves = _trace_back(w)
    nodes = [x.producer for x in sources if x.producer and isinstance(x.op, Dequantize)]
    if len(nodes) < len(sources) or any(isinstance(move.op, Pad) for move in moves):
        return None
    if any(node.inputs[0].dtype.itemsize > 1 for node in nodes):
        return None

    def arranged(index: int, dtype: type) -> Array:
        parts: dict[Value, Array] = {
            n.output: np.broadcast_to(n.inputs[index].array.astype(dtype), n.inputs[0].array.shape)
            for n in nodes
        }
        return _replay(w, moves, parts, 0).reshape(-1, int(w.shape[-1]))

    codes, scales, zeros = arranged(0, np.int16), arranged(1, np.float32), arranged(2, np.int16)
    changes = np.nonzero(((scales[1:] != scales[:-1]) | (zeros[1:] != zeros[:-1])).any(1))[0] + 1
    block, least = math.gcd(len(codes), *changes.tolist()), codes.min()
    if block % 4 or block < _SMALLEST_BLOCK or codes.max() - least > LARGEST_STEP:
        return None
    return BlockWeights(
        (codes - least).astype(np.uint8), scales[::block], (least - zeros[::block]) * scales[::block]
    )


def _narrowed(steps: Array, scale: Array) -> IntegerWeights | Declined:
    if steps.dtype == np.int8:
        return IntegerWeights(steps, scale)
    low, high = steps.min(initial=0), steps.max(initial=0)
    if low < -LARGEST_STEP or high > LARGEST_STEP:
        return Declined("the weights have more than 8 bits")
    return IntegerWeights(steps.astype(np.int8 if low >= -128 and high <= 127 else np.int16), scale)


def _replay(w: Value, moves: Sequence[Node], sources: Mapping[Value, Array], fill: float) -> Array:
    """What `w` would hold if its sources held these arrays."""
    arrays = dict(sources)
    for node in moves:
        inputs = [arrays[x] for x in _moved(node)]
        if isinstance(node.op, Pad):
            inputs.append(np.asarray(fill, inputs[0].dtype))
        arrays[node.output] = node.op.reference(*inputs)
    return arrays[w]


def _column_scales(each: Array) -> Array | None:
    distinct = each[tuple(slice(None if stride else 1) for stride in each.strides)]
    rows = distinct.reshape(-1, distinct.shape[-1])
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    return np.nan_to_num(low, nan=1).squeeze() if np.array_equal(low, high, equal_nan=True) else None
