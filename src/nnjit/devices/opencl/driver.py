"""Finding a device, and turning the driver's errors into nnjit's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nnjit.devices.device import Device
from nnjit.errors import BackendError
from nnjit.lazy import importing


class Context:
    """Devices are numbered over all platforms, with the GPUs first."""

    def __init__(self, number: int) -> None:
        try:
            with importing:
                import pyopencl
        except ImportError as error:
            problem = "is missing" if error.name == "pyopencl" else f"cannot be imported ({error})"
            raise BackendError(
                f'the package pyopencl {problem}. Install it from a clone with: pip install ".[opencl]"'
            ) from error
        self.api: Any = pyopencl
        self.number = number
        self._last_built: tuple[bytes, Any] = b"", None
        devices = self._devices()
        if not devices:
            raise BackendError("no OpenCL driver offers a device. Install the one for your GPU.")
        if number >= len(devices):
            raise BackendError(
                f"there is no OpenCL device {number}; this machine has {[x.name for x in devices]}"
            )
        self.device = device = devices[number]
        with self.checked(f"opening {device.name}"):
            self.handle = pyopencl.Context([device])
            self.shares_host_memory = bool(device.host_unified_memory)
            self.description = f"{device.platform.version} {device.driver_version}"
            most_threads = min(device.max_work_group_size, device.max_work_item_sizes[0], 256)
            self.limits = Device(
                name=device.name.strip(),
                units=device.max_compute_units,
                threads=1 << (most_threads.bit_length() - 1),
                shared_bytes=min(device.local_mem_size, 32 << 10),
                largest_buffer=device.max_mem_alloc_size,
                has_float64="cl_khr_fp64" in device.extensions,
            )
            rounds_exactly = device.single_fp_config & pyopencl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
            self.options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds_exactly)]

    def build(self, source: bytes) -> Any:
        """Return the driver's program for this source. The last one is kept for the link after a compile."""
        last_source, program = self._last_built
        if source != last_source:
            quietly = warnings.catch_warnings(action="ignore", category=self.api.CompilerWarning)
            with self.checked("compiling the kernels"), quietly:
                program = self.api.Program(self.handle, source.decode()).build(self.options, cache_dir=False)
            self._last_built = source, program
        return program

    def group_limits(self, source: bytes) -> dict[str, int]:
        """Return each kernel's largest group, which its registers may keep below the device's limit."""
        size = self.api.kernel_work_group_info.WORK_GROUP_SIZE
        with self.checked("compiling the kernels"):
            kernels = self.build(source).all_kernels()
            return {kernel.function_name: kernel.get_work_group_info(size, self.device) for kernel in kernels}

    def queue(self, *, is_timed: bool = False) -> Any:
        profiling = self.api.command_queue_properties.PROFILING_ENABLE
        return self.api.CommandQueue(self.handle, properties=profiling if is_timed else 0)

    @contextmanager
    def checked(self, activity: str) -> Iterator[None]:
        try:
            yield
        except self.api.MemoryError as error:
            raise BackendError(
                f"{activity} failed, as the device is full: use a smaller batch, or call release_memory()."
            ) from error
        except self.api.Error as error:
            raise BackendError(
                f"{activity} failed in the OpenCL driver; try another backend.\n{str(error)[:2000]}"
            ) from error

    def _devices(self) -> list[Any]:
        devices: list[Any] = []
        with suppress(self.api.Error):  # To OpenCL, having no platform or no device is an error.
            for platform in self.api.get_platforms():
                with suppress(self.api.Error):
                    devices += platform.get_devices()
        return sorted(devices, key=lambda device: not device.type & self.api.device_type.GPU)
