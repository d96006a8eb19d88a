"""Running sums and products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, Value, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast, widened
from nnjit.compiler.ops.functions import widen
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import flip, full, move_axis, pad
from nnjit.errors import require


@dataclass(frozen=True)
class Accumulate(Op):
    """Each element combined with all before it along `axis`."""

    function: Literal["add", "mul"]
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and x.dtype.kind not in "bO", f"cannot accumulate along {x}")
        return x

    def reference(self, x: Array) -> Array:
        return (np.cumsum if self.function == "add" else np.cumprod)(widen(x), self.axis)

    def decompose(self, x: Value) -> Value:
        def step(totals: list[Value], items: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            total = apply(self.function, totals[0], items[0])
            return [total], [total]

        items = move_axis(widened(x), self.axis, 0)
        _, (totals,) = scan(step, [full(items.shape[1:], int(self.function == "mul"), items.dtype)], [items])
        return cast(move_axis(totals, 0, self.axis), x.dtype)


def accumulate(
    function: Literal["add", "mul"], x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """With `exclusive`, an element takes no part in its own total."""
    axis = normalize_axis(axis, x.rank)
    x = flip(x, axis) if reverse else x
    if exclusive and x.shape[axis]:
        x = pad(x, [(1, -1) if i == axis else (0, 0) for i in range(x.rank)], fill=int(function == "mul"))
    totals = Accumulate.of(x, function=function, axis=axis)
    return flip(totals, axis) if reverse else totals
