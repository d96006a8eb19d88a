"""Matmuls and sums of quantised tensors become exact integer operators, scaled once at the end."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.graph import Graph, Node, Op, Value, constant, is_float, product
from nnjit.compiler.ops.elementwise import Map, cast
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Reshape, Transpose, pad
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.compiler.ops.reduction import Reduce, reduce
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    is_8_bit,
    is_per_channel,
    is_private,
    operands,
    producer,
    uniform,
    with_constant,
)
from nnjit.compiler.optimize.reshaping import reshaped
from nnjit.compiler.optimize.rules.quantized import grid
from nnjit.compiler.optimize.weights import LARGEST_STEP, integer_weights, is_dequantized

_LARGEST_SUM = 2**31 - 1
_ROOM_FOR_A_BIAS = 2**29
_NO_INTEGER_FORM = "it has no integer form"


class _Activation(NamedTuple):
    stored: Value
    zero_point: Value
    scale: Value | None = None


def _activation(x: Value) -> _Activation | None:
    """The narrow integers behind a `Dequantize`, or behind an importer's `less_zero_point`."""
    if node := producer(x, Dequantize):
        stored, scale, zero_point = node.inputs
        return _Activation(stored, zero_point, scale)
    if x.dtype == np.int32 and (view := producer(x, Reshape, Transpose)):  # Such as to put the channels last.
        if not (found := _activation(view.inputs[0])) or found.zero_point.size != 1:
            return None
        return found._replace(stored=view.op.apply(found.stored)[0])
    wide, zero_point = operands(x, "sub") or (x, constant(0, np.int32))
    if x.dtype != np.int32 or wide.shape != x.shape or not (inner := operands(wide, "cast")):
        return None
    if narrow := operands(zero_point, "cast"):
        return _Activation(inner[0], narrow[0]) if narrow[0].dtype == inner[0].dtype else None
    is_exact = zero_point.is_constant and (cast(zero_point, inner[0].dtype).array == zero_point.array).all()
    return _Activation(inner[0], cast(zero_point, inner[0].dtype)) if is_exact else None


@rule(Conv, MatMul)
def multiply_integers(graph: Graph, node: Node, op: Conv | MatMul) -> Outcome:
    """sum((x - z) * w) = sum(x * w) - z * sum(w), where padding reads as the zero point z."""
    x, w = node.inputs
    if not (activation := _activation(x)):
        return Declined("its input is not quantised") if is_float(x.dtype) and is_dequantized(w) else None
    stored, zero_point, scale = activation
    if not is_8_bit(stored) or x.dtype not in (np.float32, np.int32):
        return Declined(f"its input is {stored.dtype} for {x.dtype}, not 8 bits for float32")
    for part in filter(None, (zero_point, scale)):
        if part.size != 1 and (isinstance(op, Conv) or part.shape[-1] != 1):
            return Declined("its input is quantised per channel")
    if 0 in w.shape or (isinstance(op, Conv) and op.fill):
        return None
    if isinstance(weights := integer_weights(w), Declined):
        return weights
    steps = weights.steps
    summed = tuple(range(steps.ndim - 1)) if isinstance(op, Conv) else (steps.ndim - 2,)
    if _largest_total(op, constant(steps)) > _LARGEST_SUM - _ROOM_FOR_A_BIAS:
        return Declined("its sums may overflow 32 bits")

    zero = uniform(zero_point)
    if isinstance(op, Conv) and zero is not None:
        op = replace(op, fill=int(zero))
    elif isinstance(op, Conv) and op.window.is_padded:
        stored = pad(stored, [(0, 0), *op.window.pads, (0, 0)], fill=zero_point)
        op = replace(op, window=replace(op.window, pads=((0, 0),) * len(op.window.pads)))
    (total,) = op.apply(stored, constant(steps))
    if zero != 0:
        sums = steps.sum(summed, np.int32, keepdims=isinstance(op, MatMul) and steps.ndim > 2)
        total = total + cast(_scalar_if_single(zero_point), np.int32) * constant(-sums)
    if scale is None:
        return total
    return cast(total, np.float32) * (_scalar_if_single(scale) * constant(weights.scale))


@rule(MatMul)
def multiply_two_activations(graph: Graph, node: Node, op: MatMul) -> Outcome:
    """sum((a - y) * (b - z)) = sum(a * b) - z * sum(a) - y * sum(b - z), which holds as int32 wraps."""
    left, right = map(_activation, node.inputs)
    if node.output.dtype != np.int32 or node.inputs[1].is_constant or not left or not right:
        return None
    if not all(is_8_bit(x.stored) and x.zero_point.size == 1 for x in (left, right)):
        return None
    (a, y), (b, z) = _with_type(left, np.uint8), _with_type(right, np.int8)
    total = MatMul.of(a, b)
    if uniform(z) != 0:
        total = total - z * reduce("sum", cast(a, np.int32), [-1])
    return total if uniform(y) == 0 else total - y * reduce("sum", cast(b, np.int32) - z, [-2])


