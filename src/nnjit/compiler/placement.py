"""Give each node to a backend, and group the nodes into partitions that run one after another."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.graph import Node, Read
from nnjit.errors import UnsupportedError
from nnjit.plan.backend import Backend, wrap_errors


@dataclass(frozen=True)
class Placement:
    """Where a node of the model runs. `backend` is `None` if only real inputs can tell."""

    node: str
    op: str
    backend: str | None
    reason: str = ""


class Choice(NamedTuple):
    backend: Backend
    refusals: tuple[str, ...]
    hint: str | None
    """The key of the hint that decided."""

    @property
    def reason(self) -> str:
        return f"hint for {self.hint!r}" if self.hint is not None else "; ".join(self.refusals)


def place(
    nodes: Sequence[Node],
    backends: Sequence[Backend],
    hints: Mapping[str, str],
    rejected: Mapping[tuple[Node, str], str],
) -> dict[Node, Choice]:
    """`rejected` has the reasons of backends that accepted a node and then could not compile it."""
    choices: dict[Node, Choice] = {}
    homeless: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Read):  # It computes nothing: the runtime only looks at a tensor.
            continue
        keys = [origin.name for origin in node.origins] + [origin.op for origin in node.origins]
        hint = next((key for key in keys if key in hints), None)
        hinted = None if hint is None else hints[hint]
        refusals: list[str] = []
        for backend in sorted(backends, key=lambda backend: backend.name != hinted):
            with wrap_errors(f"asking backend {backend.name!r} about {node.name!r}"):
                reason = rejected.get((node, backend.name)) or backend._unsupported_reason(node)
            if reason is None:
                choices[node] = Choice(backend, tuple(refusals), hint if backend.name == hinted else None)
                break
            refusals.append(f"{backend.name}: {reason}")
        else:
            op = node.origins[0].op if node.origins else node.op.name
            homeless[op, "; ".join(refusals)].append(node.name)
    if homeless:
        raise _fits_nowhere(homeless, backends)
    return choices


def partition(nodes: Sequence[Node], choices: Mapping[Node, Choice]) -> list[list[Node]]:
    """Stay with one backend while it has a node whose inputs are ready. No order so made has a cycle."""
    position = {node: index for index, node in enumerate(nodes)}
    followers: dict[Node, list[Node]] = defaultdict(list)
    unmet = dict.fromkeys(nodes, 0)
    ready: dict[str, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for value in node.inputs:
            if value.producer is not None and value.producer in position:
                followers[value.producer].append(node)
                unmet[node] += 1
        if not unmet[node]:
            ready[choices[node].backend.name].append(index)
    groups: list[list[Node]] = []
    while queue := min(filter(None, ready.values()), key=lambda queue: queue[0], default=None):
        groups.append([])
        while queue:
            node = nodes[heapq.heappop(queue)]
            groups[-1].append(node)
            for follower in followers[node]:
                unmet[follower] -= 1
                if not unmet[follower]:
                    heapq.heappush(ready[choices[follower].backend.name], position[follower])
    return groups


def summarize(choices: Mapping[Node, Choice]) -> tuple[Placement, ...]:
    """An entry for each of the model's nodes that left work to do; the part refused most speaks for it."""
    entries: dict[str, Placement] = {}
    for node, choice in sorted(choices.items(), key=lambda item: len(item[1].refusals)):
        for name, op in node.origins:
            entries[name] = Placement(name, op, choice.backend.name, choice.reason)
    return tuple(entries.values())


def _fits_nowhere(
    homeless: Mapping[tuple[str, str], list[str]], backends: Sequence[Backend]
) -> UnsupportedError:
    lines = [
        f"  {op} {', '.join(map(repr, dict.fromkeys(names)))} ({reasons})"
        for (op, reasons), names in homeless.items()
    ]
    listed = [backend.name for backend in backends]
    advice = [] if "reference" in listed else [f"Allow a fallback with backends={[*listed, 'reference']}."]
    return UnsupportedError("\n".join([f"no backend in {listed} can run these nodes:", *lines, *advice]))
