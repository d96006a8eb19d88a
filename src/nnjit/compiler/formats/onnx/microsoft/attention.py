"""Attention in which every head has its own keys, and padding is a mask."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.microsoft.qlinear import scaled_integer_matmul
from nnjit.compiler.formats.onnx.operators.arguments import along, plus, size
from nnjit.compiler.formats.onnx.operators.attention import (
    Bounds,
    appended,
    attend,
    hiding,
    join_heads,
    score_stages,
    split_heads,
    total_mask,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Ints, onnx_op
from nnjit.compiler.graph import Dim, Value, dims, equal
from nnjit.compiler.ops.elementwise import cast, where
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import (
    Iota,
    broadcast,
    concat,
    move_axis,
    narrow,
    reshape,
    select,
    slice_axis,
    split,
    stack,
    unsqueeze,
)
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
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    parts = split(plus(matmul(x, weights), bias), -1, qkv_hidden_sizes or [weights.shape[-1] // 3] * 3)
    require(past_length or not (past and past_present_share_buffer), "needs the length of its past")
    scoring = _Scoring(padding, score_bias, mask_filter_value, scale, unidirectional)
    return _attend_with_one_cache(
        parts, num_heads, past, past_length if past_present_share_buffer else None, scoring
    )


@onnx_op("QAttention", domain=MICROSOFT, typed_by=2)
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
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """As in ONNX Runtime, `do_rotary` has no effect. No input says how full a shared buffer is."""
    require(not (past and past_present_share_buffer), "its past and present cannot share a buffer")
    projected = scaled_integer_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = split(projected, -1, [weights.shape[-1] // 3] * 3)
    scoring = _Scoring(padding, None, mask_filter_value, scale, unidirectional)
    return _attend_with_one_cache(parts, num_heads, past, None, scoring)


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
    past_length: Value | None = None,
    beams: Value | None = None,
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
    q, new_key, new_value = parts
    k, present_key = _remember(past_key, new_key, past_length, beams)
    v, present_value = _remember(past_value, new_value, past_length, beams)
    scoring = _Scoring(padding, score_bias, mask_filter_value, scale, unidirectional)
    first = k.shape[2] - new_key.shape[2]
    scores = score_stages(q, k, scoring.mask(q, k, first), scale or None, 0.0)[2:3] if outputs > 3 else []
    return join_heads(scoring.attend(q, k, v, first)), present_key, present_value, *scores


@onnx_op("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoding_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,
    beams: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    outputs: int,
) -> tuple[Value, ...]:
    if not key and not value:
        query, key, value = split(query, -1, [query.shape[-1] // 3] * 3)
    cache = past_key, past_value, past_length if past_present_share_buffer else None, beams
    return multi_head_attention(
        query, key, value, bias, padding, score_bias, *cache,
        num_heads=num_heads, mask_filter_value=mask_filter_value, scale=scale, outputs=outputs,
    )  # fmt: skip


@dataclass(frozen=True)
class _Scoring:
    """What changes the scores before their softmax."""

    padding: Value | None
    bias: Value | None
    hidden: float
    """Added to the score of each key that is padding."""
    scale: float
    is_causal: int

    def attend(self, q: Value, k: Value, v: Value, first: Dim) -> Value:
        """Return the heads of the result, if the first query is at position `first`."""
        # Later keys get only the lowest float, so they count where other masks take as much from the rest.
        may_tie = self.bias or (self.padding and self.hidden < _LOWEST / 2) or not dims.is_sure(first)
        if not self.is_causal or may_tie:
            return attend(q, k, v, self.mask(q, k, first), self.scale or None)
        mask = replace(self, is_causal=0).mask(q, k, first)
        return attend(q, k, v, mask, self.scale or None, bounds=_causal_bounds(q.shape[2], k.shape[2], first))

    def mask(self, q: Value, k: Value, first: Dim) -> Value | None:
        """Return all that is added to the scores, if the first query is at position `first`."""
        (batch, _, queries, _), keys = q.shape, k.shape[2]
        counted = self.padding and _unpadded(self.padding, batch, keys)
        causal = None
        if self.is_causal:
            causal = hiding(_causal_bounds(queries, keys, first).visible(keys), q.dtype, _LOWEST)
        return total_mask([counted and hiding(counted, q.dtype, self.hidden), causal, self.bias])


def _causal_bounds(queries: Dim, keys: Dim, first: Dim) -> Bounds:
    counts = positions((queries, 1), 0) + 1
    if keys == first + queries:
        return Bounds.before(counts + first)
    # ONNX Runtime hides nothing from the last query.
    return Bounds.before(where(counts < queries, counts + first, counts * 0 + keys))


def _attend_with_one_cache(
    parts: list[Value], heads: int, past: Value | None, past_length: Value | None, scoring: _Scoring
) -> tuple[Value, ...]:
    """Attend with a past, and give a present, that hold keys and values in one tensor."""
    q, k, v = (split_heads(part, heads) for part in parts)
    require(not past or (past.rank == 5 and equal(past.shape[0], 2)), f"{past} cannot hold keys and values")
    k, present_key = _remember(past and select(past, 0, 0), k, past_length)
    v, present_value = _remember(past and select(past, 0, 1), v, past_length)
    y = scoring.attend(q, k, v, k.shape[2] - q.shape[2])
    return join_heads(y), *([stack([present_key, present_value], 0)] if equal(k.shape[3], v.shape[3]) else [])


def _remember(
    past: Value | None, new: Value, length: Value | None, beams: Value | None = None
) -> tuple[Value, Value]:
    """Return the keys or values to attend to, and the next cache.

    With `length`, the cache has a fixed size and only that many of its positions are filled.
    """
    if not (past and length):
        return (present := appended(past, new)), present
    filled = narrow(past, 2, 0, size(length))
    end = filled.shape[2] + new.shape[2]
    require(end <= past.shape[2], f"a cache of {past.type} has no room for {end} positions")
    present = concat([filled, new, slice_axis(past, 2, end, None)], 2)
    return appended(_follow_beams(filled, beams), new) if beams else narrow(present, 2, 0, end), present


def _follow_beams(cache: Value, beams: Value) -> Value:
    """Read each position from the beam that `beams`, of [batch, beams, positions], names."""
    require(beams.rank == 3, f"needs [batch, beams, positions] to pick beams, got {beams.type}")
    (batch, width, _), (_, heads, length, features) = beams.shape, cache.shape
    chosen = broadcast(unsqueeze(narrow(beams, 2, 0, length), 1), (batch, heads, width, length))
    by_position = move_axis(reshape(cache, (batch, width, heads, length, features)), 1, 3)
    followed = gather_nd(by_position, unsqueeze(move_axis(chosen, 2, 3), -1), 3)
    return reshape(move_axis(followed, 3, 1), cache.shape)


def _unpadded(padding: Value, batch: Dim, keys: Dim) -> Value | None:
    """Return which keys count, from a mask, or from each sequence's end and then perhaps each one's start."""
    if padding.shape[1:] == (1,):  # The same for every key.
        return None
    if padding.rank in (2, 3):
        return unsqueeze(padding > 0, *range(1, 5 - padding.rank))
    if padding.rank != 1 or not any(equal(padding.size, n) for n in (batch, 2 * batch, 3 * batch + 2)):
        raise UnsupportedError(f"a mask of {padding.type} is not implemented")
    places = cast(Iota.of(length=keys), padding.dtype)
    visible = places < along(narrow(padding, 0, 0, batch), 0, 4)
    if equal(padding.size, batch) or not equal(padding.size, 2 * batch):
        return visible
    return visible & (places >= along(narrow(padding, 0, batch, batch), 0, 4))


def _unpack_heads(x: Value, heads: int) -> list[Value]:
    """Return one set of heads, or each set in [batch, positions, heads, sets, features]."""
    if x.rank != 5:
        return [split_heads(x, heads)]
    return [move_axis(select(x, 3, index), 2, 1) for index in range(int(x.shape[3]))]
