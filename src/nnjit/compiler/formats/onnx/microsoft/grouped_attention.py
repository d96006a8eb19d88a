"""Attention in which query heads share keys, and each sequence of a batch has its own length.

A sequence's new keys go right after its old ones in the cache, over any padding. Lengths and positions are
int64 of [batch, 1, 1, 1], so that they broadcast against scores.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import size
from nnjit.compiler.formats.onnx.operators.attention import (
    Bounds,
    attend,
    hiding,
    join_heads,
    rotate,
    score_stages,
    split_heads,
    with_bounds,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Dim, Value, constant, dims, equal, size_tensor
from nnjit.compiler.ops.bits import unpack
from nnjit.compiler.ops.caches import WriteCache, inserted, rows_at, with_zero_row
from nnjit.compiler.ops.elementwise import cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import (
    Iota,
    broadcast,
    concat,
    full,
    move_axis,
    narrow,
    reshape,
    slice_axis,
    split,
    tile,
    unsqueeze,
)
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.compiler.ops.scatter import gather_elements, scatter_elements
from nnjit.errors import ModelError, require

_Granularity = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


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
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: _Granularity = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: _Granularity = "NONE",
) -> tuple[Value, ...]:
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    q = _normalized(q, query_norm, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, key_norm, k_norm_epsilon or qk_norm_epsilon)
    queries, total, ends = q.shape[2], size(total_length), _per_sequence(last_positions, q) + 1
    added = _per_sequence(query_lengths, q) if query_lengths else queries
    starts = clip(ends - added, 0, None)
    if do_rotary:
        if places and not query_lengths:
            places = _given_places(places, queries, total)
        packed = None if (key and value) or query_norm or key_norm else query
        q, k = _rotated(q, k, cos, sin, places or _counting(starts, queries), rotary_interleaved, packed)

    # With no new keys, the past is another layer's present, which holds this step's already.
    cache: _Cache | _SlidingCache = _Cache(
        starts if k.shape[2] else ends, total, may_overflow=bool(query_lengths)
    )
    if sliding_window_cache:
        require(k.shape[2] and not qk_output, "a sliding cache needs new keys, and gives no scores")
        cache = _SlidingCache(starts, ends, queries, past_key.shape[2] if past_key else 0, local_window_size)
    key_format = _Format.of(k, k_quant_type, key_scale, kv_cache_bit_width)
    value_format = _Format.of(v, v_quant_type, value_scale, kv_cache_bit_width)
    k, present_key = cache.update(past_key, key_format.encode(k))
    v, present_value = cache.update(past_value, value_format.encode(v))
    k, v = key_format.decode(k), value_format.decode(v)

    end = clip(starts + positions((queries, 1), 0) + 1, None, ends) if causal else ends
    if isinstance(cache, _SlidingCache):
        end = end - cache.dropped
    bounds, mask = Bounds.before(end, local_window_size), score_bias and cache.columns_of(score_bias)
    if sinks or smooth_softmax == 1:
        sinks = reshape(sinks, (sinks.size, 1, 1)) if sinks else constant(0, q.dtype)
    y = join_heads(attend(q, k, v, mask, scale or None, softcap, bounds, sinks))
    if not qk_output:
        return y, present_key, present_value
    mask = with_bounds(mask, bounds, k)
    if mask and sinks:
        k, mask = _with_sinks(k, mask, sinks)
    scores = narrow(score_stages(q, k, mask, scale or None, softcap)[1 + qk_output], -1, 0, total)
    return y, present_key, present_value, where(bounds.visible(total), scores, 0)


@onnx_op("SparseAttention", domain=MICROSOFT)
def block_sparse_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    row_offsets: Value,
    block_columns: Value,
    total_length: Value,
    lengths: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> tuple[Value, ...]:
    """Causal attention that sees only some blocks of scores. The heads take the layouts in turn."""
    require(sparse_block_size > 0, f"blocks cannot have the size {sparse_block_size}")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    queries, total, ends = q.shape[2], size(total_length), _per_sequence(lengths, q)
    starts = clip(ends - queries, 0, None)
    places, columns = _counting(starts, queries), Iota.of(length=total)
    if do_rotary:
        q, k = _rotated(q, k, cos, sin, places, rotary_interleaved)
    cache = _Cache(starts, total)
    (k, present_key), (v, present_value) = cache.update(past_key, k), cache.update(past_value, v)
    layouts = _block_layouts(row_offsets, block_columns)
    kept = gather(gather(layouts, places / sparse_block_size, 1), columns / sparse_block_size, 3)
    kept = tile(move_axis(kept, 0, 1), [1, num_heads // layouts.shape[0], 1, 1])
    visible = kept & (columns <= unsqueeze(places, 1, 3)) & (columns < ends)
    return join_heads(attend(q, k, v, hiding(visible, q.dtype), scale or None)), present_key, present_value


class _Cache:
    """A cache that holds all of each sequence. New keys go to `starts`, and the longest ends at `total`."""

    def __init__(self, starts: Value, total: Dim, *, may_overflow: bool = False) -> None:
        self._starts, self._total, self._may_overflow = starts, total, may_overflow
        self.positions = Iota.of(length=total)
        """Where in its sequence each key that `update` gives to attend to lies."""

    def update(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """Return the keys or values to attend to, and the next cache."""
        total, old = self._total, past.shape[2] if past else 0
        # If data decided the length, the cache could not stay in place.
        length = max(total, old) if dims.is_data(total) else dims.maximum(total, old)
        if past and new.shape[2] and not self._may_overflow:
            present = WriteCache.of(past, new, self._starts, length=length)
        else:
            present = inserted(past, new, self._starts, length)
        return narrow(present, 2, 0, total), present

    def columns_of(self, bias: Value) -> Value:
        """Return the part of a bias, which has a column for each position, that belongs to those keys."""
        return narrow(bias, -1, 0, self._total)


class _SlidingCache:
    """A `_Cache` that keeps its size. When it is full, it drops all that the window does not need."""

    def __init__(self, starts: Value, ends: Value, added: Dim, capacity: Dim, window: int) -> None:
        require(0 < window <= capacity, f"a cache of {capacity} cannot slide with a window of {window}")
        stride = capacity - window + 1
        before, after = (
            (clip(n - capacity, 0, None) + (stride - 1)) / stride * stride for n in (starts, ends)
        )
        self.dropped = before
        """How many of each sequence's first keys the past no longer holds."""
        self._starts = starts - before
        self._kept = clip(positions((capacity, 1), 0) + (after - before), 0, capacity + added - 1)
        self.positions = Iota.of(length=capacity + added) + before

    def update(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        seen = inserted(past, new, self._starts, self.positions.shape[3])
        return seen, rows_at(seen, self._kept)

    def columns_of(self, bias: Value) -> Value:
        batch, _, _, keys = self.positions.shape
        columns = broadcast(clip(self.positions, 0, bias.shape[-1] - 1), (batch, *bias.shape[1:-1], keys))
        return gather_elements(broadcast(bias, (batch, *bias.shape[1:])), columns, -1)


@dataclass(frozen=True)
class _Format:
    """How a cache stores numbers: as they are, as int8, or as two 4-bit codes in each byte."""

    scale: Value | None
    bits: int

    @staticmethod
    def of(heads: Value, granularity: _Granularity, scale: Value | None, bits: int) -> _Format:
        if granularity == "NONE":
            return _Format(None, 0)
        if not scale:
            raise ModelError("a quantised cache needs its scales")
        shape = () if granularity == "PER_TENSOR" else (heads.shape[1], 1, heads.shape[3])
        return _Format(cast(reshape(scale, shape), heads.dtype), bits)

    def encode(self, x: Value) -> Value:
        if not self.scale:
            return x
        steps = Quantize.of(x, self.scale, constant(0, np.int8))
        if self.bits != 4:
            return steps
        codes = cast(clip(steps, -8, 7) + 8, np.uint8)
        return slice_axis(codes, -1, 0, None, 2) | (slice_axis(codes, -1, 1, None, 2) << 4)

    def decode(self, x: Value) -> Value:
        if not self.scale:
            return x
        codes, zero = (unpack(x, 4), 8) if self.bits == 4 else (x, 0)
        return Dequantize.of(codes, self.scale, constant(zero, codes.dtype))


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int) -> list[Value]:
    """Return the heads of the queries, keys and values. Without the last two, `query` holds all three."""
    require(key_heads > 0 and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} sets of keys")
    if key and value:
        return [split_heads(query, heads), split_heads(key, key_heads), split_heads(value, key_heads)]
    return split(split_heads(query, heads + 2 * key_heads), 1, [heads, key_heads, key_heads])


