"""Element-wise pieces, reductions and normalisations."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.operands import (
    cast,
    constant_for,
    either_way,
    partner,
    some_axes,
    written,
)

_ACTIVATIONS = (
    "Relu Relu Relu Sigmoid Tanh HardSwish HardSigmoid LeakyRelu Elu Selu Celu Softplus Softsign Mish Gelu"
)
_FUNCTIONS = "Abs Neg Erf Exp Sin Cos Atan Asinh Identity Dropout"
_REDUCTIONS = "Mean Mean Sum Sum Max Min L1 L2 LogSumExp SumSquare"


def unary(g, x):
    return g.op(g.choice(g.pick(_ACTIVATIONS, _ACTIVATIONS, _FUNCTIONS).split()), x)


def clip(g, x):
    return g.op("Clip", x, g.pick(None, 0.0, 0.0, -1.0, 0.5), g.pick(None, 6.0, 1.0, 0.25))


def gated(g, x):
    if g.chance(0.3):
        return g.op("PRelu", x, g.normal(*g.broadcast_shapes([[size or 1 for size in x.shape]])))
    return either_way(g, "Mul", x, g.op(g.pick("Sigmoid", "Sigmoid", "HardSigmoid"), x))


def power(g, x):
    if g.chance():
        return g.op("Pow", x, g.pick(0.0, 1.0, 2.0, 3.0, 4.0, 2))
    positive = g.op("Add", g.op("Abs", x), 0.5)
    if g.chance():
        return g.op(g.pick("Sqrt", "Log", "Reciprocal"), positive)
    return g.op("Pow", positive, g.pick(0.5, -0.5, -1.0, -2.0, 1.5))


def binary(g, x):
    if g.chance(0.1):
        return g.op(g.pick("Sum", "Mean", "Max", "Min"), x, partner(g, x), partner(g, x))
    return either_way(g, g.pick("Add", "Add", "Mul", "Sub", "Max", "Min"), x, partner(g, x))


def with_constant(g, x):
    c = constant_for(g, x)
    if g.chance(0.15):
        return g.op("Div", x, np.asarray(np.abs(c) + np.float32(0.5)))
    return either_way(g, g.pick("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"), x, c)


def mask(g, x):
    """Return booleans that broadcast with `x`."""
    test = g.op(g.pick("Greater", "Less", "GreaterOrEqual", "LessOrEqual"), partner(g, x), constant_for(g, x))
    if g.chance(0.2):
        return g.op(g.pick("And", "Or", "Xor"), test, g.op("Greater", x, 0.0))
    return g.op("Not", test) if g.chance(0.2) else test


def where(g, x):
    if g.chance(0.2):
        return either_way(g, "Mul", x, cast(g, mask(g, x), np.float32))
    return g.op("Where", mask(g, x), *g.shuffled([x, g.pick(partner, constant_for)(g, x)]))


def rounding(g, x):
    if g.chance():
        return g.op(g.pick("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu"), x)
    return cast(g, cast(g, x, g.pick(np.int16, np.int32, np.int64, bool)), np.float32)


def other_precision(g, x):
    # A rough run adds no errors inside a subgraph, so it would not account for float16 there.
    dtype = np.float64 if g.depth else g.pick(np.float16, np.float16, np.float64)
    y = cast(g, x, dtype)
    for _ in range(g.integer(0, 3)):
        if g.chance():
            y = g.op(g.pick("Relu", "Tanh", "Sigmoid", "Neg", "Softmax"), y)
        else:
            y = either_way(g, g.pick("Add", "Mul", "Sub"), y, constant_for(g, y).astype(dtype))
    return cast(g, y, np.float32)


def integers(g, x):
    dtype = g.pick(np.int32, np.int64)
    y = cast(g, g.op("Mul", x, 9.0), dtype)
    for _ in range(g.integer(1, 3)):
        op = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Max", "BitwiseAnd", "BitwiseXor")
        y = g.op(op, y, dtype(g.pick(-7, -2, -1, 1, 2, 3, 8)))
    if g.chance(0.2):
        y = cast(g, y, g.pick(np.uint8, np.int8))
    return cast(g, y, np.float32)


def reduce(g, x):
    axes = some_axes(g, x)
    require(all(all(x.sizes(axis)) for axis in axes))
    keep = len(axes) == x.rank or g.chance(0.7)
    op = "Reduce" + g.choice(_REDUCTIONS.split())
    return g.op(op, x, [written(g, x, axis) for axis in axes], keepdims=int(keep))


def softmax(g, x):
    return g.op(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=written(g, x, g.axis(x)))


def cumulative_sum(g, x):
    return g.op("CumSum", x, written(g, x, g.axis(x)), reverse=g.integer(0, 1), exclusive=g.integer(0, 1))


def arg_max(g, x):
    axis = written(g, x, g.axis(x))
    require(all(x.sizes(axis)))
    places = g.op(g.pick("ArgMax", "ArgMin"), x, axis=axis, select_last_index=g.integer(0, 1))
    return g.op("GatherElements", x, places, axis=axis) if g.chance() else cast(g, places, np.float32)


ACTIVATIONS = [unary, unary, unary, clip, gated]
PIECES = [*ACTIVATIONS, *[binary, with_constant] * 3, power, where, reduce, reduce, softmax]
PIECES += [rounding, other_precision, integers, cumulative_sum, arg_max]
