"""Join compiled partitions into stages, with a memory for each tensor and the moves between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.edges import Edge, route
from nnjit.compiler.graph import Array, Guard, Node, Value
from nnjit.compiler.partition import tensor_name
from nnjit.compiler.program import Program
from nnjit.plan.backend import Backend
from nnjit.plan.memory import HOST, Memory
from nnjit.plan.plan import Call, Check, Move, Stage, Tensor


@dataclass(frozen=True, eq=False)
class Part:
    """A compiled partition."""

    backend: Backend
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    program: Program


class Assembler:
    """Takes the stages in order. `lasting` has the memory of each input and of all that outlives a stage."""

    def __init__(
        self, inputs: Sequence[Value], lasting: Mapping[Value, str], memories: Mapping[str, Memory]
    ) -> None:
        self.tensors: list[Tensor] = []
        self.constants: dict[int, Array] = {}
        self.edges: list[Edge] = []
        self._lasting, self._memories = lasting, memories
        self._known = {(value, lasting[value]): self._add(value, lasting[value]) for value in inputs}

    def index(self, value: Value, memory: str = HOST) -> int:
        """The tensor of a lasting value, or of a constant in `memory`."""
        if not value.is_constant:
            return self._known[value, self._lasting[value]]
        if (value, memory) not in self._known:
            index = self._known[value, memory] = self._add(value, memory)
            self.constants[index] = np.asarray(value.array, order="C")
        return self._known[value, memory]

    def stage(self, parts: Sequence[Part], check: Node | None, guards: Sequence[Guard]) -> Stage:
        readers: dict[Value, list[Part]] = defaultdict(list)
        operands: dict[tuple[Value, Part], int] = {}
        for part in parts:
            for value in part.inputs:
                if value.is_constant:
                    operands[value, part] = self.index(value, part.backend.memories[0].name)
                else:
                    readers[value].append(part)
        lasting: list[int] = []

        def spread(value: Value, producer: Part | None) -> tuple[int, list[Move]]:
            """The tensor in which `value` starts, and the moves that take it to all who need it."""
            kept_in = self._lasting.get(value)
            homes = producer.backend.memories if producer else [self._memories[self._lasting[value]]]
            home, links = route(homes, [part.backend.memories for part in readers[value]], kept_in)
            first = self._add(value, home) if producer else self.index(value)
            places: dict[tuple[str, str | None], int] = {(home, None): first}

            def place(memory: str, mechanism: str | None) -> int:
                if (memory, mechanism) not in places:
                    places[memory, mechanism] = self._add(value, memory)
                return places[memory, mechanism]

            for part, link in zip(readers[value], links, strict=True):
                operands[value, part] = place(link.target, link.mechanism)
                if value.producer:
                    consumer = next(node.name for node in value.uses if node in members[part])
                    self.edges.append(Edge(tensor_name(value), consumer, home, link.target, link.strategy))
            if producer and kept_in:
                self._known[value, kept_in] = place(kept_in, None)
                lasting.append(self.index(value))
            return first, [Move(first, index, how) for (_, how), index in places.items() if index != first]

        members = {part: set(part.nodes) for part in parts}
        produced = {value for part in parts for value in part.outputs}
        tasks: list[Call | Move] = []
        for value in [value for value in readers if value not in produced]:
            tasks += spread(value, None)[1]
        for part in parts:
            results = [spread(value, part) for value in part.outputs]
            inputs = tuple(operands[value, part] for value in part.inputs)
            tasks.append(Call(part.backend.name, part.program, inputs, tuple(first for first, _ in results)))
            tasks += [move for _, moves in results for move in moves]
        return Stage(tuple(tasks), tuple(lasting), self._check(check, guards) if check else None)

    def _check(self, node: Node, guards: Sequence[Guard]) -> Check:
        outputs = tuple(self._add(value, HOST) for value in node.outputs)
        self._known.update(zip([(value, HOST) for value in node.outputs], outputs, strict=True))
        inputs = tuple(map(self.index, node.inputs))
        return Check(node.op, inputs, outputs, node.learns, node.origins, tuple(guards))

    def _add(self, value: Value, memory: str) -> int:
        self.tensors.append(Tensor(tensor_name(value), value.type, memory))
        return len(self.tensors) - 1
