"""A loop that its data ends, and whose shapes stay the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnjit import deadline, limits
from nnjit.compiler.graph import Array, DType, Graph, Op, TensorType


@dataclass(frozen=True)
class While(Op):
    """Run `body` for as long as the first state, one boolean, holds.

    The inputs are the initial states, then values that every trip reads. The body takes the same, and its
    outputs are the next states, of the same types. The node's results are the last states.
    """

    body: Graph
    is_deterministic = False  # Folding would run a loop of unknown length while loading.

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs[: len(self.body.outputs)]

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: Mapping[str, int]) -> list[Array]:
        """Takes the place of `reference`, because the body may use any symbol."""
        count, trips = len(self.body.outputs), 0
        states = list(inputs[:count])
        while states[0].item():
            limits.TRIPS.check(trips := trips + 1, "the loop")
            deadline.check()
            states = self.body.evaluate([*states, *inputs[count:]], sizes)
        return states
