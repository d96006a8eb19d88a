"""Recognising normalisations, GELU and rotary embeddings in the arithmetic that exporters spell out."""

from __future__ import annotations

import math

from nnjit.compiler.graph import Graph, Node, Value, is_float
from nnjit.compiler.ops.elementwise import Map, apply
from nnjit.compiler.ops.movement import Concat, Slice, reshape
from nnjit.compiler.ops.reduction import Normalize, Reduce
from nnjit.compiler.ops.rotary import rotate_pairs
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    either_way,
    operands,
    producer,
    scalar_multiple,
    uniform,
    with_constant,
)


def _mean(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    if isinstance(value.op, Reduce) and value.op.function == "mean" and (node := producer(value, Reduce)):
        return node.inputs[0], value.op.axes
    return None


def _quotient(value: Value) -> tuple[Value, ...]:
    """The dividend and the divisor, also of a product with a reciprocal."""
    for x, factor in either_way(value, "mul"):
        match operands(factor, "div"):
            case (one, divisor) if uniform(one) == 1:
                return x, divisor
    return operands(value, "div")


@rule("div", "mul")
def recognize_rms_norm(graph: Graph, node: Node, op: Map) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon)"""
    if not (pair := _quotient(node.output)) or not (root := operands(pair[1], "sqrt")):
        return None
    x, (power, shift) = pair[0], with_constant(root[0], "add") or (root[0], None)
    if not (mean := _mean(power)):
        return None
    if operands(mean[0], "mul") != (x, x):
        return Declined("the mean is not that of the dividend's square")
    epsilon = 0 if shift is None else uniform(shift)
    if epsilon is None:
        return Declined("epsilon is not one number")
    return Normalize.of(x, axes=mean[1], epsilon=float(epsilon), centered=False)


@rule(Normalize)
def recognize_layer_norm(graph: Graph, node: Node, op: Normalize) -> Outcome:
    """The RMS norm of x - mean(x)."""
    if op.centered or not (pair := operands(node.inputs[0], "sub")) or not (mean := _mean(pair[1])):
        return None
    if mean != (pair[0], op.axes):
        return Declined("the mean is of another tensor, or over other axes")
    return Normalize.of(pair[0], axes=op.axes, epsilon=op.epsilon)


@rule("mul", "div")
def recognize_gelu(graph: Graph, node: Node, op: Map) -> Outcome:
    """x * (1 + erf(x / sqrt(2))) / 2, with the half on either factor or on the product."""
    whole, outer = scalar_multiple(node.output) or (node.output, 1.0)
    for left, right in either_way(whole, "mul") if is_float(whole.dtype) else ():
        gate, inner = scalar_multiple(right) or (right, 1.0)
        if not (shifted := with_constant(gate, "add")) or not (erf := operands(shifted[0], "erf")):
            continue
        x, slope = scalar_multiple(erf[0]) or (erf[0], 1.0)
        linear, own = (left, 1.0) if left is x else scalar_multiple(left) or (left, 1.0)
        is_root_half = math.isclose(slope, math.sqrt(0.5), rel_tol=1e-6 if x.dtype.itemsize >= 4 else 1e-3)
        if linear is x and is_root_half and uniform(shifted[1]) == 1 and outer * inner * own == 0.5:
            return apply("gelu", x)
        return Declined("the operand or the constants are not GELU's")
    return None


@rule("add")
def recognize_rotary(graph: Graph, node: Node, op: Map) -> Outcome:
    """x * cos + concat(-second, first) * sin, of the halves of `x`, which would copy both of them."""
    products = [
        (*straight, *crossed)
        for a, b in either_way(node.output, "add")
        for straight in either_way(a, "mul")
        for crossed in either_way(b, "mul")
    ]
    for x, cos, swapped, sin in products:
        if is_float(x.dtype) and _is_swapped(swapped, x) and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]:
            x, cos, sin = (reshape(y, (*y.shape[:-1], 2, y.shape[-1] // 2)) for y in (x, cos, sin))
            return reshape(rotate_pairs(x, cos, sin, -2), node.output.shape)
    return None


def _is_swapped(value: Value, x: Value) -> bool:
    """Return whether `value` is minus the second half of `x`, and then the first, along the last axis."""
    joined = producer(value, Concat)
    if not joined or joined.op != Concat(x.rank - 1) or len(joined.inputs) != 2 or value.shape != x.shape:
        return False
    half, halves = x.shape[-1] // 2, [*operands(joined.inputs[0], "neg"), joined.inputs[1]]
    return len(halves) == 2 and all(
        (node := producer(part, Slice))
        and node.inputs[0] is x
        and node.op == Slice((*[0] * (x.rank - 1), start), (1,) * x.rank, (*x.shape[:-1], half))
        for part, start in zip(halves, (half, 0), strict=True)
    )


RULES = (recognize_rms_norm, recognize_layer_norm, recognize_gelu, recognize_rotary)
