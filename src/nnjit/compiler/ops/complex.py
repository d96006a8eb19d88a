"""Complex tensors. Kernels see only their floats, as a last axis of two or as two separate parts.

`parts` undoes `complex_of` without a node, so a complex tensor remains only as a graph's input or output.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, DType, Op, TensorType, Value
from nnjit.compiler.ops.movement import Concat, select, squeeze, stack
from nnjit.errors import require


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


@dataclass(frozen=True)
class AsComplex(Op):
    """The same bytes as complex numbers, for a last axis that holds a real and an imaginary part."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype in (np.float32, np.float64) and x.shape[-1:] == (2,), f"{x} is not pairs of floats")
        return TensorType(np.dtype(f"c{2 * x.dtype.itemsize}"), x.shape[:-1])

    def reference(self, x: Array) -> Array:
        return np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0]


@dataclass(frozen=True)
class AsReal(Op):
    """The inverse of `AsComplex`."""

    def infer(self, x: TensorType) -> TensorType:
        require(is_complex(x.dtype), f"needs complex numbers, got {x}")
        return TensorType(np.dtype(f"f{x.dtype.itemsize // 2}"), (*x.shape, 2))

    def reference(self, x: Array) -> Array:
        return x[..., None].view(f"f{x.itemsize // 2}")


def complex_of(real: Value, imaginary: Value) -> Value:
    return AsComplex.of(stack([real, imaginary], -1))


def parts(x: Value) -> tuple[Value, Value]:
    """Return the real and the imaginary part."""
    pairs = x.producer.inputs[0] if x.producer and isinstance(x.op, AsComplex) else AsReal.of(x)
    if pairs.producer and pairs.op == Concat(x.rank):
        real, imaginary = pairs.producer.inputs
        return squeeze(real, -1), squeeze(imaginary, -1)
    return select(pairs, -1, 0), select(pairs, -1, 1)
