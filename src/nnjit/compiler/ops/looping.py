"""Builds a `Loop` from the function that builds one trip.

The body is built again and again. The first try takes every state to stay as it is, and each later one allows
for what the last found to change, until a trip keeps all that is assumed of it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnjit import deadline, limits
from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Dim,
    Expr,
    NeedsInputs,
    Value,
    constant,
    dims,
    equal,
    known_sizes,
    named,
    size_tensor,
)
from nnjit.compiler.graph.assumptions import GUESSED_SIZE
from nnjit.compiler.graph.guards import isolate
from nnjit.compiler.graph.values import current_origins
from nnjit.compiler.ops.bodies import Body
from nnjit.compiler.ops.branching import Mismatch, is_scalar_size
from nnjit.compiler.ops.control import Carried, Loop
from nnjit.compiler.ops.movement import Concat, concat, full, move_axis, reshape, select, stack, unsqueeze
from nnjit.compiler.ops.projections import project_ahead
from nnjit.errors import InputError, ModelError, require

T = TypeVar("T")

_LONGEST_UNROLLED = 2
_CONTENT = -1
"""In place of an axis: the one integer that a state holds."""


class Trip(NamedTuple):
    goes_on: Dim
    """1 or 0."""
    states: Sequence[Value]
    items: Sequence[Value] = ()
    """Each is stacked with those of the other trips."""


Step: TypeAlias = Callable[[Dim, list[Value]], Trip]
"""Builds a trip, given its number and the states."""
Results: TypeAlias = tuple[list[Value], list[Value]]
"""The last states, and the stacked items."""


def loop(step: Step, states: Sequence[Value], limit: Dim | None = None, begins: Dim = 1) -> Results:
    """Repeat `step` at most `limit` times, if the flag `begins` is 1 and until a trip does not go on.

    It raises `Mismatch` if a state keeps changing its type or its rank.
    """
    if isinstance(limit, int) and 0 < limit <= _LONGEST_UNROLLED and begins == 1:
        undo, trips = Assumptions.current().checkpoint(), [step(0, [*states])]
        if limit > 1 and trips[0].goes_on == 1:
            trips.append(step(1, [*trips[0].states]))
        if len(trips) == limit:
            return [*trips[-1].states], [
                stack(column, 0) for column in zip(*(x.items for x in trips), strict=True)
            ]
        undo()
    return _Builder(step, states, limit, begins).build()


def attempt(build: Callable[[], T]) -> T | None:
    """Return the loop that `build` makes, or `None` if it must be unrolled. A true fault shows again then."""
    assumptions = Assumptions.current()
    undo = assumptions.checkpoint()
    with suppress(Mismatch, NeedsInputs, ModelError, InputError):
        return None if assumptions.is_eager else build()
    undo()
    return None


def unroll(
    step: Callable[[Dim, list[T]], tuple[Dim, Sequence[T], Sequence[Value]]],
    states: Sequence[T],
    limit: Dim | None,
    begins: Dim,
) -> tuple[list[T], list[Sequence[Value]]]:
    """Build the trips one after another, under guards. Return the last states, and each trip's items."""
    rows: list[Sequence[Value]] = []
    count = math.inf if limit is None else int(limit)
    while len(rows) < count and int(begins):
        limits.TRIPS.check(len(rows), "the loop")
        deadline.check()
        begins, following, items = step(len(rows), [*states])
        states = [*map(_settled, following)]
        rows.append(items)
    return [*states], rows


def _settled(state: Any) -> Any:
    """Return a state of an unrolled loop.

    A counter is computed now, or each trip would compute all before it.
    """
    is_counter = isinstance(state, Value) and state.is_constant and state.producer and state.size == 1
    return constant(state.array) if is_counter else state


def row_of(x: Value, number: Dim) -> Value:
    """Return what a trip reads of a sequence. A loop without trips gets a stand-in, for its types."""
    return Value(x.type.with_shape(x.shape[1:])) if x.shape[0] == 0 else select(x, 0, number)


def scan(
    step: Callable[[list[Value], list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]],
    states: Sequence[Value],
    sequences: Sequence[Value],
    shared: Sequence[Value] = (),
) -> Results:
    """Repeat `states, items = step(states, items, shared)` along the first axis of `sequences`."""
    require(sequences and all(x.rank for x in sequences), "a scan needs a sequence")
    length = sequences[0].shape[0]
    require(all(equal(x.shape[0], length) for x in sequences), "the sequences differ in length")

    def trip(number: Dim, states: list[Value]) -> Trip:
        return Trip(1, *step(states, [row_of(x, number) for x in sequences], [*shared]))

    return loop(trip, states, length)


