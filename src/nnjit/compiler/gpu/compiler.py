"""What both backends' compilers share. The generators are imported only when something compiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnjit.compiler.graph import Graph, Node, dims
from nnjit.compiler.program import Program
from nnjit.devices.device import Device
from nnjit.plan.compiler import Executable, Options

if TYPE_CHECKING:
    from nnjit.compiler.gpu.kernel import Source


class GpuCompiler(ABC):
    def __init__(self, limits: Device, toolchain: str) -> None:
        self.limits, self.device = limits, limits.name
        self.fingerprint = f"{limits} {toolchain}"

    @abstractmethod
    def translate(self, sources: Sequence[Source]) -> list[bytes]:
        """The modules that hold these kernels, in the form in which they are cached."""

    @abstractmethod
    def link(self, program: Program, options: Options) -> Executable: ...

    def unsupported_reason(self, node: Node) -> str | None:
        from nnjit.compiler.gpu.support import GpuSupport

        return GpuSupport(self.limits).unsupported_reason(node)

    def compile(self, graph: Graph, options: Options) -> Program:
        return self._compile_within(self.limits, graph, options)

    def _compile_within(self, limits: Device, graph: Graph, options: Options) -> Program:
        """The modules are the last blobs. Kernel number `i` is in module `i` modulo their number."""
        from nnjit.compiler.gpu.lowering import GpuLowering
        from nnjit.compiler.gpu.precision import narrow_type

        lowering = GpuLowering(limits, narrow_type(options.precision))
        lowering.lower(graph)
        sources = list(lowering.sources.values())
        modules = self.translate(sources) if sources else []
        details = {
            "kernels": [[x.name, x.threads, x.shared_bytes, x.checks] for x in sources],
            "modules": len(modules),
            "inputs": [dims.to_data(value.type.nbytes) for value in graph.inputs],
            "outputs": [dims.to_data(value.type.nbytes) for value in graph.outputs],
            "extents": [dims.to_data(extent) for extent in sorted(lowering.extents, key=str)],
        }
        return lowering.program(details, *(np.frombuffer(module, np.uint8) for module in modules))

    def close(self) -> None:  # noqa: B027 - all that a driver holds is freed with the last thing that uses it
        pass
