"""The `cuda` backend's side of the compiler protocol."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnjit.compiler.gpu.compiler import GpuCompiler
from nnjit.compiler.gpu.nvrtc import Nvrtc
from nnjit.compiler.graph import Array
from nnjit.compiler.program import Program
from nnjit.devices.cuda.driver import Context
from nnjit.devices.cuda.executable import CudaExecutable
from nnjit.devices.cuda.memory import CudaMemory, Span
from nnjit.devices.uploads import Uploads
from nnjit.plan.compiler import Options

if TYPE_CHECKING:
    from nnjit.compiler.gpu.kernel import Source


class CudaCompiler(GpuCompiler):
    def __init__(self, number: int = 0) -> None:
        self._context = Context(number)
        self._nvrtc = Nvrtc(self._context.capability)
        super().__init__(self._context.limits, self._nvrtc.description)
        self.memories = (CudaMemory(self._context),)
        self._uploads = Uploads(functools.partial(_upload, self.memories[0]))

    def translate(self, sources: Sequence[Source]) -> list[bytes]:
        return self._nvrtc.translate(sources)

    def link(self, program: Program, options: Options) -> CudaExecutable:
        return CudaExecutable(program, self._context, self.memories[0], self._uploads)


def _upload(memory: CudaMemory, blob: Array) -> Span:
    buffer = memory.allocate(blob.nbytes, memory.alignment)
    memory.upload(blob, buffer)
    return buffer
