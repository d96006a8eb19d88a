"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, Value, is_float, normalize_axis
from nnjit.compiler.ops import functions
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.movement import squeeze
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.errors import require


@dataclass(frozen=True)
class AlongAxes(Op):
    """An operator on sorted `axes` that code generators know only as the `Map` of its term."""

    axes: tuple[int, ...]

    def term(self, x: Term) -> Term:
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        return Map(self.term(input_term(0, x.dtype)), self.axes).infer(x)

    def decompose(self, x: Value) -> Value:
        is_narrow = is_float(x.dtype) and x.dtype.itemsize < 4
        operand = input_term(0, x.dtype).cast(np.float32 if is_narrow else x.dtype)
        return Map.of(x, term=self.term(operand).cast(x.dtype), axes=self.axes)


@dataclass(frozen=True)
class Reduce(AlongAxes):
    """One of `REDUCTIONS`. The axes stay, with size 1."""

    function: str

    def term(self, x: Term) -> Term:
        if self.function == "mean" and x.dtype.kind in "iu" and x.dtype.itemsize < 8:
            return call("mean", x.cast(np.int64)).cast(x.dtype)  # Neither the sum nor the count may wrap.
        return call(self.function, x)

    def reference(self, x: Array) -> Array:
        return functions.reduce(self.function, x, self.axes)

    def fold_sizes(self, *contents: Array) -> Array | None:
        ufunc = {"sum": np.add, "product": np.multiply}.get(self.function)
        return ufunc.reduce(contents[0], self.axes, keepdims=True) if ufunc else None


@dataclass(frozen=True)
class Softmax(AlongAxes):
    log: bool = False

    def term(self, x: Term) -> Term:
        shifted = x - call("maximum", x)
        if not self.log:
            return call("exp", shifted) * (1 / call("sum", call("exp", shifted)))
        # log(1 + rest), in Kahan's form, which keeps a `rest` far below the rounding of 1.
        is_top = call("eq", shifted, 0)
        rest = call("sum", call("where", is_top, 0, call("exp", shifted)))
        rest = rest + (call("sum", is_top.cast(x.dtype)) - 1)
        total = rest + 1
        return shifted - call("where", call("eq", total, 1), rest, call("log", total) * (rest / (total - 1)))

    def reference(self, x: Array) -> Array:
        shifted = x.astype(np.float64) - functions.reduce("maximum", x, self.axes)
        ties = (shifted == 0).sum(self.axes, keepdims=True) - 1
        rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(self.axes, keepdims=True) + ties
        return np.asarray(shifted - np.log1p(rest) if self.log else np.exp(shifted) / (1 + rest))


@dataclass(frozen=True)
class Normalize(AlongAxes):
    """Zero mean and unit variance; without `centered`, unit root mean square. Scale and bias follow apart."""

    epsilon: float
    centered: bool = True

    def term(self, x: Term) -> Term:
        x = x - call("mean", x) if self.centered else x
        return x * (1 / call("sqrt", call("mean", x * x) + self.epsilon))

    def reference(self, x: Array) -> Array:
        x = x.astype(np.float64)
        x = x - functions.reduce("mean", x, self.axes) if self.centered else x
        return np.asarray(x / np.sqrt(functions.reduce("mean", x * x, self.axes) + self.epsilon))


def _sorted_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))


def reduce(function: str, x: Value, axes: Iterable[int], *, keep: bool = True) -> Value:
    require(function in functions.REDUCTIONS, f"unknown reduction {function}")
    chosen = _sorted_axes(axes, x.rank)
    result = Reduce.of(x, axes=chosen, function=function) if chosen else x
    return result if keep else squeeze(result, *chosen)


def softmax(x: Value, axis: int, *, log: bool = False) -> Value:
    return Softmax.of(x, axes=_sorted_axes([axis], x.rank), log=log)


def normalize(x: Value, axes: Iterable[int], epsilon: float, *, centered: bool = True) -> Value:
    return Normalize.of(x, axes=_sorted_axes(axes, x.rank), epsilon=float(epsilon), centered=centered)
