"""The scalar functions and reductions that terms may use, each with its NumPy reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.graph import Array, DType, integer_range, is_float, is_integer


class Function(NamedTuple):
    arity: int
    accepts: Callable[[DType], bool]
    reference: Callable[..., Any]
    compares: bool = False


def widen(x: Array) -> Array:
    """Floats as float64, so that a reference rounds only once."""
    return x.astype(np.float64) if is_float(x.dtype) else x


def convert(x: Array, dtype: DType) -> Array:
    """Floats truncate to integers, and integers wrap. A float out of range gives any integer."""
    if x.dtype.kind not in "biufO" or (x.dtype.itemsize == 1 and is_float(x.dtype)):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 8:
        x = x.astype(np.int64)
    return x.astype(dtype)


def map_objects(function: Callable[..., Any], *arrays: Array) -> Array:
    """`function` of each element, for arrays of strings or of dimensions."""
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def extremes(dtype: DType) -> tuple[float, float]:
    """The identities of maximum and minimum."""
    if dtype == np.bool_:
        return False, True
    return (-math.inf, math.inf) if is_float(dtype) else integer_range(dtype)


def reduce(function: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduced axes stay, with size 1. An integer mean truncates."""
    lowest, highest = extremes(x.dtype)
    if function == "mean":
        count = np.asarray(math.prod(x.shape[axis] for axis in axes))
        return _divide(widen(x).sum(axes, keepdims=True), count)
    ufunc, identity = {
        "sum": (np.add, 0),
        "product": (np.multiply, 1),
        "maximum": (np.maximum, lowest),
        "minimum": (np.minimum, highest),
    }[function]
    return np.asarray(ufunc.reduce(widen(x), axes, keepdims=True, initial=identity))


def _divide(a: Array, b: Array) -> Array:
    """Integers truncate toward zero, and give 0 for a divisor of 0."""
    return np.asarray(a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return np.asarray(np.float_power(widen(a), widen(b)))  # np.power takes the square root for 0.5.
    return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b % 2), 0), a ** np.maximum(b, 0))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _number(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def _ordered(dtype: DType) -> bool:
    return dtype.kind != "O"


def _bits(dtype: DType) -> bool:
    return dtype.kind in "biu"


def _anything(dtype: DType) -> bool:
    return True


def _real(reference: Callable[..., Any], arity: int = 1) -> Function:
    return Function(arity, is_float, lambda *args: reference(*map(widen, args)))


REDUCTIONS = ("sum", "mean", "product", "maximum", "minimum")

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, _number, np.add),
    "sub": Function(2, _number, np.subtract),
    "mul": Function(2, _number, np.multiply),
    "div": Function(2, _number, _divide),
    "rem": Function(2, _number, np.fmod),  # has the dividend's sign
    "mod": Function(2, _number, np.mod),  # has the divisor's sign
    "pow": Function(2, _number, _power),
    "max": Function(2, _ordered, np.maximum),  # NaN wins
    "min": Function(2, _ordered, np.minimum),
    "neg": Function(1, _number, np.negative),
    "abs": Function(1, _number, np.abs),
    "sign": Function(1, _number, np.sign),
    "eq": Function(2, _anything, np.equal, compares=True),
    "ne": Function(2, _anything, np.not_equal, compares=True),
    "lt": Function(2, _ordered, np.less, compares=True),
    "le": Function(2, _ordered, np.less_equal, compares=True),
    "and": Function(2, _bits, np.bitwise_and),
    "or": Function(2, _bits, np.bitwise_or),
    "xor": Function(2, _bits, np.bitwise_xor),
    "not": Function(1, _bits, np.invert),
    "shl": Function(2, is_integer, np.left_shift),
    "shr": Function(2, is_integer, np.right_shift),
    "where": Function(3, _anything, np.where),
    "fma": _real(lambda a, b, c: a * b + c, 3),  # may round once or twice
    "floor": _real(np.floor),
    "ceil": _real(np.ceil),
    "round": _real(np.rint),  # halves go to even
    "sqrt": _real(np.sqrt),
    "exp": _real(np.exp),
    "log": _real(np.log),
    "erf": _real(_erf),
    "sigmoid": _real(lambda x: 1 / (1 + np.exp(-x))),
    "gelu": _real(lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2),
    "softplus": _real(lambda x: np.logaddexp(0, x)),
    "atan2": _real(np.arctan2, 2),
    **{name: _real(getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        f"a{name}": _real(getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