def _with_type(x: _Activation, dtype: type[np.uint8 | np.int8]) -> tuple[Value, Value]:
    """Return the stored integers and their int32 zero point, both shifted by 128 if the type is another."""
    shift = int(np.iinfo(dtype).min) - int(np.iinfo(x.stored.dtype).min)
    stored = cast(cast(x.stored, np.int32) + shift, dtype) if shift else x.stored
    return stored, cast(_scalar_if_single(x.zero_point), np.int32) + shift


def _largest_total(op: Op, w: Value) -> int:
    """A bound on the magnitude of a product of 8-bit integers with the steps `w`."""
    depth = product(w.shape[:-1]) if isinstance(op, Conv) else w.shape[-2]
    return int(depth) * LARGEST_STEP * (128 if w.dtype == np.int8 else LARGEST_STEP)


def _scalar_if_single(x: Value) -> Value:
    return reshaped(x, ()) if x.size == 1 else x


@rule("add")
def add_bias_as_integers(graph: Graph, node: Node, op: Map) -> Outcome:
    """cast(total) * scale + bias, where the bias is a whole number of steps of that scale."""
    if not (biased := with_constant(node.output, "add")) or not (scaled := with_constant(biased[0], "mul")):
        return None
    (real, bias), (steps, scale) = biased, scaled
    if not (inner := operands(steps, "cast")) or not is_per_channel(bias) or not is_per_channel(scale):
        return None
    total, offset = with_constant(inner[0], "add") or (inner[0], None)
    core = producer(total, Conv, MatMul)
    if not core or not is_8_bit(core.inputs[0]) or not core.inputs[1].is_constant:
        return None
    if not all(is_private(graph, x) for x in (real, steps)):
        return None
    with np.errstate(all="ignore"):
        exact = (bias.array.astype(np.float64) / scale.array).ravel()
        whole = np.rint(exact)
        is_whole = np.abs(exact - whole) <= np.abs(exact) * 2**-21
    if real.dtype != np.float32 or not is_whole.all():
        return Declined("the bias is not on the product's grid")
    addends = [whole] if offset is None else [whole, offset.array.astype(np.float64)]
    room = _LARGEST_SUM - _largest_total(core.op, core.inputs[1])
    if sum(np.abs(x).max(initial=0) for x in addends) > room:
        return Declined("the sum may overflow 32 bits")
    added = constant(whole, np.int32)
    return cast(total + (added if offset is None else offset + added), np.float32) * scale


@rule(Pool, Reduce)
def sum_integers(graph: Graph, node: Node, op: Pool | Reduce) -> Outcome:
    source = producer(node.inputs[0], Dequantize)
    if op.function not in ("sum", "mean") or not source or not is_8_bit(stored := source.inputs[0]):
        return None
    count = product(op.window.kernel if isinstance(op, Pool) else [stored.shape[axis] for axis in op.axes])
    if not (found := grid(source)) or not isinstance(count, int) or not 0 < count < _LARGEST_SUM // 256:
        return Declined("the scale varies, or the sum's length is open or too great")
    scale, zero_point, wide = found[0], cast(found[1], np.int32), cast(stored, np.int32)
    if isinstance(op, Reduce):
        total = reduce("sum", wide, op.axes) + zero_point * -count
    elif not op.window.is_padded:
        total = op.apply(wide)[0] + zero_point * -count
    elif stored.type.with_shape(space := stored.shape[1:-1]).is_static:
        zeros = constant(np.ones([1, *map(int, space), 1], np.int32)) * -zero_point
        total = op.apply(wide)[0] + op.apply(zeros)[0]
    else:
        total = op.apply(wide - zero_point)[0]
    return cast(total, np.float32) * (scale / count if op.function == "mean" else scale)


@rule("mul")
def merge_integer_scales(graph: Graph, node: Node, op: Map) -> Outcome:
    """An average's divisor joins the scale of its integer sum."""
    if not (outer := with_constant(node.output, "mul")) or not is_private(graph, outer[0]):
        return None
    if not (inner := with_constant(outer[0], "mul")) or not (source := operands(inner[0], "cast")):
        return None
    total, _ = with_constant(source[0], "add") or (source[0], None)
    is_sum = total.dtype == np.int32 and producer(total, Conv, MatMul, Pool)
    is_small = inner[1].size == 1 or is_per_channel(outer[1])
    if not is_sum or not is_small or outer[0].dtype != np.float32:
        return None
    scale = inner[1] * outer[1]
    return inner[0] * scale if np.isfinite(scale.array).all() else Declined("the joint scale is not finite")


def float_leftovers(graph: Graph) -> list[tuple[str, str]]:
    """The products of an optimised graph that have quantised operands but compute in float, and why."""
    found: list[tuple[str, str]] = []
    for node in graph.nodes:
        for body in node.op.bodies:
            with body.entered():
                found += float_leftovers(body)
        if isinstance(node.op, Conv | MatMul | Attention) and any(map(is_dequantized, node.inputs)):
            is_product = not isinstance(node.op, Attention)
            outcome = multiply_integers.attempt(graph, node, node.op) if is_product else None
            found.append((node.name, outcome.reason if isinstance(outcome, Declined) else _NO_INTEGER_FORM))
    return list(dict.fromkeys(found))


RULES = (
    multiply_integers,
    multiply_two_activations,
    add_bias_as_integers,
    sum_integers,
    merge_integer_scales,
)
