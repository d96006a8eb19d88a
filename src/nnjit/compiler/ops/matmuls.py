"""Matmuls. A bias is a separate addition, which fusion puts into the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Dim,
    DType,
    Op,
    TensorType,
    Value,
    broadcast_shapes,
    constant,
    equal,
    is_float,
    same_shape,
)
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import checked_indices, positions
from nnjit.compiler.ops.movement import broadcast, concat, move_axis, pad, squeeze, unsqueeze
from nnjit.compiler.ops.reduction import softmax
from nnjit.errors import require

_T = TypeVar("_T")


def matmul_dtype(a: TensorType, b: TensorType) -> DType:
    """Products of 8-bit integers sum exactly in int32. Other operands share the result's type.

    `b` may be int16, for 8-bit weights that need a ninth bit once their zero point is subtracted.
    """
    if a.dtype in (np.int8, np.uint8) and b.dtype in (np.int8, np.uint8, np.int16):
        return np.dtype(np.int32)
    require(a.dtype == b.dtype and a.dtype.kind not in "bO", f"cannot multiply {a} by {b}")
    return a.dtype


def exact_operand(x: Array) -> Array:
    """A type in which a reference can sum products. float64 is exact for narrow integers, and has BLAS."""
    return x.astype(np.float64) if is_float(x.dtype) or x.itemsize <= 2 else x


@dataclass(frozen=True)
class MatMul(Op):
    """[..., M, K], [..., K, N] -> [..., M, N]; the leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(min(a.rank, b.rank) >= 2 and equal(a.shape[-1], b.shape[-2]), f"cannot multiply {a} by {b}")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType(matmul_dtype(a, b), (*batch, a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(exact_operand(a) @ exact_operand(b))


@dataclass(frozen=True)
class GatherMatMul(Op):
    """Each row times the matrix that its index picks, as a token goes through the expert chosen for it.

    Rows [..., K], matrices [count, K, N] and indices [...] give [..., N]; the leading axes broadcast.
    """

    def infer(self, x: TensorType, matrices: TensorType, indices: TensorType) -> TensorType:
        fits = x.rank and matrices.rank == 3 and equal(x.shape[-1], matrices.shape[1])
        require(
            fits and is_float(x.dtype) and x.dtype == matrices.dtype, f"cannot multiply {x} by {matrices}"
        )
        require(indices.dtype.kind in "iu", f"indices must be integers, got {indices}")
        return x.with_shape((*broadcast_shapes(x.shape[:-1], indices.shape), matrices.shape[2]))

    def reference(self, x: Array, matrices: Array, indices: Array) -> Array:
        shape = np.broadcast_shapes(x.shape[:-1], indices.shape)
        rows = np.broadcast_to(x, (*shape, x.shape[-1]))
        chosen = np.broadcast_to(checked_indices(indices, len(matrices)), shape)
        result = np.empty((*shape, matrices.shape[2]))
        for index in np.unique(chosen):
            result[chosen == index] = exact_operand(rows[chosen == index]) @ exact_operand(matrices[index])
        return result


class Scoring(NamedTuple, Generic[_T]):
    """The optional inputs of `Attention`, in their order."""

    masks: Sequence[_T]
    sinks: Sequence[_T]
    bounds: Sequence[_T]


@dataclass(frozen=True)
class Attention(Op):
    """softmax(where(visible, scale * q @ k', 0) + mask) @ v, for q [..., M, D], k [..., N, D], v [..., N, E].

    The optional inputs are `mask`, and after it the booleans `visible`. Both broadcast to [..., M, N]. No
    addition could hide a score that is NaN or infinite. With `zero_nan`, NaN weights (as of a row of -inf)
    count as 0. `k` and `v` may be float16 beside a float32 `q`.
    """

    scale: float
    zero_nan: bool = False
    softcap: float = 0.0
    """Unless it is 0, a score `x` becomes `softcap * tanh(x / softcap)` before the masks."""
    has_sinks: bool = False
    """Whether an input of [..., M, 1] follows the masks: the score of one more key, whose value is zero."""
    is_bounded: bool = False
    """Whether two int64 inputs of [..., M, 1] come last: the first key that each query sees, and the end.

    A query that sees none gives zeros. Backends may skip the other keys, so it is open whether a NaN or an
    infinity among them reaches that query.
    """

    def scoring(self, optional: Sequence[_T]) -> Scoring[_T]:
        """Split the inputs that follow `v`."""
        end = len(optional) - 2 * self.is_bounded
        return Scoring(optional[: end - self.has_sinks], optional[end - self.has_sinks : end], optional[end:])

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *optional: TensorType) -> TensorType:
        masks, sinks, bounds = self.scoring(optional)
        if q.dtype == np.float32:
            k, v = (TensorType(q.dtype, x.shape) if x.dtype == np.float16 else x for x in (k, v))
        floats = (k, v, *masks[:1], *sinks)
        require(is_float(q.dtype) and all(x.dtype == q.dtype for x in floats), "needs one float type")
        require(all(x.dtype == np.bool_ for x in masks[1:]), "needs booleans for the visible scores")
        require(all(x.dtype == np.int64 for x in bounds), "needs int64 bounds")
        require(all(x.shape[-1:] in ((), (1,)) for x in (*sinks, *bounds)), "needs one number for each query")
        scores = MatMul().infer(q, k.with_shape((*k.shape[:-2], k.shape[-1], k.shape[-2])))
        masked = broadcast_shapes(scores.shape, *(m.shape for m in optional))
        require(same_shape(masked, scores.shape), f"the mask does not fit scores of {scores}")
        return MatMul().infer(scores, v)

    def reference(self, q: Array, k: Array, v: Array, *optional: Array) -> Array:
        masks, sinks, bounds = self.scoring(optional)
        scores = self.scale * exact_operand(q) @ exact_operand(k).swapaxes(-1, -2)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if masks[1:]:
            scores = np.where(masks[1], scores, 0)
        if masks:  # The sum rounds as in the model, where the lowest float swallows a score.
            scores = (scores.astype(q.dtype) + masks[0]).astype(np.float64)
        if bounds:
            places = np.arange(k.shape[-2])
            inside = np.atleast_2d((bounds[0] <= places) & (places < bounds[1]))
            scores, v = np.where(inside, scores, -np.inf), np.where(np.expand_dims(inside.any(-2), -1), v, 0)
        scores = np.concatenate([scores, *(np.broadcast_to(x, (*scores.shape[:-1], 1)) for x in sinks)], -1)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = weights[..., : k.shape[-2]] / weights.sum(-1, keepdims=True)
        if bounds:
            weights = np.where(inside, weights, 0)
        return np.asarray((np.nan_to_num(weights) if self.zero_nan else weights) @ exact_operand(v))

    def decompose(self, q: Value, k: Value, v: Value, *optional: Value) -> Value:
        """Return attention with masks in place of bounds or sinks, or else its products and its softmax."""
        masks, sinks, bounds = self.scoring(optional)
        added = masks[0] if masks else constant(0, q.dtype)
        if bounds:
            mask = where(keys_within(bounds[0], bounds[1], k.shape[-2]), added, -math.inf)
            return replace(self, zero_nan=True, is_bounded=False).apply(q, k, v, mask, *masks[1:], *sinks)[0]
        if sinks:
            rows = broadcast_shapes(*(x.shape[:-1] for x in optional))
            mask, *visible = (broadcast(x, (*rows, k.shape[-2])) for x in (added, *masks[1:]))
            mask = concat([mask, broadcast(sinks[0], (*rows, 1))], -1)
            k, v = (pad(x, [*[(0, 0)] * (x.rank - 2), (0, 1), (0, 0)]) for x in (k, v))
            visible = [pad(x, [*[(0, 0)] * len(rows), (0, 1)]) for x in visible]
            return replace(self, has_sinks=False).apply(q, k, v, mask, *visible)[0]
        k, v = cast(k, q.dtype), cast(v, q.dtype)
        scores = MatMul.of(q, move_axis(k, -1, -2)) * self.scale
        scores = apply("tanh", scores / self.softcap) * self.softcap if self.softcap else scores
        scores = where(masks[1], scores, 0) if masks[1:] else scores
        weights = softmax(scores + added if masks else scores, -1)
        return MatMul.of(where(apply("ne", weights, weights), 0, weights) if self.zero_nan else weights, v)


def keys_within(first: Value, end: Value, keys: Dim) -> Value:
    """Return which of the keys lie within the bounds that `Attention` takes."""
    places = positions((keys,), 0)
    return (places >= first) & (places < end)


def matmul(a: Value, b: Value) -> Value:
    """`a @ b` by NumPy's rules, which allow vectors."""
    require(a.rank and b.rank, f"cannot multiply {a.type} by {b.type}")
    result = MatMul.of(unsqueeze(a, 0) if a.rank == 1 else a, unsqueeze(b, 1) if b.rank == 1 else b)
    return squeeze(result, *[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


def less_zero_point(x: Value, zero_point: Value | None) -> Value:
    """The form in which importers give an integer product its operands: int32, less the zero point."""
    wide = cast(x, np.int32)
    return wide if zero_point is None else wide - cast(zero_point, np.int32)
