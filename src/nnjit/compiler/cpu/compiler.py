"""The compiler of the `cpu` backend."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.backends import Compiler
from nnjit.compiler.cpu.choices import Tuning
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.kernels import KERNELS, CpuSupport
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Node
from nnjit.compiler.optimize import fuse
from nnjit.compiler.optimize.rules.attention import read_float16_cache
from nnjit.compiler.optimize.rules.windows import sum_taps_apart
from nnjit.compiler.partition import Partition
from nnjit.compiler.program import Program
from nnjit.compiler.views import View
from nnjit.host import host_caches
from nnjit.runtime.backends import CpuBackend
from nnjit.runtime.cache import Cache


class CpuCompiler(Compiler):
    def __init__(self, backend: CpuBackend) -> None:
        super().__init__(backend)
        self._target, self._support = backend.target, CpuSupport(backend.target)
        self._is_for_host = backend.caches is None
        self._caches = backend.caches or host_caches()

    def unsupported_reason(self, node: Node) -> str | None:
        return self._support.unsupported_reason(node)

    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        fuse(graph := partition._as_graph(), [read_float16_cache, sum_taps_apart])
        machine = Machine(self._target, self._caches, partition.precision)
        targets, cache = partition._targets, program.library.cache if self._is_for_host else Cache()
        tuning = targets.tuning or Tuning.read(cache, self._target)
        CpuLowering(program, machine, KERNELS, targets.hints, tuning).lower_graph(graph, inputs, outputs)


compiler_for = CpuCompiler
