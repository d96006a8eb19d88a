"""Symbolic dimensions: polynomials over symbols, quotients, maxima, comparisons and powers of two.

`==` is structural: true only when two dimensions are equal for every input. Every other question
(`<`, `int(d)`, `bool(d)`, `equal(a, b)`) is answered from the example sizes of the build in progress,
which records the answer as a guard. So shape code reads like code on plain integers.

A guard on a size that data decides would fail in some runs and not in others. `at_least`, `greater_of` and
`lesser_of` give an expression for those, and a guarded answer for all other sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from nnjit import limits

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Relation: TypeAlias = Literal["==", "!=", ">="]

_REMEMBERED = 2048
"""Equal layers ask for the same few sums and products again and again."""


class Oracle(Protocol):
    """Answers questions about symbols, and remembers the answers."""

    def decide(self, difference: Expr, relation: Relation) -> bool: ...
    def is_sure(self, difference: Expr) -> bool: ...
    def is_data(self, dim: Expr) -> bool: ...
    def pin(self, dim: Expr) -> int: ...
    def make_plain(self, dim: Expr) -> None: ...
    def example(self, dim: Dim) -> int: ...


oracle: ContextVar[Oracle] = ContextVar("oracle")


class Atom(NamedTuple):
    """A factor that does not simplify. Its text is its identity and its sort key."""

    text: str
    kind: Literal["symbol", "//", "max", ">=", "pow2"]
    operands: tuple[Dim, ...] = ()


_Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A dimension that is known only at run time. Immutable, and never a plain constant."""

    __slots__ = ("_text", "symbols", "terms")

    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: [atom.text for atom in term[0]]))
        self._text = " + ".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.text for atom in atoms])
            for atoms, factor in self.terms.items()
        )
        self.symbols: frozenset[str] = frozenset().union(
            *(
                {atom.text} if atom.kind == "symbol" else symbols_in(atom.operands)
                for atoms in self.terms
                for atom in atoms
            )
        )

    @property
    def is_symbol(self) -> bool:
        return self._text in self.symbols

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, (Expr, int, Integral)):
            return NotImplemented
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, (Expr, int, Integral)):
            return NotImplemented
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __sub__(self, other: Dim) -> Dim:
        return self.__add__(-other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other) if isinstance(other, Expr) else _quotient_by_constant(self, int(other))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        difference = self - other
        return oracle.get().decide(difference, ">=") if isinstance(difference, Expr) else difference >= 0

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __int__(self) -> int:
        return oracle.get().pin(self)


def symbol(name: str) -> Expr:
    return Expr({(Atom(name, "symbol"),): 1})


