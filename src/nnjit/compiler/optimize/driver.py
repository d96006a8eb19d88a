"""The one loop that applies rewrite rules."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nnjit.compiler.graph import Graph, Node, Op, Value, originating_from
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.optimize.lineage import Lineage

UNSETTLED = "the rules did not come to rest"

_MOST_READERS_REVISITED = 4
_MOST_CHANGES_PER_NODE = 100
"""Far more than any graph needs. Should two rules ever undo each other, a load still ends."""


@dataclass(frozen=True)
class Declined:
    """A rule's pattern is there, but one of its conditions fails."""

    reason: str


class Refusal(NamedTuple):
    node: str
    rule: str
    reason: str


Outcome: TypeAlias = "Value | dict[Value, Value] | Declined | None"
"""What stands for the node's result, or for each of several values. `None` is no match."""

Root: TypeAlias = "type[Op] | str"


@dataclass(frozen=True)
class Rule:
    name: str
    roots: tuple[Root, ...]
    attempt: Callable[[Graph, Node, Any], Outcome]

    def starts_at(self, kind: type[Op], function: str | None) -> bool:
        return any(
            root == function if isinstance(root, str) else issubclass(kind, root) for root in self.roots
        )


def rule(*roots: Root) -> Callable[[Callable[[Graph, Node, Any], Outcome]], Rule]:
    """Declare a rule for nodes of these operators, or of these element-wise functions.

    It gets the graph, the node and its operator, and builds a replacement without changing the graph.
    """
    return lambda attempt: Rule(attempt.__name__, roots, attempt)


def rewrite(graph: Graph, rules: Sequence[Rule], *, backwards: bool = False) -> list[Refusal]:
    """Apply `rules` until none applies, and return why they declined the nodes that are left.

    Nodes are visited from the inputs on, or from the outputs back. A change revisits only its neighbours.
    """
    return _Rewriter(graph, rules, backwards).run()


class _Rewriter:
    def __init__(self, graph: Graph, rules: Sequence[Rule], backwards: bool) -> None:
        nodes = graph.nodes
        self.graph, self.rules, self.lineage = graph, rules, Lineage(nodes)
        self.queue = deque(reversed(nodes) if backwards else nodes)
        self.queued = set(nodes)
        self.changes_left = _MOST_CHANGES_PER_NODE * len(nodes)
        self.refusals: dict[tuple[Node, str], str] = {}
        self.rules_by_root: dict[tuple[type[Op], str | None], list[Rule]] = {}

    def run(self) -> list[Refusal]:
        while self.queue:
            node = self.queue.popleft()
            self.queued.remove(node)
            if node in self.graph and not node.learns:
                self._visit(node)
        self.lineage.settle()
        left = self.refusals.items()
        return [Refusal(node.name, name, reason) for (node, name), reason in left if node in self.graph]

    def _visit(self, node: Node) -> None:
        root = type(node.op), node.op.function if isinstance(node.op, Map) else None
        if root not in self.rules_by_root:
            self.rules_by_root[root] = [rule for rule in self.rules if rule.starts_at(*root)]
        if not self.rules_by_root[root]:
            return
        with originating_from(*node.origins):
            for rule in self.rules_by_root[root]:
                outcome = rule.attempt(self.graph, node, node.op)
                if isinstance(outcome, Value):
                    outcome = {node.output: outcome}
                if isinstance(outcome, Declined):
                    self.refusals[node, rule.name] = outcome.reason
                elif outcome and any(old.type != new.type for old, new in outcome.items()):
                    self.refusals[node, rule.name] = "the result would not plainly keep its shape"
                elif outcome and not self.changes_left:
                    self.refusals[node, rule.name] = UNSETTLED
                elif outcome:
                    self.changes_left -= 1
                    self._commit(outcome)
                    return

    def _commit(self, replacements: dict[Value, Value]) -> None:
        added: list[Node] = []
        removed: list[Node] = []
        touched: list[Node] = []
        for old, new in replacements.items():
            touched += old.uses
            more, fewer = self.graph.rewire(old, new)
            added += more
            removed += fewer
        survivors = [v.producer for v in replacements.values() if v.producer and v.producer in self.graph]
        self.lineage.pass_on(removed, added, survivors)
        for value in (value for node in removed for value in node.inputs):
            if len(value.uses) <= _MOST_READERS_REVISITED:  # One of them may now be the only reader.
                touched += value.uses
        self._revisit([*added, *touched])

    def _revisit(self, nodes: Iterable[Node]) -> None:
        fresh = [node for node in dict.fromkeys(nodes) if node not in self.queued]
        self.queued.update(fresh)
        self.queue.extendleft(reversed(fresh))
