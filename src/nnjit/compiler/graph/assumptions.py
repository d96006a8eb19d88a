"""What one build takes for granted about its inputs, and the guards that check it later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnjit.compiler.graph import dims
from nnjit.compiler.graph.dims import Dim, Expr, Relation
from nnjit.compiler.graph.values import Node, Value, compute, current_origins, dependency_order, inputs_behind

if TYPE_CHECKING:
    from nnjit.types import Array


class NeedsInputs(Exception):
    """The build cannot go on without real inputs, so it waits for the first run."""


@dataclass(frozen=True)
class Guard:
    """The condition `difference <relation> 0`."""

    difference: Expr
    relation: Relation

    @property
    def symbols(self) -> frozenset[str]:
        return self.difference.symbols

    def __str__(self) -> str:
        """Return the condition with each term on the side where it is positive."""
        left = sum(Expr({atoms: n}) if atoms else n for atoms, n in self.difference.terms.items() if n > 0)
        return f"{left} {self.relation} {left - self.difference}"

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            value: int = dims.evaluate(self.difference, sizes)
        except ZeroDivisionError:
            return False
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


class Assumptions:
    """The oracle of one build.

    An equality that names a symbol becomes an alias.
    Importing again with `refined()` applies those from the start, which makes them plain from the form
    of the graph: after that, passes compare shapes with `==` and add no guards.
    """

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self.guards: dict[Guard, str] = {}
        """Each with the name of the node that first needed it."""
        self.checks: list[Node] = []
        """The nodes that learn symbols from data, in the order in which they must run."""
        self.evaluated: dict[Value, Array] = {}
        """Example contents: the inputs', and whatever has been computed from them."""
        self.is_settled = True
        self._aliases: dict[str, Dim] = {}
        self._symbols: dict[str, Dim] = {}
        self._guessed: set[str] = set()
        self._counts: Counter[str] = Counter()

    @staticmethod
    def current() -> Assumptions:
        active = dims.oracle.get()
        assert isinstance(active, Assumptions)
        return active

    @contextmanager
    def active(self) -> Iterator[Assumptions]:
        token = dims.oracle.set(self)
        try:
            yield self
        finally:
            dims.oracle.reset(token)

    def refined(self) -> Assumptions:
        following = Assumptions()
        following._aliases = dict(self._aliases)
        return following

    def fresh_name(self, stem: str) -> str:
        """A symbol name that is the same in the next import."""
        self._counts[stem] += 1
        return f"{stem}#{self._counts[stem]}"

    def integer(self, name: str, example: int) -> Dim:
        """A new symbol, or what an earlier import found it to equal."""
        self.examples[name] = example
        result: Dim = dims.symbol(name)
        alias = self._aliases.get(name)
        usable = alias is not None and dims.symbols_in([alias]) <= self._symbols.keys()
        if alias is not None and usable and self.example(alias) == example:
            alias = dims.evaluate(alias, self._symbols)
            self.assume(result - alias, "==")
            result = alias
        self._symbols[name] = result
        return result

    def size(self, name: str, example: int, *, guessed: bool = False) -> Dim:
        """A new symbol for an axis. Empty tensors get a variant of their own."""
        if example == 0:
            self._aliases[name] = 0
        result = self.integer(name, example)
        if example:
            self.assume(result - 1, ">=")
        if guessed:
            self._guessed.add(name)
        return result

    def drop_unused_checks(self, outputs: Sequence[Value]) -> None:
        """Forget each data-dependent node of which neither a result nor a size matters to `outputs`."""
        if not self.checks:
            return
        needed: set[Node] = set()
        used = {name for guard in self.guards if not _is_nonempty(guard) for name in guard.difference.symbols}

        def need(roots: Iterable[Node]) -> None:
            for node in dependency_order(roots, lambda value: value.is_constant or value.producer in needed):
                needed.add(node)
                used.update(node.op.symbols())

        need(value.producer for value in outputs if value.producer)
        forgotten: set[str] = set()
        for check in reversed(self.checks):
            names = {name for group in check.learns for name in group}
            if check in needed or not check.outputs or names & used:
                need([check])
            else:
                forgotten |= names
        self.checks = [check for check in self.checks if check in needed]
        self.guards = {guard: node for guard, node in self.guards.items() if not guard.symbols & forgotten}

    def rests_on_guess(self, sizes: Iterable[Dim]) -> bool:
        return bool(dims.symbols_in(sizes) & self._guessed)

    def example(self, dim: Dim) -> int:
        return int(dims.evaluate(dim, self.examples))

    def decide(self, difference: Expr, relation: Relation) -> bool:
        holds = Guard(difference, relation).holds(self.examples)
        if relation == ">=":
            self.assume(difference if holds else -difference - 1, ">=")
        elif holds == (relation == "=="):
            self.assume(difference, "==")
            self._solve(difference)
        else:
            self.assume(difference, "!=")
        return holds

    def pin(self, dim: Expr) -> int:
        if self.rests_on_guess([dim]):
            raise NeedsInputs
        value = self.example(dim)
        dims.equal(dim, value)
        return value

    def make_plain(self, dim: Expr) -> None:
        """Pin the symbols of `dim`, unless the next import has aliases that may do without."""
        if self.is_settled:
            for name in sorted(dim.symbols):
                dims.equal(dims.symbol(name), self.examples[name])

    def assume(self, difference: Dim, relation: Relation) -> None:
        if isinstance(difference, Expr):
            self.guards.setdefault(Guard(difference, relation), next((x.name for x in current_origins()), ""))

    def _solve(self, difference: Expr) -> None:
        """Express the newest symbol in `difference == 0` by the older ones, where it appears linearly."""
        newest = next(name for name in reversed(self.examples) if name in difference.symbols)
        unknown = dims.symbol(newest)
        factor = difference.terms.get(next(iter(unknown.terms)), 0)
        rest = difference - unknown * factor
        solvable = newest not in dims.symbols_in([rest]) and (abs(factor) == 1 or isinstance(rest, int))
        if solvable and newest not in self._aliases:
            self._aliases[newest] = -rest // factor
            self.is_settled = False


def example_contents(values: Sequence[Value]) -> list[Array]:
    """What `values` hold for the inputs of the run that this build is for."""
    assumptions = Assumptions.current()
    if inputs_behind(values, assumptions.evaluated):
        raise NeedsInputs
    return compute(values, assumptions.evaluated, assumptions.examples)


def _is_nonempty(guard: Guard) -> bool:
    """Whether it says only what `Assumptions.size` says of every new axis."""
    return guard.relation == ">=" and guard.difference + 1 == dims.symbol(min(guard.difference.symbols))
