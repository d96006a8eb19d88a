"""Finds the placements that measured times say are quickest, with the copies between memories counted."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnjit.compiler import placement
from nnjit.compiler.backends import Compiler, compiler_for
from nnjit.compiler.edges import route
from nnjit.compiler.graph import Graph, Node, Value, dims
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.placement import Choice
from nnjit.runtime.backends import Targets
from nnjit.runtime.memory import HOST
from nnjit.runtime.trials import CopyTime, Proposals, StepTime, duration_text

_HANDOVER_NS = 20_000
"""About what it takes to stop a run and start another backend's partition."""
_FUSED_SHARE = 0.1
"""Element-wise work in another node's step reads and writes no memory of its own."""
_BEAM = 16


class _Option(NamedTuple):
    """One way to run a node. Control flow around several backends has no `compiler`."""

    hint: str
    compiler: Compiler | None
    ns: float


def propose(
    graph: Graph, targets: Targets, steps: Mapping[str, Sequence[StepTime]], copies: Mapping[str, CopyTime]
) -> Proposals:
    """Return the promising plans, given the `steps` of a run with each backend asked first."""
    nodes, compilers = graph.nodes, [*map(compiler_for, targets.backends)]
    works = {node: placement.work_of(node) + 1 for node in nodes}
    choices = {
        first: placement.place(graph, sorted(compilers, key=lambda x: x.name != first), targets.hints)
        for first in steps
    }
    times = {first: _node_times(works, own) for first, own in steps.items()}
    options = {node: _options(node, choices, times) for node in nodes}
    tried = [[_name(own[node].compiler) or first for node in nodes] for first, own in choices.items()]
    plans = []
    for overlaps in (False, True) if targets.overlaps else (False,):
        plan = _Search(graph, targets, copies, overlaps=overlaps).cheapest(options)
        if (backends := [_name(plan[node].compiler) or plan[node].hint for node in nodes]) not in tried:
            tried.append(backends)
            # The nodes that a model's node has become share its hint, and the largest decides.
            free = [x for x in sorted(nodes, key=works.__getitem__) if not _is_hinted(x, choices)]
            plans.append({node.name: plan[node].hint for node in free if node.origins})
    return Proposals(plans, _reasons(works, choices, times))


def _node_times(works: Mapping[Node, int], steps: Sequence[StepTime]) -> dict[Node, float]:
    """Share each step's time among the nodes behind it, in proportion to their work."""
    shares = {node: work * (_FUSED_SHARE if isinstance(node.op, Map) else 1) for node, work in works.items()}
    named: dict[str, list[Node]] = defaultdict(list)
    for node in works:
        named[node.name].append(node)
    times = dict.fromkeys(works, 0.0)
    for names, ns in steps:
        nodes = [node for name in set(names) for node in named[name]]
        total = sum(shares[node] for node in nodes)
        for node in nodes:
            times[node] += ns * shares[node] / total
    return times


def _options(
    node: Node, choices: Mapping[str, Mapping[Node, Choice]], times: Mapping[str, Mapping[Node, float]]
) -> list[_Option]:
    """A backend that refuses the node offers nothing, unless no other run has timed where the node went."""
    found = {first: own[node].compiler for first, own in choices.items()}
    return [
        _Option(first, compiler, times[first][node])
        for first, compiler in found.items()
        if _name(compiler) == first or _name(found.get(_name(compiler))) != _name(compiler) or not compiler
    ]


def _reasons(
    works: Mapping[Node, int],
    choices: Mapping[str, Mapping[Node, Choice]],
    times: Mapping[str, Mapping[Node, float]],
) -> dict[str, str]:
    """Return each backend's time for each of the model's nodes, or its refusal."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for first, own in times.items():
        for node, ns in own.items():
            totals[first][node.name] += round(ns)

    def verdict(node: Node, first: str) -> str:
        choice = choices[first][node]
        if not choice.compiler or choice.compiler.name == first:
            return f"{first} {duration_text(totals[first][node.name])}"
        return next((text for text in choice.refusals if text.startswith(f"{first}: ")), "")

    reasons, merged = dict[str, str](), dict[str, str]()
    for node in sorted(works, key=works.__getitem__):
        hints = [own[node].reason for own in choices.values() if own[node].hint][:1]
        reasons[node.name] = "; ".join(filter(None, [*hints, *(verdict(node, first) for first in choices)]))
        merged |= {origin.name: f"timed with {node.name!r}" for origin in node.origins[1:]}
    return merged | reasons


def _is_hinted(node: Node, choices: Mapping[str, Mapping[Node, Choice]]) -> bool:
    found = (own[node] for own in choices.values())
    return any(choice.hint or (choice.inner and choice.inner[1].hint) for choice in found)


def _name(compiler: Compiler | None) -> str:
    return compiler.name if compiler else ""


class _Held(NamedTuple):
    """A value that later nodes read."""

    compilers: tuple[Compiler | None, ...]
    """Its producer's, and then those that it has been brought to. `None` is the host."""
    ready: float


