"""What a backend sees: read-only views of tensors, nodes and partitions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from nnjit.compiler.graph import Array, DType, Expr, Graph, Node, Origin, Value
from nnjit.lazy import cached_property
from nnjit.runtime.backends import Targets
from nnjit.types import read_only


class TensorView:
    """A tensor in a graph. Views of one tensor are equal, so they serve as keys."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def name(self) -> str:
        return tensor_name(self._value)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """`None` stands for a size that is known only at run time."""
        return tuple(map(_plain, self._value.shape))

    @cached_property
    def constant(self) -> Array | None:
        """The content, if it is known at load."""
        return read_only(self._value.array.copy()) if self._value.is_constant else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorView) and other._value is self._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"{self.name!r} {self.dtype.name}{list(self.shape)}"


class NodeView:
    """One core operator. A node of the model becomes one or more of these."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def op(self) -> str:
        """An element-wise function such as "add", or an operator such as "MatMul"."""
        op = self._node.op
        return (getattr(op, "function", None) if type(op).__name__ == "Map" else None) or type(op).__name__

    @property
    def attributes(self) -> Mapping[str, Any]:
        op = self._node.op
        names = [field.name for field in dataclasses.fields(op) if field.name not in ("term", "body")]
        return MappingProxyType({name: _plain(getattr(op, name)) for name in names})

    @property
    def inputs(self) -> tuple[TensorView, ...]:
        return tuple(map(TensorView, self._node.inputs))

    @property
    def outputs(self) -> tuple[TensorView, ...]:
        return tuple(map(TensorView, self._node.outputs))

    @property
    def origins(self) -> tuple[Origin, ...]:
        """The `name` and `op` of each node of the model that this one stands for."""
        return self._node.origins

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.op}{list(self.inputs)}"


class Partition:
    """Nodes that one backend compiles together, in an order in which they can run."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        targets: Targets,
    ) -> None:
        self._nodes, self._inputs, self._outputs = nodes, inputs, outputs
        self.threads, self.precision, self._targets = targets.threads, targets.precision, targets
        self._rejected: dict[Node, str] = {}

    @cached_property
    def nodes(self) -> tuple[NodeView, ...]:
        return tuple(map(NodeView, self._nodes))

    @cached_property
    def inputs(self) -> tuple[TensorView, ...]:
        """All that the nodes read from outside, constants included."""
        return tuple(map(TensorView, self._inputs))

    @cached_property
    def outputs(self) -> tuple[TensorView, ...]:
        return tuple(map(TensorView, self._outputs))

    def reject(self, node: NodeView, reason: str) -> None:
        """Pass `node` on to the next backend. What `compile` then returns is ignored."""
        if node._node not in self._nodes:
            raise ValueError(f"{node.name!r} is not in this partition")
        self._rejected[node._node] = reason

    def _as_graph(self) -> Graph:
        """A copy that the backend may rewrite."""
        copies = {value: Value(value.type, value.name) for value in self._inputs}
        inputs, checks = list(copies.values()), list[Node]()
        for node in self._nodes:
            copy = Node(node.op, [copies.get(v, v) for v in node.inputs], [v.type for v in node.outputs])
            copy.origins, copy.learns = node.origins, node.learns
            checks += [copy] * bool(node.learns)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                new.name, copies[old] = old.name, new
        return Graph(inputs, [copies[value] for value in self._outputs], checks)


def origins_of(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def tensor_name(value: Value) -> str:
    """The model's name for `value`, or one made from its producer's."""
    if value.name or not value.producer:
        return value.name
    return f"{value.producer.name}:{value.producer.outputs.index(value)}"


def _plain(item: Any) -> Any:
    """An attribute without the graph's own classes."""
    if isinstance(item, tuple):
        return tuple(map(_plain, item))
    if dataclasses.is_dataclass(item):
        return MappingProxyType({f.name: _plain(getattr(item, f.name)) for f in dataclasses.fields(item)})
    return None if isinstance(item, Expr) else item
