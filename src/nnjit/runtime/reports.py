"""What a network says about itself: its graph, its placement, its edges and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nnjit.runtime.context import Workspace
from nnjit.runtime.memory import HOST
from nnjit.runtime.variants import Variants
from nnjit.types import ModelNode, Pattern, Strategy, TensorInfo, in_dependency_order


@dataclass(frozen=True)
class GraphView:
    """A model's main graph, as its file has it."""

    nodes: tuple[ModelNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    overridable: tuple[TensorInfo, ...]
    """The initializers that a run may feed by name."""
    variables: tuple[str, ...]
    """The tensors that last from one run of an execution to the next."""
    header: Mapping[str, Any]


@dataclass(frozen=True)
class VariantInfo:
    """One compiled program. It serves inputs of these `shapes` for which its `guards` hold."""

    shapes: tuple[Pattern, ...]
    guards: Mapping[str, str]
    """Each condition, with the node that needs it."""
    in_float: Mapping[str, str]
    """Each matmul or convolution of quantised tensors that computes in float, with the reason."""


@dataclass(frozen=True)
class MemoryUse:
    weight_bytes: int
    """Constants, packed weights and machine code."""
    arena_bytes: int
    """What all of the network's arenas hold now."""


@dataclass(frozen=True)
class Placement:
    """Where a node of the model runs. `backend` is `None` if only real inputs can tell."""

    node: str
    op: str
    backend: str | None
    reason: str = ""


@dataclass(frozen=True)
class Edge:
    """`tensor` lives in the memory `source`; the partition that holds `consumer` reads it in `target`."""

    tensor: str
    consumer: str
    source: str
    target: str
    strategy: Strategy


class Reports:
    """Answers from the first variant for the model's own outputs."""

    def __init__(self, variants: Variants) -> None:
        self._variants, self._description = variants, variants.description

    def graph(self, outputs: tuple[TensorInfo, ...]) -> GraphView:
        model = self._description
        return GraphView(
            model.nodes, model.inputs, outputs, model.overridable, (*model.variables,), model.header
        )

    def variants(self) -> tuple[VariantInfo, ...]:
        return tuple(
            VariantInfo(tuple(x.patterns), x.report["guards"], x.report["in_float"])
            for x in self._variants.linked
        )

    def edges(self) -> tuple[Edge, ...]:
        main = self._variants.main()
        return tuple(Edge(*edge) for edge in main.report["edges"]) if main else ()

    def placement(self) -> tuple[Placement, ...]:
        """Return each node's backend.

        A node that was folded away counts as part of one that reads its result.
        """
        nodes, main = self._description.nodes, self._variants.main()
        entries = main.report["placement"] if main else self._variants.foresee_placement()
        if entries is None:
            return tuple(Placement(n.name, n.op, None, "the build waits for the first run") for n in nodes)
        placed = {name: (backend, reason) for name, backend, reason in entries}
        read_on: dict[str, str] = {}
        for node in reversed(in_dependency_order(nodes)):
            if node.name not in placed:
                readers = (read_on[name] for name in node.outputs if name in read_on)
                placed[node.name] = next(readers, self._variants.targets.backends[0].name), ""
            read_on.update(dict.fromkeys(node.inputs, placed[node.name][0]))
        measured = self._variants.targets.reasons
        placed |= {name: (placed[name][0], reason) for name, reason in measured.items()}
        return tuple(Placement(node.name, node.op, *placed[node.name]) for node in nodes)

    def memory_use(self, workspaces: Iterable[Workspace]) -> dict[str, MemoryUse]:
        weights: Counter[str] = Counter()
        arenas: Counter[str] = Counter()
        distinct = {id(part): (memory, part) for v in self._variants.linked for memory, part in v.resident}
        for memory, part in distinct.values():
            weights[memory] += part.nbytes
        for workspace in workspaces:
            for (memory, _), buffer in workspace.buffers.allocations.copy().items():
                arenas[memory] += buffer.nbytes
        names = dict.fromkeys([HOST, *self._variants.targets.memories])
        return {name: MemoryUse(weights[name], arenas[name]) for name in names}

    def structure(self) -> dict[str, Any]:
        """Return the fields of the timeline's message about this network."""
        nodes: Sequence[ModelNode] = self._description.nodes
        return {
            "backends": [backend.name for backend in self._variants.targets.backends],
            "nodes": [
                {
                    "name": n.name,
                    "op": n.op,
                    "inputs": [*n.inputs],
                    "outputs": [*n.outputs],
                    "backend": p.backend,
                }
                for n, p in zip(nodes, self.placement(), strict=True)
            ],
            "edges": [asdict(edge) for edge in self.edges()],
        }
