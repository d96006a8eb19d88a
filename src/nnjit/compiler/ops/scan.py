"""A loop over a sequence whose shapes stay the same: every recurrent operator is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, DType, Graph, Op, TensorType, Value, constant, equal, same_shape
from nnjit.compiler.ops.movement import select, stack
from nnjit.errors import require

_LONGEST_UNROLLED = 2
_LONGEST_FOLDED = 1000  # The reference takes up to a millisecond for a step, and a kernel a microsecond.


@dataclass(frozen=True)
class Scan(Op):
    """Run `body` once for each index of the sequences' first axis.

    The inputs are `states` initial states, `sequences` sequences, then values that every step reads; the
    body gets one item of each sequence in its place. The body's outputs are the next states, then items
    of the output sequences. The node's results are the last states, then those sequences.
    """

    body: Graph
    states: int
    sequences: int

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        sequences = inputs[self.states : self.states + self.sequences]
        length = sequences[0].shape[0]
        require(all(equal(x.shape[0], length) for x in sequences), "the sequences differ in length")
        for state, following in zip(inputs[: self.states], self.body.outputs, strict=False):
            keeps = state.dtype == following.dtype and same_shape(state.shape, following.shape)
            require(keeps, f"a step turns a state of {state} into {following.type}")
        items = self.body.outputs[self.states :]
        return (*inputs[: self.states], *(item.type.with_shape((length, *item.shape)) for item in items))

    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(node.op.symbols() for node in self.body.nodes))

    def folds(self, inputs: Sequence[Value]) -> bool:
        return super().folds(inputs) and inputs[self.states].shape[0] <= _LONGEST_FOLDED

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: Mapping[str, int]) -> list[Array]:
        """Takes the place of `reference`, because the body may use any symbol."""
        end = self.states + self.sequences
        states, sequences, shared = list(inputs[: self.states]), inputs[self.states : end], inputs[end:]
        results = [
            np.empty([len(sequences[0]), *item.type.resolve(sizes)], item.dtype)
            for item in self.body.outputs[self.states :]
        ]
        for step in range(len(sequences[0])):
            outputs = self.body.evaluate([*states, *(x[step, ...] for x in sequences), *shared], sizes)
            states = outputs[: self.states]
            for result, item in zip(results, outputs[self.states :], strict=True):
                result[step] = item
        return [*states, *results]


def settled(state: Value) -> Value:
    """A state of an unrolled loop. A counter is computed now, or each trip would compute all before it."""
    return constant(state.array) if state.is_constant and state.producer and state.size == 1 else state


Step = Callable[[list[Value], list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def scan(
    step: Step, states: Sequence[Value], sequences: Sequence[Value], shared: Sequence[Value] = ()
) -> tuple[list[Value], list[Value]]:
    """Repeat `states, items = step(states, items, shared)`; return the last states and the stacked items.

    `step` may close over constants. Any other outer value that it reads must come through `shared`.
    """
    require(sequences and all(x.rank for x in sequences), "a scan needs a sequence")
    length = sequences[0].shape[0]
    if isinstance(length, int) and 0 < length <= _LONGEST_UNROLLED:
        produced = []
        for index in range(length):
            states, items = step([*states], [select(x, 0, index) for x in sequences], [*shared])
            produced.append(items)
        return [*states], [stack(items, 0) for items in zip(*produced, strict=True)]
    carried = [Value(x.type) for x in states]
    sliced = [Value(x.type.with_shape(x.shape[1:])) for x in sequences]
    inner = {x: Value(x.type) for x in shared if not x.is_constant}
    following, items = step(carried, sliced, [inner.get(x, x) for x in shared])
    body = Graph([*carried, *sliced, *inner.values()], [*following, *items])
    results = Scan(body, len(states), len(sequences)).apply(*states, *sequences, *inner)
    return list(results[: len(states)]), list(results[len(states) :])
