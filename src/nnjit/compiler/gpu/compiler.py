"""The compiler of the GPU backends.

A partition's steps record their launches, and its last step makes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnjit.compiler.backends import Compiler, Replan
from nnjit.compiler.gpu.dispatch import emit_dispatch
from nnjit.compiler.gpu.kernel import Source, translation_unit
from nnjit.compiler.gpu.kernels import OPERATORS
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.precision import narrow_type
from nnjit.compiler.gpu.support import GpuSupport
from nnjit.compiler.graph import Node, TensorType
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.partition import Partition, origins_of
from nnjit.compiler.program import Program, Step, Word
from nnjit.compiler.views import Storage, View
from nnjit.devices.backend import GpuBackend
from nnjit.errors import BackendError
from nnjit.types import dtype_named


class GpuCompiler(Compiler):
    def __init__(self, backend: GpuBackend) -> None:
        super().__init__(backend)
        self._gpu, self._limits = backend, backend.limits

    def unsupported_reason(self, node: Node) -> str | None:
        return GpuSupport(self._limits).unsupported_reason(node)

    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        lowering = GpuLowering(
            program,
            self.name,
            self.memories[0].name,
            self._limits,
            narrow_type(partition.precision),
            OPERATORS,
        )
        lowering.lower(partition._as_graph(), inputs, outputs)
        if not (sources := list(lowering.sources.values())):
            return
        for view in inputs:  # They are not read until the launch.
            lowering.address(view.storage, 0)
        action = {
            "kind": "launch",
            "backend": self.name,
            "records": program.operand(View.dense(program.records, TensorType(dtype_named("<i8"), ()))),
            "modules": [*map(program.writer.add, self._translate(sources))],
            "kernels": [
                [x.name, x.threads, x.shared_bytes, x.checks, *[x.maps] * bool(x.maps)] for x in sources
            ],
            "operands": [*map(_operand, lowering.storages)],
            "extents": [*map(Word, sorted(lowering.extents, key=str))],
        }
        if self._gpu.dialect == "cuda":
            emit_dispatch(
                k := IRBuilder(program.target, 6, program.system, is_exported=True, is_hot=False), sources
            )
            action["entry"] = program.library.add(k)
        program.add(Step(None, origins=origins_of(partition._nodes), action=action))

    def _translate(self, sources: Sequence[Source]) -> list[bytes]:
        """Return the modules. Kernel number `i` is in module `i` modulo their number."""
        count = self._gpu.module_count(len(sources))
        modules = self._gpu.translate(
            [translation_unit(self._gpu.dialect, sources[i::count]) for i in range(count)]
        )
        threads = {source.name: source.threads for source in sources}
        shortfalls = [
            n for module in modules for name, n in self._gpu.group_limits(module).items() if n < threads[name]
        ]
        if not shortfalls:
            return modules
        if not 0 < (allowed := min(shortfalls)) < self._limits.threads:
            raise BackendError(f"{self._limits.name} allows a kernel only {allowed} threads in a group")
        self._limits = replace(self._limits, threads=1 << (allowed.bit_length() - 1))
        raise Replan


def _operand(storage: Storage) -> list[object]:
    """Return a storage's base word, its kind, and its bytes. A temporary's buffer knows its own size."""
    root = storage.root
    return [Word(root), root.space, Word(0 if root.space == "temporary" else root.nbytes)]


compiler_for = GpuCompiler
