"""Proves inequalities between dimensions from the bounds of their symbols."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from nnjit.compiler.graph.dims import Atom, Dim, Expr

Bounds: TypeAlias = Callable[[str, bool], Sequence[Dim]]
"""Returns a symbol's upper bounds if the flag is set, and else its lower ones. They name only older symbols.
"""

_DEEPEST = 4
_MOST_TERMS = 500
"""A proof gives up after looking at as many. A long sum has too many cases to try."""


def is_nonnegative(dim: Dim, bounds: Bounds) -> bool:
    """Whether `dim >= 0` is certain. It tries the worst case of one term after another."""
    return _prove(dim, functools.cache(bounds), _DEEPEST, itertools.repeat(True, _MOST_TERMS))


def _prove(dim: Dim, bounds: Bounds, depth: int, budget: Iterator[bool]) -> bool:
    if not isinstance(dim, Expr):
        return dim >= 0
    if not all(next(budget, False) for _ in dim.terms):
        return False
    low, high = interval(dim, bounds)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for atoms, factor in dim.terms.items():
        if len(atoms) != 1:
            continue
        atom, rest = atoms[0], dim - Expr({atoms: factor})
        if atom.kind == "max":
            cases = (_prove(rest + factor * x, bounds, depth - 1, budget) for x in atom.operands)
            if any(cases) if factor > 0 else all(cases):
                return True
            if factor < 0:  # Both cases are exact, so no other order does better.
                return False
        elif atom.kind == "symbol":
            limits = (x for x in bounds(atom.text, factor < 0) if isinstance(x, Expr) or len(dim.symbols) > 1)
            if any(_prove(rest + factor * x, bounds, depth - 1, budget) for x in limits):
                return True
    return False


def interval(dim: Dim, bounds: Bounds) -> tuple[float, float]:
    """Return numbers between which `dim` lies. They may be infinite."""
    if not isinstance(dim, Expr):
        return dim, dim
    low: float = 0
    high: float = 0
    for atoms, factor in dim.terms.items():
        ends: Sequence[float] = [factor]
        for atom in atoms:
            products = [a * b if a and b else 0 for a in ends for b in _of_atom(atom, bounds)]
            ends = min(products), max(products)
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _of_atom(atom: Atom, bounds: Bounds) -> tuple[float, float]:
    if atom.kind == "symbol":
        lows, highs = ([x for x in bounds(atom.text, side) if isinstance(x, int)] for side in (False, True))
        return max(lows, default=-math.inf), min(highs, default=math.inf)
    if atom.kind == ">=":
        return 0, 1
    (low, high), (least, most) = (interval(operand, bounds) for operand in atom.operands)
    if atom.kind == "pow2":
        return max(low, 1), max(2 * high, 1)
    if atom.kind == "max":
        return max(low, least), max(high, most)
    if least == most and least > 0:
        return (low if math.isinf(low) else low // least), (high if math.isinf(high) else high // least)
    return (0, high) if min(low, least) >= 0 else (-math.inf, math.inf)