def _per_sequence(lengths: Value, q: Value) -> Value:
    return reshape(cast(lengths, np.int64), (q.shape[0], 1, 1, 1))


def _given_places(places: Value, queries: Dim, total: Dim) -> Value:
    """Return the queries' positions. Those of a prompt count on from the first that is given."""
    counted = narrow(reshape(places, [1, places.size]), 1, 0, 1) + Iota.of(length=queries)
    if places.rank != 2 or not equal(places.shape[1], queries):
        return counted if equal(total, queries) else places
    return where(size_tensor(total - queries) < 1, counted, places)


def _counting(starts: Value, count: Dim) -> Value:
    """Return the positions from each sequence's start on: [batch, count]."""
    return reshape(starts, (starts.shape[0], 1)) + Iota.of(length=count)


def _normalized(x: Value, scale: Value | None, epsilon: float) -> Value:
    return normalize(x, [-1], epsilon, centered=False) * scale if scale else x


def _rotated(
    q: Value,
    k: Value,
    cos: Value | None,
    sin: Value | None,
    places: Value,
    interleaved: int,
    packed: Value | None = None,
) -> tuple[Value, Value]:
    """Return the queries and the keys, turned. `packed` is a projection that holds both."""
    if not (cos and sin):
        raise ModelError("needs tables of cosines and sines")
    cos, sin = gather(cos, places, 0), gather(sin, places, 0)
    if packed:  # Both turn in one step.
        counts = [q.shape[1], k.shape[1]]
        both = narrow(split_heads(packed, int(sum(counts) + counts[1])), 1, 0, sum(counts))
        q, k = split(rotate(both, cos, sin, interleaved), 1, counts)
        return q, k
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved) if k.shape[2] else k


