"""What the compiler needs of each kind of backend, and the two kinds whose steps Python performs."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from nnjit.compiler.graph import Assumptions, Node, Value, dims
from nnjit.compiler.ops import stored
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.partition import NodeView, Partition, origins_of
from nnjit.compiler.program import Check, Program, Step, Word
from nnjit.compiler.views import Storage, View
from nnjit.lazy import importing
from nnjit.runtime.backends import Backend
from nnjit.runtime.memory import HOST

_MODULES = {"cpu": "cpu.compiler", "gpu": "gpu.compiler", "native": "native"}


class Replan(BaseException):
    """A backend has learnt that it cannot keep a promise, so the program must be made again."""


class Compiler(ABC):
    """Compiles for one backend, during one build."""

    generates_code = True
    """Whether it keeps its own constants and lowers control flow itself."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.memories = backend, backend.name, backend.memories
        self.can_overlap = backend._kind not in ("cpu", "reference")
        """Whether a partition's last step can do all its work, which another thread may then perform."""

    @abstractmethod
    def unsupported_reason(self, node: Node) -> str | None:
        """Return why `node` cannot be compiled, or `None`. It compiles and allocates nothing."""

    @abstractmethod
    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        """Add the steps that fill `outputs`. All views are dense, and an input is never written."""


def compiler_for(backend: Backend) -> Compiler:
    if backend._kind in ("plugin", "reference"):
        return PluginCompiler(backend) if backend._kind == "plugin" else ReferenceCompiler(backend)
    with importing:
        module = importlib.import_module(f"nnjit.compiler.{_MODULES[backend._kind]}")
    compiler: Compiler = module.compiler_for(backend)
    return compiler


class ReferenceCompiler(Compiler):
    """Makes each node a step that runs its NumPy reference."""

    generates_code = False

    def unsupported_reason(self, node: Node) -> None:
        return None

    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        views = dict(zip(partition._inputs, inputs, strict=True))
        homes = dict(zip(partition._outputs, outputs, strict=True))
        for node in partition._nodes:
            for value in node.outputs:
                is_usable = value in homes and not node.learns and program.knows(homes[value])
                own = Storage("temporary", value.type.nbytes, grows=bool(node.learns))
                views[value] = homes[value] if is_usable else View.dense(own, value.type)
            self._add(program, node, views)
        for value, home in homes.items():
            if views[value] != home:
                program.copy(views[value], home, origins_of([value.producer] if value.producer else []))

    def _add(self, program: Program, node: Node, views: dict[Value, View]) -> None:
        op, results = node.op, [views[value] for value in node.outputs]
        if node.learns:  # The step makes room for its results once it knows their sizes.
            for view in results:
                program.mark_reserved(view.storage)
            results = [View(view.storage, view.dtype, (), ()) for view in results]
        action: dict[str, Any] = {
            "kind": "numpy",
            "node": f"{node.origins[0].op} node {node.origins[0].name!r}" if node.origins else op.name,
            "inputs": [program.operand(views[value], HOST, node.origins) for value in node.inputs],
            "outputs": [program.operand(view, HOST, node.origins) for view in results],
            "symbols": [[name, Word(dims.symbol(name))] for name in sorted(op.symbols())],
            "learns": [[Word(dims.symbol(name)) for name in names] for names in node.learns],
        }
        if isinstance(op, Custom):
            action["function"] = program.keep(op)
        else:
            action["op"] = stored.encode(op)
        touched = node.inputs if node.learns else (*node.inputs, *node.outputs)
        traffic = sum(value.type.nbytes for value in touched)
        program.add(
            Step(None, label=op.name, origins=node.origins, backend=self.name, traffic=traffic, action=action)
        )
        if node.learns:
            program.add(Check([name for names in node.learns for name in names]))
            for value, names in zip(node.outputs, node.learns, strict=True):
                for name, size in zip(names, value.shape, strict=True):
                    Assumptions.current().assume(dims.symbol(name) - size, "==")  # Kernels rely on it.


class PluginCompiler(Compiler):
    """Makes each partition a step that calls the function which the plug-in has compiled."""

    generates_code = False

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._rejected: dict[Node, str] = {}
        self._kernels: dict[tuple[Node, ...], Any] = {}

    def unsupported_reason(self, node: Node) -> str | None:
        if node.learns:
            return "the sizes of its results depend on data"
        if any(value.dtype.hasobject for value in (*node.inputs, *node.outputs)):
            return "strings run only on 'reference'"
        answer = self._rejected.get(node) or self.backend.supports(NodeView(node))
        if isinstance(answer, str):
            return answer or "not supported"
        return None if answer else "not supported"

    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        nodes = tuple(partition._nodes)
        if nodes not in self._kernels:
            kernel = self.backend.compile(partition)
            if partition._rejected:
                self._rejected |= {node: why or "rejected" for node, why in partition._rejected.items()}
                raise Replan
            if not callable(kernel):
                raise TypeError(f"compile returned {type(kernel).__name__}, not a function")
            self._kernels[nodes] = kernel
        origins, home = origins_of(nodes), self.memories[0].name
        action = {
            "kind": "plugin",
            "backend": self.name,
            "function": program.keep(self._kernels[nodes]),
            "inputs": [program.operand(view, home, origins) for view in inputs],
            "outputs": [program.operand(view, home, origins) for view in outputs],
        }
        label = "+".join(dict.fromkeys(node.op for node in partition.nodes))
        program.add(Step(None, label=label, origins=origins, backend=self.name, action=action))
