"""Attention that keeps a matrix for each head, in place of a cache that grows."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.onnx.microsoft.packing import Packing
from nnjit.compiler.formats.onnx.operators.arguments import number, size
from nnjit.compiler.formats.onnx.operators.linear_attention import (
    Rule,
    attend_linearly,
    merge_heads,
    split_heads,
    used_gates,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, product
from nnjit.compiler.ops.elementwise import apply, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import (
    Iota,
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
    update_rule: Rule = "gated_delta",
) -> tuple[Value, Value]:
    given = split_heads(
        query, key, value, state, *used_gates(update_rule, decay, rate), q_num_heads, kv_num_heads
    )
    y, _, state = attend_linearly(*given, scale)
    return merge_heads(y), state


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
    update_rule: Rule = "gated_delta",
) -> tuple[Value, Value, Value]:
    """`LinearAttention` on packed sequences, with transposed states and its gates' activations fused in."""
    q, k, v = (query, key, value) if key and value else _split_projections(query, state)
    require(q.rank in (3, 4) and v.rank == q.rank, f"needs heads for each token, got {q.type} and {v.type}")
    outer, heads = v.shape[:-2], v.shape[-2]
    if qk_l2_norm:
        q, k = (x / apply("sqrt", reduce("sum", x * x, [-1]) + 1e-12) for x in (q, k))
    decay, rate = used_gates(update_rule, decay, rate)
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
    y, changes, state = attend_linearly(q, k, v, state, kept, rate and apart(rate), scale)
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


def _split_projections(x: Value, state: Value | None) -> list[Value]:
    """Return the heads of the queries, keys and values that lie side by side in `x`."""
    if not state or state.rank != 4:
        raise ModelError("needs a state to tell its packed queries, keys and values apart")
    _, heads, width, depth = state.shape
    key_heads = (x.shape[-1] - heads * width) // (2 * depth)
    shapes = [(key_heads, depth), (key_heads, depth), (heads, width)]
    parts = split(x, -1, [product(shape) for shape in shapes])
    return [reshape(part, (*x.shape[:-1], *shape)) for part, shape in zip(parts, shapes, strict=True)]
