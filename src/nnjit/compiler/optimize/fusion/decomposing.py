"""Turning reductions and quantisation into `Map` nodes, in their shortest form."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import Graph, Node, Op, Value, constant, integer_range
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip, where
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.optimize.driver import Outcome, rule
from nnjit.compiler.optimize.matching import (
    function_of,
    is_private,
    operands,
    producer,
    uniform,
    with_constant,
)

_DEEPEST_CHAIN = 8


@rule(AlongAxes, Quantize, Dequantize)
def decompose(graph: Graph, node: Node, op: Op) -> Outcome:
    result = op.decompose(*node.inputs)
    return result and reshape(result, node.output.shape)


@rule(Dequantize)
def dequantize_as_map(graph: Graph, node: Node, op: Dequantize) -> Outcome:
    """One `Map`, which its readers can repeat. float32 holds the difference of 16-bit integers exactly."""
    x, scale, zero_point = node.inputs
    if x.dtype.itemsize > 2 or x.dtype.kind not in "iu" or scale.dtype != np.float32:
        return None
    steps, factor = input_term(0, x.dtype).cast(np.float32), input_term(1, np.float32)
    if uniform(zero_point) == 0:
        return Map.of(x, scale, term=steps * factor)
    return Map.of(x, scale, cast(zero_point, np.float32), term=(steps - input_term(2, np.float32)) * factor)


@rule(Quantize)
def quantize_as_maps(graph: Graph, node: Node, op: Quantize) -> Outcome:
    """Clamps before it join its own, and its division joins the multipliers of an integer computation."""
    x, scale, zero_point = node.inputs
    if zero_point.dtype.itemsize > 2 or x.dtype != np.float32:
        return None
    low, high = integer_range(zero_point.dtype)
    step, zero = uniform(scale), uniform(zero_point)
    steps = None
    if step is not None and zero is not None and 0 < step < np.inf:
        while is_private(graph, x) and (clamp := with_constant(x, "max") or with_constant(x, "min")):
            bound = uniform(clamp[1])
            if bound is None or np.isnan(bound):
                break
            (level,) = op.run(
                [np.asarray(bound, x.dtype), np.asarray(step, x.dtype), zero_point.array], [], {}
            )
            limit = min(max(int(level.item(0)), low), high)
            low, high = (limit, high) if function_of(x.producer) == "max" else (low, limit)
            x = clamp[0]
        steps = _divided(graph, x, step, _DEEPEST_CHAIN)
    rounded = apply("round", steps or x / scale)
    shifted = rounded if zero == 0 else rounded + cast(zero_point, np.float32)
    return reshape(cast(clip(shifted, low, high), zero_point.dtype), node.output.shape)


def _divided(graph: Graph, x: Value, step: float, depth: int) -> Value | None:
    """`x / step` at no cost, by changing the constants that scale integers on the way to `x`."""

    def over_step(c: Value) -> Value | None:
        with np.errstate(over="ignore"):
            quotient = constant(c.array.astype(np.float64) / step, np.float32)
        return quotient if (np.isfinite(quotient.array) == np.isfinite(c.array)).all() else None

    def inner(operand: Value) -> Value | None:
        return _divided(graph, operand, step, depth - 1)

    if x.is_constant:
        return over_step(x)
    if (node := producer(x, Dequantize)) and node.inputs[1].is_constant:
        stored, scale, zero_point = node.inputs
        return (factor := over_step(scale)) and Dequantize.of(stored, factor, zero_point)
    if not depth or not is_private(graph, x) or not (node := producer(x, Map)):
        return None
    function, inputs = function_of(node), node.inputs
    if function == "mul":
        a, b = inputs
        if b.is_constant:
            factor = over_step(b) if _stems_from_integers(a, depth) else None
            return factor and a * factor
        if first := inner(a):
            return first * b
        return (second := inner(b)) and a * second
    if function in ("add", "sub", "max", "min", "neg", "abs", "where"):
        parts = [part for operand in inputs[function == "where" :] if (part := inner(operand))]
        if function == "where":
            return where(inputs[0], *parts) if len(parts) == 2 else None
        return apply(function, *parts) if len(parts) == len(inputs) else None
    return None


def _stems_from_integers(x: Value, depth: int) -> bool:
    if producer(x, Dequantize) or any(source.dtype == np.int32 for source in operands(x, "cast")):
        return True
    node = producer(x, Map)
    return bool(node and depth and any(_stems_from_integers(source, depth - 1) for source in node.inputs))


RULES = (quantize_as_maps, dequantize_as_map, decompose)
