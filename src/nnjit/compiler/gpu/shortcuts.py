"""Shorter forms of an epilogue whose result takes 16 bits or fewer, for which tensor cores would wait."""

from __future__ import annotations

import math

import numpy as np

from nnjit.compiler.gpu.scalars import F32, I32, is_narrow
from nnjit.compiler.graph import DType
from nnjit.compiler.ops.terms import Term, call, input_term, literal

_ROUNDER = literal(1.5 * 2**23, F32)
"""Adding it leaves the nearest integer in a float's low bits."""
_LARGEST = 1 << 16
_LOG2_TAIL = (-1.00006342, -1.14974606, -0.463519663, -0.0481397472, 0.00563858915, -0.000288603915)
"""log2 of the normal distribution's tail beyond a, for 0 <= a <= 6. The lowest power comes first."""


def shorten(term: Term, result: DType) -> Term:
    """Return the term in fewer instructions, for a result that is stored as `result`."""
    if is_narrow(result):
        return term.rewrite(_approximate)
    return term.rewrite(_convert_by_adding) if input_term(0, I32) in term.walk() else term


def _approximate(term: Term) -> Term:
    """Use the hardware's exponential and reciprocal, whose errors a narrow float's rounding hides."""
    function = {"sigmoid": _sigmoid, "tanh": _tanh, "gelu": _gelu}.get(term.function)
    return function(term.args[0].cast(F32)).cast(term.dtype) if function else term


def _sigmoid(x: Term, factor: float = 1) -> Term:
    return Term("quick_reciprocal", F32, (_exp2(x * (-factor * math.log2(math.e))) + 1,))


def _tanh(x: Term) -> Term:
    return call("where", call("abs", x) < 0.01, x, call("fma", _sigmoid(x, 2), 2, -1))


def _gelu(x: Term) -> Term:
    """Within 1.2e-5 absolutely."""
    size, exponent = call("min", call("abs", x), 6), literal(_LOG2_TAIL[-1], F32)
    for coefficient in reversed(_LOG2_TAIL[:-1]):
        exponent = call("fma", exponent, size, coefficient)
    return call("fma", -size, _exp2(exponent), call("max", x, 0))


def _exp2(x: Term) -> Term:
    return Term("quick_exp2", F32, (x,))


def _convert_by_adding(term: Term) -> Term:
    """Requantise with additions, which give the same bits as conversions and have eight times their rate."""
    if found := _clamped_rounding(term):
        x, zero_point, low, high = found
        clamped = call("min", call("max", x, low - zero_point), high - zero_point)
        return call("sub", clamped + _ROUNDER, _ROUNDER.value - zero_point)
    if term.function != "cast":
        return term
    (x,) = term.args
    if x.dtype.kind in "iu" and x.dtype.itemsize == 1 and term.dtype == F32:
        return (x.cast(I32) + int(np.float32(_ROUNDER.value).view(I32))).bitcast(F32) - _ROUNDER
    if term.dtype.kind in "iu" and term.dtype.itemsize == 1 and _is_rounded(x):
        clamped, zero_point = x.args[0].args[0], int(_ROUNDER.value - x.args[1].value)
        odd = zero_point % 2  # Added first, it would turn the direction in which halves round.
        bits = call("add", clamped, _ROUNDER.value + zero_point - odd).bitcast(I32)
        return (bits + 1 if odd else bits).cast(term.dtype)
    return term


def _with_number(term: Term, function: str) -> tuple[Term, float] | None:
    """Return the operands of `function`, if the second is a small whole number."""
    if term.function != function or term.args[1].function != "literal":
        return None
    number = term.args[1].value
    return (term.args[0], number) if abs(number) <= _LARGEST and number == int(number) else None


def _clamped_rounding(term: Term) -> tuple[Term, float, float, float] | None:
    """Return the parts of `min(max(round(x) + zero_point, low), high)`."""
    if (
        term.dtype != F32
        or not (upper := _with_number(term, "min"))
        or not (lower := _with_number(upper[0], "max"))
    ):
        return None
    rounded, zero_point = _with_number(lower[0], "add") or (lower[0], 0)
    return (rounded.args[0], zero_point, lower[1], upper[1]) if rounded.function == "round" else None


def _is_rounded(term: Term) -> bool:
    """Whether `term` is what a clamped rounding has become."""
    if term.function != "sub" or term.args[1].function != "literal" or term.args[0].function != "add":
        return False
    (clamped, added), zero_point = term.args[0].args, _ROUNDER.value - term.args[1].value
    upper = _with_number(clamped, "min")
    return added is _ROUNDER and abs(zero_point) <= _LARGEST and bool(upper and _with_number(upper[0], "max"))
