"""FarmHash of rows of a fixed length, spelt in uint64 arithmetic so that it compiles."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnjit.compiler.graph import Value, constant
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.movement import narrow
from nnjit.compiler.ops.reduction import reduce

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def fingerprint(text: Value) -> Value:
    """Return FarmHash's `Fingerprint64` of the 4 or more bytes on the last axis of `text`."""
    length = int(text.shape[-1])

    def word(start: int, size: int = 8) -> Value:
        """A negative `start` counts from the end."""
        shifts = constant(np.arange(size) * 8, np.uint64)
        return reduce(
            "sum", cast(narrow(text, -1, start % length, size), np.uint64) << shifts, [-1], keep=False
        )

    def fold(a: Value, b: Value, c: Value, d: Value, added: Value | int) -> tuple[Value, Value]:
        return _rotated(a + b, 43) + _rotated(c, 30) + d, a + _rotated(b + added, 18) + c

    factor = _K2 + 2 * length
    if length < 8:
        return _mixed((word(0, 4) << 3) + length, word(-4, 4), factor)
    if length <= 16:
        a, b = word(0) + _K2, word(-8)
        return _mixed(_rotated(b, 37) * factor + a, (_rotated(a, 25) + b) * factor, factor)
    if length <= 32:
        return _mixed(*fold(word(0) * _K1, word(8), word(-8) * factor, word(-16) * _K2, _K2), factor)
    if length <= 64:
        a = word(0) * _K2
        y, rest = fold(a, word(8), word(-8) * factor, word(-16) * _K2, _K2)
        g, h = (y + word(-32)) * factor, (_mixed(y, rest, factor) + word(-24)) * factor
        return _mixed(*fold(word(16) * factor, word(24), g, h, a), factor)
    starts = [*range(0, length - 64, 64), length - 64]
    return _long_fingerprint([[word(start + i) for i in range(0, 64, 8)] for start in starts], length)


def _long_fingerprint(blocks: Sequence[Sequence[Value]], length: int) -> Value:
    """Hash blocks of eight words, of which the last may overlap the one before it."""

    def weak(words: Sequence[Value], a: Value, b: Value) -> list[Value]:
        first = a + words[0]
        total = first + words[1] + words[2]
        return [total + words[3], _rotated(b + first + words[3], 21) + _rotated(total, 44) + first]

    seed, zero = constant(81, np.uint64), constant(0, np.uint64)
    x, y = seed * _K2 + blocks[0][0], seed * _K1 + 113
    z, v, w = _shift_mixed(y * _K2 + 113) * _K2, [zero, zero], [zero, zero]
    factor, weight = constant(_K1, np.uint64), 1
    for words in blocks:
        if words is blocks[-1]:
            factor, weight = factor + ((z & 0xFF) << 1), 9
            v[0] = v[0] + w[0] + (length - 1) % 64
            w[0] = w[0] + v[0] + (length - 1) % 64
        x = _rotated(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotated(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotated(z + w[0], 33) * factor
        v, w = weak(words[:4], v[1] * factor, x + w[0]), weak(words[4:], z + w[1], y + words[2])
        x, z = z, x
    first = _mixed(v[0], w[0], factor) + _shift_mixed(y) * _K0 + z
    return _mixed(first, _mixed(v[1], w[1], factor) + x, factor)


def _mixed(u: Value, v: Value, factor: Value | int) -> Value:
    return _shift_mixed((v ^ _shift_mixed((u ^ v) * factor)) * factor) * factor


def _shift_mixed(x: Value) -> Value:
    return x ^ x >> 47


def _rotated(x: Value, bits: int) -> Value:
    return x >> bits | x << 64 - bits
