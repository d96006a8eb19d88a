"""What the GPU backends offer the compiler, beside what every backend does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from nnjit.devices.device import Device
from nnjit.runtime.backends import Backend


class GpuBackend(Backend):
    _kind = "gpu"
    dialect: Literal["cuda", "opencl"]
    """The name of the header that its kernels start with."""

    def __init__(self, name: str, limits: Device, toolchain: str) -> None:
        self.name, self.limits, self.device = name, limits, limits.name
        self._fingerprint = f"{limits} {toolchain}"
        self._hardware = (
            f"{limits.name} with {limits.threads} threads and {limits.shared_bytes} bytes a group"
        )

    def module_count(self, kernels: int) -> int:
        """Return over how many modules so many kernels are spread, for those to compile at the same time."""
        return 1

    def translate(self, sources: Sequence[str]) -> list[bytes]:
        """Return the modules in the form in which an image holds them."""
        raise NotImplementedError

    def group_limits(self, module: bytes) -> Mapping[str, int]:
        """Return the most threads that the driver allows each kernel, if it sets limits of its own."""
        return {}
