"""The activations that several formats have. Each has one spelling for rewrites to match."""

from __future__ import annotations

import math

from nnjit.compiler.graph import Value, is_float
from nnjit.compiler.ops.elementwise import apply, clip, where
from nnjit.errors import require


def leaky_relu(x: Value, slope: Value | float) -> Value:
    require(isinstance(slope, Value) or is_float(x.dtype), f"needs real numbers, got {x}")
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float = 1.0) -> Value:
    negative = apply("exp", x) - 1
    return where(x < 0, negative if alpha == 1 else negative * alpha, x)


def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    require(is_float(x.dtype), f"needs real numbers, got {x}")
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def gelu(x: Value, *, by_tanh: bool = False) -> Value:
    if not by_tanh:
        return apply("gelu", x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is shorter and does not cancel for negative x.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * apply("sigmoid", x * (x * x * (slope * 0.044715) + slope))
