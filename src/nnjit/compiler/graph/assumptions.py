"""What one build takes for granted about its inputs, and the guards that check it later."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nnjit.compiler.graph import dims, ranges
from nnjit.compiler.graph.dims import Dim, Expr, Relation
from nnjit.compiler.graph.guards import Guard, isolate, solve
from nnjit.compiler.graph.values import Node, Value, compute, current_origins, dependency_order, inputs_behind
from nnjit.errors import ModelError
from nnjit.types import Array

T = TypeVar("T")

GUESSED_SIZE = 96
_MOST_RETRIES = 16
_MOST_BOUNDS = 4
_NODES_BEFORE_RESTART = 24


class NeedsInputs(Exception):
    """The build cannot go on without real inputs, so it waits for the first run."""


class GuessTooSmall(NeedsInputs):
    """A made-up size of an input is less than real inputs are likely to have."""


class Restart(BaseException):
    """The import has found equalities, so it will be repeated anyway, and the rest of it would be wasted."""


@dataclass(eq=False)
class Scope:
    """The model's graph, or the body of a branch or a loop. What is assumed in it holds only there."""

    name: str = ""
    parent: Scope | None = None
    is_loop: bool = False
    has_data: bool = False
    """Whether the example inputs have contents, and run it exactly once."""
    checks: list[Node] = field(default_factory=list)
    """The nodes that learn symbols from data, in the order in which they must run."""
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """What has been learnt here already."""
    examples: dict[str, int] = field(default_factory=dict)
    """Those that its guards rest on, which may differ from the ones outside."""

    def chain(self) -> Iterator[Scope]:
        yield self
        yield from self.parent.chain() if self.parent else ()


