"""ONNX's attention operators, and the parts that ONNX Runtime's share with them.

Heads are [batch, heads, positions, features].
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import along
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Dim, DType, Value, constant, equal
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.matmuls import Attention, MatMul, keys_within
from nnjit.compiler.ops.movement import (
    broadcast,
    concat,
    move_axis,
    narrow,
    pad,
    reshape,
    split,
    unsqueeze,
)
from nnjit.compiler.ops.reduction import softmax
from nnjit.compiler.ops.rotary import rotate_pairs
from nnjit.errors import require


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, positions, heads * features], unless the heads are apart already."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and heads > 0, f"cannot split {x.type} into {heads} heads")
    return move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return reshape(move_axis(x, 1, 2), (batch, length, heads * features))


def appended(past: Value | None, new: Value) -> Value:
    return concat([past, new], 2) if past else new


class Bounds(NamedTuple):
    """Each query sees the keys from `first` up to, but without, `end`: int64 of [..., queries, 1]."""

    first: Value
    end: Value

    @staticmethod
    def before(end: Value, window: int = -1) -> Bounds:
        """Return the bounds of the last `window` keys before `end`, or of all."""
        return Bounds(end - window if window >= 0 else constant(0, np.int64), end)

    def visible(self, keys: Dim) -> Value:
        return keys_within(self.first, self.end, keys)


def hiding(visible: Value, dtype: DType, hidden: float = -math.inf) -> Value:
    """A mask to add to the scores."""
    return where(visible, constant(0, dtype), hidden)


def total_mask(masks: Iterable[Value | None]) -> Value | None:
    given = [mask for mask in masks if mask]
    return sum(given[1:], given[0]) if given else None


def with_bounds(mask: Value | None, bounds: Bounds | None, k: Value) -> Value | None:
    """Return a mask that also hides those of the keys `k` that are out of bounds."""
    return total_mask([mask, bounds and hiding(bounds.visible(k.shape[2]), k.dtype)])


def attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    scale: float | None,
    softcap: float = 0.0,
    bounds: Bounds | None = None,
    sinks: Value | None = None,
) -> Value:
    """Several query heads may share a key head. A row that sees no key gives zeros."""
    masks = [x for x in (mask, sinks, *(bounds or ())) if x]
    op = Attention(_scale(q, scale), bool(mask), max(softcap, 0.0), bool(sinks), bool(bounds))
    batch, heads, *rest = q.shape
    if equal(heads, k.shape[1]):
        return op.apply(q, k, v, *masks)[0]
    groups = (k.shape[1], heads // k.shape[1])

    def grouped(x: Value) -> Value:
        if x.rank < 3:
            return x
        return reshape(x, (*x.shape[:-3], *((1, 1) if equal(x.shape[-3], 1) else groups), *x.shape[-2:]))

    (y,) = op.apply(
        reshape(q, (batch, *groups, *rest)), unsqueeze(k, 2), unsqueeze(v, 2), *map(grouped, masks)
    )
    return reshape(y, (batch, heads, *y.shape[3:]))


def score_stages(q: Value, k: Value, mask: Value | None, scale: float | None, softcap: float) -> list[Value]:
    """The scores as they are at first, after the cap, after the mask and after the softmax."""
    scores = MatMul.of(q, move_axis(_repeated(k, q.shape[1]), -1, -2)) * _scale(q, scale)
    capped = apply("tanh", scores / softcap) * softcap if softcap > 0 else scores
    masked = capped + mask if mask else capped
    weights = softmax(masked, -1)
    return [scores, capped, masked, where(apply("ne", weights, weights), 0, weights) if mask else weights]


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turn pairs of each head's first features by angles of [batch, positions, pairs]."""
    pairs = cos.shape[-1]
    turning, rest = split(x, -1, [2 * pairs, x.shape[-1] - 2 * pairs])
    axis = -1 if interleaved else -2
    paired = reshape(turning, (*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))))
    cos, sin = (unsqueeze(unsqueeze(table, -3), axis) for table in (cos, sin))
    turned = rotate_pairs(paired, cos, sin, axis)
    return concat([reshape(turned, turning.shape), rest], -1)


@onnx_op("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    given_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    q = split_heads(query, q_num_heads)
    k = appended(past_key, split_heads(key, kv_num_heads))
    v = appended(past_value, split_heads(value, kv_num_heads))
    queries, keys = q.shape[2], k.shape[2]
    ends = key_lengths and along(key_lengths, 0, 4)
    places = positions((queries, 1), 0) + (past_key.shape[2] if past_key else ends - queries if ends else 0)
    end = ends
    if is_causal or right_window_size >= 0:
        reach = places + (1 if is_causal else right_window_size + 1)
        end = apply("min", reach, ends) if ends else reach
    bounds = Bounds.before(end) if end else None
    if left_window_size >= 0:
        bounds = Bounds(places - left_window_size, end or constant(np.iinfo(np.int64).max, np.int64))
    if given_mask:
        bias = hiding(given_mask, q.dtype) if given_mask.dtype == np.bool_ else cast(given_mask, q.dtype)
        given_mask = pad(bias, [*[(0, 0)] * (bias.rank - 1), (0, keys - bias.shape[-1])], fill=-math.inf)
    y, scores = attend(q, k, v, given_mask, scale, softcap, bounds), []
    if outputs > 3:
        scores = [
            score_stages(q, k, with_bounds(given_mask, bounds, k), scale, softcap)[qk_matmul_output_mode]
        ]
    return join_heads(y) if query.rank == 3 else y, k, v, *scores


@onnx_op("FlexAttention", domain="ai.onnx.preview")
def flexible_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int = 0,
) -> Value:
    def modified(x: Value, change: Subgraph | None) -> Value:
        return change.tensors(x)[0] if change else x

    require(q.rank == k.rank == v.rank == 4, f"needs heads of rank 4, got {q.type}, {k.type} and {v.type}")
    scores = score_stages(q, k, None, scale, 0.0)[0]
    scores = cast(scores, element_type(softmax_precision)) if softmax_precision else scores
    weights = softmax(modified(scores, score_mod), -1)
    return MatMul.of(cast(modified(weights, prob_mod), v.dtype), _repeated(v, q.shape[1]))


@onnx_op("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    places: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = (narrow(gather(table, places, 0) if places else table, -1, 0, pairs) for table in (cos, sin))
    y = rotate(heads, cos, sin, interleaved)
    return join_heads(y) if x.rank == 3 else y


def _scale(q: Value, given: float | None) -> float:
    return 1 / math.sqrt(int(q.shape[-1]) or 1) if given is None else given


def _repeated(x: Value, heads: Dim) -> Value:
    """With a copy of each head for every query head that shares it."""
    batch, own, *rest = x.shape
    if equal(own, heads):
        return x
    return reshape(broadcast(unsqueeze(x, 2), (batch, own, heads // own, *rest)), (batch, heads, *rest))
