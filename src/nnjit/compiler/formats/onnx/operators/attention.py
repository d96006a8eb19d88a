"""ONNX's attention operators, and the parts that ONNX Runtime's share with them.

Heads are [batch, heads, positions, features].
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import along
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Dim, DType, Operand, Value, constant, equal
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import (
    broadcast,
    concat,
    move_axis,
    narrow,
    pad,
    reshape,
    split,
    stack,
    unsqueeze,
)
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.reduction import softmax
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


def distances(queries: Dim, keys: Dim, first: Operand) -> Value:
    """How far each key lies before each query, if the first query is at position `first`."""
    return positions((queries, keys), 0) + first - positions((queries, keys), 1)


def hiding(visible: Value, dtype: DType, hidden: float = -math.inf) -> Value:
    """A mask to add to the scores."""
    return where(visible, constant(0, dtype), hidden)


def total_mask(masks: Iterable[Value | None]) -> Value | None:
    given = [mask for mask in masks if mask]
    return sum(given[1:], given[0]) if given else None


def attend(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, softcap: float = 0.0
) -> Value:
    """Several query heads may share a key head. A row that sees no key gives zeros."""
    if softcap > 0:
        return MatMul.of(score_stages(q, k, mask, scale, softcap)[-1], _repeated(v, q.shape[1]))
    masks = [mask] if mask else []
    op = Attention(_scale(q, scale), zero_nan=bool(masks))
    batch, heads, *rest = q.shape
    if equal(heads, k.shape[1]):
        return op.apply(q, k, v, *masks)[0]
    groups = (k.shape[1], heads // k.shape[1])
    masks = [reshape(m, (*[1] * (4 - m.rank), *m.shape)) for m in masks]
    masks = [
        reshape(m, (m.shape[0], *((1, 1) if equal(m.shape[1], 1) else groups), *m.shape[2:])) for m in masks
    ]
    (y,) = op.apply(reshape(q, (batch, *groups, *rest)), unsqueeze(k, 2), unsqueeze(v, 2), *masks)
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
    cos, sin = unsqueeze(cos, -3), unsqueeze(sin, -3)
    turning, rest = split(x, -1, [2 * pairs, x.shape[-1] - 2 * pairs])
    if interleaved:
        a, b = (narrow(turning, -1, start, pairs, 2) for start in (0, 1))
    else:
        a, b = split(turning, -1, [pairs, pairs])
    turned = [a * cos - b * sin, a * sin + b * cos]
    return concat([*([reshape(stack(turned, -1), turning.shape)] if interleaved else turned), rest], -1)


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
    behind = distances(queries, keys, past_key.shape[2] if past_key else ends - queries if ends else 0)
    conditions = [
        behind >= 0 if is_causal else None,
        behind <= left_window_size if left_window_size >= 0 else None,
        behind >= -right_window_size if right_window_size >= 0 else None,
        ends and positions((keys,), 0) < ends,
    ]
    if given_mask:
        bias = hiding(given_mask, q.dtype) if given_mask.dtype == np.bool_ else cast(given_mask, q.dtype)
        given_mask = pad(bias, [*[(0, 0)] * (bias.rank - 1), (0, keys - bias.shape[-1])], fill=-math.inf)
    mask = total_mask([given_mask, *(visible and hiding(visible, q.dtype) for visible in conditions)])
    y = attend(q, k, v, mask, scale, softcap)
    scores = [score_stages(q, k, mask, scale, softcap)[qk_matmul_output_mode]] if outputs > 3 else []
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
