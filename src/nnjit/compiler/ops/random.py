"""Random numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Array, DType, Op, Shape, TensorType, Value, is_float, product
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.movement import Iota, reshape
from nnjit.compiler.ops.random_bits import splitmix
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

    def decompose(self) -> Value | None:
        """Hash each element's position with a fresh key. A seed's numbers stay NumPy's on every backend."""
        if self.seed is not None or (self.distribution == "normal" and self.dtype == np.float64):
            return None
        bits = splitmix(splitmix(Entropy.of(), 0), cast(Iota.of(length=product(self.shape)), np.uint64))
        if self.dtype == np.float64:
            numbers = cast(cast(bits >> 11, np.int64), np.float64) * 2.0**-53
        else:
            numbers = cast(cast(bits >> 40, np.int32), np.float32) * 2.0**-24
        if self.distribution == "normal":  # The Box-Muller transform.
            radii = apply("sqrt", apply("abs", apply("log", 1 - numbers)) * 2)
            numbers = radii * apply("cos", cast(cast(bits, np.int32), np.float32) * (math.pi * 2.0**-31))
        return reshape(cast(numbers, self.dtype), self.shape)


@dataclass(frozen=True)
class Entropy(Op):
    """64 bits that differ each time. They need not be evenly spread, and are no secret."""

    is_deterministic = False

    def infer(self) -> TensorType:
        return TensorType(np.dtype(np.uint64), ())

    def reference(self) -> Array:
        return np.array(np.random.default_rng().integers(2**64, dtype=np.uint64))
