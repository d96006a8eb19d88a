"""Lowers a graph across backends: each partition in turn, with the moves and the waits between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnjit import progress
from nnjit.compiler import overlap, placement
from nnjit.compiler.backends import Compiler
from nnjit.compiler.edges import Link, route
from nnjit.compiler.graph import Graph, Node, Value
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.partition import Partition, tensor_name
from nnjit.compiler.placement import Choice
from nnjit.compiler.program import Background, Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.errors import wrap_errors
from nnjit.runtime.backends import Targets
from nnjit.runtime.memory import HOST, Memory
from nnjit.types import Strategy


class Planner(Lowering):
    """It is itself the lowering for control flow whose bodies span backends, on dense views of the host's."""

    def __init__(self, program: Program, targets: Targets, choices: Mapping[Node, Choice]) -> None:
        super().__init__(program, "", HOST)
        self.targets, self.choices = targets, choices
        self.edges: list[tuple[str, str, str, str, Strategy]] = []
        """Each tensor that leaves a partition, a reader, the two memories, and how it gets across."""
        self.transfers: dict[View, tuple[Strategy, str]] = {}
        """How each given view is read or filled, unless that is direct."""

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        self.program.copy(sources[0], target, self.origins)

    def emit_node(self, node: Node, graph: Graph) -> None:
        raise AssertionError(f"{node.op.name} has no backend")

    def view(self, value: Value) -> View:
        return self._views.get(value) or self.program.constant(value.array, is_dense=True)

    def with_dense_rows(self, view: View) -> View:
        return view

    def lower_graph(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        _GraphPlanner(self, graph, inputs, outputs, overlaps=False).lower()

    def lower_model(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        """As `lower_graph`, which serves bodies. Only in the main graph do backends overlap."""
        _GraphPlanner(self, graph, inputs, outputs, overlaps=self.targets.overlaps).lower()

    def lower_control(self, nodes: Sequence[Node], graph: Graph, known: Mapping[Value, View]) -> None:
        self._views.update(known)
        for node in nodes:
            self.origins = node.origins
            self.lower_node(node, graph)

    def move(self, value: Value, source: View, target: View, mechanism: str | None = None) -> None:
        """Copy between views in any memories, or make `target` an import of `source`."""
        origin, destination = map(_memory_of, (source, target))
        origins = value.producer.origins if value.producer else ()
        if origin == destination == HOST and not mechanism:
            self.program.copy(source, target, origins)
            return
        name = tensor_name(value)
        ends = {"source": self.program.operand(source), "target": self.program.operand(target, HOST, origins)}
        action = {"kind": "move", "tensor": name, "mechanism": mechanism, **ends}
        label = "" if mechanism else f"{name}: {origin} to {destination}"
        self.program.add(Step(None, label=label, traffic=2 * value.type.nbytes, action=action))


class _Part:
    """A partition, with the values that cross its boundary."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], compiler: Compiler | None, host: Memory) -> None:
        self.nodes, self.compiler, members = nodes, compiler, set(nodes)
        self.memories = compiler.memories if compiler else [host]
        takes_constants = compiler is not None and not compiler.generates_code
        self.readers: dict[Value, Node] = {}
        """Each input, and the first node that reads it."""
        for node in nodes:
            for value in node.inputs:
                if takes_constants if value.is_constant else value.producer not in members:
                    self.readers.setdefault(value, node)
        written = (value for node in nodes for value in node.outputs)
        self.outputs = [v for v in written if graph.is_output(v) or not members.issuperset(v.uses)]
        self.joined_by: int | None = None
        """If it runs in the background, the number of the first part that waits for it."""


class _GraphPlanner:
    """Lowers one graph: the model's, or a body."""

    def __init__(
        self,
        planner: Planner,
        graph: Graph,
        inputs: Sequence[View],
        outputs: Sequence[View],
        *,
        overlaps: bool,
    ) -> None:
        self.planner, self.program, self.graph = planner, planner.program, graph
        self.memories, self.outputs = planner.targets.memories, outputs
        groups = placement.partition(graph.nodes, planner.choices)
        if isolated := planner.targets.isolated:
            groups = placement.isolate(groups, planner.choices, isolated)
        groups = overlap.expose(groups, planner.choices) if overlaps else groups
        self.parts = [_Part(graph, x, planner.choices[x[0]].compiler, self.memories[HOST]) for x in groups]
        for index, end in overlap.joins(groups, planner.choices).items() if overlaps else ():
            part = self.parts[index]
            assert part.compiler
            part.joined_by = end
            self.program.add_lane(part.compiler.name, part.memories[0].name)
        self.running: dict[int, list[Background]] = defaultdict(list)
        """By the part that waits for them."""
        self.readers: dict[Value, list[_Part]] = defaultdict(list)
        for part in self.parts:
            for value in part.readers:
                self.readers[value].append(part)
        self.wanted = dict(reversed(list(zip(graph.outputs, outputs, strict=True))))
        """The first view in which each output must end up."""
        self.homes = dict(zip(graph.inputs, inputs, strict=True))
        self.links: dict[tuple[Value, _Part], Link] = {}
        self.copies: dict[tuple[Value, str], View] = {}
        for value, view in self.homes.items():
            self._route(value, [self.memories[_memory_of(view)]])

    def lower(self) -> None:
        for index, part in enumerate(self.parts):
            self._join(index)
            inputs = [self._operand(value, part) for value in part.readers]
            outputs = [self._home(value, part) for value in part.outputs]
            if part.compiler:
                self._compile(part, part.compiler, inputs, outputs)
            else:
                self.planner.lower_control(
                    part.nodes, self.graph, dict(zip(part.readers, inputs, strict=True))
                )
                outputs = [self.planner.view(value) for value in part.outputs]
            self.homes.update(zip(part.outputs, outputs, strict=True))
        self._join(len(self.parts))
        for value, view in zip(self.graph.outputs, self.outputs, strict=True):
            self._deliver(value, view)

    def _compile(
        self, part: _Part, compiler: Compiler, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        program, targets, shared = self.program, self.planner.targets, [*inputs, *outputs]
        partition = Partition(part.nodes, [*part.readers], part.outputs, targets)
        progress.report(f"compiling {len(part.nodes)} nodes for {compiler.name}")
        with wrap_errors(
            f"compiling {part.nodes[0].name!r} and its neighbours for backend {compiler.name!r}"
        ):
            if part.joined_by is None or any(self._is_in_host_arena(view.storage) for view in shared):
                compiler.lower(program, partition, inputs, outputs)
                return
            before = program.step_count
            with program.in_lane(compiler.name, shared):
                compiler.lower(program, partition, inputs, outputs)
        if program.step_count > before and isinstance(last := program.instructions[-1], Step) and last.action:
            self.running[part.joined_by].append(Background(program.step_count - 1, shared))

    def _join(self, index: int) -> None:
        for background in self.running.pop(index, ()):
            self.program.join(background)

    def _is_in_host_arena(self, storage: Storage) -> bool:
        root = (storage.imported_from or storage).root
        return root.space == "temporary" and root.memory == HOST and not self.program.is_late(root)

    def _temporary(self, value: Value, memory: str, writer: _Part | None = None) -> View:
        """Return a new place for a value.

        What a background partition uses of the host's memory has a buffer of its own. The arena can move
        meanwhile, and OpenCL may write back all of a buffer that a kernel has used.
        """
        users = [*self.readers[value], *filter(None, [writer])]
        is_apart = memory == HOST and any(part.joined_by is not None for part in users)
        return View.dense(Storage("temporary", value.type.nbytes, memory=memory, grows=is_apart), value.type)

    def _route(self, value: Value, homes: Sequence[Memory]) -> str:
        kept_in = _memory_of(self.wanted[value]) if value in self.wanted else None
        readers = self.readers[value]
        home, links = route(homes, [part.memories for part in readers], kept_in)
        for part, link in zip(readers, links, strict=True):
            self.links[value, part] = link
            if value.producer:
                self.planner.edges.append(
                    (tensor_name(value), part.readers[value].name, home, link.target, link.strategy)
                )
        return home

    def _home(self, value: Value, part: _Part) -> View:
        memory, wanted = self._route(value, part.memories), self.wanted.get(value)
        return wanted if wanted and _memory_of(wanted) == memory else self._temporary(value, memory, part)

    def _operand(self, value: Value, part: _Part) -> View:
        if value.is_constant:
            key = value, part.memories[0].name
            return self.copies.get(key) or self.copies.setdefault(
                key, self.program.constant(value.array, is_dense=True)
            )
        home, link = self.homes[value], self.links[value, part]
        if link.strategy == "direct":
            return home
        if not value.producer and self.planner.transfers.get(home, ("",))[0] != "copy":
            is_host = link.target == HOST
            reason = "the host reads it" if is_host else f"a backend uses it in memory {link.target!r}"
            self.planner.transfers[home] = link.strategy, "" if link.mechanism else reason
        if link.mechanism:
            storage = Storage("import", value.type.nbytes, memory=link.target, imported_from=home.storage)
            self.planner.move(value, home, imported := View.dense(storage, value.type), link.mechanism)
            return imported
        if (value, link.target) not in self.copies:
            wanted = self.wanted.get(value)
            is_wanted = wanted and _memory_of(wanted) == link.target and self.program.knows(wanted)
            copy = self.copies[value, link.target] = (
                wanted if wanted and is_wanted else self._temporary(value, link.target)
            )
            self.planner.move(value, home, copy)
        return self.copies[value, link.target]

    def _deliver(self, value: Value, view: View) -> None:
        home = self.program.constant(value.array, is_dense=True) if value.is_constant else self.homes[value]
        if home != view:
            moved = f"a backend uses it in memory {_memory_of(home)!r}"
            is_moved = value.producer and _memory_of(home) != _memory_of(view)
            self.planner.transfers[view] = "copy", moved if is_moved else COPIED
        source = self.copies.get((value, _memory_of(view))) or home
        if source != view and 0 not in view.shape:
            self.planner.move(value, replace(source, shape=view.shape), view)


COPIED = "it is also an input, a constant, another output or a data-dependent result"


def _memory_of(view: View) -> str:
    return view.storage.root.memory or HOST
