"""Follow sizes through the float arithmetic that exporters write, as in `floor(float(height) * 0.5)`.

A result is given only where float rounding cannot change it, so the sizes stay symbolic and exact.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import isfinite

import numpy as np

from nnjit.compiler.graph import Array, Dim, Sizes, Value, ceil_div, known_sizes
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.functions import map_objects

_LARGEST_TENSOR = 16
_LONGEST_CHAIN = 8
_FINEST_FRACTION = 2**10
_LARGEST_EXACT = 2**24


@dataclass(frozen=True)
class Ratio:
    """`numerator / denominator`, with a positive denominator."""

    numerator: Dim
    denominator: Dim = 1

    @property
    def is_exact(self) -> bool:
        """Whether float32 holds it. Otherwise it holds the nearest float, which has the same floor."""
        return isinstance(self.denominator, int) and _FINEST_FRACTION % self.denominator == 0

    def truncated(self) -> Dim:
        if self.denominator == 1 or self.numerator >= 0:
            return self.numerator // self.denominator
        return ceil_div(self.numerator, self.denominator)


def read_ratios(x: Value, budget: int = _LONGEST_CHAIN) -> Array | None:
    """The elements of `x` as an array of `Ratio`, if they follow from sizes and simple constants."""
    is_wide = x.dtype.kind in "iuf" and x.dtype.itemsize >= 4
    if not budget or not is_wide or not x.type.is_static or x.size > _LARGEST_TENSOR:
        return None
    if isinstance(x.op, Sizes):
        return _each(_limited, known_sizes(x))
    if x.is_constant:
        return _each(_of_number, x.array)
    function = x.op.function if isinstance(x.op, Map) else None
    if x.producer is None or not (function or x.producer.op.moves_data) or x.producer.op.symbols():
        return None
    operands = [read_ratios(value, budget - 1) for value in x.producer.inputs]
    known = [operand for operand in operands if operand is not None]
    if x.dtype.kind != "f" or len(known) < len(operands):
        return None
    if function is None:
        return np.asarray(x.producer.op.reference(*known), object)
    return _each(lambda *ratios: _apply(function, *ratios), *known)


def _each(function: Callable[..., Ratio | None], *arrays: Array) -> Array | None:
    results = map_objects(function, *arrays)
    return None if any(result is None for result in results.flat) else results


def _of_number(number: float) -> Ratio | None:
    if not isfinite(number):
        return None
    fraction = Fraction(number)
    return _limited(fraction.numerator, fraction.denominator)


def _limited(numerator: Dim, denominator: Dim = 1) -> Ratio | None:
    fits = -_LARGEST_EXACT < numerator < _LARGEST_EXACT and 0 < denominator < _LARGEST_EXACT
    return Ratio(numerator, denominator) if fits else None


def _apply(function: str, a: Ratio, b: Ratio | None = None, *_: Ratio) -> Ratio | None:
    if function == "floor":
        return Ratio(a.numerator // a.denominator)
    if function == "ceil":
        return Ratio(ceil_div(a.numerator, a.denominator))
    if function == "cast":
        return a if a.is_exact else None
    if b is None or not a.is_exact or not b.is_exact:
        return None
    left, right, common = (
        a.numerator * b.denominator,
        b.numerator * a.denominator,
        a.denominator * b.denominator,
    )
    results = {
        "add": (left + right, common),
        "sub": (left - right, common),
        "mul": (a.numerator * b.numerator, common),
        "div": (left, right),
    }
    return _limited(*results[function]) if function in results else None
