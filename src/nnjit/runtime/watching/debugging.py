"""The debug callback: run the unoptimised graph for every tensor, then show them node by node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.compiler.formats.model import ModelNode
from nnjit.compiler.partition import read_only
from nnjit.runtime.boundary.feeding import Feed

Callback: TypeAlias = Callable[[ModelNode, int, Any], object]


def widened(feed: Feed, nodes: Sequence[ModelNode]) -> Feed:
    wanted = feed.request.outputs
    extra = tuple(
        dict.fromkeys(name for node in nodes for name in node.outputs if name and name not in wanted)
    )
    return Feed(feed.request._replace(outputs=wanted + extra, debugged=len(extra)), feed.arrays, feed.shapes)


def show(callback: Callback, nodes: Sequence[ModelNode], tensors: Mapping[str, Any]) -> None:
    def copy(item: Any) -> Any:
        return [*map(copy, item)] if isinstance(item, list) else read_only(np.array(item))

    for node in in_dependency_order(nodes):
        for slot, name in enumerate(node.outputs):
            if tensors.get(name) is not None:
                callback(node, slot, copy(tensors[name]))


def in_dependency_order(nodes: Sequence[ModelNode]) -> list[ModelNode]:
    """The file's order, except that a node that is listed before a producer waits for it."""
    unwritten = {name for node in nodes for name in node.outputs if name}
    waiting: dict[str, list[ModelNode]] = {}
    order: list[ModelNode] = []
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if needed := [name for name in node.inputs if name in unwritten and name not in node.outputs]:
            waiting.setdefault(needed[0], []).append(node)
            continue
        order.append(node)
        for name in node.outputs:
            unwritten.discard(name)
            pending += reversed(waiting.pop(name, []))
    return order + [node for stuck in waiting.values() for node in stuck]
