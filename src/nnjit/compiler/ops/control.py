"""The operators that run other graphs: a branch and a loop. `branching` and `looping` build them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit import deadline
from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Dim,
    DType,
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    dims,
    example_contents,
)


class Control(Op):
    """Its node learns one group of symbols: those that `run` adds to the sizes under the names `learnt`."""

    is_deterministic = False  # Folding would run a loop of unknown length while loading.
    learnt: tuple[str, ...]

    def observe(
        self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[str, int]
    ) -> list[tuple[int, ...]]:
        return [tuple(sizes[name] for name in self.learnt)]

    def symbols(self) -> frozenset[str]:
        return super().symbols().union(*(node.op.symbols() for body in self.bodies for node in body.nodes))

    def learn(
        self, inputs: Sequence[Value], guesses: Sequence[tuple[int, int | None]]
    ) -> tuple[list[Dim], list[Array]]:
        """Return the symbols of `learnt`, given each one's guess and least value, and any example results."""
        assumptions, results = Assumptions.current(), []
        sizes = dict(assumptions.examples)
        if is_run := assumptions.scope.has_data and bool(self.learnt):
            results = self.run(example_contents(inputs), (), sizes)
        return [
            assumptions.unknown(
                name, [] if low is None else [low], guess=guess, actual=sizes[name] if is_run else None
            )
            for name, (guess, low) in zip(self.learnt, guesses, strict=True)
        ], results

    def node(self, inputs: Sequence[Value], types: Sequence[TensorType], results: Sequence[Array]) -> Node:
        node, assumptions = Node(self, inputs, types), Assumptions.current()
        assumptions.evaluated.update(zip(node.outputs, results, strict=False))
        if self.learnt:
            node.learns = (self.learnt,)
            assumptions.scope.checks.append(node)
        return node


@dataclass(frozen=True)
class If(Control):
    """Run the first of `arms` if `condition` is not 0, and else the second. Both take all the inputs."""

    condition: Dim
    arms: tuple[Graph, Graph]
    learnt: tuple[str, ...]
    sizes: tuple[tuple[Dim, ...], ...]
    """What each arm gives to `learnt`."""

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.arms

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: dict[str, int]) -> list[Array]:
        arm = int(dims.evaluate(self.condition, sizes) == 0)
        results = self.arms[arm].evaluate(inputs, sizes)
        sizes.update(zip(self.learnt, [dims.evaluate(size, sizes) for size in self.sizes[arm]], strict=True))
        return results


@dataclass(frozen=True)
class Carried:
    """A symbol of a loop's body: its value in the first trip, and in the trip after this one."""

    name: str
    first: Dim
    following: Dim


@dataclass(frozen=True)
class Loop(Control):
    """Run `body` for as long as `condition` is above 0.

    The inputs are the first `states`, then values that every trip reads. The body takes the same. It gives
    the next states, whose sizes may differ, and then parts. The results are the last states, and then each
    part of all trips, joined along the first axis. The first of `carried` counts the trips.
    """

    body: Graph
    states: int
    carried: tuple[Carried, ...]
    condition: Dim
    grows: tuple[bool, ...]
    """For each result, whether its size is unknown before the first trip or changes from one to the next."""
    offsets: tuple[Dim, ...]
    """For each part, the rows that earlier trips have given."""
    learnt: tuple[str, ...]
    sizes: tuple[Dim, ...]
    """What `learnt` stands for, after the last trip."""

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: dict[str, int]) -> list[Array]:
        states, shared, kinds = inputs[: self.states], inputs[self.states :], self.body.outputs[self.states :]
        rows = [[np.empty(x.type.with_shape((0, *x.shape[1:])).resolve(sizes), x.dtype) for x in kinds]]
        sizes.update({x.name: dims.evaluate(x.first, sizes) for x in self.carried})
        while dims.evaluate(self.condition, sizes) > 0:
            deadline.check()
            results = self.body.evaluate([*states, *shared], sizes)
            states = results[: self.states]
            rows.append(results[self.states :])
            sizes.update({x.name: dims.evaluate(x.following, sizes) for x in self.carried})
        sizes.update(zip(self.learnt, [dims.evaluate(size, sizes) for size in self.sizes], strict=True))
        return [*states, *map(np.concatenate, zip(*rows, strict=True))]
