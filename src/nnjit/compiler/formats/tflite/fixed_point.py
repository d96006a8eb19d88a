"""TFLite's 16-bit sigmoid and tanh, as tables.

Its kernels approximate both in 16-bit arithmetic and miss by several steps. A recurrent layer feeds that
error back, so only the same approximation gives the same answers. All results have 15 fractional bits.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nnjit.compiler.graph import Array

LOWEST, ONE = -(2**15), 2**15 - 1
_EVERY_INPUT = np.arange(LOWEST, ONE + 1)


@functools.cache
def sigmoid_table() -> Array:
    """Indexed by `x - LOWEST`, for an `x` with 3 whole bits."""
    x = _EVERY_INPUT
    upper = _saturated(_twice_reciprocal(_exp(-abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**14).astype(np.int16)


@functools.cache
def tanh_table(whole_bits: int) -> Array:
    """Indexed by `x - LOWEST`."""
    x = _EVERY_INPUT
    size = _saturated((_twice_reciprocal(_exp(-abs(x), whole_bits + 1)) - 2**13) << 2)
    return np.asarray(np.sign(x) * size, np.int16)


def _exp(x: Array, whole_bits: int) -> Array:
    """Of negative numbers: a Taylor series at -1/8 for the last quarter, and a factor for each higher bit."""
    fraction_bits = 15 - whole_bits
    quarter = 1 << (fraction_bits - 2)
    last = x % quarter - quarter
    d = (last << whole_bits) + 2**12
    square = _times(d, d)
    higher = _times(_halved(_times(square, square), 2) + _times(square, d), _fixed(1 / 3))
    center = _fixed(math.exp(-1 / 8))
    result = _saturated(center + _times(d + _halved(higher + square, 1), center))
    for power in range(-2, min(whole_bits, 5)):
        has_bit = (last - x) & (1 << (fraction_bits + power))
        result = np.where(has_bit, _times(result, _fixed(math.exp(-(2.0**power)))), result)
    return np.where(x < -32 << fraction_bits, 0, result)


def _twice_reciprocal(x: Array) -> Array:
    """2 / (1 + x) with 2 whole bits, by three of Newton's steps."""
    half = (x + ONE + 1) >> 1
    guess = _fixed(48 / 17, 2) + _times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        guess = guess + (_times(guess, 2**13 - _times(half, guess)) << 2)
    return guess


def _fixed(number: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(number, 15 - whole_bits))


def _times(a: Array, b: Array | int) -> Array:
    return np.asarray((a * b + 2**14) // 2**15)


def _halved(x: Array, times: int) -> Array:
    return np.asarray((x + (1 << times - 1) - (x < 0)) >> times)


def _saturated(x: Array) -> Array:
    return np.asarray(x.clip(LOWEST, ONE))
