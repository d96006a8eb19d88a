"""Attention that keeps a matrix for each head, and updates it with each token."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, broadcast_shapes, is_float, same_shape
from nnjit.errors import require


@dataclass(frozen=True)
class LinearAttention(Op):
    """Gives each step's outputs, the value that it wrote under its key, and the last state.

    Keys are [batch, time, heads, D] and values [batch, time, heads, E]. Queries and outputs have an axis
    before their last, for those that share a head. The state is [batch, heads, D, E].

    A step keeps the share `kept` of the state, which broadcasts to the keys. It then adds the new value under
    its key. With the input `rate`, which broadcasts to the values, it moves the key's old value that far
    towards the new one instead.
    """

    def infer(
        self,
        q: TensorType,
        k: TensorType,
        v: TensorType,
        state: TensorType,
        kept: TensorType,
        *rate: TensorType,
    ) -> tuple[TensorType, ...]:
        has_one_type = all(x.dtype == v.dtype for x in (q, k, state, kept, *rate))
        require(is_float(v.dtype) and has_one_type, "needs one float type")
        fits = (
            (q.rank, k.rank, v.rank) == (5, 4, 4) and q.shape[3] > 0 and same_shape(k.shape[:3], v.shape[:3])
        )
        require(fits and same_shape((*q.shape[:3], q.shape[4]), k.shape), f"{q}, {k} and {v} do not fit")
        expected = (v.shape[0], *k.shape[2:], v.shape[3])
        require(same_shape(state.shape, expected), f"needs a state of {list(expected)}, got {state}")
        for gate, x in zip((kept, *rate), (k, v), strict=False):
            require(same_shape(broadcast_shapes(x.shape, gate.shape), x.shape), f"{gate} cannot gate {x}")
        return v.with_shape((*v.shape[:3], q.shape[3], v.shape[3])), v, state

    def reference(
        self, q: Array, k: Array, v: Array, state: Array, kept: Array, *rate: Array
    ) -> tuple[Array, ...]:
        outputs, changes = np.empty((*q.shape[:4], v.shape[3])), v.astype(np.float64)
        state, kept = state.astype(np.float64), np.broadcast_to(kept, k.shape)
        for time in range(v.shape[1]):
            key, change = k[:, time, :, :, None], changes[:, time]
            state = state * kept[:, time, :, :, None]
            if rate:
                change[...] = np.broadcast_to(rate[0], v.shape)[:, time] * (change - (state * key).sum(2))
            state = state + key * change[:, :, None]
            outputs[:, time] = q[:, time] @ state
        return outputs, changes, state
