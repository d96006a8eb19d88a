"""Gives each node to a backend, and groups the nodes into partitions that run one after another."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnjit.compiler.backends import Compiler, compiler_for
from nnjit.compiler.graph import Graph, Node, Read, dims
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.custom import NativeCall
from nnjit.compiler.ops.matmuls import Attention, GatherMatMul, MatMul
from nnjit.compiler.ops.probe import Probe
from nnjit.compiler.ops.windows import Conv
from nnjit.errors import UnsupportedError, wrap_errors
from nnjit.runtime.backends import NativeBackend, ReferenceBackend
from nnjit.types import IN_FLOAT32

_PRODUCTS_PER_ELEMENT = 16
"""A matmul does about this many in the time that it takes to read or write an element."""


class Choice(NamedTuple):
    """Where a node runs. Control flow around several backends has no `compiler`: the planner lowers it."""

    compiler: Compiler | None
    refusals: tuple[str, ...] = ()
    hint: str | None = None
    """The key of the hint that decided."""
    inner: tuple[str, Choice] | None = None
    """For control flow, the name and choice of the node in its bodies that was refused most, or hinted."""

    @property
    def reason(self) -> str:
        return f"hint for {self.hint!r}" if self.hint is not None else "; ".join(self.refusals)


def place(graph: Graph, compilers: Sequence[Compiler], hints: Mapping[str, str]) -> dict[Node, Choice]:
    """Return the choice for each node, those in the bodies of branches and loops too."""
    choices: dict[Node, Choice] = {}
    homeless: dict[tuple[str, str], list[str]] = defaultdict(list)
    by_name = {compiler.name: compiler for compiler in compilers}
    cpu = by_name.get("cpu")

    def choose(node: Node) -> Choice:
        if isinstance(node.op, Read):
            return Choice(cpu)
        if isinstance(node.op, Probe):
            return Choice(by_name.setdefault("reference", compiler_for(ReferenceBackend())))
        if isinstance(node.op, NativeCall):
            library = node.op.library
            return Choice(by_name.setdefault(library.name, compiler_for(NativeBackend(library))))
        if node.op.bodies:
            inside: dict[Node, Choice] = {}
            for body in node.op.bodies:
                with body.entered():
                    inside |= {inner: visit(inner) for inner in body.nodes}
            used = {choice.compiler for choice in inside.values()}
            only = None if len(used) > 1 else next(iter(used), cpu)
            is_whole = only and only.generates_code and not only.unsupported_reason(node)
            return Choice(only if is_whole else None, inner=_most_refused(inside))
        hint = next((key for key in _hint_keys(node) if hints.get(key, IN_FLOAT32) != IN_FLOAT32), None)
        hinted = None if hint is None else hints[hint]
        refusals: list[str] = []
        for compiler in sorted(compilers, key=lambda compiler: compiler.name != hinted):
            with wrap_errors(f"asking backend {compiler.name!r} about {node.name!r}"):
                reason = compiler.unsupported_reason(node)
            if reason is None:
                return Choice(compiler, tuple(refusals), hint if compiler.name == hinted else None)
            refusals.append(f"{compiler.name}: {reason}")
        homeless[node.origins[0].op if node.origins else node.op.name, "; ".join(refusals)].append(node.name)
        return Choice(None)

    def visit(node: Node) -> Choice:
        choices[node] = choose(node)
        return choices[node]

    for node in graph.nodes:
        visit(node)
    if homeless:
        raise _fits_nowhere(homeless, [compiler.name for compiler in compilers])
    return choices


def is_in_float32(node: Node, hints: Mapping[str, str]) -> bool:
    """Return whether a hint exempts the node from the precision."""
    return any(hints.get(key) == IN_FLOAT32 for key in _hint_keys(node))


def _hint_keys(node: Node) -> list[str]:
    """Return what a hint may call a node. Names come before operators."""
    return [origin.name for origin in node.origins] + [origin.op for origin in node.origins]


def partition(nodes: Sequence[Node], choices: Mapping[Node, Choice]) -> list[list[Node]]:
    """Return groups of one backend's nodes, in running order. No node passes one that learns sizes."""
    spans: list[list[Node]] = [[]]
    for node in nodes:
        spans += [[node], []] if node.learns else []
        spans[-1] += [] if node.learns else [node]
    groups: list[list[Node]] = []
    for group in (group for span in spans for group in _runs(span, choices)):
        if groups and choices[groups[-1][0]].compiler is choices[group[0]].compiler:
            groups[-1] += group
        else:
            groups.append(group)
    return groups


