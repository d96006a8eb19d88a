"""The `opencl` backend's side of the compiler protocol."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnjit.compiler.gpu.compiler import GpuCompiler
from nnjit.compiler.graph import Array
from nnjit.compiler.program import Program
from nnjit.devices.opencl.driver import Context
from nnjit.devices.opencl.executable import OpenClExecutable
from nnjit.devices.opencl.memory import DeviceMemory, SharedMemory
from nnjit.devices.uploads import Uploads
from nnjit.plan.compiler import Options

if TYPE_CHECKING:
    from nnjit.compiler.gpu.kernel import Source


class OpenClCompiler(GpuCompiler):
    def __init__(self, number: int = 0) -> None:
        self._context = context = Context(number)
        super().__init__(context.limits, f"{context.description} {context.shares_host_memory}")
        self.memories = (SharedMemory(context) if context.shares_host_memory else DeviceMemory(context),)
        self._uploads = Uploads(functools.partial(_upload, context))

    def translate(self, sources: Sequence[Source]) -> list[bytes]:
        from nnjit.compiler.gpu.kernel import translation_unit

        return [translation_unit("opencl", sources).encode()]

    def link(self, program: Program, options: Options) -> OpenClExecutable:
        return OpenClExecutable(program, self._context, self.memories[0], self._uploads)


def _upload(context: Context, blob: Array) -> Any:
    flags = context.api.mem_flags
    how = flags.USE_HOST_PTR if context.shares_host_memory else flags.COPY_HOST_PTR
    return context.api.Buffer(context.handle, flags.READ_ONLY | how, hostbuf=blob) if blob.nbytes else None
