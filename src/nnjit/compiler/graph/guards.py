"""Conditions on dimensions, and the search for sizes that meet them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.graph import dims
from nnjit.compiler.graph.dims import Dim, Expr, Relation

_SEARCHED = np.arange(-1, 4097)


@dataclass(frozen=True)
class Guard:
    """The condition `difference <relation> 0`. With a `scope`, it must hold only where that body runs."""

    difference: Expr
    relation: Relation
    scope: str = ""

    def __str__(self) -> str:
        """Return the condition with each term on the side where it is positive."""
        left = sum(Expr({atoms: n}) if atoms else n for atoms, n in self.difference.terms.items() if n > 0)
        return f"{left} {self.relation} {left - self.difference}"

    @property
    def symbols(self) -> frozenset[str]:
        """What must be known to judge it. A scope counts as a symbol that is learnt where its body begins."""
        return self.difference.symbols | {self.scope} if self.scope else self.difference.symbols

    def holds(self, sizes: Mapping[str, Any]) -> Any:
        value = dims.evaluate(self.difference, sizes)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def negated(self) -> Guard:
        if self.relation != ">=":
            return Guard(self.difference, "!=" if self.relation == "==" else "==", self.scope)
        difference = -self.difference - 1
        assert isinstance(difference, Expr)
        return Guard(difference, ">=", self.scope)


def isolate(difference: Expr, name: str) -> tuple[int, Dim] | None:
    """Return `factor` and `rest` with `difference == factor * name + rest`, if it has that form."""
    unknown = dims.symbol(name)
    factor = difference.terms.get(next(iter(unknown.terms)), 0)
    rest = difference - unknown * factor
    return None if name in dims.symbols_in([rest]) else (factor, rest)


def solve(
    goal: Guard, others: Collection[Guard], sizes: Mapping[str, int], free: Sequence[str]
) -> dict[str, int] | None:
    """Return new values for some `free` symbols, near `sizes`, with which all the guards hold."""
    for (moved, fixed), least in (
        (choice, n) for n in (2, None) for choice in _choices(goal, others, sizes, free)
    ):
        values: dict[str, Any] = {**sizes, **fixed}
        candidates = _SEARCHED
        if linear := isolate(goal.difference, moved[0]):
            candidates = np.append(candidates, dims.evaluate(-linear[1], values) // (linear[0] or 1))
        values |= dict.fromkeys(moved, candidates)
        # Sizes of 0 and 1 come last, since they lead to special cases.
        fits, changed = candidates >= (least if least else candidates), {*moved, *fixed}
        for guard in (goal, *others):
            if not changed.isdisjoint(guard.difference.symbols):
                fits &= guard.holds(values)
        if fits.any():
            nearest = candidates[fits][np.abs(candidates[fits] - sizes[moved[0]]).argmin()]
            return fixed | dict.fromkeys(moved, int(nearest))
    return None


def _choices(
    goal: Guard, others: Collection[Guard], sizes: Mapping[str, int], free: Sequence[str]
) -> Iterator[tuple[list[str], dict[str, int]]]:
    """Yield symbols that move together, and new values for the others in the goal."""
    names = [name for name in reversed(free) if name in goal.difference.symbols]
    for name in names:
        tied = [name]
        for guard in [*others, *others]:
            if guard.relation == "==" and not guard.difference.symbols.isdisjoint(tied):
                tied += [
                    x
                    for x in free
                    if x in guard.difference.symbols and sizes[x] == sizes[name] and x not in tied
                ]
        yield tied, {}
    for value in (2, 1, 0) if len(names) > 1 else ():
        for name in names:
            yield [name], {other: value for other in names if other != name}