@dataclass
class _Plan:
    """What is known to change from trip to trip."""

    tensors: set[int] = field(default_factory=set)
    """The states that need memory. Each other one stays as it is, or is an integer that a symbol can hold."""
    steps: dict[tuple[int, int], Dim | None] = field(default_factory=dict)
    """By state and axis, how much a size grows in each trip. `None` if that varies."""


class _Builder:
    def __init__(
        self, step: Step, states: Sequence[Value], limit: Dim | None, begins: Dim, may_peel: bool = True
    ) -> None:
        self.step, self.first, self.begins, self.may_peel = step, states, begins, may_peel
        self.limit = None if limit is None else named(dims.greater_of(limit, 0), [0])
        self.assumptions, self.is_counted = Assumptions.current(), False
        self.key = current_origins(), may_peel, tuple((x.dtype, x.rank) for x in states)
        known: _Plan = self.assumptions.plans.get(self.key, _Plan())
        self.plan = _Plan(set(known.tensors), dict(known.steps))

    def build(self) -> Results:
        undo = self.assumptions.checkpoint()
        while True:
            trip, verdicts = self._try()
            counts = None if self.is_counted or any(verdicts) else self._counts(trip.goes_on)
            if counts and counts == [self.limit] and self.begins == 1:
                self.is_counted, counts = True, None
            if not any(verdicts) and not counts:
                break
            undo()
            if "peel" in verdicts:
                return self._peeled()
            if counts:  # One more try, in which the trip's number has its bound.
                count = functools.reduce(
                    dims.lesser_of, (n if n is self.limit else dims.greater_of(n, 1) for n in counts)
                )
                self.limit, self.begins, self.is_counted = named(count * self.begins, [0]), 1, True
                undo = self.assumptions.checkpoint()
        lasting: dict[tuple[int, int], Dim | None] = {
            slot: n
            for slot, n in self.plan.steps.items()
            if n is None or (slot[1] == _CONTENT and isinstance(n, int))
        }
        self.assumptions.plans[self.key] = _Plan(self.plan.tensors, lasting)
        if self.limit == 0:
            shapes = [[n if self.body.is_invariant(n) else 0 for n in x.shape] for x in trip.items]
            undo()
            return [*self.first], [
                full((0, *shape), x.dtype.type(), x.dtype)
                for x, shape in zip(trip.items, shapes, strict=True)
            ]
        return self._finish(trip)

    def _try(self) -> tuple[Trip, list[str]]:
        self.body = Body(is_loop=True)
        self.symbols: dict[object, tuple[str, Dim]] = {}
        """The name and the first value of each carried symbol, by what it stands for."""
        with self.body.entered():
            self.counter = self._carry("trip", 0, 2, [] if self.limit is None else [self.limit - 1])
            self.inputs = [self._state(index, x) for index, x in enumerate(self.first)]
            trip = self.step(self.counter, [*self.inputs])
            require(len(trip.states) == len(self.first), "its body gives fewer values than it carries")
            return trip, [self._judge(index, x) for index, x in enumerate(trip.states)]

    def _carry(self, meaning: object, first: Dim, guess: int, highs: Sequence[Dim] = ()) -> Dim:
        self.symbols[meaning] = (
            (name := self.assumptions.fresh_name("trip" if meaning == "trip" else "size")),
            first,
        )
        return self.assumptions.unknown(name, [0], highs, guess=guess)

    def _state(self, index: int, first: Value) -> Value:
        """Return what the body gets for a state."""
        if index in self.plan.tensors:
            shape: list[Dim] = []
            for axis, size in enumerate(first.shape):
                if (step := self.plan.steps.get((index, axis), 0)) is None:
                    shape.append(self._carry((index, axis), size, max(dims.example(size), 2)))
                else:
                    shape.append(size + step * self.counter)
            return Value(first.type.with_shape(shape), first.name)
        if (step := self.plan.steps.get((index, _CONTENT))) is None:
            return first
        if not is_scalar_size(first):  # An earlier import planned for another first value.
            self.plan.tensors.add(index)
            return self._state(index, first)
        return size_tensor(known_sizes(first) + step * self.counter, first.dtype)

    def _judge(self, index: int, result: Value) -> str:
        """Widen the plan if a state's next value needs that. Return "again", "peel" or ""."""
        first, given, plan = self.first[index], self.inputs[index], self.plan
        if (result.dtype, result.rank) != (first.dtype, first.rank):
            return "peel"
        verdict = ""
        if index not in plan.tensors:
            step = plan.steps.get((index, _CONTENT))
            if result is given and step is None:
                return ""
            if is_scalar_size(first) and is_scalar_size(result) and result.shape == first.shape:
                change = known_sizes(result).item() - known_sizes(given).item()
                if change == (0 if step is None else step):
                    return ""
                if step is None and first.dtype != np.bool_ and self.body.is_invariant(change):
                    plan.steps[index, _CONTENT] = change
                    return "again"
            plan.tensors.add(index)
            verdict = "again"
        for axis, (old, new) in enumerate(zip(given.shape, result.shape, strict=True)):
            step, is_invariant = plan.steps.get((index, axis), 0), self.body.is_invariant(new - old)
            if step is None or new - old == step:
                continue
            if step != 0 and new == first.shape[axis] + step and self.may_peel:
                return "peel"  # Only the first trip changes it, as when it broadcasts.
            is_alike = step == 0 and old != 1 and not dims.is_data(new - old)
            if not (is_alike and equal(old, new)):
                plan.steps[index, axis], verdict = new - old if step == 0 and is_invariant else None, "again"
        return verdict

    def _counts(self, goes_on: Dim) -> list[Dim] | None:
        """Return numbers of trips of which the least is made, if the condition only compares the trip's
        number.
        """
        counts = [] if self.limit is None else [self.limit]
        if not isinstance(goes_on, Expr):
            return counts if goes_on else [*counts, 1]
        if [*goes_on.terms.values()] != [1]:
            return None
        for atom in next(iter(goes_on.terms)):
            margin = atom.operands[0] if atom.kind == ">=" else None
            linear = isolate(margin, self.symbols["trip"][0]) if isinstance(margin, Expr) else None
            if not linear or linear[0] >= 0 or not self.body.is_invariant(linear[1]):
                return None
            counts.append(linear[1] // -linear[0] + 2)
        return counts

    def _finish(self, trip: Trip) -> Results:
        body, moving = self.body, sorted(self.plan.tensors)
        nexts: dict[object, Dim] = {"trip": self._symbol("trip") + 1}
        nexts |= {
            slot: trip.states[slot[0]].shape[slot[1]] for slot, n in self.plan.steps.items() if n is None
        }
        with body.entered():
            parts, offsets = self._flat_items(trip.items, nexts)
        sizes = [*nexts.values(), *([] if self.is_counted else [trip.goes_on])]
        sizes += [n for x in (*trip.states, *parts) for n in x.shape]
        body.collect([self.inputs[i] for i in moving], [*(trip.states[i] for i in moving), *parts], sizes)
        project_ahead(body, self.symbols["trip"][0], self.limit)
        appended = {i: axis for i in moving if (axis := self._appended_axis(i, trip, parts)) is not None}
        kept = [i for i in moving if i not in appended]
        with body.entered():
            for i, axis in appended.items():
                joining = trip.states[i].producer
                assert joining
                parts.append(move_axis(concat(joining.inputs[1:], axis), axis, 0))
                offsets.append(self.inputs[i].shape[axis] - self.first[i].shape[axis])
        shared = body.collect(
            [self.inputs[i] for i in kept], [*(trip.states[i] for i in kept), *parts], sizes
        )
        inputs = [*(self.first[i] for i in kept), *shared]

        carried = [Carried(name, first, nexts[meaning]) for meaning, (name, first) in self.symbols.items()]
        margins = [] if self.limit is None else [self.limit - self._symbol("trip")]
        if not self.is_counted:
            carried.append(Carried(self.assumptions.fresh_name("goes_on"), self.begins, trip.goes_on))
            margins.append(dims.symbol(carried[-1].name))
        steps = self.plan.steps
        grows = [any((i, axis) in steps for axis in range(self.first[i].rank)) for i in kept]
        grows += [not self.is_counted or ("rows", n) in self.symbols for n in range(len(trip.items))]
        grows += [not self.is_counted or (i, axis) in self.symbols for i, axis in appended.items()]
        unknown = [meaning for meaning in self.symbols if meaning != "trip" or not self.is_counted]
        op = Loop(
            body.close(shared),
            len(kept),
            tuple(carried),
            functools.reduce(dims.minimum, margins),
            tuple(grows),
            tuple(offsets),
            tuple(self.assumptions.fresh_name("Loop") for _ in unknown),
            tuple(map(self._symbol, unknown)),
        )
        symbols, examples = op.learn(
            inputs, [(max(GUESSED_SIZE, dims.example(self.symbols[x][1])), 0) for x in unknown]
        )
        last: dict[object, Any] = {"trip": self.limit} | dict(zip(unknown, symbols, strict=True))
        return self._results(op, inputs, examples, trip.items, kept, appended, last)

    def _results(
        self,
        op: Loop,
        inputs: Sequence[Value],
        examples: Sequence[Array],
        items: Sequence[Value],
        kept: Sequence[int],
        appended: Mapping[int, int],
        last: Mapping[object, Dim],
    ) -> Results:
        """Make the node, given what each carried symbol is after the last trip."""

        def at_end(index: int, axis: int, first: Dim) -> Dim:
            step = self.plan.steps.get((index, axis), 0)
            return last[index, axis] if step is None else first + step * last["trip"]

        shapes = {i: [at_end(i, *pair) for pair in enumerate(self.first[i].shape)] for i in self.plan.tensors}
        rows = [last.get(("rows", number), last["trip"]) for number in range(len(items))]
        rows += [shapes[i][axis] - self.first[i].shape[axis] for i, axis in appended.items()]
        types = [self.first[i].type.with_shape(shapes[i]) for i in kept]
        types += [
            x.type.with_shape((n, *x.shape[1:]))
            for x, n in zip(op.body.outputs[len(kept) :], rows, strict=True)
        ]
        outputs = iter(op.node(inputs, types, examples).outputs)

        states = dict(enumerate(self.first)) | {i: next(outputs) for i in kept}
        for (index, axis), step in self.plan.steps.items():
            if axis == _CONTENT and step is not None and index not in self.plan.tensors:
                states[index] = size_tensor(
                    known_sizes(states[index]) + step * last["trip"], states[index].dtype
                )
        stacked = []
        for number, item in enumerate(items):
            shape = [last.get(("item", number, axis), size) for axis, size in enumerate(item.shape)]
            stacked.append(
                self.assumptions.retrying(functools.partial(reshape, next(outputs), (last["trip"], *shape)))
            )
        for index, axis in appended.items():
            states[index] = concat([states[index], move_axis(next(outputs), 0, axis)], axis)
        return [*states.values()], stacked

    def _flat_items(self, items: Sequence[Value], nexts: dict[object, Dim]) -> tuple[list[Value], list[Dim]]:
        """Return a part for each item, and its offset.

        An item whose shape is learnt in the body is flattened.
        """
        parts, offsets = [], []
        for number, item in enumerate(items):
            varying: dict[object, Dim] = {
                ("item", number, i): n for i, n in enumerate(item.shape) if not self.body.is_invariant(n)
            }
            for meaning in varying:
                self._carry(meaning, 0, 2)
            offsets.append(self._carry(("rows", number), 0, 2) if varying else self._symbol("trip"))
            parts.append(reshape(item, [item.size]) if varying else unsqueeze(item, 0))
            nexts |= {**varying, ("rows", number): offsets[-1] + item.size} if varying else {}
        return parts, offsets

    def _appended_axis(self, index: int, trip: Trip, parts: Sequence[Value]) -> int | None:
        """Return the axis along which trips only append to a state. It then needs no copy in each."""
        given, result = self.inputs[index], trip.states[index]
        if not (
            result.producer in self.body.nodes
            and isinstance(result.op, Concat)
            and result.producer.inputs[0] is given
        ):
            return None
        read = [*(x for node in self.body.nodes for x in node.inputs), *trip.states, *parts]
        is_private = read.count(given) == read.count(result) == 1
        axis = result.op.axis
        keeps_shape = all(slot[1] in (axis, _CONTENT) for slot in self.plan.steps if slot[0] == index)
        is_fixed = all(
            self.body.is_invariant(n)
            for x in result.producer.inputs
            for i, n in enumerate(x.shape)
            if i != axis
        )
        return axis if is_private and keeps_shape and is_fixed else None

    def _symbol(self, meaning: object) -> Expr:
        return dims.symbol(self.symbols[meaning][0])

    def _peeled(self) -> Results:
        """Build the first trip ahead of the loop."""
        if not self.may_peel or not (self.begins and (self.limit is None or self.limit > 0)):
            raise Mismatch
        goes_on, states, items = self.step(0, [*self.first])
        limit = None if self.limit is None else self.limit - 1
        rest = _Builder(lambda number, states: self.step(number + 1, states), states, limit, goes_on, False)
        last, stacked = rest.build()
        return last, [concat([unsqueeze(a, 0), b], 0) for a, b in zip(items, stacked, strict=True)]
