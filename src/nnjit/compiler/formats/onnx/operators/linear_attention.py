"""`LinearAttention`, and what it shares with its kin in the domain `com.microsoft`."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Dim, Value, equal, product
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.linear_attention import LinearAttention
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import broadcast, full, move_axis, reshape, unsqueeze
from nnjit.errors import require

Rule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


@onnx_op("LinearAttention", typed_by=None)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    state: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Rule = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    """It computes in float32. The optional third result is the state after each token."""
    state_type, gates = (state or query).dtype, used_gates(update_rule, decay, rate)
    first, decay, rate = (x and cast(x, np.float32) for x in (state, *gates))
    q, k, v = (cast(x, np.float32) for x in (query, key, value))
    q, k, v, first, kept, rate = split_heads(
        q, k, v, first, decay, rate, q_num_heads, v_num_heads or kv_num_heads
    )
    y, changes, last = attend_linearly(q, k, v, first, kept, rate, scale)
    results = cast(merge_heads(y), query.dtype), cast(last, state_type)
    if outputs < 3:
        return results

    def replay(states: list[Value], items: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        key, change, *share = items
        old = states[0] * unsqueeze(share[0], -1) if share else states[0]
        return [new := old + unsqueeze(key, -1) * unsqueeze(change, 2)], [new]

    sequences = [move_axis(x, 1, 0) for x in (_shared(k, v.shape[2]), changes, kept) if x]
    return *results, cast(move_axis(scan(replay, [first], sequences)[1][0], 0, 1), state_type)


def split_heads(
    query: Value,
    key: Value,
    value: Value,
    state: Value | None,
    decay: Value | None,
    rate: Value | None,
    query_heads: int,
    value_heads: int,
) -> tuple[Value, Value, Value, Value, Value | None, Value | None]:
    """Return the operands of `attend_linearly`, from sequences [batch, time, heads * features]."""
    require(query.rank == 3 and min(query_heads, value_heads) > 0, f"cannot split {query.type} into heads")
    (batch, length, _), depth = query.shape, query.shape[2] // query_heads
    require(depth > 0, f"cannot split {query.type} into {query_heads} heads")

    def heads(x: Value, count: Dim) -> Value:
        return reshape(x, (batch, length, count, x.shape[-1] // count))

    q, k, v = heads(query, query_heads), heads(key, key.shape[-1] // depth), heads(value, value_heads)
    state = state or full((batch, value_heads, depth, v.shape[3]), 0, v.dtype)
    return q, k, v, state, decay and apply("exp", heads(decay, value_heads)), rate and unsqueeze(rate, -1)


def merge_heads(y: Value) -> Value:
    return reshape(y, (*y.shape[:2], product(y.shape[2:])))


def used_gates(rule: Rule, decay: Value | None, rate: Value | None) -> tuple[Value | None, Value | None]:
    """Return the gates that `rule` uses, and `None` for the others."""
    require(decay or "gated" not in rule, f"the rule {rule!r} needs a decay")
    require(rate or "delta" not in rule, f"the rule {rule!r} needs a beta")
    return decay if "gated" in rule else None, rate if "delta" in rule else None


def attend_linearly(
    q: Value, k: Value, v: Value, state: Value, kept: Value | None, rate: Value | None, scale: float
) -> tuple[Value, Value, Value]:
    """Return the results of `LinearAttention`, for [batch, time, heads, features] with shared heads."""
    batch, length, heads, width = v.shape
    q = _shared(q, heads) if q.shape[2] < heads else q
    q = reshape(q, (batch, length, heads, q.shape[2] // heads, q.shape[3]))
    gates = [kept or full((), 1, v.dtype), *([rate] if rate else [])]
    y, changes, state = LinearAttention().apply(q, _shared(k, heads), v, state, *gates)
    y = reshape(y, (batch, length, product(y.shape[2:4]), width))
    return y * (scale or 1 / math.sqrt(int(k.shape[3]))), changes, state


def _shared(x: Value, heads: Dim) -> Value:
    """Return `x` with each of its heads repeated for all of the `heads` that share it."""
    batch, length, own, features = x.shape
    require(own > 0 and equal(heads % own, 0), f"{heads} heads cannot share {own}")
    copies = broadcast(unsqueeze(x, 3), (batch, length, own, heads // own, features))
    return reshape(copies, (batch, length, heads, features))
