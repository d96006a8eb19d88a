"""From a graph to a plan: place, partition, compile, then assemble."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nnjit.compiler import placement
from nnjit.compiler.graph import Assumptions, Graph, Guard, Node, Value, dims
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.partition import Partition
from nnjit.compiler.placement import Choice
from nnjit.plan import progress
from nnjit.plan.assembly import Assembler, Part
from nnjit.plan.backend import Backend, Targets, wrap_errors
from nnjit.plan.memory import HOST
from nnjit.plan.plan import Plan

_HEAVY = 250_000
"""A node that reads and writes this many elements takes about a millisecond in NumPy."""


def make_plan(graph: Graph, targets: Targets, residents: Mapping[Value, str]) -> Plan:
    """Call under the graph's `Assumptions`. `residents` are inputs and outputs that lie in device memory."""
    assumptions = Assumptions.current()
    nodes = graph.nodes
    spans = _split_at_checks(nodes)
    choices, parts = _compile(graph, nodes, spans, targets)
    pinned = {int(name): content for name, content in assumptions.pinned.items()}
    lasting = _lasting_values(graph, spans, {graph.inputs[index] for index in pinned}, residents)
    assembler = Assembler(graph.inputs, lasting, targets.memories)
    first_guards, *later_guards = _guards_by_stage(assumptions.guards, graph.checks)
    stages = tuple(map(assembler.stage, parts, [*graph.checks, None], [*later_guards, []]))
    outputs = tuple(map(assembler.index, graph.outputs))
    return Plan(
        tuple(assembler.tensors),
        assembler.constants,
        stages,
        outputs,
        tuple(first_guards),
        pinned,
        tuple(assembler.edges),
        placement.summarize(choices),
        _slow_fallbacks(choices),
    )


def _split_at_checks(nodes: Sequence[Node]) -> list[list[Node]]:
    spans: list[list[Node]] = [[]]
    for node in nodes:
        if node.learns:
            spans.append([])
        else:
            spans[-1].append(node)
    return spans


def _compile(
    graph: Graph, nodes: Sequence[Node], spans: Sequence[Sequence[Node]], targets: Targets
) -> tuple[dict[Node, Choice], list[list[Part]]]:
    """Place the nodes again for as long as a backend rejects some while it compiles."""
    rejected: dict[tuple[Node, str], str] = {}
    compiled: dict[tuple[Backend, tuple[Node, ...]], Part] = {}

    def compile_part(backend: Backend, group: Sequence[Node]) -> Part:
        if (backend, tuple(group)) in compiled:
            return compiled[backend, tuple(group)]
        inputs, outputs = _boundary(graph, group, with_constants=not backend._is_native)
        partition = Partition(group, inputs, outputs, targets.options)
        progress.report(f"compiling {len(group)} nodes for {backend.name}")
        with wrap_errors(f"compiling {group[0].name!r} and its neighbours for backend {backend.name!r}"):
            part = Part(backend, group, inputs, outputs, backend._lower(partition))
        rejected.update(
            {(node, backend.name): why or "rejected" for node, why in partition._rejected.items()}
        )
        compiled[backend, tuple(group)] = part
        return part

    while True:
        known_rejections = len(rejected)
        choices = placement.place(nodes, targets.backends, targets.hints, rejected)
        parts = [
            [compile_part(choices[group[0]].backend, group) for group in placement.partition(span, choices)]
            for span in spans
        ]
        if len(rejected) == known_rejections:
            return choices, parts


def _boundary(
    graph: Graph, nodes: Sequence[Node], *, with_constants: bool
) -> tuple[list[Value], list[Value]]:
    members = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    inputs = [v for v in read if (with_constants if v.is_constant else v.producer not in members)]
    written = [value for node in nodes for value in node.outputs]
    return inputs, [v for v in written if graph.is_output(v) or not members.issuperset(v.uses)]


def _lasting_values(
    graph: Graph, spans: Sequence[Sequence[Node]], pinned: set[Value], residents: Mapping[Value, str]
) -> dict[Value, str]:
    """The values that lie outside the arenas, with their memories."""
    stage_of = {node: index for index, span in enumerate(spans) for node in span}
    on_host = pinned | {value for check in graph.checks for value in (*check.inputs, *check.outputs)}
    on_host |= {value for value, count in Counter([*graph.inputs, *graph.outputs]).items() if count > 1}
    crossing = [
        value
        for node, stage in stage_of.items()
        for value in node.outputs
        if value.dtype.hasobject or any(stage_of.get(user) != stage for user in value.uses)
    ]
    return {
        value: HOST if value in on_host else residents.get(value, HOST)
        for value in (*graph.inputs, *graph.outputs, *on_host, *crossing)
    }


def _guards_by_stage(guards: Iterable[Guard], checks: Sequence[Node]) -> list[list[Guard]]:
    """Each guard at the first point where its symbols are known: at the start, or after a check."""
    learnt_by = {name: i for i, node in enumerate(checks, 1) for names in node.learns for name in names}
    groups: list[list[Guard]] = [[] for _ in range(len(checks) + 1)]
    for guard in guards:
        groups[max(learnt_by.get(name, 0) for name in guard.difference.symbols)].append(guard)
    return groups


def _slow_fallbacks(choices: Mapping[Node, Choice]) -> tuple[str, ...]:
    slow = {
        node.name: reason
        for node, choice in choices.items()
        if choice.backend.name == "reference" and choice.refusals and (reason := _why_slow(node, choice))
    }
    if not slow:
        return ()
    others = f" and {len(slow) - 1} more" if len(slow) > 1 else ""
    return (f"the slow 'reference' backend runs {next(iter(slow.values()))}{others}",)


def _why_slow(node: Node, choice: Choice) -> str | None:
    if isinstance(node.op, Custom) and node.op.is_loop:
        return f"the loop {node.name!r} (its length or its shapes depend on data)"
    if not node.learns and sum(dims.example(v.size) for v in (*node.inputs, *node.outputs)) >= _HEAVY:
        return f"the large node {node.name!r} ({choice.reason})"
    return None
