"""Rotary position embeddings."""

from __future__ import annotations

from nnjit.compiler.graph import Value, constant
from nnjit.compiler.ops.movement import reshape, slice_axis


def rotate_pairs(x: Value, cos: Value, sin: Value, axis: int) -> Value:
    """Turn the pairs that lie along `axis`, which has the size 2 and counts from the end.

    Each feature's partner is only a view, so the whole fuses into one loop.
    """
    signs = reshape(constant([-1, 1], sin.dtype), (2, *[1] * (-1 - axis)))
    return x * cos + slice_axis(x, axis, None, None, -1) * (sin * signs)
