"""What a control-flow operator gets for a graph attribute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from nnjit import deadline
from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.syntax import Body
from nnjit.compiler.graph import Value
from nnjit.errors import require


@dataclass(frozen=True)
class Subgraph:
    """A graph with the outer items that it reads. Each call builds its nodes anew."""

    body: Body
    captured: Mapping[str, Item]
    emit: Callable[[Body, Mapping[str, Item], bool], Mapping[str, Item]]
    is_run: bool = False
    """Whether a run is interpreting it, rather than a build importing it."""

    def __call__(self, *inputs: Item) -> list[Item]:
        # Old files list a graph's initializers among its inputs.
        names, rest = self.body.inputs[: len(inputs)], self.body.inputs[len(inputs) :]
        fits = len(names) == len(inputs) and all(name in self.body.constants for name in rest)
        require(fits, f"its graph takes {len(self.body.inputs)} inputs, got {len(inputs)}")
        if self.is_run:
            deadline.check()
        items = self.emit(self.body, {**self.captured, **dict(zip(names, inputs, strict=True))}, self.is_run)
        return [items[name] for name in self.body.outputs]

    def tensors(self, *inputs: Item) -> list[Value]:
        """The results, which must all be tensors."""
        results = self(*inputs)
        tensors = [item for item in results if isinstance(item, Value)]
        require(len(tensors) == len(results), "its graph must give tensors, not sequences or optionals")
        return tensors

    @property
    def outer_values(self) -> list[Value]:
        """The captured tensors, with those in sequences."""
        groups = (item if isinstance(item, list) else [item] for item in self.captured.values())
        return list(dict.fromkeys(value for group in groups for value in group if value))

    def reading(self, old: Sequence[Value], new: Sequence[Value]) -> Subgraph:
        """The same graph, with each of the outer values `old` replaced."""
        changes = dict(zip(old, new, strict=True))
        captured = {
            name: [changes.get(x, x) for x in item]
            if isinstance(item, list)
            else item and changes.get(item, item)
            for name, item in self.captured.items()
        }
        return replace(self, captured=captured)
