"""Mixtures of experts. Each token goes only through the few experts that its router picks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nnjit.compiler.formats.onnx.operators.activations import swish
from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Dim, Value, equal, product
from nnjit.compiler.ops.activations import gelu
from nnjit.compiler.ops.bits import unpack
from nnjit.compiler.ops.blockwise import real_weights
from nnjit.compiler.ops.elementwise import apply, clip, relu, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.matmuls import GatherMatMul, matmul
from nnjit.compiler.ops.movement import flip, move_axis, reshape, slice_axis, split, unsqueeze
from nnjit.compiler.ops.reduction import reduce, softmax
from nnjit.compiler.ops.scatter import gather_elements
from nnjit.compiler.ops.selection import top_k as largest
from nnjit.errors import ModelError, require

_ActivationName = Literal["relu", "gelu", "silu", "swiglu", "identity"]
_Bits = Literal[2, 3, 4, 8]

_UNGATED: dict[str, Callable[[Value], Value]] = {
    "relu": relu,
    "gelu": lambda x: gelu(x, by_tanh=True),
    "silu": swish,
    "identity": lambda x: x,
}


@onnx_op("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    second: Value,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _ActivationName = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    """As in ONNX Runtime's CPU kernel, `use_sparse_mixer` has no effect."""
    chosen, shares = _route(x, logits, k, bool(normalize_routing_weights))
    experts, width = logits.shape[1], x.shape[-1]
    layers = (
        _Layer(reshape(first, (experts, -1, width)), first_bias),
        _Layer(reshape(second, (experts, width, -1)), second_bias),
        _Layer(reshape(third, (experts, -1, width)), third_bias) if third else None,
    )
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_limit, swiglu_fusion)
    return _mix(x, chosen, shares, activation, *layers)


@onnx_op("QMoE", domain=MICROSOFT)
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    first: Value,
    first_scales: Value | None,
    first_bias: Value | None,
    second: Value,
    second_scales: Value | None = None,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_scales: Value | None = None,
    third_bias: Value | None = None,
    first_zeros: Value | None = None,
    second_zeros: Value | None = None,
    third_zeros: Value | None = None,
    given_shares: Value | None = None,
    fc1_global_scale: None = None,
    fc2_global_scale: None = None,
    fc1_act_scale: None = None,
    fc2_act_scale: None = None,
    fc1_act_block_scale: None = None,
    fc2_act_block_scale: None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _ActivationName = "relu",
    block_size: int = 0,
    expert_weight_bits: _Bits = 4,
    fc1_expert_weight_bits: Literal[0, _Bits] = 0,
    fc2_expert_weight_bits: Literal[0, _Bits] = 0,
    fc3_expert_weight_bits: Literal[0, _Bits] = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: Literal[-1, 0] = -1,
) -> Value:
    """Shares that come from the logits always add up to 1, unless the weights have 3 bits."""
    widths = [
        n or expert_weight_bits
        for n in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    ]
    is_usual = 3 not in widths
    chosen, shares = _route(x, logits, k, is_usual or bool(normalize_routing_weights), later_wins=is_usual)
    if given_shares:
        shares = gather_elements(given_shares, chosen, -1)
        if normalize_routing_weights:
            total = reduce("sum", shares, [-1])
            shares = where(apply("eq", total, 0), 0, shares / total)
        shares = relu(shares)

    layers = (
        _Layer(_dequantized(first, first_scales, first_zeros, widths[0]), first_bias),
        _Layer(_dequantized(second, second_scales, second_zeros, widths[1]), second_bias),
        _Layer(_dequantized(third, third_scales, third_zeros, widths[2]), third_bias) if third else None,
    )
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_limit, swiglu_fusion)
    return _mix(x, chosen, shares, activation, *layers)


