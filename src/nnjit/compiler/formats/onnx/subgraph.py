"""What a control-flow operator gets for a graph attribute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.syntax import Body
from nnjit.compiler.graph import Value
from nnjit.errors import require


@dataclass(frozen=True)
class Subgraph:
    """A graph with the outer items that it reads. Each call builds its nodes anew."""

    body: Body
    captured: Mapping[str, Item]
    emit: Callable[[Body, Mapping[str, Item]], Mapping[str, Item]]

    def __call__(self, *inputs: Item) -> list[Item]:
        # Old files list a graph's initializers among its inputs.
        names, rest = self.body.inputs[: len(inputs)], self.body.inputs[len(inputs) :]
        fits = len(names) == len(inputs) and all(name in self.body.constants for name in rest)
        require(fits, f"its graph takes {len(self.body.inputs)} inputs, got {len(inputs)}")
        items = self.emit(self.body, {**self.captured, **dict(zip(names, inputs, strict=True))})
        return [items[name] for name in self.body.outputs]

    def tensors(self, *inputs: Item) -> list[Value]:
        """The results, which must all be tensors."""
        results = self(*inputs)
        tensors = [item for item in results if isinstance(item, Value)]
        require(len(tensors) == len(results), "its graph must give tensors, not sequences or optionals")
        return tensors
