"""The `opencl` backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nnjit.devices.backend import GpuBackend
from nnjit.devices.calls import GpuPartition
from nnjit.devices.opencl.driver import Context
from nnjit.devices.opencl.executable import OpenClExecutable
from nnjit.devices.opencl.memory import DeviceMemory, SharedMemory
from nnjit.types import Array


class OpenClBackend(GpuBackend):
    """Its modules are source text, since drivers keep their own cache of what they have built."""

    dialect = "opencl"

    def __init__(self, name: str = "opencl", number: int = 0) -> None:
        self._context = context = Context(number)
        super().__init__(name, context.limits, f"{context.description} {context.shares_host_memory}")
        self._memory = SharedMemory(context) if context.shares_host_memory else DeviceMemory(context)
        self.memories = (self._memory,)

    def translate(self, sources: Sequence[str]) -> list[bytes]:
        return [source.encode() for source in sources]

    def group_limits(self, module: bytes) -> Mapping[str, int]:
        return self._context.group_limits(module)

    def _link(self, step: Mapping[str, Any], modules: Sequence[Array]) -> OpenClExecutable:
        return OpenClExecutable(GpuPartition(step), modules[0].tobytes(), self._context, self._memory)


make = OpenClBackend
