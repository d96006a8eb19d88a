"""A graph: inputs, outputs, and the use-def chains between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from nnjit.compiler.graph.assumptions import Assumptions, Scope
from nnjit.compiler.graph.values import Node, Value, compute, dependency_order
from nnjit.types import Array


class Graph:
    """Holds exactly the nodes that its outputs and checks need, so it never has a dead node.

    A node belongs to one graph. Constants are leaves, and graphs may share them.
    """

    def __init__(
        self,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        checks: Iterable[Node] = (),
        scope: Scope | None = None,
    ) -> None:
        self.inputs, self.outputs, self.scope = list(inputs), list(outputs), scope
        self.checks = list(checks)
        """The nodes that learn symbols from data. Each runs before all that may rely on it.

        Any other node here is one that must run before the next check.
        """
        self._members: set[Node] = set()
        self._output_set = set(self.outputs)
        self._adopt(self._roots())

    @property
    def nodes(self) -> list[Node]:
        """A snapshot in an order in which they can run."""
        return dependency_order(self._roots(), lambda value: value.is_constant)

    def __contains__(self, node: Node) -> bool:
        return node in self._members

    def __repr__(self) -> str:
        return "\n".join([f"inputs {self.inputs}", *map(repr, self.nodes), f"outputs {self.outputs}"])

    def entered(self) -> AbstractContextManager[None]:
        """Make the guards that are added in this block hold only where this graph runs."""
        return Assumptions.current().inside(self.scope)

    def is_output(self, value: Value) -> bool:
        return value in self._output_set

    def only_user(self, value: Value) -> Node | None:
        """The one node that reads `value`, if nothing else needs it."""
        users = set(value.uses)
        return users.pop() if len(users) == 1 and not self.is_output(value) else None

    def rewire(self, old: Value, new: Value) -> tuple[list[Node], list[Node]]:
        """Make all that reads `old` read `new`. Returns the added and the removed nodes."""
        assert old.dtype == new.dtype and old.rank == new.rank, f"cannot replace {old} by {new}"
        if new is old:
            return [], []
        users, old.uses = old.uses, []
        added = self._adopt([new.producer] if new.producer and not new.is_constant else [])
        for user in users:
            user.inputs = tuple(new if value is old else value for value in user.inputs)
        if not new.is_constant:
            new.uses += users
        if self.is_output(old):
            self.outputs = [new if value is old else value for value in self.outputs]
            self._output_set = set(self.outputs)
        new.name = new.name or old.name
        return added, self._release(old)

    def set_output(self, index: int, new: Value) -> None:
        """Give another value of the graph in place of an output."""
        old, self.outputs[index] = self.outputs[index], new
        self._output_set = set(self.outputs)
        self._release(old)

    def evaluate(self, inputs: Sequence[Array], sizes: dict[str, int]) -> list[Array]:
        """Return the outputs by the operators' references. It adds to `sizes`, and checks no guard."""
        return compute(self.outputs, dict(zip(self.inputs, inputs, strict=True)), sizes, self.checks)

    def verify(self) -> None:
        """Assert that the use-def chains are right."""
        nodes = self.nodes
        assert set(nodes) == self._members, "the graph holds dead nodes, or misses live ones"
        readings = Counter((value, node) for node in nodes for value in node.inputs if not value.is_constant)
        values = [*self.inputs, *(value for node in nodes for value in node.outputs)]
        assert readings == Counter((value, node) for value in values for node in value.uses), "stale uses"

    def _roots(self) -> list[Node]:
        return [*self.checks, *(v.producer for v in self.outputs if v.producer and not v.is_constant)]

    def _adopt(self, roots: Iterable[Node]) -> list[Node]:
        fresh = (node for node in roots if node not in self._members)
        added = dependency_order(fresh, lambda value: value.is_constant or value.producer in self._members)
        for node in added:
            for value in node.inputs:
                if not value.is_constant:
                    value.uses.append(node)
        self._members.update(added)
        return added

    def _release(self, value: Value) -> list[Node]:
        removed, pending = [], [value]
        while pending:
            node = pending.pop().producer
            if node is None or node not in self._members or node.learns:
                continue
            if any(output.uses or self.is_output(output) for output in node.outputs):
                continue
            self._members.remove(node)
            removed.append(node)
            for source in node.inputs:
                if not source.is_constant:
                    source.uses.remove(node)
                    pending.append(source)
        return removed
