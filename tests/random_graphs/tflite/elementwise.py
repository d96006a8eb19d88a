"""Arithmetic, activations, conversions and reductions."""

import math

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.operands import (
    activation,
    as_float,
    cast,
    computed,
    constant_for,
    is_float,
    is_never_empty,
    moved,
    partner,
    quantize,
    reach,
    select,
    typed,
    written,
)
from tests.random_graphs.tflite.writing import Kind, kind_of

_FIXED_GRIDS = {
    "unit": {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)},
    "signed": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
    "log": {"int8": (2**-4, 127), "uint8": (2**-4, 255)},
}


def on_fixed_grid(g, name, op, x, **attributes):
    """Add a node for whose result LiteRT prescribes the quantisation."""
    require(is_float(x) or x.dtype.name in _FIXED_GRIDS[name])
    kind = Kind("float32") if is_float(x) else Kind(x.dtype.name, _FIXED_GRIDS[name][x.dtype.name], True)
    return g.op(op, x, results=[kind], **attributes)[0]


def activate(g, x):
    op = g.choice(
        [
            "RELU",
            "RELU",
            "RELU6",
            "RELU_N1_TO_1",
            "RELU_0_TO_1",
            "HARD_SWISH",
            "LEAKY_RELU",
            "GELU",
            "ABS",
            "PRELU",
        ]
    )
    fields = {
        "LEAKY_RELU": {"table": "LeakyRelu", "alpha": g.pick(0.1, 0.3, 1.5)},
        "GELU": {"table": "Gelu", "approximate": g.chance()},
    }
    require(op != "PRELU" or x.rank <= 4)
    kind = Kind("int8", (0.01, 0)) if x.dtype == np.int16 else None  # Weights have 8 bits there too.
    slopes = [constant_for(g, x, kind)] if op == "PRELU" else []
    return computed(g, x, reach(x), op, x, *slopes, **fields.get(op, {}))


def squash(g, x):
    if g.chance():
        return on_fixed_grid(g, "signed", "TANH", x)
    gate = on_fixed_grid(g, "unit", "LOGISTIC", x)
    return computed(g, x, reach(x), "MUL", x, gate) if g.chance() else gate


def float_function(g, x):
    x = as_float(g, x)
    if g.chance(0.7):
        return moved(
            g, x, g.choice(["NEG", "SIN", "COS", "EXP", "ELU", "SQUARE", "FLOOR", "CEIL", "ROUND", "SIGN"]), x
        )
    positive = moved(g, x, "ADD", moved(g, x, "ABS", x), 0.5)
    op, *exponent = g.pick(["SQRT"], ["RSQRT"], ["LOG"], ["POW", g.pick(-0.5, -1.0, 1.5, 2.0)])
    return moved(g, x, op, positive, *exponent)


def binary(g, x):
    op = g.pick("ADD", "ADD", "ADD", "MUL", "MUL", "SUB", "SQUARED_DIFFERENCE")
    require(is_float(x) or x.dtype == np.int8 or op != "SQUARED_DIFFERENCE")
    a, b = g.shuffled([x, g.pick(partner, constant_for)(g, x)])
    if op == "SQUARED_DIFFERENCE":
        return computed(g, x, (reach(a) + reach(b)) ** 2, op, a, b)
    if op == "MUL":
        return computed(g, x, reach(a) * reach(b), op, a, b, table="Mul", **activation(g))
    fields = {"table": op.title(), "potScaleInt16": False, **activation(g)}
    return computed(g, x, reach(a) + reach(b), op, a, b, **fields)


def extreme(g, x):
    other = g.pick(partner, constant_for)(g, x, kind_of(x))
    return moved(g, x, g.pick("MAXIMUM", "MINIMUM"), *g.shuffled([x, other]))


def divide(g, x):
    x = as_float(g, x)
    divisor = moved(g, x, "ADD", moved(g, x, "ABS", g.pick(partner, constant_for)(g, x)), 0.5)
    return moved(g, x, g.pick("DIV", "DIV", "DIV", "FLOOR_DIV", "FLOOR_MOD"), x, divisor)