def symbols_in(dims: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def equal(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal in this build; adds a guard unless that is plain from their form."""
    difference = a - b
    return oracle.get().decide(difference, "==") if isinstance(difference, Expr) else difference == 0


def stretches(dim: Dim) -> bool:
    """Whether a size is 1. If so, it will be a plain 1 in the settled graph, where passes go by form."""
    is_one = equal(dim, 1)
    if is_one and isinstance(dim, Expr):
        oracle.get().make_plain(dim)
    return is_one


def example(dim: Dim) -> int:
    """A typical value, for choices that affect only speed. Adds no guard."""
    return oracle.get().example(dim) if isinstance(dim, Expr) else dim


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two sizes as an expression. Unlike `max`, it adds no guard."""
    difference = a - b
    if not isinstance(difference, Expr):
        return a if difference >= 0 else b
    a, b = sorted((a, b), key=str)
    return Expr({(Atom(f"max({a}, {b})", "max", (a, b)),): 1})


def minimum(a: Dim, b: Dim) -> Dim:
    return a + b - maximum(a, b)


def least(a: Dim, b: Dim) -> Dim:
    """Return the smaller size as one factor. That of `minimum` has three terms, which multiply out."""
    return -maximum(-a, -b)


def is_data(dim: Dim) -> bool:
    """Whether inputs of the same shapes can give `dim` different values."""
    return isinstance(dim, Expr) and oracle.get().is_data(dim)


def is_sure(difference: Dim) -> bool:
    """Whether `difference >= 0` follows from what is known. Adds no guard."""
    return oracle.get().is_sure(difference) if isinstance(difference, Expr) else difference >= 0


def at_least(a: Dim, b: Dim) -> Dim:
    """1 if `a >= b`, and else 0."""
    if not is_data(difference := a - b) or is_sure(difference) or is_sure(-difference - 1):
        return int(a >= b)
    flag: Dim = _comparison(difference)
    return flag


def greater_of(a: Dim, b: Dim) -> Dim:
    if not is_data(a - b):
        return max(a, b)
    return a if is_sure(a - b) else b if is_sure(b - a) else maximum(a, b)


def lesser_of(a: Dim, b: Dim) -> Dim:
    return a + b - greater_of(a, b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: Dim) -> Dim:
    return ceil_div(a, multiple) * multiple


def power_of_two(least: Dim) -> Dim:
    """The smallest power of two that is at least this. It adds no guard."""
    power: Dim = _power_of_two(least)
    return power


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    unknown = 0
    for dim in dims:
        if isinstance(dim, Expr):
            # Each costs more than the last, and a model can give any number of them as a shape.
            limits.FACTORS.check(unknown := unknown + 1, "a shape")
        total = total * dim
    return total


def evaluate(dim: Dim, values: Mapping[str, Any]) -> Any:
    """Substitute for every symbol: integers, integer arrays or other dimensions."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for atoms, factor in dim.terms.items():
        for atom in atoms:
            if atom.kind == "symbol":
                factor = factor * values[atom.text]
            else:
                a, b = (evaluate(operand, values) for operand in atom.operands)
                factor = factor * _FUNCTIONS[atom.kind](a, b)
        total = total + factor
    return total


def to_data(dim: Dim) -> Any:
    """A form that JSON can hold; `from_data` reverses it."""
    if not isinstance(dim, Expr):
        return dim
    return [
        [factor, *(a.text if a.kind == "symbol" else [a.kind, *map(to_data, a.operands)] for a in atoms)]
        for atoms, factor in dim.terms.items()
    ]


def from_data(data: Any) -> Dim:
    def atom(item: Any) -> Dim:
        if isinstance(item, str):
            return symbol(item)
        result: Dim = _FUNCTIONS[item[0]](from_data(item[1]), from_data(item[2]))
        return result

    if isinstance(data, int):
        return data
    total: Dim = sum(product([factor, *map(atom, atoms)]) for factor, *atoms in data)
    return total


def _larger(a: Any, b: Any) -> Any:
    return maximum(a, b) if isinstance(a, Expr) or isinstance(b, Expr) else (a + b + abs(a - b)) // 2


def _comparison(difference: Any, zero: int = 0) -> Any:
    if not isinstance(difference, Expr):
        return (difference >= 0) * 1
    return Expr({(Atom(f"(({difference})>=(0))", ">=", (difference, 0)),): 1})


def _power_of_two(least: Any, zero: int = 0) -> Any:
    if isinstance(least, Expr):
        return Expr({(Atom(f"pow2({least})", "pow2", (least, 0)),): 1})
    return 1 + sum((least > 1 << bit) * (1 << bit) for bit in range(62))


def _floor_quotient(a: Any, b: Any) -> Any:
    """As in generated code, a divisor of 0 counts as 1."""
    return a // (b if isinstance(b, Expr) else b + (b == 0))


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": _floor_quotient,
    "max": _larger,
    ">=": _comparison,
    "pow2": _power_of_two,
}


def _terms(dim: Dim) -> Mapping[_Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


@functools.lru_cache(_REMEMBERED)
def _sum(a: Expr, b: Dim) -> Dim:
    return _polynomial([*a.terms.items(), *_terms(b).items()])


@functools.lru_cache(_REMEMBERED)
def _product(a: Expr, b: Dim) -> Dim:
    return _polynomial(
        (tuple(sorted(left + right, key=lambda atom: atom.text)), m * n)
        for left, m in a.terms.items()
        for right, n in _terms(b).items()
    )


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    merged: dict[_Monomial, int] = {}
    for atoms, factor in terms:
        merged[atoms] = merged.get(atoms, 0) + factor
    merged = {atoms: factor for atoms, factor in merged.items() if factor}
    return Expr(merged) if any(merged) else merged.get((), 0)


def _opaque_quotient(a: Dim, b: Dim) -> Expr:
    return Expr({(Atom(f"(({a})//({b}))", "//", (a, b)),): 1})


def _quotient_by_constant(dim: Expr, divisor: int) -> Dim:
    if divisor < 0:
        return -dim // -divisor
    whole = _polynomial(
        (atoms, factor // divisor) for atoms, factor in dim.terms.items() if not atoms or not factor % divisor
    )
    rest = dim - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms.items() if atoms))
    if common > 1:
        reduced = _polynomial((atoms, factor // common) for atoms, factor in rest.terms.items())
        return whole + reduced // (divisor // common)
    match [term for term in rest.terms.items() if term[0]]:
        case [((Atom(kind="//", operands=(inner, int(first))),), 1)]:
            return whole + (inner + rest.terms.get((), 0) * first) // (first * divisor)
    return whole + _opaque_quotient(rest, divisor)


def _quotient(dividend: Dim, divisor: Expr) -> Dim:
    """Polynomial long division where it leaves no remainder, else an opaque quotient."""

    def leading(dim: Dim) -> tuple[_Monomial, int]:
        return max(_terms(dim).items(), key=lambda term: (len(term[0]), [atom.text for atom in term[0]]))

    divisor_atoms, divisor_factor = leading(divisor)
    result: Dim = 0
    rest = dividend
    while rest != 0:
        atoms, factor = leading(rest)
        remaining = list(atoms)
        for atom in divisor_atoms:
            if atom not in remaining or factor % divisor_factor:
                return _opaque_quotient(dividend, divisor)
            remaining.remove(atom)
        step = _polynomial([(tuple(remaining), factor // divisor_factor)])
        result, rest = result + step, rest - step * divisor
    return result