def isolate(groups: Sequence[list[Node]], choices: Mapping[Node, Choice], backend: str) -> list[list[Node]]:
    """Return the groups, with each node of that backend in one of its own."""
    result: list[list[Node]] = []
    for group in groups:
        compiler = choices[group[0]].compiler
        result += [[node] for node in group] if compiler and compiler.name == backend else [group]
    return result


def summarize(choices: Mapping[Node, Choice]) -> list[tuple[str, str, str]]:
    """Return the name, backend and reason of each of the model's nodes.

    The part refused most speaks for it. The parts of a branch or a loop are the nodes in its bodies.
    """
    entries: dict[str, tuple[str, str, str]] = {}
    for node, choice in sorted(choices.items(), key=lambda item: len(item[1].refusals)):
        if choice.compiler and not isinstance(node.op, Read) and not node.op.bodies:
            entries |= {name: (name, choice.compiler.name, choice.reason) for name, _ in node.origins}
    for node, choice in choices.items():
        if choice.inner and (inner := choice.inner[1]).compiler:
            reason = f"for {choice.inner[0]!r} in its body: {inner.reason}"
            entries |= {name: (name, inner.compiler.name, reason) for name, _ in node.origins}
    return list(entries.values())


def work_of(node: Node) -> int:
    """Return a rough measure of a node's time at the example sizes, in elements read or written."""
    if node.op.bodies:
        return sum(work_of(inner) for body in node.op.bodies for inner in body.nodes)
    written = sum(dims.example(value.size) for value in node.outputs)
    if node.op.moves_data:
        return written
    if isinstance(node.op, Conv):
        depth = dims.product(node.inputs[1].shape[:-1])
    elif isinstance(node.op, Attention):
        depth = 2 * node.inputs[1].shape[-2]
    else:
        depth = node.inputs[0].shape[-1] if isinstance(node.op, MatMul | GatherMatMul | BlockMatMul) else 0
    read = sum(dims.example(value.size) for value in node.inputs if depth != 0 or not value.is_constant)
    return written + read + written * dims.example(depth) // _PRODUCTS_PER_ELEMENT


def _most_refused(choices: Mapping[Node, Choice]) -> tuple[str, Choice] | None:
    """Return the name and the choice of the node that was refused most, of those that have a reason."""
    found = (choice.inner or (node.name, choice) for node, choice in choices.items())
    return max((x for x in found if x[1].reason), key=lambda x: len(x[1].refusals), default=None)


def _runs(nodes: Sequence[Node], choices: Mapping[Node, Choice]) -> list[list[Node]]:
    """Stay with one backend while it has a node whose inputs are ready. No order so made has a cycle."""
    position = {node: index for index, node in enumerate(nodes)}
    followers: dict[Node, list[Node]] = defaultdict(list)
    unmet = dict.fromkeys(nodes, 0)
    ready: dict[Compiler | None, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for value in node.inputs:
            if value.producer is not None and value.producer in position:
                followers[value.producer].append(node)
                unmet[node] += 1
        if not unmet[node]:
            ready[choices[node].compiler].append(index)

    groups: list[list[Node]] = []
    while queue := min(filter(None, ready.values()), key=lambda queue: queue[0], default=None):
        groups.append([])
        while queue:
            node = nodes[heapq.heappop(queue)]
            groups[-1].append(node)
            for follower in followers[node]:
                unmet[follower] -= 1
                if not unmet[follower]:
                    heapq.heappush(ready[choices[follower].compiler], position[follower])
    return groups


def _fits_nowhere(homeless: Mapping[tuple[str, str], list[str]], listed: Sequence[str]) -> UnsupportedError:
    lines = [
        f"  {op} {', '.join(map(repr, dict.fromkeys(names)))} ({reasons})"
        for (op, reasons), names in homeless.items()
    ]
    advice = [] if "reference" in listed else [f"Allow a fallback with backends={[*listed, 'reference']}."]
    return UnsupportedError("\n".join([f"no backend in {listed} can run these nodes:", *lines, *advice]))
