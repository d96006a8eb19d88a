"""The `opencl` backend's side of the compiler protocol."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nnjit.compiler.gpu.compiler import GpuCompiler
from nnjit.compiler.graph import Array, Graph
from nnjit.compiler.program import Program
from nnjit.devices.calls import Contents
from nnjit.devices.opencl.driver import Context
from nnjit.devices.opencl.executable import OpenClExecutable
from nnjit.devices.opencl.memory import DeviceMemory, SharedMemory
from nnjit.devices.uploads import Uploads
from nnjit.errors import BackendError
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

    def compile(self, graph: Graph, options: Options) -> Program:
        """Generate the kernels, and again with smaller groups if the driver cannot launch one of them."""
        limits = self.limits
        while True:
            program = self._compile_within(limits, graph, options)
            contents = Contents(program)
            shortfalls = [
                allowed
                for module in contents.modules
                for name, allowed in self._context.group_limits(module.tobytes()).items()
                if allowed < contents.kernels[name].threads
            ]
            if not shortfalls:
                return program
            if not 0 < (allowed := min(shortfalls)) < limits.threads:
                raise BackendError(f"{limits.name} allows a kernel only {allowed} threads in a group")
            limits = replace(limits, threads=1 << (allowed.bit_length() - 1))

    def link(self, program: Program, options: Options) -> OpenClExecutable:
        return OpenClExecutable(program, self._context, self.memories[0], self._uploads)


def _upload(context: Context, blob: Array) -> Any:
    flags = context.api.mem_flags
    how = flags.USE_HOST_PTR if context.shares_host_memory else flags.COPY_HOST_PTR
    return context.api.Buffer(context.handle, flags.READ_ONLY | how, hostbuf=blob) if blob.nbytes else None
