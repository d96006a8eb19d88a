"""Operators on matrices whose rows are blocks of 2-, 4- or 8-bit codes, with a scale for each block.

Such a matrix [N, K] is three inputs: `codes` uint8 [N, blocks, bytes] with the lowest bits first, `scales`
float32 [N, blocks], and optionally `zero_points` [N, blocks], which are otherwise the middle code. K may end
within the last block.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, Value, constant, equal, is_float
from nnjit.compiler.ops.bits import narrowed, unpack
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.indexing import checked_indices, gather
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import narrow, reshape, transpose, unsqueeze
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.errors import require

_ROWS_DECODED_AT_ONCE = 1024


@dataclass(frozen=True)
class BlockMatMul(Op):
    """x [..., K] times the transpose of a block-quantised matrix [N, K], which gives [..., N].

    With `may_round`, a backend may first round `x` to 8 bits, with a scale for each block of up to 32.
    """

    bits: int
    may_round: bool = False

    def infer(self, x: TensorType, codes: TensorType, scales: TensorType, *zeros: TensorType) -> TensorType:
        length = _row_length(self.bits, codes, scales, *zeros)
        fits = x.rank and x.dtype == scales.dtype and isinstance(x.shape[-1], int) and x.shape[-1] <= length
        require(fits, f"cannot multiply {x} by {codes.shape[0]} columns of {length} {scales.dtype} weights")
        return x.with_shape((*x.shape[:-1], codes.shape[0]))

    def reference(self, x: Array, *matrix: Array) -> Array:
        starts, wide = range(0, len(matrix[0]), _ROWS_DECODED_AT_ONCE), x.astype(np.float64)
        parts = (_decode(self.bits, *(m[i : i + _ROWS_DECODED_AT_ONCE] for m in matrix)) for i in starts)
        return np.concatenate([wide @ part[:, : x.shape[-1]].T for part in parts], -1)

    def decompose(self, x: Value, *matrix: Value) -> Value:
        return matmul(x, transpose(narrow(_decoded(self.bits, *matrix), 1, 0, x.shape[-1]), (1, 0)))


@dataclass(frozen=True)
class GatherBlocks(Op):
    """The rows of a block-quantised matrix [N, K] at indices [...], which gives [..., K]."""

    bits: int

    def infer(
        self, indices: TensorType, codes: TensorType, scales: TensorType, *zeros: TensorType
    ) -> TensorType:
        require(indices.dtype.kind in "iu", f"indices must be integers, got {indices}")
        return scales.with_shape((*indices.shape, _row_length(self.bits, codes, scales, *zeros)))

    def reference(self, indices: Array, *matrix: Array) -> Array:
        rows = checked_indices(indices, len(matrix[0]))
        return _decode(self.bits, *(part[rows] for part in matrix))

    def decompose(self, indices: Value, *matrix: Value) -> Value:
        return _decoded(self.bits, *(gather(part, indices, 0) for part in matrix))


def is_usual_block(size: int) -> bool:
    """Whether blocks of so many weights suit the operators here, as those of all common quantisers do."""
    return size == 16 or (size > 0 and size % 32 == 0)


def real_weights(codes: Value, bits: int, scales: Value, zero_points: Value | None) -> Value:
    """Return the weights that unsigned codes stand for. The zero point is the middle code by default."""
    if zero_points and is_float(zero_points.dtype):
        return (cast(codes, scales.dtype) - zero_points) * scales
    codes = narrowed(codes, bits)
    return Dequantize.of(codes, scales, cast(zero_points or constant(2 ** (bits - 1)), codes.dtype))


def _row_length(bits: int, codes: TensorType, scales: TensorType, *zeros: TensorType) -> int:
    fits = bits in (2, 4, 8) and codes.dtype == np.uint8 and codes.rank == 3 and codes.is_static
    fits = fits and scales.dtype == np.float32 and all(x.dtype in (np.uint8, scales.dtype) for x in zeros)
    fits = fits and all(x.rank == 2 and all(map(equal, x.shape, codes.shape)) for x in (scales, *zeros))
    require(fits and codes.size, f"the codes {codes} do not fit {' and '.join(map(str, (scales, *zeros)))}")
    block = int(codes.shape[2]) * 8 // bits
    require(is_usual_block(block), f"blocks cannot have {block} weights")
    return int(codes.shape[1]) * block


def _decode(bits: int, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
    fields = (codes[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    steps = fields.astype(np.float64) - (2 ** (bits - 1) if zeros is None else zeros[..., None, None])
    weights = (steps * scales[..., None, None]).astype(scales.dtype)
    return np.asarray(weights.reshape(*codes.shape[:-2], np.prod(weights.shape[-3:])))


def _decoded(bits: int, codes: Value, scales: Value, zeros: Value | None = None) -> Value:
    weights = real_weights(unpack(codes, bits), bits, unsqueeze(scales, -1), zeros and unsqueeze(zeros, -1))
    return reshape(weights, (*weights.shape[:-2], weights.shape[-2] * weights.shape[-1]))
