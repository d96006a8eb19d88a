"""Operators that call subgraphs, and resource variables.

A branch is inlined, under a guard if its condition can change. A loop whose length is known becomes a
`Scan` if its shapes stay the same, and is unrolled if not. A loop that data ends is a `While`,
or is interpreted in each run if its shapes change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnjit import deadline, limits
from nnjit.compiler.formats.tflite.emitter import Call, Emitter, Tally
from nnjit.compiler.formats.tflite.records import Subgraph
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Graph,
    NeedsInputs,
    Sizes,
    Value,
    constant,
    example_contents,
    read_constant,
    same_shape,
)
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.ops.loop import While
from nnjit.compiler.ops.movement import Iota, reshape
from nnjit.compiler.ops.scan import scan, settled
from nnjit.errors import Error, UnsupportedError, require

_MOST_UNROLLED_NODES = 10_000


@builtin("STABLEHLO_COMPOSITE", Domain.STORED)
def composite(*inputs: Value, decomposition_subgraph: int, node: Call) -> list[Value]:
    return node.emitter.call(decomposition_subgraph, inputs)


@builtin("IF", Domain.STORED)
def branch(
    condition: Value, *inputs: Value, then_subgraph: int, else_subgraph: int, node: Call
) -> list[Value]:
    return node.emitter.call(then_subgraph if read_constant(_flag([condition])) else else_subgraph, inputs)


@builtin("WHILE", Domain.STORED)
def while_loop(*states: Value, cond_subgraph: int, body_subgraph: int, node: Call) -> Sequence[Value]:
    loop = _Loop(node.emitter, cond_subgraph, body_subgraph)
    # A body that may run any number of times can have no effect but its results.
    pure = replace(loop, emitter=replace(node.emitter, variables={}))
    unrolled = loop.unrolled(states)
    if unrolled is None:
        compiled = pure.steady(states)
        rest = states if len(compiled) == len(states) else pure.interpreted(states)
        return [compiled.get(slot, state) for slot, state in enumerate(rest)]
    trips, last = unrolled
    scanned = pure.scanned(states, trips) or last
    return [known if known.is_constant else state for known, state in zip(last, scanned, strict=True)]


@dataclass(frozen=True)
class _Loop:
    emitter: Emitter
    condition: int
    body: int

    def unrolled(self, states: Sequence[Value]) -> tuple[int, Sequence[Value]] | None:
        """The number of trips and the last states, if the condition follows from constants and sizes."""
        trips, allowance = 0, self.emitter.tally.nodes + _MOST_UNROLLED_NODES
        while max(self.emitter.tally.nodes, trips) <= allowance:
            proceed = self._proceeds(states)
            if not proceed.is_constant and not isinstance(proceed.op, Sizes):
                break
            if not read_constant(proceed):
                return trips, states
            trips, states = trips + 1, [*map(settled, self._step(states))]
        return None

    def scanned(self, states: Sequence[Value], trips: int) -> list[Value] | None:
        """The last states, unless the body changes a shape, or needs the content of a state to be built."""
        moving = self._moving_slots()
        resting = [i for i in range(len(states)) if i not in moving]

        def merged(carried: Sequence[Value], shared: Sequence[Value]) -> list[Value]:
            by_slot = dict(zip([*moving, *resting], [*carried, *shared], strict=True))
            return [by_slot[slot] for slot in sorted(by_slot)]

        def step(
            carried: list[Value], _: list[Value], shared: list[Value]
        ) -> tuple[list[Value], list[Value]]:
            following = self._step(merged(carried, shared))
            return [following[i] for i in moving], []

        if not trips or not moving:
            return None
        shared = [states[i] for i in resting]
        try:
            last, _ = scan(step, [states[i] for i in moving], [Iota.of(length=trips)], shared)
        except (NeedsInputs, Error):
            return None
        return merged(last, shared)

    def steady(self, states: Sequence[Value]) -> dict[int, Value]:
        """The last value of each state that, like the condition, depends only on states of fixed shape."""
        if not all(state.type.is_static for state in states):
            return {}
        moving = self._moving_slots()
        inner = [x if x.is_constant and i not in moving else Value(x.type) for i, x in enumerate(states)]
        try:
            following = self._step(inner)
        except NeedsInputs:
            return {}
        changing = {i for i, state in enumerate(states) if following[i].type != state.type}
        kept = [i for i in range(len(states)) if not changing & self._needed_slots(i)]
        if not kept:
            return {}
        moving = [i for i in kept if i in moving]
        shared = [i for i in kept if i not in moving and not states[i].is_constant]
        try:
            first, again = (reshape(self._proceeds(values), ()) for values in (states, following))
        except NeedsInputs:
            return {}
        inputs = [Value(first.type), *(inner[i] for i in [*moving, *shared])]
        body = Graph(inputs, [again, *(following[i] for i in moving)])
        _, *results = While(body).apply(first, *(states[i] for i in [*moving, *shared]))
        return {i: states[i] for i in kept} | dict(zip(moving, results, strict=True))

    def interpreted(self, states: Sequence[Value]) -> Sequence[Value]:
        def evaluate(part: Callable[[_Loop, list[Value]], list[Value]], arrays: list[Array]) -> list[Array]:
            """Built anew from constants, so that all of it folds. None of it counts as the model's nodes."""
            loop = replace(self, emitter=replace(self.emitter, tally=Tally()))
            with Assumptions().active():
                return example_contents(part(loop, [*map(constant, arrays)]))

        def run(arrays: list[Array], attributes: object) -> list[Array]:
            trips = 0
            while evaluate(lambda loop, values: [loop._proceeds(values)], arrays)[0]:
                limits.TRIPS.check(trips := trips + 1, "the loop")
                deadline.check()
                arrays = evaluate(_Loop._step, arrays)
            return arrays

        return Custom("WHILE", run, count=len(states), is_loop=True).apply(*states)

    def _moving_slots(self) -> list[int]:
        """The states that the body does not just pass on."""
        body = self.emitter.file.subgraphs[self.body]
        pairs = zip(body.inputs, body.outputs, strict=False)
        return [slot for slot, (given, returned) in enumerate(pairs) if given is not returned]

    def _needed_slots(self, slot: int) -> set[int]:
        """The states that this one and the condition depend on."""
        condition, body = (self.emitter.file.subgraphs[index] for index in (self.condition, self.body))
        needed = {slot} | _slots_behind(condition, condition.outputs)
        while more := _slots_behind(body, [x for i, x in enumerate(body.outputs) if i in needed]) - needed:
            needed |= more
        return needed

    def _proceeds(self, states: Sequence[Value]) -> Value:
        return _flag(self.emitter.call(self.condition, states))

    def _step(self, states: Sequence[Value]) -> list[Value]:
        following = self.emitter.call(self.body, states)
        keeps = [x.dtype for x in following] == [x.dtype for x in states]
        require(keeps, f"its body turns {list(states)} into {following}")
        return following


