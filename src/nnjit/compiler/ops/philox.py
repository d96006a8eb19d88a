"""TensorFlow's stateless random numbers, which a seed decides bit for bit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, Shape, TensorType, product
from nnjit.errors import require

_LOW = 0xFFFFFFFF
_SCRAMBLING_KEY = (0x3EC8F720, 0x02461E29)


@dataclass(frozen=True)
class StatelessUniform(Op):
    """float32 in [0, 1), from a seed of two integers."""

    shape: Shape

    def infer(self, seed: TensorType) -> TensorType:
        require(seed.shape == (2,) and seed.dtype.kind == "i", f"needs a seed of two integers, got {seed}")
        require(all(size >= 0 for size in self.shape), f"the shape {list(self.shape)} is negative")
        return TensorType(np.dtype(np.float32), self.shape)

    def reference(self, seed: Array) -> Array:
        halves = [half & _LOW for item in seed.tolist() for half in (item, item >> 32)]
        mixed = philox(np.array([halves], np.uint64), _SCRAMBLING_KEY)[0].tolist()
        count = int(product(self.shape))
        blocks = np.arange((count + 3) // 4, dtype=np.uint64)
        counters = np.stack(np.broadcast_arrays(blocks & _LOW, blocks >> 32, *map(np.uint64, mixed[2:])), 1)
        mantissas = philox(counters, (mixed[0], mixed[1])).reshape(-1)[:count] & (2**23 - 1)
        return np.asarray(mantissas / 2**23).reshape([int(size) for size in self.shape])


def philox(counters: Array, key: tuple[int, int]) -> Array:
    """Philox-4x32-10 of each row of four 32-bit words, which are held as uint64."""
    a, b, c, d = counters.T
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key[0], second & _LOW, first >> 32 ^ d ^ key[1], first & _LOW
        key = (key[0] + 0x9E3779B9 & _LOW, key[1] + 0xBB67AE85 & _LOW)
    return np.stack([a, b, c, d], 1)
