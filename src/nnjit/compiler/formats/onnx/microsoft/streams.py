"""Gated residual connections, and those that keep several residual streams side by side.

Streams are [..., branches, features], or [..., branches * features] if `num_branches` is given.
"""

from __future__ import annotations

import math

from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, product
from nnjit.compiler.ops.elementwise import apply, cast, clip
from nnjit.compiler.ops.movement import reshape, unsqueeze
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.errors import require


@onnx_op("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: None = None) -> Value:
    return x + y * gate


@onnx_op("BranchwiseRMSNorm", domain=MICROSOFT)
def normalize_branches(
    x: Value, scale: Value | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Value:
    y = normalize(_branches(x, num_branches), [-1], epsilon, centered=False)
    return reshape(y * reshape(cast(scale, y.dtype), (-1, y.shape[-1])) if scale else y, x.shape)


@onnx_op("HyperConnectionPreMix", domain=MICROSOFT)
def merge_branches(x: Value, gates: Value, *, num_branches: int = 0, reduction_scale: float = 1.0) -> Value:
    streams = _branches(x, num_branches)
    return reduce("sum", streams * _gates_for(streams, gates), [-2], keep=False) * reduction_scale


@onnx_op("HyperConnectionPostMix", domain=MICROSOFT)
def add_to_branches(
    x: Value, addend: Value, gates: Value, mixing: Value | None = None, *, num_branches: int = 0
) -> Value:
    streams = _branches(x, num_branches)
    if mixing:
        parts = unsqueeze(cast(mixing, x.dtype), -1) * unsqueeze(streams, -2)
        streams = reduce("sum", parts, [-3], keep=False)
    return reshape(streams + _gates_for(streams, gates) * unsqueeze(addend, -2), x.shape)


@onnx_op("EngramGate", domain=MICROSOFT)
def engram_gate(
    key: Value,
    query: Value,
    value: Value,
    key_scale: Value,
    query_scale: Value,
    output_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Value, ...]:
    """Let `value` into each branch as far as that branch's key and query agree."""
    key, query = (
        normalize_branches(x, s, epsilon=epsilon) for x, s in ((key, key_scale), (query, query_scale))
    )
    score = reduce("sum", key * query, [-1]) / math.sqrt(int(key.shape[-1]))
    root = apply("sign", score) * apply("sqrt", clip(apply("abs", score), 1e-6, None))
    y = apply("sigmoid", root) * unsqueeze(value, -2)
    return y, *([normalize_branches(y, output_scale, epsilon=epsilon)] if output_scale else [])


def _branches(x: Value, count: int) -> Value:
    require(count >= 0 and x.rank >= (1 if count else 2), f"cannot split {x.type} into branches")
    return reshape(x, (*x.shape[:-1], count, x.shape[-1] // count)) if count else x


def _gates_for(streams: Value, gates: Value) -> Value:
    """Return gates for each branch, or for each of its features, in a shape that broadcasts to `streams`."""
    outer, branches = gates.shape[: streams.rank - 2], streams.shape[-2]
    width = product(gates.shape[len(outer) :]) // branches
    return reshape(cast(gates, streams.dtype), (*outer, branches, width))