class Assumptions:
    """The oracle of one build.

    An equality that names a symbol becomes an alias. Importing again with `refined()` applies those from the
    start, which makes them plain from the form of the graph: after that, passes compare shapes with `==`.

    A size that data decides gets a made-up example, unless the inputs have contents or a run has `observed`
    it. An *eager* build has no such symbols: it takes every decision for its own inputs.
    """

    def __init__(
        self, observed: Mapping[str, int] = {}, *, has_data: bool = False, is_eager: bool = False
    ) -> None:
        self.observed, self.is_eager = observed, is_eager
        self.scope = Scope(has_data=has_data)
        self.examples: dict[str, int] = {}
        self.guards: dict[Guard, str] = {}
        """Each with the name of the node that first needed it."""
        self.evaluated: dict[Value, Array] = {}
        """Example contents: the inputs', and whatever has been computed from them."""
        self.plans: dict[Hashable, Any] = {}
        """What importers have found out by trial, for later imports to start from."""
        self._aliases: dict[str, Dim] = {}
        self._old_aliases = 0
        self._symbols: dict[str, Dim] = {}
        self._owners: dict[str, Scope] = {}
        self._bounds: dict[tuple[str, bool], list[tuple[Dim, Guard | None]]] = defaultdict(list)
        self._data: set[str] = set()
        self._guessed: set[str] = set()
        self._guesses: dict[str, int] = {}
        """The examples that have replaced made-up ones."""
        self._stems: list[str] = []
        self._counts: Counter[str] = Counter()
        self._nodes, self._settled_nodes = 0, 0
        self.may_restart = False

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

    @property
    def is_settled(self) -> bool:
        return len(self._aliases) == self._old_aliases

    def refined(self) -> Assumptions:
        following = Assumptions(self.observed, has_data=self.scope.has_data, is_eager=self.is_eager)
        following._aliases, following._old_aliases = dict(self._aliases), len(self._aliases)
        following._guesses, following.plans = self._guesses, self.plans
        return following

    def new_scope(self, *, is_loop: bool, has_data: bool = False) -> Scope:
        return Scope(self.fresh_name("body"), self.scope, is_loop, has_data)

    @contextmanager
    def inside(self, scope: Scope | None) -> Iterator[None]:
        """Build, rewrite or lower the nodes of a body."""
        if scope is None:
            yield
            return
        outer, examples, count = self.scope, dict(self.examples), len(self.guards)
        self.scope = scope
        self.examples |= scope.examples
        try:
            yield
            names = {name for guard in self._guards_since(count) for name in guard.difference.symbols}
            scope.examples |= {name: self.examples[name] for name in names & self.examples.keys()}
        finally:
            self.scope = outer
            self.examples |= {name: n for name, n in examples.items() if name not in self._aliases}

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that undoes all that is assumed and learnt from now on."""
        tables: list[Any] = [
            self.guards,
            self.examples,
            self._aliases,
            self._symbols,
            self._owners,
            self.scope.memo,
        ]
        lengths, checks, stems = [*map(len, tables)], self.scope.checks, len(self._stems)
        count = len(checks)

        def undo() -> None:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            self._counts.subtract(self._stems[stems:])
            del checks[count:], self._stems[stems:]

        return undo

    def retrying(self, build: Callable[[], T]) -> T:
        """Return `build()`.

        If made-up sizes make it fail, try others that answer its last questions differently.
        """
        if self.may_restart and self.scope.parent is None:
            # Each restart comes twice as late as the last, so together they cost about one import at most.
            self._nodes += 1
            self._settled_nodes = self._nodes if self.is_settled else self._settled_nodes
            if self._nodes > 2 * self._settled_nodes + _NODES_BEFORE_RESTART:
                raise Restart
        undo, count, errors = self.checkpoint(), len(self.guards), []
        while True:
            try:
                return build()
            except ModelError as error:
                errors.append(error)
                if len(errors) > _MOST_RETRIES or not self._guess_again(count):
                    raise
            undo()

    def fresh_name(self, stem: str) -> str:
        """Return a symbol name that is the same in the next import."""
        self._stems.append(stem)
        self._counts[stem] += 1
        return f"{stem}#{self._counts[stem]}"

    def size(self, name: str, example: int, *, guessed: bool = False, is_often_empty: bool = False) -> Dim:
        """Return a new symbol for an input's axis. Empty inputs usually get a variant of their own."""
        if example == 0 and not is_often_empty and name not in self._aliases:
            self._aliases[name] = 0
            self._old_aliases += 1
        self._guessed |= {name} if guessed else set()
        result = self._symbol(name, self._guesses.get(name, example) if guessed else example)
        if example or is_often_empty:
            self.assume(result - (not is_often_empty), ">=")
        return result

    def unknown(
        self,
        name: str,
        lows: Sequence[Dim] = (),
        highs: Sequence[Dim] = (),
        *,
        guess: int = GUESSED_SIZE,
        actual: int | None = None,
        is_data: bool = True,
    ) -> Dim:
        """Return a new symbol that a node learns, and that is sure to lie within these bounds."""
        if self.is_eager and actual is not None:
            return actual
        example = self.observed.get(name) if actual is None else actual
        for names, is_member in [(self._data, is_data), (self._guessed, is_data and example is None)]:
            (names.add if is_member else names.discard)(name)
        if example is None:
            example = max(
                [min([self._guesses.get(name, guess), *map(self.example, highs)]), *map(self.example, lows)]
            )
        for is_high, limits in [(False, lows), (True, highs)]:
            ends = [ranges.interval(x, self._known_bounds)[is_high] for x in limits if isinstance(x, Expr)]
            self._bounds[name, is_high] = [
                (x, None) for x in (*limits, *(int(n) for n in ends if abs(n) < 2**63))
            ]
        return self._symbol(name, example)

    def is_visible(self, dim: Dim, scope: Scope) -> bool:
        """Whether `dim` has a value throughout `scope`, as one from a body within it has not."""
        return all(self._owners[name] in scope.chain() for name in dims.symbols_in([dim]))

    def least(self, dim: Dim) -> int:
        """Return the largest number that is sure to be at most this size."""
        return int(max(ranges.interval(dim, self._known_bounds)[0], 0))

    def needed_checks(self, outputs: Sequence[Value], sizes: Iterable[Dim] = ()) -> list[Node]:
        """Return this scope's checks, without those of which neither a result nor a size matters."""
        if not self.scope.checks:
            return []
        needed: set[Node] = set()
        used = {
            *dims.symbols_in(sizes),
            *(name for guard in self.guards for name in guard.difference.symbols),
        }

        def need(roots: Iterable[Node]) -> None:
            for node in dependency_order(roots, lambda value: value.is_constant or value.producer in needed):
                needed.add(node)
                used.update(node.op.symbols(), *(dims.symbols_in(x.shape) for x in node.outputs))

        need(value.producer for value in outputs if value.producer)
        for check in reversed(self.scope.checks):
            if check.op.has_effect or any(not used.isdisjoint(names) for names in check.learns):
                need([check])
        return [check for check in self.scope.checks if check in needed]

    def rests_on_guess(self, sizes: Iterable[Dim]) -> bool:
        return bool(dims.symbols_in(sizes) & self._guessed)

    def guessed_data(self) -> list[str]:
        """Return the symbols that data decides and whose examples are made up, oldest first."""
        return [name for name in self.examples if name in self._data and name in self._guessed]

    def is_data(self, dim: Expr) -> bool:
        return not self._data.isdisjoint(dim.symbols)

    def example(self, dim: Dim) -> int:
        return int(dims.evaluate(dim, self.examples))

    def is_sure(self, difference: Expr) -> bool:
        is_guarded = any(Guard(difference, ">=", scope.name) in self.guards for scope in self.scope.chain())
        return is_guarded or ranges.is_nonnegative(difference, self._known_bounds)

    def decide(self, difference: Expr, relation: Relation) -> bool:
        is_provable = relation == ">=" and self.is_data(difference)  # A loop without trips has no example.
        if is_provable and ((holds := self.is_sure(difference)) or dims.is_sure(-difference - 1)):
            return holds
        guard = Guard(difference, relation)
        guard = guard if (holds := bool(guard.holds(self.examples))) else guard.negated()
        if guard.relation == "==":
            self._equate(difference, self._widest_scope(difference))
        elif guard.relation == ">=":
            if not self.is_sure(guard.difference):
                self.assume(guard.difference, ">=")
        elif not dims.is_sure(difference - 1 if self.example(difference) > 0 else -difference - 1):
            self.assume(difference, "!=")
        return holds

    def pin(self, dim: Expr) -> int:
        if self.rests_on_guess([self._resolved(dim)]):
            raise NeedsInputs
        value = self.example(dim)
        dims.equal(dim, value)
        return value

    def make_plain(self, dim: Expr) -> None:
        """Pin the symbols of `dim`, unless the next import has aliases that may do without."""
        if self.is_settled:
            for name in sorted(dim.symbols):
                difference = dims.symbol(name) - self.examples[name]
                assert isinstance(difference, Expr)
                self._equate(difference, self._owners[name])

    def assume(self, difference: Dim, relation: Relation, scope: Scope | None = None) -> None:
        if not isinstance(difference, Expr):
            return
        guard = Guard(difference, relation, (scope or self.scope).name)
        if guard not in self.guards:
            self.guards[guard] = next((origin.name for origin in current_origins()), "")
            name = self._newest(difference) if relation == ">=" else None
            if name and (linear := isolate(difference, name)) and abs(linear[0]) == 1:
                self._bounds[name, linear[0] < 0].append((-linear[1] * linear[0], guard))

    def _symbol(self, name: str, example: int) -> Dim:
        """Return a new symbol, or what an earlier import found it to equal."""
        self.examples[name], self._owners[name] = example, self.scope
        result: Dim = dims.symbol(name)
        alias = self._aliases.get(name)
        if alias is not None and dims.symbols_in([alias]) <= self._symbols.keys():
            alias = dims.evaluate(alias, self._symbols)
            if name in self._data and name in self._guessed:
                self.examples[name] = self.example(alias)
            if self.example(alias) == self.examples[name] and self.is_visible(alias, self.scope):
                self.assume(result - alias, "==")
                result = alias
        self._symbols[name] = result
        return result

    def _resolved(self, dim: Dim) -> Dim:
        """Return `dim` as the next import will see it, with the aliases so far."""
        for name in reversed(self.examples):
            if name in self._aliases and name in (names := dims.symbols_in([dim])):
                dim = dims.evaluate(dim, {x: dims.symbol(x) for x in names} | {name: self._aliases[name]})
        return dim

    def _known_bounds(self, name: str, is_high: bool) -> list[Dim]:
        if not (found := self._bounds.get((name, is_high))):
            return []
        scopes = {scope.name for scope in self.scope.chain()}
        known = [x for x, guard in found if not guard or (guard.scope in scopes and guard in self.guards)]
        numbers, others = ([x for x in known if isinstance(x, Expr) is flag] for flag in (False, True))
        return [*sorted(numbers, reverse=not is_high)[:1], *others[:_MOST_BOUNDS]]

    def _newest(self, dim: Expr) -> str | None:
        if len(dim.symbols) == 1:
            return min(dim.symbols)
        return next((name for name in reversed(self.examples) if name in dim.symbols), None)

    def _widest_scope(self, difference: Expr) -> Scope:
        """Loops are taken to run, so that sizes which they need equal become plainly so outside too."""
        scope = self.scope
        while (
            scope.parent
            and scope.is_loop
            and not self.is_data(difference)
            and self.is_visible(difference, scope.parent)
        ):
            scope = scope.parent
        return scope

    def _equate(self, difference: Expr, scope: Scope) -> None:
        """Assume `difference == 0`, and express its newest symbol by the older ones where that is linear."""
        self.assume(difference, "==", scope)
        name = self._newest(difference)
        if (
            name
            and self._owners.get(name) is scope
            and name not in self._aliases
            and (linear := isolate(difference, name))
        ):
            factor, rest = linear
            if abs(factor) == 1 or isinstance(rest, int):
                self._aliases[name] = -rest // factor

    def _guards_since(self, count: int) -> list[Guard]:
        return [
            guard for guard, _ in zip(reversed(self.guards), range(len(self.guards) - count), strict=False)
        ][::-1]

    def _guess_again(self, count: int) -> bool:
        """Change made-up examples so that one of the latest guards turns into its opposite, if that is
        possible.
        """
        free = [name for name in self.examples if name in self._guessed]
        if not (
            asked := [guard for guard in self._guards_since(count) if not guard.symbols.isdisjoint(free)]
        ):
            return False
        first = len(asked) - 1  # Of several sizes that would have done, the first was the likeliest.
        while (
            first
            and asked[first].relation == asked[first - 1].relation == "!="
            and not asked[first - 1].difference.is_symbol
        ):
            first -= 1
        scopes = {scope.name for scope in self.scope.chain()}
        limits = [
            Guard(difference, ">=")
            for name in free
            for sign in (1, -1)
            for bound, guard in self._bounds[name, sign < 0]
            if not guard and isinstance(difference := (dims.symbol(name) - bound) * sign, Expr)
        ]
        for position in range(first, len(asked)):
            kept = [g for g in self.guards if g.scope in scopes and g not in asked[position:]]
            if changes := solve(asked[position].negated(), [*kept, *limits], self.examples, free):
                self.examples |= changes
                self._guesses |= {name: n for name, n in changes.items() if self._owners[name] is self.scope}
                return True
        return False


