"""The content of an `OrtValue` on a CUDA device. Networks use it in place, through DLPack."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from nnjit import BackendError, dlpack
from nnjit.compat._shared import require_backend
from nnjit.types import Array, DType


class CudaTensor:
    """A dense tensor at `address`, which `owner` keeps valid, or else in new memory of its own."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType,
        number: int,
        address: int | None = None,
        owner: object = None,
    ) -> None:
        self.shape, self.dtype, self.number, self._owner = tuple(shape), dtype, number, owner
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self._device = _device(number)
        if address is None:
            address = int(self._device.call("cuMemAlloc", max(self.nbytes, 1)))
            weakref.finalize(self, self._device.free, address).atexit = False
        self.address = address

    def fill(self, source: Array | CudaTensor) -> None:
        """Copy in a tensor of this type and size, and wait for the copy."""
        if isinstance(source, CudaTensor):
            self._copy(self.address, source.address)
        else:
            dense = np.ascontiguousarray(source)
            self._copy(self.address, dense.ctypes.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy(array.ctypes.data, self.address)
        return np.asarray(array, dtype)

    def __dlpack__(self, **options: Any) -> object:
        """No stream needs to wait: copies and runs are complete when they return."""
        return dlpack.capsule(self, self.address, self.shape, self.dtype, self.__dlpack_device__())

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.number

    def _copy(self, target: int, source: int) -> None:
        if self.nbytes:
            self._device.call("cuMemcpy", target, source, self.nbytes)
            self._device.call("cuStreamSynchronize", 0)


class _Device:
    """Calls the driver in a device's primary context, which the `cuda` backend and PyTorch use too."""

    def __init__(self, number: int) -> None:
        require_backend("cuda")
        from cuda.bindings import driver

        self._driver: Any = driver
        self._context = self._check("cuDevicePrimaryCtxRetain", self._check("cuDeviceGet", number))

    def call(self, function: str, *arguments: Any) -> Any:
        self._check("cuCtxPushCurrent", self._context)
        try:
            return self._check(function, *arguments)
        finally:
            self._driver.cuCtxPopCurrent()

    def free(self, address: int) -> None:
        with suppress(BackendError):  # After a fork or a lost device there is nothing left to free.
            self.call("cuMemFree", address)

    def _check(self, function: str, *arguments: Any) -> Any:
        results = getattr(self._driver, function)(*arguments)
        if status := results[0]:
            raise BackendError(f"{function} failed with {status.name}")
        return results[-1]


_device = cache(_Device)
