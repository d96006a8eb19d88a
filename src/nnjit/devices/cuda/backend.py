"""The `cuda` backend."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nnjit.devices.backend import GpuBackend
from nnjit.devices.calls import GpuPartition
from nnjit.devices.cuda.driver import Context
from nnjit.devices.cuda.executable import CudaExecutable
from nnjit.devices.cuda.memory import CudaMemory
from nnjit.devices.cuda.nvrtc import Nvrtc
from nnjit.types import Array

_MOST_MODULES = 16


class CudaBackend(GpuBackend):
    dialect = "cuda"

    def __init__(self, name: str = "cuda", number: int = 0) -> None:
        self._context = Context(number)
        self._nvrtc = Nvrtc(self._context.capability)
        super().__init__(name, self._context.limits, self._nvrtc.description)
        self._hardware = f"compute capability {self._context.capability / 10}"
        self._memory = CudaMemory(self._context)
        self.memories = (self._memory,)

    def module_count(self, kernels: int) -> int:
        return min(kernels, os.cpu_count() or 1, _MOST_MODULES)

    def translate(self, sources: Sequence[str]) -> list[bytes]:
        return self._nvrtc.translate(sources)

    def _link(self, step: Mapping[str, Any], modules: Sequence[Array]) -> CudaExecutable:
        return CudaExecutable(GpuPartition(step), modules, self._context, self._memory)


make = CudaBackend