def choose(g, x):
    require(x.rank <= 4)
    x = as_float(g, x)
    test = typed(g, "bool", g.pick("GREATER", "LESS", "LESS_EQUAL"), x, g.pick(partner, constant_for)(g, x))
    test = typed(g, "bool", "LOGICAL_NOT", test) if g.chance(0.2) else test
    return select(g, test, *g.shuffled([x, g.pick(partner, constant_for)(g, x)]))


def integers(g, x):
    x, dtype = as_float(g, x), g.pick("int32", "int32", "int64", "int16", "uint8", "int8", "bool")
    y = cast(g, moved(g, x, "MUL", x, g.pick(1.0, 9.0, 100.0)), dtype)
    for _ in range(g.integer(0, 3) if dtype in ("int32", "int64") else 0):
        op = g.pick("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM")
        y = typed(g, dtype, op, y, np.array(g.pick(-7, -2, 2, 3, 8), dtype))
    return cast(g, y, "float32")


def change_grid(g, x):
    if is_float(x):
        return quantize(g, x)
    return as_float(g, x) if g.chance(0.6) else quantize(g, x, g.pick(x.dtype, "int8"))


def fake_quantize(g, x):
    x, fields = as_float(g, x), {"min": -g.rng.uniform(0, 3), "max": g.rng.uniform(0.5, 3)}
    return moved(g, x, "FAKE_QUANT", x, table="FakeQuant", numBits=g.pick(4, 8), **fields)


def reduce(g, x):
    op, axes = g.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), {g.axis(x), g.axis(x)}
    require(all(all(x.sizes(axis)) for axis in axes))
    operands = x, [written(g, x, axis) for axis in g.shuffled(axes)]
    fields = {"table": "Reducer", "keepDims": g.chance(0.7) or len(axes) == x.rank}
    if op.startswith("REDUCE"):
        return moved(g, x, op, *operands, **fields)
    count = math.prod(max(x.sizes(axis)) for axis in axes)
    return computed(g, x, reach(x) * (count**0.7 if op == "SUM" else 0.5), op, *operands, **fields)


def softmax(g, x):
    require(x.rank and is_never_empty(x) and (x.dtype != np.int16 or max(x.sizes(-1)) < 20))
    if g.chance(0.3):
        return on_fixed_grid(g, "log", "LOG_SOFTMAX", x)
    return on_fixed_grid(g, "unit", "SOFTMAX", x, table="Softmax", beta=g.pick(1.0, 1.0, 0.5))


def layer_norm(g, x):
    """The converter's spelling, with a variance from SQUARED_DIFFERENCE."""
    require(x.rank and is_never_empty(x))
    x = as_float(g, x)

    def mean(y):
        return moved(g, x, "MEAN", y, [-1 if g.chance(0.9) else g.axis(x)], table="Reducer", keepDims=True)

    center = mean(x) if g.chance(0.7) else None
    variance = mean(moved(g, x, "SQUARED_DIFFERENCE", x, center) if center else moved(g, x, "SQUARE", x))
    factor = moved(g, x, "RSQRT", moved(g, x, "ADD", variance, 0.01))
    if not center or g.chance():
        return moved(g, x, "MUL", moved(g, x, "SUB", x, center) if center else x, factor)
    factor = moved(g, x, "MUL", factor, constant_for(g, x))
    shift = moved(g, x, "SUB", constant_for(g, x), moved(g, x, "MUL", center, factor))
    return moved(g, x, "ADD", moved(g, x, "MUL", x, factor), shift)


def l2_normalize(g, x):
    require(1 <= x.rank <= 4)
    return on_fixed_grid(g, "signed", "L2_NORMALIZATION", as_float(g, x), table="L2Norm")


def cumsum(g, x):
    x, fields = as_float(g, x), {"exclusive": g.chance(), "reverse": g.chance()}
    return moved(g, x, "CUMSUM", x, written(g, x, g.axis(x)), table="Cumsum", **fields)


PIECES = [
    *[activate, binary, binary] * 2, squash, extreme, reduce, reduce, softmax, change_grid, float_function,
    divide, choose, integers, fake_quantize, layer_norm, l2_normalize, cumsum,
]  # fmt: skip
