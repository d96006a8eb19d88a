"""`onert.infer.session`, on an `Execution`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

import nnjit
from nnjit.compat._shared import usable_backends
from nnjit.compat.onert.errors import OnertError, OnertInvalidStateError
from nnjit.compat.onert.native import prepare_config, tensorinfo
from nnjit.types import Array, Pattern

__all__ = ["session"]

T = TypeVar("T")

_BACKENDS = {
    **dict.fromkeys(("cpu", "ruy", "xnnpack", "acl_neon", "bcq"), ("cpu",)),
    **dict.fromkeys(("acl_cl", "gpu_cl"), ("cuda", "opencl")),
}
_PHASES = "prepare_time_ms", "input_time_ms", "run_time_ms", "output_time_ms"


class session:
    """A model file or an nnpackage. `backends` are onert's names, with semicolons between them."""

    def __init__(self, path: str | os.PathLike[str], backends: str = "cpu") -> None:
        wanted = [ours for name in backends.split(";") for ours in _BACKENDS.get(name, ())]
        if not (
            usable := [name for name in dict.fromkeys(wanted) if name == "cpu" or name in usable_backends()]
        ):
            raise OnertError(f"none of the backends {backends!r} is available; try 'cpu'")
        self._network = _checked(nnjit.load, path, [*usable, "reference"])
        self._execution = self._network.execution()
        self._shapes: list[Pattern] = [info.shape or () for info in self._network.inputs]
        self._buffers: dict[int, Array] = {}
        self._channels_first: set[int] = set()
        self._is_prepared = False
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []

    @property
    def session(self) -> Self:
        """In onert this is the native session, whose methods are all here."""
        return self

    def infer(
        self, inputs_array: Sequence[Any], *, measure: bool = False
    ) -> list[Array] | tuple[list[Array], dict[str, float]]:
        """Return the outputs for these inputs, and with `measure` each phase's milliseconds."""
        if len(inputs_array) != len(self._shapes):
            raise ValueError(f"the model has {len(self._shapes)} inputs, got {len(inputs_array)}")
        skipped = int(self._is_prepared)
        marks = [time.perf_counter()]
        self._is_prepared = True
        marks.append(time.perf_counter())
        self.set_inputs(len(inputs_array), inputs_array)
        marks.append(time.perf_counter())
        results = _checked(self._execution.run, self._feed())
        marks.append(time.perf_counter())
        self.outputs = [results[info.name] for info in self._network.outputs]
        if not measure:
            return self.outputs
        milliseconds = (1000 * np.diff([*marks, time.perf_counter()])).tolist()
        return self.outputs, dict(zip(_PHASES[skipped:], milliseconds[skipped:], strict=True))

    def set_inputs(self, size: int, inputs_array: Sequence[Any] = ()) -> None:
        """Give the first `size` inputs these arrays' content and shapes, and zeros beyond the last array."""
        self.inputs = []
        for index in range(size):
            dtype = _at(self._network.inputs, index).dtype
            is_given = index < len(inputs_array)
            array = np.array(inputs_array[index], dtype) if is_given else np.zeros(self._sizes(index), dtype)
            if array.shape != self._shapes[index]:
                self._resize(index, array.shape)
            self._buffers[index] = array
            self.inputs.append(array)

    def get_inputs_tensorinfo(self) -> list[tensorinfo]:
        return [*map(self.input_tensorinfo, range(self.input_size()))]

    def get_outputs_tensorinfo(self) -> list[tensorinfo]:
        return [*map(self.output_tensorinfo, range(self.output_size()))]

    def input_size(self) -> int:
        return len(self._network.inputs)

    def output_size(self) -> int:
        return len(self._network.outputs)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        return _describe(_at(self._network.inputs, index), self._shapes[index])

    def output_tensorinfo(self, index: int) -> tensorinfo:
        return _describe(_at(self._network.outputs, index), _checked(self._execution.output_shape, index))

    def set_input_tensorinfo(self, index: int, tensor_info: tensorinfo) -> None:
        self._resize(index, tuple(tensor_info.dims))

    def set_prepare_config(self, config: prepare_config) -> None:
        """Outputs are always allocated by the runtime, and nothing is profiled."""

    def prepare(self) -> None:
        if self._is_prepared:
            raise OnertInvalidStateError("the session is already prepared")
        self._is_prepared = True

    def set_input(self, index: int, buffer: Array) -> None:
        """Have each run read `buffer`, whose own shape does not count."""
        self._require_prepared()
        _at(self._network.inputs, index)
        self._buffers[index] = buffer

    def set_input_layout(self, index: int, layout: str = "NONE") -> None:
        _at(self._network.inputs, index)
        if layout not in ("NONE", "NHWC", "NCHW"):
            raise OnertError(f"layout must be 'NONE', 'NHWC' or 'NCHW', got {layout!r}")
        self._channels_first.add(index) if layout == "NCHW" else self._channels_first.discard(index)

    def run(self) -> None:
        self._require_prepared()
        _checked(self._execution.run, self._feed())

    def run_async(self) -> None:
        self._require_prepared()
        for index, array in enumerate(self._feed()):
            _checked(self._execution.set_input, index, array)
        _checked(self._execution.start)

    def wait(self) -> None:
        _checked(self._execution.wait)

    def get_output(self, index: int) -> Array:
        return np.array(_checked(self._execution.output, index))

    def _resize(self, index: int, shape: tuple[int, ...]) -> None:
        _at(self._network.inputs, index)
        _checked(self._execution.set_input_shape, index, shape)
        self._shapes[index] = shape

    def _sizes(self, index: int) -> Any:
        if None in self._shapes[index]:
            raise OnertError(f"input {index} has a dynamic dimension: call set_input_tensorinfo first")
        return self._shapes[index]

    def _feed(self) -> list[Array]:
        """Return each input's buffer in the input's shape and the model's layout."""
        feed = []
        for index, info in enumerate(self._network.inputs):
            shape, buffer = self._sizes(index), self._buffers.get(index)
            if buffer is None or buffer.dtype != info.dtype or buffer.size < math.prod(shape):
                found = "nothing" if buffer is None else f"{buffer.size} of {buffer.dtype}"
                raise OnertError(f"input {index} must be {info.dtype}{list(shape)}, got {found}")
            if index in self._channels_first and len(shape) == 4:
                n, h, w, c = shape
                buffer = buffer.ravel()[: math.prod(shape)].reshape(n, c, h, w).transpose(0, 2, 3, 1)
            elif buffer.shape != shape:
                buffer = buffer.ravel()[: math.prod(shape)].reshape(shape)
            feed.append(buffer)
        return feed

    def _require_prepared(self) -> None:
        if not self._is_prepared:
            raise OnertInvalidStateError("call prepare() first")


def _checked(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and raise its errors as onert's."""
    try:
        return function(*arguments)
    except nnjit.StateError as error:
        raise OnertInvalidStateError(str(error)) from error
    except (nnjit.Error, OSError) as error:
        raise OnertError(str(error)) from error


def _at(infos: Sequence[nnjit.TensorInfo], index: int) -> nnjit.TensorInfo:
    if not 0 <= index < len(infos):
        raise OnertError(f"the index must be from 0 to {len(infos) - 1}, got {index}")
    return infos[index]


def _describe(info: nnjit.TensorInfo, shape: Pattern | None) -> tensorinfo:
    dims = [-1 if size is None else size for size in shape or ()]
    return tensorinfo(info.dtype.name, len(dims), dims)
