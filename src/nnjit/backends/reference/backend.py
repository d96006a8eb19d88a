"""An interpreter of partitions. Its program is the partition's graph."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, DType, Graph, Node, Op, Origin, Value
from nnjit.compiler.partition import NodeView, Partition
from nnjit.compiler.program import Program, Step
from nnjit.errors import Error, InputError
from nnjit.plan.backend import Backend, check_deadline, failure
from nnjit.plan.compiler import Control, Executable, Launch, Options, Timing


class ReferenceBackend(Backend):
    name = "reference"
    device = f"NumPy {np.__version__}"

    def supports(self, node: NodeView) -> bool:
        return True

    def compile(self, partition: Partition) -> Program:
        graph = partition._as_graph()
        return Program(tuple(map(_step, graph.nodes)), (), (), {"graph": graph})

    @property
    def _fingerprint(self) -> str:
        return self.name

    def _unsupported_reason(self, node: Node) -> None:
        return None

    def _link(self, program: Program, options: Options) -> Executable:
        return _Interpreter(program.details["graph"])


def run_node(
    op: Op,
    origins: Sequence[Origin],
    inputs: Sequence[Array],
    dtypes: Sequence[DType],
    sizes: Mapping[str, int],
) -> list[Array]:
    """`op.run`, with the node's name in any error."""
    try:
        return op.run(inputs, dtypes, sizes)
    except Exception as error:
        node = f"{origins[0].op} node {origins[0].name!r}" if origins else op.name
        if type(error) is InputError:
            raise InputError(f"{node}: {error}") from None
        if isinstance(error, Error | TimeoutError):
            raise
        raise failure(node, error) from error


def _step(node: Node) -> Step:
    traffic = sum(value.type.nbytes for value in (*node.inputs, *node.outputs))
    return Step(node.op.name, (), (), 1, node.op.name, node.origins, traffic=traffic)


class _Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        last_use = {value: node for node in self.nodes for value in (*node.outputs, *node.inputs)}
        self.dying: dict[Node, list[Value]] = {node: [] for node in self.nodes}
        for value, node in last_use.items():
            if not graph.is_output(value):
                self.dying[node].append(value)

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> _Schedule:
        return _Schedule(self, sizes)


@dataclass
class _Schedule:
    interpreter: _Interpreter
    sizes: Mapping[str, int]
    scratch: int = 0

    def launcher(self, arena: int, scratch: int) -> Launch:
        return self._launch

    def _launch(self, tensors: Sequence[Any], control: Control | None) -> None:
        graph = self.interpreter.graph
        known = dict(zip(graph.inputs, tensors, strict=False))
        for index, node in enumerate(self.interpreter.nodes):
            if control:
                check_deadline(control)
            start = time.perf_counter_ns()
            inputs, dtypes = [known[value] for value in node.inputs], [value.dtype for value in node.outputs]
            results = run_node(node.op, node.origins, inputs, dtypes, self.sizes)
            known.update(zip(node.outputs, results, strict=True))
            for value in self.interpreter.dying[node]:
                del known[value]
            if control and control.timings is not None:
                control.timings.append(Timing(index, start, time.perf_counter_ns() - start))
        for value, output in zip(graph.outputs, tensors[len(graph.inputs) :], strict=True):
            np.copyto(output, known[value])
