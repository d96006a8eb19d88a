"""Computing each thing once."""

from __future__ import annotations

from collections.abc import Hashable

from nnjit.compiler.graph import Graph, Node, Op, Value
from nnjit.compiler.optimize.driver import Outcome, Rule, rule

_LARGEST_COMPARED = 256


@rule(Op)
def fold_constants(graph: Graph, node: Node, op: Op) -> Outcome:
    """A node whose inputs became constant through other rules."""
    if not node.inputs or not op.folds(node.inputs) or not all(y.type.is_static for y in node.outputs):
        return None
    return dict(zip(node.outputs, op.apply(*node.inputs), strict=True))


def fresh_rules() -> tuple[Rule, ...]:
    """They remember the nodes that they have seen, so each rewrite needs new ones."""
    seen: dict[Hashable, Node] = {}

    @rule(Op)
    def merge_duplicates(graph: Graph, node: Node, op: Op) -> Outcome:
        if not op.is_deterministic:
            return None
        key = _key(node)
        try:
            twin = seen.setdefault(key, node)
        except TypeError:  # An attribute is an array or a mapping.
            return None
        if twin is not node and twin in graph and _key(twin) == key:
            return dict(zip(node.outputs, twin.outputs, strict=True))
        seen[key] = node
        return None

    return fold_constants, merge_duplicates


def identity(value: Value) -> Hashable:
    """Equal for values that are plainly the same. Small constants count by their bits."""
    if value.is_constant and value.size <= _LARGEST_COMPARED and value.dtype.kind != "O":
        return value.type, value.array.tobytes()
    return value


def _key(node: Node) -> Hashable:
    return node.op, *map(identity, node.inputs)
