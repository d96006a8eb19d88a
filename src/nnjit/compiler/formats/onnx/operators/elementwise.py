"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import scalar
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Value, is_float
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip, where, widened
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.reduction import Reduce, Softmax
from nnjit.errors import require

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Not")},
    **{name: name.lower() for name in ("Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Softplus")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{name: name.lower() for name in ("Asin", "Acos", "Asinh", "Acosh", "Atanh")},
    "BitwiseNot": "not",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Mul", "Div", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}


def _register(name: str, function: str) -> None:
    def unary(x: Value) -> Value:
        return apply(function, x)

    def binary(a: Value, b: Value) -> Value:
        return apply(function, a, b)

    def variadic(first: Value, *others: Value) -> Value:
        return reduce(binary, others, first)

    onnx_op(name)(unary if name in _UNARY else binary if name in _BINARY else variadic)


for _name, _function in (_UNARY | _BINARY | _VARIADIC).items():
    _register(_name, _function)


@onnx_op("Sub")
def subtract(a: Value, b: Value) -> Value:
    """A log-softmax that is spelled out loses its small results, so it becomes the operator again."""
    total = _operand_of("log", b)
    if total and total.producer and isinstance(total.op, Reduce) and total.op.function == "sum":
        is_softmax = _operand_of("exp", total.producer.inputs[0]) is a
        return Softmax.of(a, axes=total.op.axes, log=True) if is_softmax else a - b
    return a - b


@onnx_op("Atan")
def arctangent(x: Value) -> Value:
    """The phase of an empty frequency bin is 0, as in the `atan2` that exporters spell `Atan(y / x)`.

    Whether a bin is exactly 0 / 0 or holds noise depends on the FFT's rounding, and one NaN spoils a result.
    """
    if x.producer and _operand_of("div", x) and all(map(_is_spectrum, x.producer.inputs)):
        imaginary, real = x.producer.inputs
        x = where(apply("eq", imaginary, 0) & apply("eq", real, 0), 0, x)
    return apply("atan", x)


def _is_spectrum(x: Value) -> bool:
    while x.producer and x.producer.inputs and (x.producer.op.moves_data or isinstance(x.op, Gather)):
        x = x.producer.inputs[0]
    return isinstance(x.op, Fourier)


def _operand_of(function: str, x: Value) -> Value | None:
    return (
        x.producer.inputs[0] if x.producer and isinstance(x.op, Map) and x.op.function == function else None
    )


@onnx_op("Greater")
def greater(a: Value, b: Value) -> Value:
    return a > b


@onnx_op("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


@onnx_op("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@onnx_op("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@onnx_op("Mod")
def mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return apply("rem" if fmod else "mod", a, b)


@onnx_op("Pow")
def power(base: Value, exponent: Value) -> Value:
    if base.dtype == exponent.dtype:
        return apply("pow", base, exponent)
    is_real = is_float(exponent.dtype) and not is_float(base.dtype)
    common = np.float64 if is_real else base.dtype
    return cast(apply("pow", cast(base, common), cast(exponent, common)), base.dtype)


@onnx_op("Log1p")
def log1p(x: Value) -> Value:
    """Kahan's form: the ratio of `x` to what survived the addition restores the bits that it lost."""
    rounded = 1 + x
    corrected = apply("log", rounded) * where(x < 1, x / (rounded - 1), 1)
    return where(apply("eq", rounded, 1), x, corrected)


@onnx_op("Expm1")
def expm1(x: Value) -> Value:
    """Near zero, where `exp(x) - 1` cancels, the half-angle form keeps its precision."""
    half = apply("tanh", x * 0.5)
    near = where(apply("abs", x) < 2**-60, x, 2 * half / (1 - half))
    return where(apply("abs", x) < 1, near, apply("exp", x) - 1)


@onnx_op("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    bits = 8 * x.dtype.itemsize
    is_inside = (amount >= 0) & (amount < bits)
    shifted = apply("shl" if direction == "LEFT" else "shr", x, where(is_inside, amount, bits - 1))
    return shifted if direction == "RIGHT" and x.dtype.kind == "i" else where(is_inside, shifted, 0)


@onnx_op("Where", typed_by=1)
def choose(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return where(condition, chosen, otherwise)


@onnx_op("Clip")
def limit(
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    require(is_float(x.dtype) or (min, max) == (None, None), f"cannot clip {x.type} to float bounds")
    if x.dtype in (np.float32, np.float64):  # A missing bound is the largest finite number.
        largest = float(np.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    return clip(x, scalar(low) if low else min, scalar(high) if high else max)


@onnx_op("IsNaN")
def is_nan(x: Value) -> Value:
    x = widened(x)
    return apply("ne", x, x)


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widened(x)
    if detect_negative and detect_positive:
        return apply("eq", apply("abs", x), math.inf)
    return apply("eq", x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)
