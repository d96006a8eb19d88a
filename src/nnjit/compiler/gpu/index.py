"""Integer expressions in C, which mix with Python's integers and fold what is known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nnjit.compiler.graph import Dim, Expr, dims

Index: TypeAlias = "int | Code"


@dataclass(frozen=True)
class Code:
    """An `i32`. Only what is not negative may be divided."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else Code(f"({self} + {other})")

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else Code(f"({self} - {other})")

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else Code(f"({self} * {other})")

    def __xor__(self, other: Index) -> Index:
        return self if other == 0 else Code(f"({self} ^ {other})")

    __radd__, __rmul__, __rxor__ = __add__, __mul__, __xor__

    def __floordiv__(self, other: Index) -> Index:
        return self if other in (0, 1) else Code(f"(i32)((u32){self} / {other})")

    def __mod__(self, other: Index) -> Index:
        return 0 if other in (0, 1) else Code(f"(i32)((u32){self} % {other})")

    def __rsub__(self, other: int) -> Index:
        return Code(f"({other} - {self})")

    def __rfloordiv__(self, other: int) -> Index:
        return other and Code(str(other)) // self

    def __rmod__(self, other: int) -> Index:
        return other and Code(str(other)) % self


def unravel(index: Index, sizes: Sequence[Index]) -> list[Index]:
    """The digits of `index`, the last one counting fastest."""
    digits: list[Index] = []
    for position in reversed(range(len(sizes))):
        size = sizes[position]
        if size in (0, 1):
            digits.append(0)
        elif all(outer == 1 for outer in sizes[:position]):
            digits.append(index)
        else:
            digits.append(index % size)
            index //= size
    return digits[::-1]


def all_of(*conditions: str) -> str:
    """An empty condition always holds."""
    return " && ".join(filter(None, conditions))


def common_width(limit: int, *dims: Dim) -> int:
    """The largest divisor of `limit` that divides all of `dims`, whatever their symbols are."""
    return math.gcd(limit, *(n for d in dims for n in (d.terms.values() if isinstance(d, Expr) else [d])))


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def is_positive(dim: Dim) -> Dim:
    """Return a size that is 1 if `dim` is positive, and else 0. It adds no guard."""
    return dims.maximum(dim, 0) - dims.maximum(dim - 1, 0)
