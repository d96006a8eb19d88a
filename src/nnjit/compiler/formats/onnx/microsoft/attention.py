"""Attention layers."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.microsoft.qlinear import scaled_integer_matmul
from nnjit.compiler.formats.onnx.operators.arguments import along, plus, scalar, size
from nnjit.compiler.formats.onnx.operators.attention import (
    appended,
    attend,
    distances,
    hiding,
    join_heads,
    rotary_embedding,
    rotate,
    score_stages,
    split_heads,
    total_mask,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Ints, onnx_op
from nnjit.compiler.graph import Dim, Value, equal
from nnjit.compiler.ops.elementwise import cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import (
    Iota,
    full,
    move_axis,
    narrow,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    unsqueeze,
)
from nnjit.compiler.ops.products import matmul
from nnjit.compiler.ops.scatter import gather_nd
from nnjit.errors import UnsupportedError, require

_LOWEST = float(np.finfo(np.float32).min)


@onnx_op("Attention", domain=MICROSOFT)
def self_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    parts = split(plus(matmul(x, weights), bias), -1, qkv_hidden_sizes or [weights.shape[-1] // 3] * 3)
    return _attend_with_past(
        parts, past, padding, score_bias, num_heads, mask_filter_value, scale, unidirectional
    )


@onnx_op("QAttention", domain=MICROSOFT)
def quantized_self_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    padding: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    projected = scaled_integer_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = split(projected, -1, [weights.shape[-1] // 3] * 3)
    return _attend_with_past(parts, past, padding, None, num_heads, mask_filter_value, scale, unidirectional)


@onnx_op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    parts = [head for x in (query, key, value) if x for head in _unpack_heads(x, num_heads)]
    require(len(parts) == 3, "needs a query, a key and a value")
    if bias:
        shifts = split(bias, 0, [num_heads * x.shape[-1] for x in parts])
        # A key and a value that come as heads are a cache, which holds their bias already.
        count = 1 if key and key.rank == 4 else 3
        parts[:count] = [
            x + reshape(b, (num_heads, 1, -1)) for x, b in zip(parts[:count], shifts, strict=False)
        ]
    q, k, v = parts[0], appended(past_key, parts[1]), appended(past_value, parts[2])
    first = past_key.shape[2] if past_key else 0
    mask = _mask(q, k, padding, score_bias, mask_filter_value, first if unidirectional else None)
    scores = score_stages(q, k, mask, scale or None, 0.0)[2:3] if outputs > 3 else []
    return join_heads(attend(q, k, v, mask, scale or None)), k, v, *scores


@onnx_op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    score_bias: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[0, -1] = 0,
    softcap: float = 0.0,
) -> tuple[Value, ...]:
    """Each sequence has its own length. Its new keys go right after its old ones, over any padding."""
    if key and value:
        q, k, v = (
            split_heads(query, num_heads),
            split_heads(key, kv_num_heads),
            split_heads(value, kv_num_heads),
        )
    else:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split(split_heads(query, sum(heads)), 1, heads)
    queries, total = q.shape[2], size(total_length)
    ends = reshape(cast(last_positions, np.int64), (q.shape[0], 1)) + 1
    starts = ends * 0 if equal(total, queries) else clip(ends - queries, 0, None)
    if do_rotary:
        require(cos and sin, "needs tables of cosines and sines")
        places = places if places and places.size > 1 else (places or starts) + Iota.of(length=queries)
        cos, sin = (gather(table, places, 0) for table in (cos, sin) if table)
        q, k = (rotate(x, cos, sin, rotary_interleaved) for x in (q, k))
    capacity = max(total, past_key.shape[2]) if past_key else total
    k, v = _inserted(past_key, k, starts, capacity), _inserted(past_value, v, starts, capacity)
    behind = distances(queries, total, along(starts, 0, 4))
    visible = (behind >= 0) & (behind < local_window_size) if local_window_size > 0 else behind >= 0
    visible = visible & (Iota.of(length=total) < along(ends, 0, 4))
    mask = total_mask([hiding(visible, q.dtype), score_bias and narrow(score_bias, -1, 0, total)])
    y = attend(q, narrow(k, 2, 0, total), narrow(v, 2, 0, total), mask, scale or None, softcap)
    return join_heads(y), k, v


@onnx_op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_at(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    require(x.rank in (3, 4) and cos.rank == 2, f"cannot rotate {x.type} by {cos.type}")
    if places.rank < 2:
        places = unsqueeze(scalar(places) + Iota.of(length=x.shape[-2]), 0)
    heads = num_heads or int(x.shape[-1] // (2 * cos.shape[1]))
    features = rotary_embedding_dim or int(2 * cos.shape[1])
    return rotary_embedding(
        x, cos, sin, places, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=features
    )


def _attend_with_past(
    parts: list[Value],
    past: Value | None,
    padding: Value | None,
    score_bias: Value | None,
    heads: int,
    hidden: float,
    scale: float,
    is_causal: int,
) -> tuple[Value, ...]:
    """For a past, and a present, that hold keys and values in one tensor."""
    q, k, v = (split_heads(part, heads) for part in parts)
    if past:
        past_key, past_value = (squeeze(half, 0) for half in split(past, 0, [1, 1]))
        k, v = appended(past_key, k), appended(past_value, v)
    mask = _mask(q, k, padding, score_bias, hidden, k.shape[2] - q.shape[2] if is_causal else None)
    present = [stack([k, v], 0)] if k.shape == v.shape else []
    return join_heads(attend(q, k, v, mask, scale or None)), *present


def _mask(
    q: Value, k: Value, padding: Value | None, bias: Value | None, hidden: float, causal_from: Dim | None
) -> Value | None:
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    causal = (
        None if causal_from is None else hiding(distances(queries, keys, causal_from) >= 0, q.dtype, _LOWEST)
    )
    return total_mask([padding and hiding(_unpadded(padding, batch, keys), q.dtype, hidden), causal, bias])


def _unpadded(padding: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys count, from a mask, or from each sequence's end and then perhaps each one's start."""
    if padding.rank in (2, 3):
        return unsqueeze(padding > 0, *range(1, 5 - padding.rank))
    if padding.rank != 1 or not (equal(padding.size, batch) or equal(padding.size, 2 * batch)):
        raise UnsupportedError(f"a mask of {padding.type} is not implemented")
    places = cast(Iota.of(length=keys), padding.dtype)
    visible = places < along(narrow(padding, 0, 0, batch), 0, 4)
    return (
        visible
        if equal(padding.size, batch)
        else visible & (places >= along(narrow(padding, 0, batch, batch), 0, 4))
    )


def _unpack_heads(x: Value, heads: int) -> list[Value]:
    """One set of heads, or each set in [batch, positions, heads, sets, features]."""
    if x.rank != 5:
        return [split_heads(x, heads)]
    return [move_axis(squeeze(part, 3), 2, 1) for part in split(x, 3, [1] * int(x.shape[3]))]


def _inserted(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """A cache of `capacity` positions: each sequence's past up to its start, then `new`, then zeros."""
    old, count = past.shape[2] if past else 0, new.shape[2]
    sources = pad(appended(past, new), [(0, 0), (0, 0), (0, 1), (0, 0)])
    shape = (*new.shape[:2], capacity, 1)
    places, first = positions(shape, 2), along(starts, 0, 4)
    chosen = clip(where(places < first, places, places - first + old), 0, old + count)
    return gather_nd(sources, chosen + full(shape, 0, np.int64), 2)