def _with_sinks(k: Value, mask: Value, sinks: Value) -> tuple[Value, Value]:
    """Add a key whose score is each head's sink."""
    rows = (mask.shape[0], sinks.size if sinks.rank else mask.shape[1], mask.shape[2])
    return with_zero_row(k), concat(
        [broadcast(mask, (*rows, mask.shape[3])), broadcast(sinks, (*rows, 1))], -1
    )


def _block_layouts(offsets: Value, columns: Value) -> Value:
    """Return boolean [layouts, blocks, blocks], from compressed sparse rows that may be padded."""
    fits = offsets.rank == columns.rank == 2 and equal(offsets.shape[0], columns.shape[0])
    require(fits and offsets.shape[1] > 1, f"{offsets.type} and {columns.type} are not layouts of blocks")
    layouts, blocks = offsets.shape[0], offsets.shape[1] - 1
    ends = unsqueeze(cast(narrow(offsets, 1, 1, blocks), np.int64), -1)
    rows = reduce("sum", cast(positions(columns.shape, 1) >= ends, np.int64), [1], keep=False)
    # Padding comes after the last row, and is written to a spare one.
    cells = rows * blocks + where(rows < blocks, cast(columns, np.int64), 0)
    marks = scatter_elements(
        full((layouts, (blocks + 1) * blocks), False, bool), cells, full(cells.shape, True, bool), 1
    )
    return narrow(reshape(marks, (layouts, blocks + 1, blocks)), 1, 0, blocks)
