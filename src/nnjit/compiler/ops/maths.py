"""Transcendental functions of float32 as plain arithmetic, for any code generator to print.

The polynomials are minimax fits. Each function is within a few units in the last place, except where its
docstring says otherwise, and keeps NaN. Results below the least normal float may be 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnjit.compiler.ops.terms import Term, call, literal

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
_LN2 = float(np.float32(math.log(2)))
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375

# Lowest power first, each with what it approximates and where.
_EXP = (1.0, 0.999999702, 0.499991506, 0.166676372, 0.0418979637, 0.00829030853)  # e^r, |r| <= ln(2) / 2
_EXPM1 = (1.0, 0.49999997, 0.166665435, 0.0416672006, 0.00836652052, 0.00138825213)  # (e^r - 1) / r, likewise
_ATANH = (2.0, 0.666667759, 0.399775386, 0.298718542)  # 2 atanh(s) / s in s^2, |s| <= 0.172
_ERF = (1.12837899, -0.376107752, 0.112460762, -0.0244011972)  # erf(x) / x in x^2, |x| <= 0.5
_SIN = (1.0, -0.166666612, 0.0083330879, -0.000198111098, 2.60892693e-06)  # sin(x) / x in x^2, |x| <= pi / 2
_ATAN = (  # atan(x) / x in x^2, |x| <= 1
    1.0, -0.333323916, 0.19974214, -0.140413269, 0.0996847035, -0.0602030855, 0.0247340278, -0.00482252327,
)  # fmt: skip
_LOG2_TAIL = (  # log2 of the normal distribution's tail beyond a, 0 <= a <= 6
    -0.999999523, -1.15112889, -0.459013999, -0.0530703887, 0.00785384979, -0.000699178956, 2.50358535e-05,
)  # fmt: skip


def expand(term: Term, has_fma: bool = True) -> Term:
    """`term` with every function of `EXPANSIONS` spelt out."""

    def gate(t: Term) -> Term:
        """x * sigmoid(y) needs no reciprocal, and 1 + tanh(y), as in GELU, is twice sigmoid(2y)."""
        if t.function == "add" and t.dtype == np.float32:
            for x, other in (t.args, t.args[::-1]):
                if x.function == "literal" and x.value == 1 and other.function == "tanh":
                    return 2 / _one_plus_exp_of_minus(other.args[0] + other.args[0])
        if t.function == "mul" and t.dtype == np.float32:
            for x, other in (t.args, t.args[::-1]):
                if other.function == "sigmoid":
                    return x / _one_plus_exp_of_minus(other.args[0])
        return t

    def spell(t: Term) -> Term:
        if t.function not in EXPANSIONS:
            return t
        return EXPANSIONS[t.function](*(arg.cast(np.float32) for arg in t.args)).cast(t.dtype)

    def keep_exact(t: Term) -> Term:
        """A multiple of ln 2 that is rounded before it is added would spoil the argument's reduction."""
        if t.function == "fma" and t.args[1].function == "literal" and abs(t.args[1].value) == _LN2:
            n, sign = t.args[0], math.copysign(1, t.args[1].value)
            return _fma(n, sign * _LN2_LOW, _fma(n, sign * _LN2_HIGH, t.args[2]))
        return t

    spelt = term.rewrite(gate).rewrite(spell)
    return spelt if has_fma else spelt.rewrite(keep_exact)


def exp(x: Term) -> Term:
    x = _clamp(x, -87.4, 89.0)
    n, half_power = _split_exponent(x, math.log2(math.e), -1)  # Halved, since 2^128 is no float.
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    return _polynomial(r, [2 * c for c in _EXP]) * half_power


def exp_of_nonpositive(x: Term) -> Term:
    """A shorter `exp`, for softmax."""
    x = call("max", x, -88.0)
    n, power = _split_exponent(x, math.log2(math.e))
    return _polynomial(_fma(n, -math.log(2), x), _EXP) * power


def log(x: Term) -> Term:
    bits = x.bitcast(np.int32)
    # A subnormal is its bits times 2^-149.
    result = _log_of_bits(_where(bits < 1 << 23, bits.cast(np.float32).bitcast(np.int32) - (149 << 23), bits))
    special = _where(x < 0, math.nan, _where(call("eq", x, 0), -math.inf, x))
    return _where((x > 0) & (x < math.inf), result, special)


def sigmoid(x: Term) -> Term:
    return 1 / _one_plus_exp_of_minus(x)


def tanh(x: Term) -> Term:
    """From e^2x - 1, which keeps its precision near 0."""
    x = _clamp(x + x, -20.0, 20.0)
    n, power = _split_exponent(x, math.log2(math.e))
    r = _fma(n, -math.log(2), x)
    excess = _fma(r * _polynomial(r, _EXPM1), power, -(1 - power))  # Not `power - 1`: a zero keeps its sign.
    return excess / (excess + 2)


def erf(x: Term) -> Term:
    size = call("abs", x)
    large = _fma(_normal_tail(call("min", size * math.sqrt(2), 6.0)), -2.0, 1.0)
    return _where(size < 0.5, x * _polynomial(x * x, _ERF), _where(x < 0, -large, large))