def _slots_behind(subgraph: Subgraph, results: Sequence[Tensor]) -> set[int]:
    """By the file's own operators, so that reading only a tensor's shape counts too."""
    reached: set[Tensor | None] = set(results)
    for operator in reversed(subgraph.operators):
        if not reached.isdisjoint(operator.outputs):
            reached.update(operator.inputs)
    return {slot for slot, tensor in enumerate(subgraph.inputs) if tensor in reached}


def _flag(values: Sequence[Value]) -> Value:
    fits = len(values) == 1 and values[0].dtype == np.bool_ and same_shape([values[0].size], [1])
    require(fits, f"the condition must be one boolean, got {list(values)}")
    return values[0]


@builtin("CALL_ONCE")
def call_once(*, init_subgraph: int) -> list[Value]:
    """Its subgraph gave the variables their initial content when the file was parsed."""
    return []


@builtin("VAR_HANDLE")
def variable_handle(*, container: str, shared_name: str) -> Value:
    return constant(f"resource {container}/{shared_name}", object)


@builtin("READ_VARIABLE", Domain.STORED)
def read_variable(handle: Value, *, node: Call) -> Value:
    return node.emitter.variables[_known_variable(handle, node)]


@builtin("ASSIGN_VARIABLE", Domain.STORED)
def assign_variable(handle: Value, content: Value, *, node: Call) -> list[Value]:
    variables = node.emitter.variables
    if node.emitter.declares_variables and handle.is_constant:
        variables[str(handle.array.item())] = content
    name = _known_variable(handle, node)
    if content.dtype != variables[name].dtype or not same_shape(content.shape, variables[name].shape):
        raise UnsupportedError(f"a variable cannot change from {variables[name].type} to {content.type}")
    variables[name] = content
    return []


def _known_variable(handle: Value, node: Call) -> str:
    name = str(handle.array.item()) if handle.is_constant else None
    if name is None or name not in node.emitter.variables:
        raise UnsupportedError(
            "a variable needs an initial content, and cannot be used in a loop that data ends"
        )
    return name
