"""Random numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Array, DType, Op, Shape, TensorType, is_float
from nnjit.errors import require


@dataclass(frozen=True)
class Random(Op):
    """Uniform in [0, 1), or standard normal. With a seed, every run draws the same numbers."""

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: DType
    seed: int | None = None

    is_deterministic = False

    def infer(self) -> TensorType:
        type = TensorType(self.dtype, self.shape)
        require(is_float(self.dtype) and all(size >= 0 for size in self.shape), f"cannot draw {type}")
        return type

    def reference(self) -> Array:
        # NumPy promises that only its old generator keeps a seed's numbers from one version to the next.
        generator = np.random.default_rng() if self.seed is None else np.random.RandomState(self.seed)
        draw = generator.random if self.distribution == "uniform" else generator.standard_normal
        return np.asarray(draw([int(size) for size in self.shape]))
