"""Memory of the caller's that runs use in place."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnjit.compiler.graph import Array, DType
from nnjit.devices import dlpack
from nnjit.errors import InputError, StateError
from nnjit.plan.backend import wrap_errors
from nnjit.plan.memory import Memory
from nnjit.runtime.boundary.conversion import as_array
from nnjit.runtime.process.gate import Gate
from nnjit.runtime.variants.request import Pattern


@dataclass(frozen=True, eq=False)
class Resident:
    """A dense tensor at the start of a device's buffer. `numpy.asarray` copies it to the host."""

    memory: Memory
    buffer: Any
    shape: tuple[int, ...]
    dtype: DType

    @property
    def tensor(self) -> Any:
        return self.memory.tensor(self.buffer, 0, self.shape, self.dtype)

    @property
    def is_misaligned(self) -> bool:
        alignment = self.memory._operand_alignment
        return alignment > 1 and 0 not in self.shape and self.memory.extent(self.buffer)[0] % alignment != 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        with wrap_errors(f"copying from memory {self.memory.name!r}"):
            self.memory.download(self.tensor, array)
        return array


class Buffer:
    """Made by `Network.import_buffer`. It goes wherever an array goes, and keeps its source alive."""

    def __init__(self, source: Any, owner: Gate, memories: Iterable[Memory]) -> None:
        content = _wrap(source, memories)
        self.shape: tuple[int, ...] = content.shape
        self.dtype: DType = content.dtype
        self._held: tuple[Any, Array | Resident] | None = source, content
        self._is_raw = not hasattr(source, "shape") and content.dtype == np.uint8
        self._owner, self._gate = owner, Gate("the buffer")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def close(self) -> None:
        """Wait for the runs that use this buffer, then let go of its source."""
        self._gate.close()
        self._held = None

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nnjit.Buffer {self.dtype.name}{list(self.shape)}>"

    def _content(self, user: Gate, dtype: DType, pattern: Pattern | None) -> Array | Resident:
        """Plain bytes take the type and the shape that their use calls for."""
        held = self._held
        if user is not self._owner:
            raise StateError("the buffer was imported by another network")
        if held is None:
            raise StateError("the buffer is closed")
        content = held[1]
        if not self._is_raw or dtype.hasobject or isinstance(content, Resident):
            return content
        shape = [-1] if pattern is None else [-1 if size is None else size for size in pattern]
        try:
            return content.view(dtype).reshape(shape)
        except ValueError:
            raise InputError(
                f"a buffer of {self.nbytes} bytes cannot be read as {dtype.name}{shape}"
            ) from None


def content_of(given: Any, dtype: DType, what: str, memories: Iterable[Memory]) -> Array | Resident:
    """A device's tensor is imported anew for each run, which orders the run after its producer's stream."""
    if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack_device__"):
        with suppress(TypeError, BufferError, RuntimeError):  # Then it may still serve as an array.
            if given.__dlpack_device__()[0] not in dlpack.HOST:
                return _wrap(given, memories)
    return as_array(given, dtype, what)


def _wrap(source: Any, memories: Iterable[Memory]) -> Array | Resident:
    if isinstance(source, np.ndarray):
        return source.view(np.ndarray)
    try:
        if not hasattr(source, "__dlpack__"):
            return np.asarray(memoryview(source))
        device = source.__dlpack_device__()
        if device[0] in dlpack.HOST:
            return dlpack.host_array(source)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"cannot import a {type(source).__name__} as a buffer: {error}") from error
    for memory in memories:
        with wrap_errors(f"importing a DLPack tensor into memory {memory.name!r}"):
            if imported := memory.import_dlpack(source):
                buffer, shape, dtype = imported
                return Resident(memory, buffer, tuple(shape), np.dtype(dtype))
    raise InputError(f"no backend of this network can reach the DLPack device {tuple(map(int, device))}")