def example_contents(values: Sequence[Value]) -> list[Array]:
    """Return what `values` hold for the inputs of the run that this build is for."""
    assumptions = Assumptions.current()
    known, guessed = assumptions.evaluated, assumptions.guessed_data()
    roots = [
        value.producer for value in values if value.producer and not value.is_constant and value not in known
    ]
    if inputs_behind(values, known) or (
        not assumptions.scope.has_data
        and any(
            node.op.bodies or not node.op.symbols().isdisjoint(guessed)
            for node in dependency_order(roots, lambda value: value.is_constant or value in known)
        )
    ):
        raise NeedsInputs
    return compute(values, known, dict(assumptions.examples))


def expect_at_least(size: Dim, least: Dim) -> None:
    """Ask for a larger guess if `size` rests on one, and is less than it will be in any ordinary run."""
    if isinstance(size, Expr) and not dims.is_data(size):
        assumptions = Assumptions.current()
        if assumptions.rests_on_guess([size]) and assumptions.example(size - least) < 0:
            raise GuessTooSmall


def depends_on_data(values: Sequence[Value]) -> bool:
    """Whether anything but the inputs' shapes decides what `values` hold."""
    roots = [value.producer for value in values if value.producer and not value.is_constant]
    return bool(inputs_behind(values)) or any(
        node.op.bodies
        or not node.op.is_deterministic
        or any(dims.is_data(dims.symbol(x)) for x in node.op.symbols())
        for node in dependency_order(roots, lambda value: value.is_constant)
    )
