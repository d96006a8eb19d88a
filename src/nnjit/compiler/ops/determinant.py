"""The determinant."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, equal, is_float
from nnjit.errors import require


@dataclass(frozen=True)
class Determinant(Op):
    """[..., N, N] -> [...]."""

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) and x.rank >= 2 and equal(*x.shape[-2:]), f"needs square matrices, got {x}")
        return x.with_shape(x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x.astype(np.float64)))
