"""Counter-based random bits, spelt in integer arithmetic so that they compile.

A word has 32 bits, and is held in a uint64.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import cast

_LOW = 2**32 - 1
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def halves(x: Value) -> list[Value]:
    """Return the low and the high 32 bits."""
    return [x & _LOW, x >> 32]


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Return the four words of Philox-4x32-10, for a counter of four words and a key of two."""
    (a, b, c, d), (left, right) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ left, second & _LOW, first >> 32 ^ d ^ right, first & _LOW
        left, right = left + 0x9E3779B9 & _LOW, right + 0xBB67AE85 & _LOW
    return [a, b, c, d]


def threefry(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Return the two words of Threefry-2x32-20, for a counter and a key of two words each."""
    keys = [cast(word, np.uint32) for word in (*key, key[0] ^ key[1] ^ 0x1BD11BDA)]
    a, b = (cast(word, np.uint32) + part for word, part in zip(counter, keys, strict=False))
    for group in range(1, 6):
        for bits in _THREEFRY_ROTATIONS[1 - group % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return [cast(a, np.uint64), cast(b, np.uint64)]


def splitmix(seed: Value, position: Value | int) -> Value:
    """Return all 64 bits of SplitMix64's number at that position."""
    x = seed + (position + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
