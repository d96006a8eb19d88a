"""Running sums and products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, Value, normalize_axis, product
from nnjit.compiler.ops.elementwise import apply, cast, widened
from nnjit.compiler.ops.functions import widen
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import flip, full, move_axis, reshape
from nnjit.errors import require


@dataclass(frozen=True)
class Accumulate(Op):
    """Each element of [outer, length, inner] combined with all before it along the middle axis.

    With `exclusive`, an element takes no part in its own total. With `reverse`, those after it count.
    """

    function: Literal["add", "mul"]
    exclusive: bool = False
    reverse: bool = False

    @property
    def identity(self) -> int:
        return int(self.function == "mul")

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 3 and x.dtype.kind not in "bO", f"cannot accumulate {x.dtype.name}")
        return x

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        totals = (np.cumsum if self.function == "add" else np.cumprod)(widen(x)[:, ::step], 1)
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:, :1], self.identity), totals[:, :-1]], 1)
        return np.asarray(totals[:, ::step])

    def decompose(self, x: Value) -> Value:
        def step(totals: list[Value], items: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            total = apply(self.function, totals[0], items[0])
            return [total], totals if self.exclusive else [total]

        items = move_axis(flip(x, 1) if self.reverse else x, 1, 0)
        _, (totals,) = scan(step, [full(items.shape[1:], self.identity, x.dtype)], [items])
        return move_axis(flip(totals, 0) if self.reverse else totals, 0, 1)


def accumulate(
    function: Literal["add", "mul"], x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Return the running sums or products along `axis`."""
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 1 and not exclusive:
        return x
    items = reshape(widened(x), (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    return cast(reshape(Accumulate(function, exclusive, reverse).apply(items)[0], x.shape), x.dtype)
