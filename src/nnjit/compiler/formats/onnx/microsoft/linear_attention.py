"""Attention that keeps a matrix for each head, in place of a cache that grows."""

from __future__ import annotations

import math
from typing import Literal

from nnjit.compiler.formats.onnx.microsoft.packing import Packing
from nnjit.compiler.formats.onnx.operators.arguments import number, size
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Dim, Value, equal, product, same_shape
from nnjit.compiler.ops.elementwise import apply, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import (
    Iota,
    broadcast,
    concat,
    full,
    move_axis,
    pad,
    reshape,
    split,
    unsqueeze,
)
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import ModelError, require

_Rule = Literal["linear", "gated", "delta", "gated_delta"]


@onnx_op("LinearAttention", domain=MICROSOFT)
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
    state_window: Literal[0] = 0,
    update_rule: _Rule = "gated_delta",
) -> tuple[Value, Value]:
    require(query.rank == 3 and min(q_num_heads, kv_num_heads) > 0, f"cannot split {query.type} into heads")
    (batch, length, _), depth = query.shape, query.shape[2] // q_num_heads

    def heads(x: Value, count: Dim) -> Value:
        return reshape(x, (batch, length, count, x.shape[-1] // count))

    q, k, v = heads(query, q_num_heads), heads(key, key.shape[-1] // depth), heads(value, kv_num_heads)
    decay, rate = _gates(update_rule, decay, rate)
    kept = decay and apply("exp", heads(decay, kv_num_heads))
    state = state or full((batch, kv_num_heads, depth, v.shape[3]), 0, v.dtype)
    y, _, state = _recur(q, k, v, kept, rate and unsqueeze(rate, -1), state, scale)
    return reshape(y, (batch, length, product(y.shape[2:]))), state


@onnx_op("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Value, bias: Value, scale: Value, b: Value | None = None) -> tuple[Value, ...]:
    return scale * apply("softplus", a + bias), *([apply("sigmoid", b)] if b else [])


@onnx_op("GatedDeltaNet", domain=MICROSOFT, statistics=(1, 2))
def gated_delta_net(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    offsets: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    state: Value | None = None,
    log_speed: Value | None = None,
    decay_bias: Value | None = None,
    capture_counts: Value | None = None,
    is_capturing: Value | None = None,
    *,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: _Rule = "gated_delta",
) -> tuple[Value, Value, Value]:
    """`LinearAttention` on packed sequences, with transposed states and its gates' activations fused in."""
    q, k, v = (query, key, value) if key and value else _split_projections(query, state)
    require(q.rank in (3, 4) and v.rank == q.rank, f"needs heads for each token, got {q.type} and {v.type}")
    outer, heads = v.shape[:-2], v.shape[-2]
    if qk_l2_norm:
        q, k = (x / apply("sqrt", reduce("sum", x * x, [-1]) + 1e-12) for x in (q, k))
    decay, rate = _gates(update_rule, decay, rate)
    decay = decay and reshape(decay, (*outer, heads, product(decay.shape[len(outer) :]) // heads))
    if decay and gate_activation != "none":
        if not (log_speed and decay_bias):
            raise ModelError("its gate's activation needs a_log and dt_bias")
        speed, decay = reshape(apply("exp", log_speed), (heads, 1)), decay + reshape(decay_bias, (heads, -1))
        is_bounded = gate_activation in ("sigmoid", "kda")
        decay = (
            apply("sigmoid", speed * decay) * gate_lower_bound
            if is_bounded
            else -speed * apply("softplus", decay)
        )
    rate = rate and unsqueeze(apply("sigmoid", rate) if beta_activation == "sigmoid" else rate, -1)

    tokens = product(outer)
    if offsets:
        packing = Packing.of(offsets, tokens)
        longest = size(reduce("maximum", packing.lengths, [0]))
    else:
        require(state or len(outer) == 2, "needs offsets or a state to tell its sequences apart")
        count = state.shape[0] if state else outer[0]
        packing = Packing.uniform(count, longest := tokens // count)

    def apart(x: Value) -> Value:
        """Give each sequence a row. Zeros pad it, and as keys and decays they leave the state alone."""
        if not offsets:
            return reshape(x, (packing.count, longest, *x.shape[-2:]))
        places = unsqueeze(Iota.of(length=longest), 0)
        return where(unsqueeze(places < packing.lengths, 2, 3), packing.read(x, places), 0)

    q, k, v, kept = apart(q), apart(k), apart(v), decay and apply("exp", apart(decay))
    state = (
        move_axis(state, 2, 3) if state else full((packing.count, heads, k.shape[3], v.shape[3]), 0, v.dtype)
    )
    y, changes, state = _recur(q, k, v, kept, rate and apart(rate), state, scale)
    if offsets:
        sequences, places = packing.token_places()
        y = gather(reshape(y, (packing.count * longest, *y.shape[2:])), sequences * longest + places, 0)

    def captured(x: Value) -> Value:
        firsts = pad(x, [(0, 0), (0, state_update_capacity - longest), (0, 0), (0, 0)])
        counts = None if is_capturing and not number(is_capturing) else capture_counts
        return reshape(packing.captured(firsts, counts), (packing.count, product(firsts.shape[1:])))

    updates = full((packing.count, 0), 0, v.dtype)
    if state_update_capacity:
        updates = concat([captured(x) for x in (kept or full((*v.shape[:3], 1), 1, v.dtype), k, changes)], 1)
    return reshape(y, (*outer, *y.shape[-2:])), move_axis(state, 2, 3), updates


def _gates(rule: _Rule, decay: Value | None, rate: Value | None) -> tuple[Value | None, Value | None]:
    """Return the gates that `rule` uses, and `None` for the others."""
    require(decay or "gated" not in rule, f"the rule {rule!r} needs a decay")
    require(rate or "delta" not in rule, f"the rule {rule!r} needs a beta")
    return decay if "gated" in rule else None, rate if "delta" in rule else None


def _split_projections(x: Value, state: Value | None) -> list[Value]:
    """Return the heads of the queries, keys and values that lie side by side in `x`."""
    if not state or state.rank != 4:
        raise ModelError("needs a state to tell its packed queries, keys and values apart")
    _, heads, width, depth = state.shape
    key_heads = (x.shape[-1] - heads * width) // (2 * depth)
    shapes = [(key_heads, depth), (key_heads, depth), (heads, width)]
    parts = split(x, -1, [product(shape) for shape in shapes])
    return [reshape(part, (*x.shape[:-1], *shape)) for part, shape in zip(parts, shapes, strict=True)]


def _recur(
    q: Value, k: Value, v: Value, kept: Value | None, rate: Value | None, state: Value, scale: float
) -> tuple[Value, Value, Value]:
    """Return each step's output, the value that it wrote under its key, and the last state.

    Sequences are [batch, time, heads, features], and the state [batch, heads, key features, value features].
    A step keeps the share `kept` of the state. With a `rate`, it moves the key's value that far towards the
    new one; without, it adds the new one.
    """
    batch, length, heads, width = v.shape
    expected = (batch, heads, k.shape[3], width)
    require(same_shape(state.shape, expected), f"needs a state of {list(expected)}, got {state.type}")
    q = _shared(q, heads) if q.shape[2] < heads else q
    q = reshape(q, (batch, length, heads, q.shape[2] // heads, q.shape[3]))

    def step(states: list[Value], items: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        queries, key, change, *gates = items
        matrix = states[0] * unsqueeze(gates[0], -1) if kept else states[0]
        if rate:
            change = gates[-1] * (change - reduce("sum", matrix * unsqueeze(key, -1), [2], keep=False))
        matrix = matrix + unsqueeze(key, -1) * unsqueeze(change, 2)
        return [matrix], [
            reduce("sum", unsqueeze(matrix, 2) * unsqueeze(queries, -1), [3], keep=False),
            change,
        ]

    sequences = [move_axis(x, 1, 0) for x in (q, _shared(k, heads), v, kept, rate) if x]
    (state,), (y, changes) = scan(step, [state], sequences)
    y = reshape(move_axis(y, 0, 1), (batch, length, product(y.shape[2:4]), width))
    return y * (scale or 1 / math.sqrt(int(k.shape[3]))), move_axis(changes, 0, 1), state


def _shared(x: Value, heads: Dim) -> Value:
    """Return `x` with each of its heads repeated for all of the `heads` that share it."""
    batch, length, own, features = x.shape
    require(own > 0 and equal(heads % own, 0), f"{heads} heads cannot share {own}")
    copies = broadcast(unsqueeze(x, 3), (batch, length, own, heads // own, features))
    return reshape(copies, (batch, length, heads, features))
