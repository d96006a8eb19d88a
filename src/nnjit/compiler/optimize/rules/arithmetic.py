"""Element-wise identities, and the canonical forms that later patterns rely on."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nnjit.compiler.graph import DType, Graph, Node, Value, constant, integer_range, is_float, is_integer
from nnjit.compiler.ops.elementwise import Map, apply, cast, where
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import broadcast
from nnjit.compiler.ops.reduction import Reduce
from nnjit.compiler.ops.trees import TreeEnsemble
from nnjit.compiler.ops.windows import Conv
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    function_of,
    is_private,
    operands,
    producer,
    reaches,
    unbroadcast,
    uniform,
    with_constant,
)

_JUMPS = {"floor", "ceil", "round", "sign", "eq", "ne", "lt", "le", "rem", "mod"}

_POWERS: dict[float | None, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}
_FLOAT_POWERS: dict[float | None, Callable[[Value], Value]] = {
    **_POWERS,
    0.5: lambda x: _half_power(x),
    -0.5: lambda x: 1 / _half_power(x),
    -1: lambda x: 1 / x,
}


@rule("add", "mul", "max", "min")
def put_constant_last(graph: Graph, node: Node, op: Map) -> Outcome:
    a, b = node.inputs
    return op.apply(b, a)[0] if a.is_constant and not b.is_constant else None


@rule("add", "sub", "mul", "div", "pow", "max", "min")
def drop_neutral_operand(graph: Graph, node: Node, op: Map) -> Outcome:
    x, c = node.inputs
    if (number := uniform(c)) is None:
        return None
    if op.function in ("max", "min"):
        neutral = extremes(x.dtype)[op.function == "min"]
    else:
        neutral = op.function not in ("add", "sub")
    adds_plus_zero = number == 0 and (math.copysign(1, number) > 0) == (op.function == "add")
    if adds_plus_zero and is_float(x.dtype) and not producer(x, Conv, MatMul):
        return None  # It turns -0 into +0. A product's sums begin with that addition anyway.
    return broadcast(x, node.output.shape) if number == neutral else None


@rule("where")
def choose_known_branch(graph: Graph, node: Node, op: Map) -> Outcome:
    condition, chosen, otherwise = node.inputs
    known = uniform(condition)
    return None if known is None else broadcast(chosen if known else otherwise, node.output.shape)


@rule(Reduce)
def drop_reduction_of_one(graph: Graph, node: Node, op: Reduce) -> Outcome:
    (x,) = node.inputs
    return x if x.shape == node.output.shape else None


@rule("sub")
def add_negated_constant(graph: Graph, node: Node, op: Map) -> Outcome:
    x, c = node.inputs
    return x + -c if c.is_constant and not x.is_constant and x.dtype in (np.float32, np.float64) else None


@rule("add")
def merge_integer_offsets(graph: Graph, node: Node, op: Map) -> Outcome:
    x, second = node.inputs
    if not is_integer(x.dtype) or not second.is_constant or not is_private(graph, x):
        return None
    inner = with_constant(x, "add")
    return inner[0] + (inner[1] + second) if inner and inner[1].shape in ((), second.shape) else None


@rule("pow")
def expand_small_power(graph: Graph, node: Node, op: Map) -> Outcome:
    x, exponent = node.inputs
    expand = (_FLOAT_POWERS if is_float(x.dtype) else _POWERS).get(uniform(exponent))
    return broadcast(expand(x), node.output.shape) if expand else None


def _half_power(x: Value) -> Value:
    """Return pow(x, 0.5), which unlike the square root is +0 at -0 and +inf at -inf."""
    if _is_unsigned(x):
        return apply("sqrt", x)
    return apply("abs", apply("sqrt", where(apply("eq", x, -math.inf), math.inf, x)))


def _is_unsigned(x: Value) -> bool:
    """Whether `x` is squares, or their sum or mean, plus perhaps an epsilon. Norms then keep their form."""
    if (shifted := with_constant(x, "add")) and (shifted[1].array >= 0).all():
        x = shifted[0]
    if isinstance(x.op, Reduce) and x.op.function in ("sum", "mean") and (reduction := producer(x, Reduce)):
        x = reduction.inputs[0]
    return len(set(operands(x, "mul"))) == 1


@rule("div")
def multiply_by_reciprocal(graph: Graph, node: Node, op: Map) -> Outcome:
    x, c = node.inputs
    if not c.is_constant or x.dtype not in (np.float32, np.float64):
        return None
    size, least = np.abs(c.array), np.finfo(x.dtype).tiny
    if not ((size >= least) & (size <= 1 / least)).all():
        return Declined("the reciprocal is not a normal number")
    is_exact = (np.frexp(size)[0] == 0.5).all()
    if not is_exact and reaches(node.output, _jumps, _carries_rounding_on) is not False:
        return Declined("the last bit may decide a rounding or a comparison")
    return x * constant(1 / c.array, x.dtype)


def _jumps(node: Node) -> bool:
    if function_of(node) in _JUMPS or isinstance(node.op, TreeEnsemble):
        return True
    return isinstance(node.op, Map) and not is_float(node.output.dtype)


def _carries_rounding_on(node: Node) -> bool:
    return not isinstance(node.op, Conv | MatMul | Attention)


@rule("cast")
def merge_casts(graph: Graph, node: Node, op: Map) -> Outcome:
    (middle,) = node.inputs
    if not (inner := operands(middle, "cast")):
        return None
    if not _holds(middle.dtype, inner[0].dtype):
        return Declined(f"{middle.dtype} does not hold every {inner[0].dtype}")
    return cast(inner[0], node.output.dtype)


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.kind not in "iuf" or narrow.kind in "OcUS":
        return False
    if is_float(narrow):
        return wide.kind == "f" and wide.itemsize >= 4 and wide.itemsize > narrow.itemsize
    low, high = (0, 1) if narrow == np.bool_ else integer_range(narrow)
    if wide.kind == "f":
        return max(-low, high) <= 1 << (np.finfo(wide).nmant + 1)
    least, greatest = integer_range(wide)
    return least <= low and high <= greatest


@rule(Map)
def broadcast_after_map(graph: Graph, node: Node, op: Map) -> Outcome:
    """A `Map` broadcasts by itself. If its result shrinks without the broadcasts, it does less work."""
    inputs = tuple(map(_without_repeats, node.inputs))
    if op.axes or inputs == node.inputs:
        return None
    return broadcast(op.apply(*inputs)[0], node.output.shape)


def _without_repeats(x: Value) -> Value:
    x = unbroadcast(x)
    return (
        constant(x.array.flat[0], x.dtype) if x.is_constant and x.size > 1 and uniform(x) is not None else x
    )


RULES = (
    broadcast_after_map,
    put_constant_last,
    drop_neutral_operand,
    choose_known_branch,
    drop_reduction_of_one,
    add_negated_constant,
    merge_integer_offsets,
    expand_small_power,
    merge_casts,
)