@onnx_op("MoEGroupRouter", domain=MICROSOFT, statistics=(1, 2))
def group_router(
    logits: Value,
    bias: Value,
    projection: Value | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
) -> tuple[Value, Value, Value]:
    """Pick the best groups of experts, and then the best experts in those."""
    require(logits.rank and n_group > 0, f"cannot split {logits.type} into {n_group} groups")
    logits = reshape(logits, (product(logits.shape[:-1]), logits.shape[-1]))
    shares = apply("sigmoid", matmul(logits, move_axis(projection, 0, 1)) if projection else logits)
    merits = shares + bias
    groups = reshape(merits, (merits.shape[0], n_group, merits.shape[1] // n_group))
    group_merits = reduce("sum", largest(groups, min(group_topk, groups.shape[2]))[0], [-1], keep=False)
    candidates = where(unsqueeze(_is_among_best(group_merits, topk_group), -1), groups, -math.inf)
    is_chosen = _is_among_best(reshape(candidates, merits.shape), top_k)
    return where(is_chosen, apply("log", clip(shares, 1e-20, None)), router_sentinel), merits, shares


class _Layer(NamedTuple):
    """One linear layer of every expert."""

    weights: Value
    """[experts, outputs, inputs]"""
    bias: Value | None

    def __call__(self, x: Value, chosen: Value) -> Value:
        y = GatherMatMul.of(x, move_axis(self.weights, 1, 2), chosen)
        return plus(y, self.bias and gather(self.bias, chosen, 0))


@dataclass(frozen=True)
class _Activation:
    """What lies between an expert's layers."""

    name: _ActivationName
    alpha: float
    beta: float
    limit: float
    fusion: int
    """Where one layer gives both the gates and what they let through: 2 for halves, and else in turns."""

    def __call__(self, gate: Value, linear: Value | None) -> Value:
        if self.name != "swiglu":
            y = _UNGATED[self.name](gate)
            return y * linear if linear else y
        if not linear and self.fusion == 2:
            gate, linear = split(gate, -1, [gate.shape[-1] // 2] * 2)
        elif not linear:
            gate, linear = (slice_axis(gate, -1, start, None, 2) for start in (0, 1))
        opening = swish(clip(gate, None, self.limit), alpha=self.alpha)
        return opening * (clip(linear, -self.limit, self.limit) + self.beta)


def _route(
    x: Value, logits: Value, count: int, is_normalized: bool, later_wins: bool = True
) -> tuple[Value, Value]:
    """Return each token's best experts and their shares. `later_wins` settles ties."""
    fits = x.rank and logits.rank == 2 and equal(logits.shape[0], product(x.shape[:-1]))
    require(fits, f"needs a row of logits for each token of {x.type}, got {logits.type}")
    require(0 < count <= logits.shape[1], f"cannot pick {count} of {logits.shape[1]} experts")
    best, chosen = largest(flip(logits, 1) if later_wins else logits, count)
    chosen = logits.shape[1] - 1 - chosen if later_wins else chosen
    return chosen, softmax(best, -1) if is_normalized else gather_elements(softmax(logits, -1), chosen, -1)


def _mix(
    x: Value,
    chosen: Value,
    shares: Value,
    activation: _Activation,
    first: _Layer,
    second: _Layer,
    third: _Layer | None,
) -> Value:
    tokens = reshape(x, (chosen.shape[0], 1, x.shape[-1]))
    hidden = activation(first(tokens, chosen), third(tokens, chosen) if third else None)
    return reshape(reduce("sum", second(hidden, chosen) * unsqueeze(shares, -1), [1]), x.shape)


def _dequantized(packed: Value, scales: Value | None, zeros: Value | None, bits: int) -> Value:
    """Return [experts, outputs, inputs], for a scale for each output or for each block of its inputs."""
    if not scales or scales.rank not in (2, 3) or not scales.size:
        raise ModelError(f"weights {packed.type} need scales for each expert and output")
    zeros = zeros and unpack(zeros, bits, scales.shape[-1])
    shape = (*scales.shape[:2], product(scales.shape[2:]))
    codes = reshape(unpack(packed, bits), (*shape, -1))
    weights = real_weights(codes, bits, reshape(scales, (*shape, 1)), zeros and reshape(zeros, (*shape, 1)))
    return reshape(weights, (*shape[:2], -1))


def _is_among_best(x: Value, count: Dim) -> Value:
    """Return which items of each row are its `count` largest. Of equal ones, the earlier is taken."""
    _, best = largest(x, min(count, x.shape[1]))
    return reduce("maximum", apply("eq", unsqueeze(best, -1), positions(x.shape, 1)), [1], keep=False)
