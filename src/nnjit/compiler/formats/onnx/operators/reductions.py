"""Reductions, softmax and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import integers, number
from nnjit.compiler.formats.onnx.operators.movement import flatten
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.graph import Value, dims, is_float, normalize_axis, product, size_tensor
from nnjit.compiler.ops import reduction
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.movement import narrow, reshape, squeeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.selection import arg_extreme


def _real(x: Value) -> Value:
    return x if is_float(x.dtype) else cast(x, np.float64)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _real(x)
    largest = reduce("maximum", x, axes)
    shift = where(apply("abs", largest) < math.inf, largest, 0)
    return apply("log", reduce("sum", apply("exp", x - shift), axes)) + shift


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """ONNX leaves the mean of nothing undefined. It is 0 in ONNX Runtime, and exporters rely on that."""
    is_filled = product(dims.at_least(x.shape[normalize_axis(axis, x.rank)], 1) for axis in axes)
    if isinstance(is_filled, int):
        return reduce("mean" if is_filled else "sum", x, axes)
    return where(size_tensor(is_filled) > 0, reduce("mean", x, axes), 0)


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "Sum": lambda x, axes: reduce("sum", x, axes),
    "Mean": _mean,
    "Prod": lambda x, axes: reduce("product", x, axes),
    "Max": lambda x, axes: reduce("maximum", x, axes),
    "Min": lambda x, axes: reduce("minimum", x, axes),
    "L1": lambda x, axes: reduce("sum", apply("abs", x), axes),
    "L2": lambda x, axes: apply("sqrt", _real(reduce("sum", x * x, axes))),
    "SumSquare": lambda x, axes: reduce("sum", x * x, axes),
    "LogSum": lambda x, axes: apply("log", reduce("sum", _real(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _register_reduction(name: str) -> None:
    @onnx_op(f"Reduce{name}")
    def reduce_axes(
        x: Value,
        given: Value | None = None,
        *,
        axes: Ints = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = integers(given, axes) or range(0 if noop_with_empty_axes else x.rank)
        result = cast(_REDUCTIONS[name](x, chosen), x.dtype)
        return result if keepdims else squeeze(result, *chosen)


def _search(function: str, x: Value, axis: int, *, last: bool) -> Value:
    """ONNX is silent on NaN. In ONNX Runtime's search, one neither displaces an element nor is displaced."""
    if not is_float(x.dtype) or x.shape[normalize_axis(axis, x.rank)] < 1:
        return arg_extreme(function, x, axis, keep=True, last=last)
    numbers = where(apply("ne", x, x), -math.inf if function == "maximum" else math.inf, x)
    index, first = arg_extreme(function, numbers, axis, keep=True, last=last), narrow(x, axis, 0, 1)
    return where(apply("ne", first, first), 0, index)


def _register_search(name: str, function: str) -> None:
    @onnx_op(name)
    def search(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        index = _search(function, x, axis, last=bool(select_last_index))
        return index if keepdims else squeeze(index, axis)


def _register_total(name: str, function: Literal["add", "mul"]) -> None:
    @onnx_op(name)
    def total(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return accumulate(function, x, number(axis), exclusive=bool(exclusive), reverse=bool(reverse))


def _register_softmax(name: str, function: Callable[[Value, int], Value]) -> None:
    @onnx_op(name, since=13)
    def of_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis)

    @onnx_op(name)
    def of_trailing_axes(x: Value, *, axis: int = 1) -> Value:
        return over_trailing_axes(function, x, axis)


def over_trailing_axes(function: Callable[[Value, int], Value], x: Value, axis: int) -> Value:
    """Before opset 13, `axis` and all axes after it count as one."""
    if x.rank and all(size == 1 for size in x.shape[axis % x.rank + 1 :]):
        return function(x, axis)
    return reshape(function(flatten(x, axis=axis), 1), x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    if x.shape[normalize_axis(axis, x.rank)] < 1:
        return x
    return cast(apply("eq", positions(x.shape, axis), arg_extreme("maximum", x, axis, keep=True)), x.dtype)


for _name in _REDUCTIONS:
    _register_reduction(_name)
_register_search("ArgMax", "maximum")
_register_search("ArgMin", "minimum")
_register_total("CumSum", "add")
_register_total("CumProd", "mul")
_register_softmax("Softmax", reduction.softmax)
_register_softmax("LogSoftmax", lambda x, axis: reduction.softmax(x, axis, log=True))
_register_softmax("Hardmax", _hardmax)
