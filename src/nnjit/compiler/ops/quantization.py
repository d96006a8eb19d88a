"""The one form of quantisation: importers emit `Dequantize`, a float operator, then `Quantize`.

Scales and zero points broadcast against the tensor, so a per-channel one has the tensor's rank.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Op,
    TensorType,
    Value,
    broadcast_shapes,
    integer_range,
    is_float,
    is_integer,
    same_shape,
)
from nnjit.compiler.ops.elementwise import apply, cast, clip
from nnjit.compiler.ops.functions import convert
from nnjit.errors import require


def _check(x: TensorType, scale: TensorType, zero_point: TensorType) -> None:
    fits = is_float(scale.dtype) and is_integer(zero_point.dtype)
    fits = fits and same_shape(broadcast_shapes(x.shape, scale.shape, zero_point.shape), x.shape)
    require(fits, f"scale {scale} and zero point {zero_point} do not fit {x}")


@dataclass(frozen=True)
class Quantize(Op):
    """round(x / scale) + zero_point, with halves to even, saturated to the zero point's type."""

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        _check(x, scale, zero_point)
        require(x.dtype == scale.dtype, f"cannot quantise {x} with a scale of {scale}")
        return TensorType(zero_point.dtype, x.shape)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        # The formats leave NaN undefined. It counts as 0 here, as it does in the CPU's kernels.
        steps = np.nan_to_num(np.rint((x / scale).astype(np.float64))) + zero_point.astype(np.int64)
        return convert(np.asarray(np.clip(steps, *integer_range(zero_point.dtype))), zero_point.dtype)

    def decompose(self, x: Value, scale: Value, zero_point: Value) -> Value:
        exact = np.float32 if zero_point.dtype.itemsize <= 2 and x.dtype != np.float64 else np.float64
        steps = apply("round", cast(x / scale, exact)) + cast(zero_point, exact)
        return cast(clip(steps, *integer_range(zero_point.dtype)), zero_point.dtype)


@dataclass(frozen=True)
class Dequantize(Op):
    """(x - zero_point) * scale, in the scale's type."""

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        _check(x, scale, zero_point)
        require(x.dtype == zero_point.dtype, f"{x} cannot have the zero point {zero_point}")
        return TensorType(scale.dtype, x.shape)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.asarray((x.astype(np.int64) - zero_point.astype(np.int64)) * scale.astype(np.float64))

    def decompose(self, x: Value, scale: Value, zero_point: Value) -> Value:
        exact = np.float64 if scale.dtype == np.float64 else np.float32
        wide = np.int32 if x.dtype.itemsize <= 4 else np.int64
        return cast(cast(cast(x, wide) - cast(zero_point, wide), exact) * cast(scale, exact), scale.dtype)
