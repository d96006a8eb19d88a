"""A norm between two matmuls moves into them, so that no kernel of its own passes over the rows.

norm(x) w = (x w') / deviation(x), where w' holds the norm's gain and takes off the mean. The matmul that
writes `x` also sums parts of its rows, and a small kernel makes each row's `Moments` of those.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.gpu.gating import has_weights
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.graph import Array, DType, Graph, Node, Op, TensorType, Value, constant
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import narrow
from nnjit.compiler.ops.reduction import Normalize
from nnjit.compiler.optimize.driver import Declined, Outcome, Rule, rule
from nnjit.compiler.optimize.matching import (
    is_per_channel,
    is_plain_map,
    is_private,
    unrounded,
    with_constant,
)

_FEWEST_ELEMENTS = 1 << 20
"""A smaller norm takes no longer than the kernel for its moments."""
_LONGEST_EPILOGUE = 4


@dataclass(frozen=True)
class Moments(Op):
    """For each row: what `norm` multiplies it by, and if that is centred, its mean."""

    norm: Normalize

    @property
    def powers(self) -> tuple[int, ...]:
        """Those of a row's elements whose sums it needs."""
        return (2, 1) if self.norm.centered else (2,)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:-1], len(self.powers)))

    def reference(self, x: Array) -> Array:
        mean = x.mean(-1, np.float64, keepdims=True) * self.norm.centered
        factor = (np.square(x - mean).mean(-1, keepdims=True) + self.norm.epsilon) ** -0.5
        return np.concatenate([factor, mean][: len(self.powers)], -1)


def folding_into(dtype: DType) -> Rule:
    """Return the rule, for weights that will be rounded to `dtype`."""

    @rule(Normalize)
    def fold_norm(graph: Graph, node: Node, op: Normalize) -> Outcome:
        (x,), size = node.inputs, node.output.size
        is_large = (not isinstance(size, int) or size >= _FEWEST_ELEMENTS) and isinstance(x.shape[-1], int)
        if op.axes != (x.rank - 1,) or x.dtype != F32 or not is_large or not _ends_matmul(graph, x):
            return None
        scaled, gain = _followed_by(graph, _after_rounding(graph, node.output), "mul", 1)
        result, bias = _followed_by(graph, scaled, "add", 0)
        matmuls = [use for use in dict.fromkeys(result.uses) if has_weights(use)]
        others = [use for use in result.uses if use not in matmuls]
        if not matmuls or others[1:] or not all(map(is_plain_map, others)) or graph.is_output(result):
            return None
        moments, replacements = Moments.of(x, norm=op), {}
        factor = narrow(moments, -1, 0, 1)
        for matmul in matmuls:
            w = matmul.inputs[1].array
            folded = w * gain[:, None]
            folded = folded - folded.mean(0, np.float64).astype(F32) if op.centered else folded
            if not _survives_rounding(folded, dtype):
                return Declined("the gain takes the weights out of their type's range")
            end, own_bias = _followed_by(graph, matmul.output, "add", 0)
            product = MatMul.of(x, constant(folded)) * factor
            replacements[end] = _plus(product, np.einsum("k,kn->n", bias, w, dtype=np.float64) + own_bias)
        if others:  # The residual of a norm that comes after its layer.
            centered = x - narrow(moments, -1, 1, 1) if op.centered else x
            replacements[result] = _plus(centered * factor * constant(gain), bias)
        return replacements

    return fold_norm


def powers_to_sum(x: Value) -> tuple[int, ...]:
    """Return those of a matmul's result that its `Moments` will need, if it has any."""
    return max((use.op.powers for use in x.uses if isinstance(use.op, Moments)), key=len, default=())


def _ends_matmul(graph: Graph, x: Value, depth: int = _LONGEST_EPILOGUE) -> bool:
    """Return whether a matmul's epilogue will compute `x`."""
    if (node := x.producer) is None or x.is_constant:
        return False
    if has_weights(node):
        return True
    inner = (y for y in node.inputs if y.shape == x.shape and is_private(graph, y))
    return bool(depth) and is_plain_map(node) and any(_ends_matmul(graph, y, depth - 1) for y in inner)


def _after_rounding(graph: Graph, x: Value) -> Value:
    """Return what a 16-bit model makes of a norm that it computes in float32, or else `x`."""
    later = (y for use in x.uses for reader in use.outputs[0].uses for y in reader.outputs)
    return next((y for y in later if unrounded(graph, y) is x), x)


def _followed_by(graph: Graph, x: Value, function: str, identity: float) -> tuple[Value, Array]:
    """Return `function(x, c)` and the row `c`, if that is all that reads `x`. Else `c` is the `identity`."""
    result = x.uses[0].outputs[0] if is_private(graph, x) else x
    found = with_constant(result, function)
    if found and found[0] is x and is_per_channel(found[1]):
        return result, np.broadcast_to(found[1].array.reshape(-1), int(x.shape[-1]))
    return x, np.full(int(x.shape[-1]), identity, F32)


def _plus(x: Value, bias: Array) -> Value:
    return x + constant(bias, F32) if bias.any() else x


def _survives_rounding(w: Array, dtype: DType) -> bool:
    """Return whether all of it is finite, and no column is so small that it would lose digits."""
    largest, least = np.abs(w).max(0), 2.0**-11 if dtype == np.float16 else 2.0**-100
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(largest.astype(dtype).astype(F32))
    return bool((is_finite & ((largest >= least) | (largest == 0))).all())