def gelu(x: Term) -> Term:
    """Within 4e-7 absolutely."""
    size = call("min", call("abs", x), 6.0)
    return _fma(-size, _normal_tail(size), call("max", x, 0))


def softplus(x: Term) -> Term:
    small = exp_of_nonpositive(-call("abs", x))
    s = small / (small + 2)
    return call("max", x, 0) + _where(
        small < 0.4, s * _polynomial(s * s, _ATANH), _log_of_bits((1 + small).bitcast(np.int32))
    )


def power(x: Term, y: Term) -> Term:
    """The relative error grows with the result's exponent, to about 1e-5 at the ends of the range.

    Small whole exponents multiply, so that 2^10 is exact and survives a conversion to an integer.
    """
    base = call("abs", x)
    size = _where(call("eq", x, 1) | (call("eq", x, -1) & call("eq", y, y)), 1.0, exp(y * log(base)))
    fractional = _where((x < 0) & (x > -math.inf), math.nan, size)
    if y.function == "literal" and not y.value.is_integer() and math.isfinite(y.value):
        return fractional
    product, rest = literal(1, x.dtype), call("abs", y)
    for bit in (32, 16, 8, 4, 2, 1):
        product = product * product * _where(rest >= bit, base, 1.0)
        rest = _where(rest >= bit, rest - bit, rest)
    size = _where(call("eq", rest, 0), _where(y < 0, 1 / product, product), size)
    is_negative, half = x.bitcast(np.int32) < 0, y * 0.5
    whole = _where(is_negative & call("ne", call("floor", half), half), -size, size)
    return _where(call("eq", call("floor", y), y), whole, fractional)


def sin(x: Term, quarter_turns: int = 0) -> Term:
    """Reduced in float64, so the absolute error stays below 2e-7 up to |x| = 1e8."""
    turns = _fma(x.cast(np.float64), 1 / math.pi, quarter_turns / 2)
    n = call("round", turns)
    r = ((turns - n) * math.pi).cast(np.float32)
    r = _where(call("eq", call("floor", n * 0.5), n * 0.5), r, -r)
    return r * _polynomial(r * r, _SIN)


def atan2(y: Term, x: Term) -> Term:
    height, width = call("abs", y), call("abs", x)
    is_steep = height > width
    r = _where(is_steep, width, height) / _where(is_steep, height, width)
    r = _where(call("eq", height, width), call("sign", height), r)  # Two zeros, or two infinities.
    angle = r * _polynomial(r * r, _ATAN)
    angle = _where(is_steep, math.pi / 2 - angle, angle)
    angle = _where(x.bitcast(np.int32) < 0, math.pi - angle, angle)
    return _where(y.bitcast(np.int32) < 0, -angle, angle)


EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
    "gelu": gelu,
    "softplus": softplus,
    "pow": power,
    "atan": lambda x: atan2(x, literal(1, x.dtype)),
    "atan2": atan2,
    "asin": lambda x: atan2(x, call("sqrt", (1 - x) * (1 + x))),
    "acos": lambda x: atan2(call("sqrt", (1 - x) * (1 + x)), x),
    "sin": sin,
    "cos": lambda x: sin(x, 1),
}


def _log_of_bits(bits: Term) -> Term:
    """The logarithm of a positive, finite float. Its exponent field may have gone below zero."""
    bits = bits - 0x3F3504F3  # so that the mantissa lies in [sqrt(1/2), sqrt(2))
    mantissa = ((bits & 0x7FFFFF) + 0x3F3504F3).bitcast(np.float32)
    s = (mantissa - 1) / (mantissa + 1)
    return _fma((bits >> 23).cast(np.float32), math.log(2), s * _polynomial(s * s, _ATANH))


def _one_plus_exp_of_minus(x: Term) -> Term:
    x = _clamp(x, -88.7, 88.0)
    n, power = _split_exponent(x, -math.log2(math.e))
    return _fma(_polynomial(_fma(n, math.log(2), x), [c * (-1) ** i for i, c in enumerate(_EXP)]), power, 1.0)


def _normal_tail(size: Term) -> Term:
    exponent = _polynomial(size, _LOG2_TAIL)
    shifted = exponent + (_ROUNDER + 127)
    r = exponent - (shifted - (_ROUNDER + 127))
    power = (shifted.bitcast(np.int32) << 23).bitcast(np.float32)
    return _polynomial(r, [c * math.log(2) ** i for i, c in enumerate(_EXP)]) * power


def _split_exponent(x: Term, factor: float, bias: int = 0) -> tuple[Term, Term]:
    """n = round(x * factor), and 2^(n + bias), which is 0 for an exponent of -127 and infinite for 128."""
    rounder = _ROUNDER + 127 + bias
    shifted = _fma(x, factor, rounder)
    return shifted - rounder, (shifted.bitcast(np.int32) << 23).bitcast(np.float32)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def _fma(a: Term, b: Term | float, c: Term | float) -> Term:
    return call("fma", a, b, c)


def _where(condition: Term, chosen: Term | float, otherwise: Term | float) -> Term:
    return call("where", condition, chosen, otherwise)


def _clamp(x: Term, low: float, high: float) -> Term:
    return call("min", call("max", x, low), high)
