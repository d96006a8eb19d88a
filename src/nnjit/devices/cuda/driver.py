"""One device's context, and checked calls into the driver."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nnjit.devices.cuda.nvrtc import INSTALL
from nnjit.devices.device import Device
from nnjit.errors import BackendError
from nnjit.lazy import importing

_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "There is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it.",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork: start worker processes with 'spawn'.",
    "CUDA_ERROR_INVALID_IMAGE": "The driver is older than NVRTC: update the driver.",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "The code was compiled for another kind of GPU: load the model again.",
}
_FATAL = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT", "CONTAINED", "CONTEXT_IS_DESTROYED", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT", "MISALIGNED_ADDRESS", "NVLINK_UNCORRECTABLE", "UNKNOWN",
    )
)  # fmt: skip
"""After one of these, every call for the device fails, also if another library's kernel caused it."""
_LEAST_CAPABILITY = 80
_LEAST_DRIVER = 13000


class Context:
    """The device's primary context, which PyTorch and CuPy use too. `with` makes it the thread's."""

    def __init__(self, number: int) -> None:
        try:
            with importing:
                from cuda.bindings import driver
        except ImportError as error:
            raise BackendError(f"the package cuda-bindings is missing. {INSTALL}") from error
        self.api: Any = driver
        self.number = number
        try:
            self.call(driver.cuInit, 0)
        except RuntimeError as error:
            raise BackendError(
                "the NVIDIA driver (libcuda) could not be loaded. Install the driver."
            ) from error
        if (version := self.call(driver.cuDriverGetVersion)) < _LEAST_DRIVER:
            raise BackendError(
                f"the NVIDIA driver serves CUDA {version // 1000}. Update it to release 580 or later."
            )
        if number >= (count := self.call(driver.cuDeviceGetCount)):
            raise BackendError(f"there is no CUDA device {number}; this machine has {count}")
        self._device = self.call(driver.cuDeviceGet, number)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.starts_early = self.capability >= 90
        """Whether a kernel can load its weights while the one before it ends."""
        self.limits = Device(
            name=self.call(driver.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode(),
            units=self._attribute("MULTIPROCESSOR_COUNT"),
            threads=self._attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            largest_buffer=self.call(driver.cuDeviceTotalMem, self._device),
            has_warps=True,
            has_warp_groups=self.capability == 90,
        )
        if self.capability < _LEAST_CAPABILITY:
            raise BackendError(
                f"{self.limits.name} has compute capability {self.capability / 10}, and 8.0 is the least. "
                "Try the 'opencl' backend."
            )
        self._handle = self.call(driver.cuDevicePrimaryCtxRetain, self._device)
        weakref.finalize(self, driver.cuDevicePrimaryCtxRelease, self._device).atexit = False

    def __enter__(self) -> None:
        self.call(self.api.cuCtxPushCurrent, self._handle)

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the function's last result."""
        results = function(*arguments)
        if status := results[0]:
            raise self.error(function.__name__, status)
        return results[-1]

    def error(self, function: str, status: Any) -> BackendError:
        return BackendError(self._explain(status.name, f"{function} failed with {status.name}"))

    def address_of(self, function: str) -> int:
        """Return the address of one of the driver's functions, in the form that it has in CUDA 13."""
        status, address, _ = self.api.cuGetProcAddress(function.encode(), _LEAST_DRIVER, 0)
        if status:
            raise self.error("cuGetProcAddress", status)
        return int(address)

    def free_with(self, owner: object, destroy: Callable[[Any], Any], handle: Any) -> Callable[[], object]:
        """Call `destroy(handle)` once: when `owner` is dropped, or when the result is called."""
        finalizer = weakref.finalize(owner, self._destroy, destroy, handle)
        finalizer.atexit = False  # A background run may still be using it.
        return finalizer

    def create(
        self, owner: object, destroy: Callable[[Any], Any], make: Callable[..., Any], *arguments: Any
    ) -> Any:
        """A handle that lives as long as `owner`."""
        handle = self.call(make, *arguments)
        self.free_with(owner, destroy, handle)
        return handle

    def _explain(self, status: str, failure: str) -> str:
        if status in _FATAL:
            return (
                f"CUDA device {self.number} is lost to this process: {failure}. "
                "Start a new process to use it again. Networks on other backends still work."
            )
        if status == "CUDA_ERROR_OUT_OF_MEMORY":
            has_failed, free, total = self.api.cuMemGetInfo()
            room = "" if has_failed else f", with {free >> 20:,} of {total >> 20:,} MB free"
            return (
                f"CUDA device {self.number} is out of memory{room}: {failure}. "
                "Use a smaller batch, close another network, or call release_memory()."
            )
        return f"{failure}. {_ADVICE.get(status, '')}".strip()

    def _destroy(self, destroy: Callable[[Any], Any], handle: Any) -> None:
        """Errors are ignored: after a fork or a lost device there is nothing left to free."""
        if not self.api.cuCtxPushCurrent(self._handle)[0]:
            destroy(handle)
            self.api.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(self.api.cuDeviceGetAttribute, attribute, self._device))
