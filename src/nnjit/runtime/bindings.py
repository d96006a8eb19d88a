"""A caller's arrays at a run's inputs and outputs, and the conversions between them and the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from nnjit.errors import InputError, OutputSizeError, wrap_errors
from nnjit.runtime.context import Workspace
from nnjit.runtime.inputs import Buffer, Direction, Feed, Feeder, Key, accessing, convert, is_convertible
from nnjit.runtime.memory import HOST, Resident
from nnjit.runtime.runner import Outputs
from nnjit.types import Array, DType, Pattern, Quantization, TensorInfo, integer_range, is_float, is_integer

ArrayLayout: TypeAlias = Literal["NHWC", "NCHW"]
_Contents: TypeAlias = Iterable[tuple[str, Any]]
"""Tensors, each with words such as "input 'image'"."""
_TRANSPOSED = "its layout is not the model's"


@dataclass(frozen=True)
class Binding:
    """A caller's array at one input or output."""

    source: Any
    key: Key
    info: TensorInfo
    side: Direction
    feeder: Feeder
    order: tuple[int, ...] | None = None
    """The caller's axes in the model's order, if the layouts differ."""
    quantization: Quantization | None = None
    given: Any = None
    """For an output: the caller's own object, of which `source` may be an import."""
    watched: dict[Callable[[], bool], Resident] = field(default_factory=dict, init=False, compare=False)
    """The last import of a device's tensor, if a function can tell quickly that it still holds."""

    @property
    def what(self) -> str:
        return f"{self.side} {self.info.name!r}"

    @property
    def buffers(self) -> list[Buffer]:
        return [self.source] if isinstance(self.source, Buffer) else []

    def content(self, pattern: Pattern | None = None) -> Array | Resident:
        """The caller's memory as it is now, in the caller's layout. `pattern` gives plain bytes a shape."""
        for holds, imported in self.watched.items():
            if holds():
                return imported
        self.watched.clear()
        content = self.feeder.content_of(
            self.source, self.info.dtype, pattern and self._outward(pattern), self.what
        )
        if isinstance(content, Resident) and (watch := content.memory._watch(self.source)):
            self.watched[watch] = content
        return content

    def check_type(self, dtype: DType) -> None:
        info = self.info
        if self.quantization:
            fits = is_integer(dtype) and (info.quantization is not None or is_float(info.dtype))
        else:
            fits = is_convertible(dtype, info.dtype) or (is_float(dtype) and self._is_quantised)
        if not fits:
            given = f"{dtype.name} with a quantization" if self.quantization else dtype.name
            raise InputError(f"{self.what} is {info.dtype.name} and cannot be bound to {given}")

    def why_copied(self, content: Array | Resident) -> str:
        """Empty if the model can use `content` as it is."""
        if self.is_transposed(content.shape):
            return _TRANSPOSED
        if self._is_rescaled(content.dtype):
            return "it is quantised or dequantised"
        return self.feeder.why_copied(content, self.info.dtype)

    def input_shape(self, content: Array | Resident) -> tuple[int, ...]:
        """In the model's layout."""
        shape = content.shape
        return tuple(shape[axis] for axis in self.order) if self.order and len(shape) == 4 else shape

    def read(self, content: Array | Resident) -> Array | Resident:
        """An input as the model takes it."""
        if not self.why_copied(content) and not content.dtype.hasobject:
            return content
        return accessing(self.buffers, self._convert, np.asarray(content))

    def is_transposed(self, shape: Sequence[Any]) -> bool:
        """A layout has no effect on a tensor of another rank than 4."""
        return self.order is not None and len(shape) == 4

    def window(self, shape: tuple[int, ...]) -> Array | Resident:
        """The part of an output array that a result of `shape`, in the model's layout, goes to."""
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
            return Resident(content.memory, content.buffer, wanted, content.dtype)
        return content[:count].reshape(wanted)

    def write(self, result: Array, window: Array | Resident) -> None:
        """Convert an output and copy it into its `window`."""
        info, is_rescaled = self.info, self._is_rescaled(window.dtype)
        if is_rescaled and info.quantization and self._is_quantised:
            result = dequantize(result, info.quantization)
        result = result.transpose(self._outward(range(result.ndim)))
        if is_rescaled and self.quantization:
            result = quantize(result, self.quantization, window.dtype)
        result = convert(result, window.dtype, f"the array for {self.what}")
        if isinstance(window, Resident):
            with wrap_errors(f"copying {self.what} to memory {window.memory.name!r}"):
                window.memory.upload(result, window.tensor)
        else:
            np.copyto(window, result)

    def _convert(self, array: Array) -> Array:
        info, is_rescaled = self.info, self._is_rescaled(array.dtype)
        if is_rescaled and self.quantization:
            array = dequantize(array, self.quantization)
        array = array.transpose(self.order) if self.is_transposed(array.shape) else array
        if is_rescaled and info.quantization and self._is_quantised:
            array = quantize(array, info.quantization, info.dtype)
        return convert(array, info.dtype, self.what)

    @property
    def _is_quantised(self) -> bool:
        return self.info.quantization is not None and is_integer(self.info.dtype)

    def _is_rescaled(self, dtype: DType) -> bool:
        if self.quantization:
            return (self.quantization, dtype) != (self.info.quantization, self.info.dtype)
        return self._is_quantised and is_float(dtype)

    def _outward(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return (
            tuple(shape[axis] for axis in np.argsort(self.order))
            if self.order and len(shape) == 4
            else (*shape,)
        )


class Destinations:
    """The arrays that one run writes its outputs to. Making them adds what the run needs to its feed."""

    def __init__(self, bindings: Mapping[str, Binding], feed: Feed, inputs: _Contents) -> None:
        self._bindings = bindings
        self._placed: dict[str, Any] = {}
        self.contents = {name: binding.content() for name, binding in bindings.items()}
        self.copies = {name: binding.why_copied(self.contents[name]) for name, binding in bindings.items()}
        """Why each output goes by a copy; empty where it does not."""
        others, on_devices = list(inputs), []
        for name, content in self.contents.items():
            check_writable(bindings[name].what, content, others)
            others.append((bindings[name].what, content))
            feed.buffers = [*feed.buffers, *bindings[name].buffers]
            if isinstance(content, Resident) and not self.copies[name]:
                on_devices.append((name, content.memory.name))
        if on_devices:
            feed.request = feed.request._replace(resident_outputs=tuple(on_devices))

    def place(self, name: str, shape: tuple[int, ...], dtype: DType, memory: str) -> Any:
        """Return where a kernel may write an output in place, or `None`."""
        if not (binding := self._bindings.get(name)):
            return None
        window = binding.window(shape)
        if binding.is_transposed(shape):  # A flat array does not tell its rank.
            self.copies[name] = _TRANSPOSED
        home = window.memory.name if isinstance(window, Resident) else HOST
        if self.copies[name] or (window.dtype, home) != (dtype, memory):
            return None
        self._placed[name] = window
        return window

    def deliver(self, results: Outputs) -> None:
        """Fill the arrays that no kernel wrote, once it is known that all are large enough."""
        bound = {name: b for name, b in self._bindings.items() if results[name] is not None}
        windows = {name: binding.window(results[name].shape) for name, binding in bound.items()}
        for name, window in windows.items():
            result = results[name]
            if result is not self._placed.get(name):
                bound[name].write(np.asarray(result), window)
            results[name] = bound[name].given if isinstance(window, Resident) else window


def output_binding(
    source: Any,
    key: Key,
    info: TensorInfo,
    feeder: Feeder,
    order: tuple[int, ...] | None = None,
    quantization: Quantization | None = None,
) -> Binding:
    """Check what a caller gives for an output, and return its binding."""
    if info.kind != "tensor":
        raise InputError(f"output {info.name!r} is a {info.kind}, which cannot be bound")
    if not isinstance(given := source, Buffer | np.ndarray):
        try:
            source = Buffer(source, feeder.owner, feeder.memories)
        except InputError as error:
            raise InputError(f"output {info.name!r} needs an array to write into: {error}") from error
    binding = Binding(source, key, info, "output", feeder, order, quantization, given)
    binding.check_type(binding.content().dtype)
    return binding


def check_writable(what: str, content: Array | Resident, others: _Contents) -> None:
    """Refuse an output's array if it is read-only or broadcast, or overlaps another of the run."""
    if isinstance(content, np.ndarray):
        if not content.flags.writeable:
            raise InputError(f"the array for {what} is read-only")
        if 0 in np.asarray(content).squeeze().strides and content.size:
            raise InputError(f"the array for {what} is broadcast, so its elements share memory")
    for other, tensor in others:
        if other != what and overlap(content, tensor):
            raise InputError(f"the array for {what} overlaps the one for {other}")


def call_natively(
    workspace: Workspace,
    inputs: Any,
    out: Mapping[str, Any],
    state: Sequence[Array],
    new_state: Sequence[Array],
) -> Outputs | None:
    """Repeat a workspace's last run with these arrays, or return `None` if any of them needs Python."""
    if not workspace.context or inputs is None:
        return None
    variant = workspace.context.variant
    others = (
        [*inputs.values()]
        if type(inputs) is dict
        else [*inputs]
        if type(inputs) in (list, tuple)
        else [inputs]
    )
    arrays = [*map(out.get, variant.request.outputs)]
    for array, port in zip(arrays, variant.outputs, strict=False):
        if array is not None:
            if port.is_late or type(array) is not np.ndarray:
                return None
            for other in others:
                if type(other) is not np.ndarray or np.may_share_memory(array, other):
                    return None
            others.append(array)
    return workspace.call(inputs, (*[None] * (len(variant.inputs) - len(state)), *state, *arrays, *new_state))


def axis_order(given: str | None, own: str, info: TensorInfo) -> tuple[int, ...] | None:
    """The axes of the caller's layout in the order of the model's `own`; `None` if nothing moves."""
    if given not in (None, "NHWC", "NCHW"):
        raise InputError(f"layout must be 'NHWC', 'NCHW' or None, got {given!r}")
    has_layout = info.shape is None or len(info.shape) == 4
    return tuple(map(given.index, own)) if given and given != own and has_layout else None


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


def as_quantization(given: Any) -> Quantization | None:
    """From a `Quantization`, or a tuple of its fields."""
    if given is None:
        return None
    try:
        found = given if isinstance(given, Quantization) else Quantization(*given)
        is_valid = bool(np.all(np.isfinite(found.scale) & (np.asarray(found.scale) > 0)))
    except TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(f"quantization must be a positive scale and a zero point, got {given!r}")
    return found


def quantize(real: Array, quantization: Quantization, dtype: DType) -> Array:
    """Round to the nearest step, halves to even, then clamp. NaN becomes the zero point."""
    scale, zero_point = _parameters(quantization, real)
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(real.astype(np.float32) / scale)).astype(np.float64) + zero_point
    return np.asarray(np.clip(steps, *integer_range(dtype)), order="C").astype(np.int64).astype(dtype)


def dequantize(stored: Array, quantization: Quantization) -> Array:
    scale, zero_point = _parameters(quantization, stored)
    return np.asarray((stored.astype(np.int64) - zero_point).astype(np.float32) * scale, order="C")


def _parameters(quantization: Quantization, array: Array) -> tuple[Array, Array]:
    scale = np.asarray(quantization.scale, np.float32)
    zero_point = np.asarray(quantization.zero_point, np.int64)
    axis = quantization.axis
    length = array.shape[axis] if axis is not None and -array.ndim <= axis < array.ndim else 1
    if not {scale.size, zero_point.size} <= {1, length}:
        raise InputError(f"{scale.size} scales along axis {axis} do not fit the shape {list(array.shape)}")
    shape = [] if length == 1 or axis is None else [-1] + [1] * (array.ndim - 1 - axis % array.ndim)
    return scale.reshape(shape), zero_point.reshape(shape)
