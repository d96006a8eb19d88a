"""A caller's array at an execution's input or output, and the conversions between it and the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from nnjit.compiler.formats.model import Quantization, TensorInfo
from nnjit.compiler.graph import Array, DType, is_float, is_integer
from nnjit.errors import InputError, OutputSizeError
from nnjit.plan.backend import wrap_errors
from nnjit.plan.memory import Memory
from nnjit.runtime.boundary import conversion
from nnjit.runtime.boundary.buffer import Buffer, Resident, content_of
from nnjit.runtime.process.gate import Gate
from nnjit.runtime.variants.request import Pattern

Key: TypeAlias = str | int
ArrayLayout: TypeAlias = Literal["NHWC", "NCHW"]


@dataclass(frozen=True)
class Binding:
    source: Any
    key: Key
    info: TensorInfo
    what: str
    """Such as "input 'image'"."""
    owner: Gate
    order: tuple[int, ...] | None
    """The caller's axes in the model's order, if the layouts differ."""
    quantization: Quantization | None
    memories: Collection[Memory]

    @property
    def buffers(self) -> list[Buffer]:
        return [self.source] if isinstance(self.source, Buffer) else []

    def content(self, pattern: Pattern | None = None) -> Array | Resident:
        """The caller's memory as it is now, in the caller's layout. `pattern` gives plain bytes a shape."""
        if isinstance(self.source, Buffer):
            return self.source._content(self.owner, self.info.dtype, pattern and self._outward(pattern))
        return content_of(self.source, self.info.dtype, self.what, self.memories)

    def check_type(self, dtype: DType) -> None:
        info = self.info
        if self.quantization:
            fits = is_integer(dtype) and (info.quantization is not None or is_float(info.dtype))
        else:
            fits = conversion.is_convertible(dtype, info.dtype) or (is_float(dtype) and self._is_quantised)
        if not fits:
            given = f"{dtype.name} with a quantization" if self.quantization else dtype.name
            raise InputError(f"{self.what} is {info.dtype.name} and cannot be bound to {given}")

    def why_copied(self, content: Array | Resident) -> str:
        """Empty if the model can use `content` as it is."""
        if self.order:
            return "its layout is not the model's"
        if self._is_rescaled(content.dtype):
            return "it is quantised or dequantised"
        if isinstance(content, Resident):
            return "" if content.dtype == self.info.dtype else f"it is {content.dtype}, not {self.info.dtype}"
        return conversion.why_not_in_place(content, self.info.dtype)

    def input_shape(self, content: Array | Resident) -> tuple[int, ...]:
        """In the model's layout."""
        if self.order and len(content.shape) != 4:
            raise InputError(f"a layout needs 4 axes, and the array for {self.what} is {list(content.shape)}")
        return tuple(content.shape[axis] for axis in self.order) if self.order else content.shape

    def read(self, content: Array | Resident) -> Array | Resident:
        """An input as the model takes it."""
        if isinstance(content, Resident) and not self.why_copied(content):
            return content
        array, info = np.asarray(content), self.info
        is_rescaled = self._is_rescaled(array.dtype)
        if is_rescaled and self.quantization:
            array = conversion.dequantize(array, self.quantization)
        array = array.transpose(self.order) if self.order else array
        if is_rescaled and info.quantization and self._is_quantised:
            array = conversion.quantize(array, info.quantization, info.dtype)
        return conversion.convert(array, info.dtype, self.what)

    def window(self, shape: tuple[int, ...]) -> Array | Resident:
        """The part of an output array that a result of `shape`, in the model's layout, goes to."""
        if self.order and len(shape) != 4:
            raise InputError(f"a layout needs 4 axes, and {self.what} has the shape {list(shape)}")
        content, wanted = self.content(), self._outward(shape)
        count = math.prod(wanted)
        if content.shape == wanted:
            return content
        problem = f"{self.what} needs the shape {list(wanted)}, but the bound array has {list(content.shape)}"
        if math.prod(content.shape) < count:
            raise OutputSizeError(problem, self.key, wanted, count * content.dtype.itemsize)
        if len(content.shape) != 1:
            raise InputError(problem)
        if isinstance(content, Resident):
            return replace(content, shape=wanted)
        return content[:count].reshape(wanted)

    def write(self, result: Array, window: Array | Resident) -> None:
        """Convert an output and copy it into its `window`."""
        info, is_rescaled = self.info, self._is_rescaled(window.dtype)
        if is_rescaled and info.quantization and self._is_quantised:
            result = conversion.dequantize(result, info.quantization)
        result = result.transpose(np.argsort(self.order)) if self.order else result
        if is_rescaled and self.quantization:
            result = conversion.quantize(result, self.quantization, window.dtype)
        result = conversion.convert(result, window.dtype, f"the array for {self.what}")
        if isinstance(window, Resident):
            with wrap_errors(f"copying {self.what} to memory {window.memory.name!r}"):
                window.memory.upload(result, window.tensor)
        else:
            np.copyto(window, result)

    @property
    def _is_quantised(self) -> bool:
        return self.info.quantization is not None and is_integer(self.info.dtype)

    def _is_rescaled(self, dtype: DType) -> bool:
        if self.quantization:
            return (self.quantization, dtype) != (self.info.quantization, self.info.dtype)
        return self._is_quantised and is_float(dtype)

    def _outward(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(shape[axis] for axis in np.argsort(self.order)) if self.order else tuple(shape)


def axis_order(given: str | None, own: str, info: TensorInfo, what: str) -> tuple[int, ...] | None:
    """The axes of the caller's layout in the order of the model's `own`; `None` if that is the same."""
    if given not in (None, "NHWC", "NCHW"):
        raise InputError(f"layout must be 'NHWC', 'NCHW' or None, got {given!r}")
    if given and info.shape is not None and len(info.shape) != 4:
        raise InputError(f"a layout needs 4 axes, and {what} has the shape {list(info.shape)}")
    return None if given is None or given == own else tuple(map(given.index, own))


def overlap(a: Array | Resident, b: Array | Resident) -> bool:
    if isinstance(a, Resident) and isinstance(b, Resident) and a.memory.name == b.memory.name:
        (start, length), (other, other_length) = a.memory.extent(a.buffer), b.memory.extent(b.buffer)
        return start < other + other_length and other < start + length
    if isinstance(a, Resident) or isinstance(b, Resident):
        return False
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
