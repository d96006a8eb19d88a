"""The determinant and the inverse of square matrices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, equal, is_float
from nnjit.errors import require


@dataclass(frozen=True)
class Determinant(Op):
    """[..., N, N] -> [...]."""

    def infer(self, x: TensorType) -> TensorType:
        return _square(x).with_shape(x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x.astype(np.float64)))


@dataclass(frozen=True)
class Inverse(Op):
    """[..., N, N] -> [..., N, N]. A matrix whose elimination meets a pivot of 0 gives NaN."""

    def infer(self, x: TensorType) -> TensorType:
        return _square(x)

    def reference(self, x: Array) -> Array:
        wide = x.astype(np.float64)
        is_singular = (np.linalg.slogdet(wide)[0] == 0)[..., None, None]
        return np.where(is_singular, np.nan, np.linalg.inv(np.where(is_singular, np.eye(x.shape[-1]), wide)))


def _square(x: TensorType) -> TensorType:
    require(is_float(x.dtype) and x.rank >= 2 and equal(*x.shape[-2:]), f"needs square matrices, got {x}")
    return x
