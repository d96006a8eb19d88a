"""The `cpu` backend's side of the compiler protocol. Generators are imported only when something compiles."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from nnjit.compiler.cpu.executable import CpuExecutable
from nnjit.compiler.cpu.pool import Pool
from nnjit.compiler.graph import Graph, Node
from nnjit.compiler.llvm import objects
from nnjit.compiler.llvm.target import choose_target, host_caches, runnable_targets
from nnjit.compiler.program import Program
from nnjit.errors import BackendError
from nnjit.plan.compiler import Options


class CpuCompiler:
    def __init__(self, target: str | None = None) -> None:
        self.target, self.caches = choose_target(target), host_caches()
        self._pool = Pool()

    @property
    def fingerprint(self) -> str:
        # Cache sizes only tune a program, so machines that differ in them can share it.
        return f"{self.target.name} {self.target.architecture} LLVM {objects.VERSION}"

    def unsupported_reason(self, node: Node) -> str | None:
        from nnjit.compiler.cpu.support import CpuSupport

        return CpuSupport(self.target).unsupported_reason(node)

    def compile(self, graph: Graph, options: Options) -> Program:
        """The last two blobs are the kernels' objects, end to end, and the walker."""
        from nnjit.compiler.cpu.kernel import Machine
        from nnjit.compiler.cpu.lowering import CpuLowering
        from nnjit.compiler.cpu.scheduler import walker_code
        from nnjit.compiler.llvm.batches import BatchedModule
        from nnjit.compiler.optimize import fuse

        fuse(graph)
        with BatchedModule(self.target) as module:
            lowering = CpuLowering(
                Machine(self.target, self.caches, options.threads, options.precision), module
            )
            lowering.lower(graph)
            objects = module.objects()
        code = b"".join(objects), walker_code(self.target)
        bounds = [0, *accumulate(map(len, objects))]
        counts = {"inputs": len(graph.inputs), "outputs": len(graph.outputs)}
        details = {**counts, "objects": bounds, "loops": lowering.loops}
        return lowering.program(details, *(np.frombuffer(blob, np.uint8) for blob in code))

    def link(self, program: Program, options: Options) -> CpuExecutable:
        if self.target not in runnable_targets():
            names = ", ".join(target.name for target in runnable_targets())
            raise BackendError(f"this processor cannot run the target {self.target.name!r}; it runs {names}")
        return CpuExecutable(program, self._pool, options.threads)

    def close(self) -> None:
        self._pool.close()
