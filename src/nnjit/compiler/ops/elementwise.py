"""Element-wise operators. One operator, `Map`, is both a single function and any fused group."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Dim,
    Expr,
    Op,
    Operand,
    Shape,
    TensorType,
    Value,
    broadcast_shapes,
    constant,
    dims,
    equal,
    is_float,
    size_tensor,
)
from nnjit.compiler.ops.functions import map_objects
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.errors import require


def _truncating_quotient(a: Dim, b: Dim) -> Dim | None:
    if dims.is_data(a) or dims.is_data(b):
        return a // b if dims.is_sure(a) and dims.is_sure(b - 1) else None
    return 0 if not b else abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    quotient = _truncating_quotient(a, b)
    return None if quotient is None else a - quotient * b if b else 0


def _is_equal(a: Dim, b: Dim) -> Dim:
    return dims.at_least(a, b) * dims.at_least(b, a) if dims.is_data(a - b) else int(equal(a, b))


_ON_SIZES: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncating_quotient,
    "rem": _remainder,
    "mod": lambda a, b: None if dims.is_data(b) else a % b if b else 0,
    "abs": lambda a: dims.greater_of(a, -a),
    "max": dims.greater_of,
    "min": dims.lesser_of,
    "eq": _is_equal,
    "ne": lambda a, b: 1 - _is_equal(a, b),
    "lt": lambda a, b: dims.at_least(b, a + 1),
    "le": lambda a, b: dims.at_least(b, a),
    "where": lambda condition, a, b: b + condition * (a - b),
}
_ON_FLAGS: dict[str, Callable[..., Dim | None]] = {
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: 1 - a,
}


@dataclass(frozen=True)
class Map(Op):
    """A scalar expression of broadcast inputs. Reductions in the term run over `axes`."""

    term: Term
    axes: tuple[int, ...] = ()

    @property
    def function(self) -> str | None:
        """The function's name, if the term is just one function of the inputs in order."""
        args = self.term.args
        is_plain = args and all(arg.function == "input" and arg.value == i for i, arg in enumerate(args))
        return self.term.function if is_plain else None

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(term.function for term in self.term.walk() if term.args)) or "copy"

    def infer(self, *inputs: TensorType) -> TensorType:
        shape = broadcast_shapes(*(x.shape for x in inputs))
        require(all(0 <= axis < len(shape) for axis in self.axes), f"no axes {self.axes} in {list(shape)}")
        return TensorType(self.term.dtype, self._result_shape(shape))

    def reference(self, *inputs: Array) -> Array:
        shape = self._result_shape(np.broadcast_shapes(*(x.shape for x in inputs)))
        return np.broadcast_to(self.term.evaluate(inputs, self.axes), [int(size) for size in shape])

    def fold_sizes(self, *contents: Array) -> Array | None:
        is_flag, function = self.term.dtype == np.bool_, self.function or ""
        if function == "cast" and (is_flag or self.term.dtype.itemsize >= 4):
            return map_objects(lambda a: 1 - _is_equal(a, 0), *contents) if is_flag else contents[0]
        if not (fold := (_ON_FLAGS if is_flag and function in _ON_FLAGS else _ON_SIZES).get(function)):
            return None
        results = map_objects(lambda *items: fold(*(x + 0 for x in items)), *contents)
        return None if any(result is None for result in results.flat) else results

    def is_affine(self, inputs: Sequence[Value]) -> bool:
        is_widened = self.function == "cast" and np.can_cast(inputs[0].dtype, self.term.dtype)
        return is_widened or self.function in ("add", "sub", "mul")

    def _result_shape(self, shape: Shape) -> Shape:
        reduced = self.axes if self.axes and self.term.is_reduced else ()
        return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def as_value(operand: Operand, dtype: Any) -> Value:
    """A number, an array or a dimension as a tensor of `dtype`."""
    if isinstance(operand, Value):
        return operand
    return cast(size_tensor(operand), dtype) if isinstance(operand, Expr) else constant(operand, dtype)


def apply(function: str, *operands: Operand) -> Value:
    """One of `FUNCTIONS`. Operands that are not values take the type of those that are."""
    typed = [x for x in operands[function == "where" :] if isinstance(x, Value)]
    values = [as_value(operand, typed[0].dtype if typed else None) for operand in operands]
    return Map.of(*values, term=call(function, *(input_term(i, v.dtype) for i, v in enumerate(values))))


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else Map.of(x, term=input_term(0, x.dtype).cast(dtype))


def widened(x: Value) -> Value:
    """A narrow float as float32."""
    return cast(x, np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def clip_magnitude(x: Value, limit: float) -> Value:
    """A limit of 0 is none."""
    return clip(x, -limit, limit) if limit > 0 else x


def relu(x: Value) -> Value:
    return apply("max", x, 0)


Value.build = apply