class _Plan(NamedTuple):
    """The options chosen for the first nodes, as a linked list, with the state in which they leave a run."""

    clocks: Mapping[str, float]
    """When each thread of control is free again."""
    held: Mapping[Value, _Held]
    last: _Option | None = None
    before: _Plan | None = None

    @property
    def cost(self) -> tuple[float, float]:
        return max(self.clocks.values()), sum(self.clocks.values())


class _Search:
    """A beam search over the nodes in running order.

    It keeps the quickest plan for each way in which the live values can be spread over the backends. So a
    copy that pays only many nodes later is found, which choosing each node's earliest finish would miss.
    """

    def __init__(
        self, graph: Graph, targets: Targets, copies: Mapping[str, CopyTime], *, overlaps: bool
    ) -> None:
        self._graph, self._host, self._copies, self._overlaps = (
            graph,
            targets.memories[HOST],
            copies,
            overlaps,
        )
        self._crossings: dict[tuple[Compiler | None, Compiler | None], list[CopyTime]] = {}

    def cheapest(self, options: Mapping[Node, Sequence[_Option]]) -> dict[Node, _Option]:
        last_reader = {value: node for node in options for value in node.inputs}
        plans = [_Plan({"": 0.0}, {})]
        for node, own in options.items():
            best: dict[object, _Plan] = {}
            for plan in (self._extended(x, node, option, last_reader) for x in plans for option in own):
                key = tuple(held.compilers for held in plan.held.values())
                best[key] = min(best.get(key, plan), plan, key=lambda plan: plan.cost)
            plans = sorted(best.values(), key=lambda plan: plan.cost)[:_BEAM]
        chosen, plan = {}, plans[0]
        for node in reversed([*options]):
            assert plan.last and plan.before
            chosen[node], plan = plan.last, plan.before
        return chosen

    def _extended(self, plan: _Plan, node: Node, option: _Option, last_reader: Mapping[Value, Node]) -> _Plan:
        compiler, held = option.compiler, dict(plan.held)
        thread = compiler.name if compiler and compiler.can_overlap and self._overlaps else ""
        now = plan.clocks.get(thread, 0.0)
        for value in dict.fromkeys(x for x in node.inputs if not x.is_constant):
            compilers, ready = held.pop(value, _Held((None,), 0.0))
            now = max(now, ready)
            if compiler not in compilers:
                now, compilers = now + self._crossing(value, compilers[0], compiler), (*compilers, compiler)
            if last_reader[value] is not node:
                held[value] = _Held(compilers, ready)
        now += option.ns
        for value in node.outputs:
            if value in last_reader:
                held[value] = _Held((compiler,), now)
            if self._graph.is_output(value):
                now += self._crossing(value, compiler, None)
        return _Plan({**plan.clocks, thread: now}, held, option, plan._replace(clocks={}, held={}))

    def _crossing(self, value: Value, source: Compiler | None, target: Compiler | None) -> float:
        """Return the time that it takes to bring a value from one backend to another."""
        if (source, target) not in self._crossings:
            homes, usable = (x.memories if x else [self._host] for x in (source, target))
            home, (link,) = route(homes, [usable])
            ends = [name for name in (home, link.target) if name != HOST and link.strategy == "copy"]
            is_free = all(x is None or x.name == "cpu" for x in (source, target))
            handover = [] if is_free else [CopyTime(_HANDOVER_NS, 0)]
            self._crossings[source, target] = [*handover, *(self._copies[name] for name in ends)]
        nbytes = dims.example(value.type.nbytes)
        return sum(latency + per_byte * nbytes for latency, per_byte in self._crossings[source, target])
