"""Quantising single numbers."""

import math

import numpy as np

_TYPES = ("uint8", "int8", "int16", "int32")


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """Halves round away from zero, as in Arm NN."""
    low, high = _range(target_dtype)
    steps = float(np.float32(value) / np.float32(scale))
    clamped = min(max(steps, low - offset), high - offset)
    return int(math.copysign(math.floor(abs(clamped) + 0.5), clamped)) + offset


def dequantize(value: int, scale: float, offset: float, from_dtype: str) -> float:
    low, high = _range(from_dtype)
    if not low <= value <= high:
        raise ValueError(f"{value} is outside the range of {from_dtype}")
    return float(np.float32(int(value) - offset) * np.float32(scale))


def _range(dtype: str) -> tuple[int, int]:
    if dtype not in _TYPES:
        raise ValueError(f"the type must be one of {', '.join(_TYPES)}, got {dtype!r}")
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)
