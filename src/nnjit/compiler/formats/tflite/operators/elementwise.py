"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from functools import reduce

import numpy as np

from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import Value, constant, is_float
from nnjit.compiler.ops import activations, reduction
from nnjit.compiler.ops.complex import complex_of, is_complex, parts
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.movement import reshape, unsqueeze

_UNARY = {
    "ABS": "abs", "CEIL": "ceil", "COS": "cos", "EXP": "exp", "FLOOR": "floor", "LOG": "log",
    "LOGICAL_NOT": "not", "LOGISTIC": "sigmoid", "NEG": "neg", "ROUND": "round", "SIGN": "sign",
    "SIN": "sin", "SQRT": "sqrt", "TANH": "tanh",
}  # fmt: skip
_BINARY = {
    "ADD": "add", "ATAN2": "atan2", "DIV": "div", "EQUAL": "eq", "FLOOR_MOD": "mod",
    "LESS": "lt", "LESS_EQUAL": "le", "LOGICAL_AND": "and", "LOGICAL_OR": "or",
    "NOT_EQUAL": "ne", "POW": "pow", "SUB": "sub",
}  # fmt: skip
_ON_STORED = {
    "BITWISE_XOR": "xor", "STABLEHLO_AND": "and", "STABLEHLO_MAXIMUM": "max", "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_SHIFT_LEFT": "shl",
}  # fmt: skip
_CLIPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def _define_unary(name: str, function: str) -> None:
    @builtin(name)
    def unary(x: Value) -> Value:
        return apply(function, x)


def _define_binary(name: str, function: str, domain: Domain = Domain.REAL) -> None:
    @builtin(name, domain)
    def binary(a: Value, b: Value) -> Value:
        return apply(function, a, b)


def _define_clip(name: str, low: int, high: int | None) -> None:
    @builtin(name)
    def clipped(x: Value) -> Value:
        return clip(x, low, high)


for _name, _function in _UNARY.items():
    _define_unary(_name, _function)
for _name, _function in _BINARY.items():
    _define_binary(_name, _function)
for _name, _function in _ON_STORED.items():
    _define_binary(_name, _function, Domain.STORED)
for _name, _bounds in _CLIPS.items():
    _define_clip(_name, *_bounds)
_define_binary("MAXIMUM", "max", Domain.OUTPUT)
_define_binary("MINIMUM", "min", Domain.OUTPUT)


@builtin("MUL")
@builtin("STABLEHLO_MULTIPLY")
def multiply(x: Value, y: Value) -> Value:
    if is_complex(x.dtype):
        (a, b), (c, d) = parts(x), parts(y)
        return complex_of(a * c - b * d, a * d + b * c)
    return x & y if x.dtype == np.bool_ else x * y


@builtin("STABLEHLO_ADD")
def add(a: Value, b: Value) -> Value:
    return a | b if a.dtype == np.bool_ else a + b


@builtin("BUCKETIZE", Domain.STORED)
def bucketize(x: Value, *, boundaries: tuple[float, ...] | None) -> Value:
    """The number of boundaries that an element is not below."""
    x = x if x.dtype == np.float64 else cast(x, np.float32)
    is_below = unsqueeze(x, -1) < constant(boundaries or (), x.dtype)
    return reduction.reduce("sum", cast(~is_below, np.int32), [-1], keep=False)


@builtin("GREATER")
def greater(a: Value, b: Value) -> Value:
    return a > b


@builtin("GREATER_EQUAL")
def greater_equal(a: Value, b: Value) -> Value:
    return a >= b


@builtin("ADD_N")
@custom("AddV2")
def add_n(*terms: Value) -> Value:
    return reduce(lambda total, term: total + term, terms)


@builtin("FLOOR_DIV")
def floor_div(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return apply("floor", a / b)
    remainder = apply("rem", a, b)
    return a / b - cast(apply("ne", remainder, apply("mod", a, b)), a.dtype)


@builtin("RIGHT_SHIFT", Domain.STORED)
def right_shift(x: Value, bits: Value) -> Value:
    return apply("shr", x, clip(bits, 0, 8 * x.dtype.itemsize - 1))


@builtin("SQUARE")
def square(x: Value) -> Value:
    return x * x


@builtin("SQUARED_DIFFERENCE")
def squared_difference(a: Value, b: Value) -> Value:
    return square(a - b)


@builtin("RSQRT")
def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@custom("Erf")
def erf(x: Value) -> Value:
    return apply("erf", x)


@builtin("ELU")
def elu(x: Value) -> Value:
    return activations.elu(x)


@builtin("GELU")
def gelu(x: Value, *, approximate: bool) -> Value:
    return activations.gelu(x, by_tanh=approximate)


@builtin("HARD_SWISH")
def hard_swish(x: Value) -> Value:
    return activations.hard_swish(x)


@builtin("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return activations.leaky_relu(x, alpha)


@builtin("PRELU")
def prelu(x: Value, alpha: Value) -> Value:
    return activations.leaky_relu(x, alpha)


@builtin("SELECT", Domain.OUTPUT)
def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """A vector of conditions picks whole rows."""
    if condition.rank == 1 < chosen.rank:
        condition = reshape(condition, (*condition.shape, *[1] * (chosen.rank - 1)))
    return where(condition, chosen, otherwise)


@builtin("SELECT_V2", Domain.OUTPUT)
def select_v2(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return where(condition, chosen, otherwise)
