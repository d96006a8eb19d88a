"""The arrays that a caller has bound to an execution, and the conversions between them and the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from nnjit.errors import InputError, OutputSizeError, StateError, wrap_errors
from nnjit.runtime.carrying import CarriedState
from nnjit.runtime.inputs import (
    Buffer,
    Feed,
    check_shape,
    checked_shape,
    content_of,
    convert,
    is_convertible,
    map_item,
)
from nnjit.runtime.memory import HOST, Memory, Resident
from nnjit.runtime.runner import Outputs, Runner
from nnjit.runtime.threads import Gate
from nnjit.runtime.variants import Variant
from nnjit.types import (
    Array,
    DType,
    Pattern,
    Quantization,
    Request,
    Strategy,
    TensorInfo,
    flat_names,
    integer_range,
    is_float,
    is_integer,
)

Direction: TypeAlias = Literal["input", "output"]
_Shapes: TypeAlias = dict[str, Pattern | None]
Key: TypeAlias = str | int
ArrayLayout: TypeAlias = Literal["NHWC", "NCHW"]


@dataclass(frozen=True)
class Binding:
    """A caller's array at one port of an execution."""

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
            fits = is_convertible(dtype, info.dtype) or (is_float(dtype) and self._is_quantised)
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
        return copy_reason(content, self.info.dtype)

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
            array = dequantize(array, self.quantization)
        array = array.transpose(self.order) if self.order else array
        if is_rescaled and info.quantization and self._is_quantised:
            array = quantize(array, info.quantization, info.dtype)
        return convert(array, info.dtype, self.what)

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
            return Resident(content.memory, content.buffer, wanted, content.dtype)
        return content[:count].reshape(wanted)

    def write(self, result: Array, window: Array | Resident) -> None:
        """Convert an output and copy it into its `window`."""
        info, is_rescaled = self.info, self._is_rescaled(window.dtype)
        if is_rescaled and info.quantization and self._is_quantised:
            result = dequantize(result, info.quantization)
        result = result.transpose(np.argsort(self.order)) if self.order else result
        if is_rescaled and self.quantization:
            result = quantize(result, self.quantization, window.dtype)
        result = convert(result, window.dtype, f"the array for {self.what}")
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


def copy_reason(array: Array, dtype: DType) -> str:
    """Empty if a kernel can use `array` as it is."""
    if array.dtype != dtype:
        return f"it is {array.dtype}, not {dtype}" if array.dtype.isnative else "its byte order is not native"
    if not array.flags.c_contiguous:
        return "it is not contiguous"
    return "" if array.flags.aligned else "it is misaligned"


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


@dataclass(frozen=True)
class Transfer:
    key: str
    direction: Direction
    strategy: Strategy
    reason: str = ""


class Copies(NamedTuple):
    """Why bindings copied in one run, by name; empty where they did not."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    misaligned: set[tuple[Direction, str]]
    """The device tensors that their backend takes as they are, and then copies for itself."""


def transfers_of(outputs: Sequence[str], copies: Copies, variant: Variant | None) -> tuple[Transfer, ...]:
    """Return how each tensor of a run travelled. `variant` is `None` if NumPy evaluated the run."""
    planned: dict[tuple[Direction, str], Any] = {}
    if variant:
        request, verdicts = variant.request, iter(variant.report["transfers"])
        for name in flat_names(request.inputs, request.structure):
            planned.setdefault(("input", name), next(verdicts))  # A sequence goes by its first item.
        for name in flat_names(request.outputs, variant.structure):
            planned.setdefault(("output", name), next(verdicts))

    def transfer(direction: Direction, name: str, reason: str) -> Transfer:
        if reason:
            return Transfer(name, direction, "copy", reason)
        strategy, reason = planned.get((direction, name), ("direct", ""))
        if strategy != "copy" and (direction, name) in copies.misaligned:
            return Transfer(name, direction, "copy", "it is misaligned")
        return Transfer(name, direction, strategy, reason)

    return (
        *(transfer("input", name, reason) for name, reason in copies.inputs.items()),
        *(transfer("output", name, copies.outputs.get(name, "")) for name in outputs),
    )


class _Prediction(NamedTuple):
    inputs: _Shapes
    outputs: _Shapes


class Ports:
    """An execution's bindings and shapes, as they stand between runs."""

    def __init__(self, runner: Runner, outputs: Sequence[TensorInfo], carried: CarriedState) -> None:
        self._runner, self._description, self._carried = runner, runner.description, carried
        self._declared = {**runner.feeder.inputs, **runner.feeder.overridable}
        self._output_infos = {info.name: info for info in outputs}
        self._shapes = {name: info.shape for name, info in runner.feeder.inputs.items()}
        """Each input's current shape."""
        self._allowed = {name: info.shape for name, info in self._declared.items()}
        """The declared shapes, with the fixed sizes that have been changed."""
        self._inputs: dict[str, list[Binding] | Binding] = {}
        self._outputs: dict[str, Binding] = {}
        self._predicted = _Prediction(dict(self._shapes), {info.name: info.shape for info in outputs})

    def _input_name(self, key: Key) -> str:
        return _name(key, list(self._shapes), self._declared, "input")

    def output_name(self, key: Key) -> str:
        return _name(key, [info.name for info in self._description.outputs], self._output_infos, "output")

    def bind_input(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name = self._input_name(key)
        if carried := self._carried.by_input.get(name):
            carried.content = carried.store = carried.home = None
        if source is None:
            self._inputs.pop(name, None)
            return

        def bind(part: Any, info: TensorInfo) -> Binding:
            current = info if info.shape == self._allowed[name] else replace(info, shape=self._allowed[name])
            binding = self._binding(part, key, current, "input", layout, quantization)
            content = binding.content(self._shapes.get(name, info.shape))
            binding.check_type(content.dtype)
            check_shape(info, self._allowed[name], binding.input_shape(content), content.dtype)
            if name in self._shapes and info.kind == "tensor":
                self._shapes[name] = binding.input_shape(content)
            return binding

        if self._declared[name].map_types:
            raise InputError(f"input {name!r} is a map, which cannot be bound: give it to Network.run")
        self._inputs[name] = map_item(source, self._declared[name], bind)

    def bind_output(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name = self.output_name(key)
        info = self._output_infos[name]
        if name in self._carried.by_output:
            self._share_with_input(name, source)
            return
        if source is None:
            self._outputs.pop(name, None)
            return
        if info.kind != "tensor":
            raise InputError(f"output {name!r} is a {info.kind}, which cannot be bound")
        if not isinstance(source, Buffer | np.ndarray):
            source = Buffer(source, self._runner.gate, self._runner.memories.values())
        binding = self._binding(source, key, info, "output", layout, quantization)
        binding.check_type(binding.content().dtype)
        self._check_writable(binding)
        self._outputs[name] = binding

    def resize(self, key: Key, shape: Sequence[int]) -> None:
        name = self._input_name(key)
        if name not in self._shapes or self._declared[name].kind != "tensor":
            raise InputError(f"{name!r} is not one of the model's input tensors, so it cannot be resized")
        new, declared = checked_shape(shape, name), self._declared[name].shape
        self._check_resizable(name, new)
        self._shapes[name] = new
        if declared is not None:
            is_open = [size is None for size in declared] if len(declared) == len(new) else [False] * len(new)
            self._allowed[name] = tuple(
                None if free else size for free, size in zip(is_open, new, strict=True)
            )

    def input_shape(self, key: Key) -> Pattern | None:
        carried = self._carried.by_input.get(name := self._input_name(key))
        return carried.content.shape if carried and carried.content is not None else self._shapes.get(name)

    def output_shape(self, key: Key) -> Pattern | None:
        carried = self._carried.by_output.get(name := self.output_name(key))
        return (
            carried.content.shape
            if carried and carried.content is not None
            else self._predict(self._shapes)[name]
        )

    def feed(self, state: Sequence[Array]) -> tuple[Feed, Copies]:
        """The bound arrays' current content, checked and converted."""
        with wrap_errors("reading the bound arrays"):
            return self._feed(state)

    def arrays_in_place(self, copies: Copies) -> list[Array | None] | None:
        """Return what is bound to each output, if the last run used plain arrays and copied none."""
        if any((*copies.inputs.values(), *copies.outputs.values())):
            return None
        if not all(type(binding.source) is np.ndarray for binding in self._bindings()):
            return None
        return [
            binding.source if (binding := self._outputs.get(name)) else None for name in self._output_infos
        ]

    def buffers_in_place(self, request: Request, copies: Copies) -> list[Buffer] | None:
        """Return the imported buffer of each input and output, if all have one and none was copied."""
        bound = [*map(self._inputs.get, request.inputs), *map(self._outputs.get, request.outputs)]
        buffers = [buffer for binding in bound if isinstance(binding, Binding) for buffer in binding.buffers]
        is_copied = any((*copies.inputs.values(), *copies.outputs.values()))
        return buffers if len(buffers) == len(bound) and not is_copied else None

    def destination(
        self,
        copies: Copies,
        placed: dict[str, Any],
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        memory: str,
    ) -> Any:
        """Where a kernel may write an output in place, which is also noted in `placed`."""
        if name in self._carried.by_output:
            return self._carried.destination(name, shape, dtype)
        if name not in self._outputs:
            return None
        window = self._outputs[name].window(shape)
        home = window.memory.name if isinstance(window, Resident) else HOST
        if copies.outputs[name] or (window.dtype, home) != (dtype, memory):
            return None
        placed[name] = window
        return window

    def deliver(self, placed: dict[str, Any], results: Outputs) -> None:
        """Fill the bound arrays that no kernel wrote, once it is known that all are large enough."""
        shapes = {name: getattr(item, "shape", None) for name, item in results.items()}
        # Sizes that depend on data hold until an input is resized.
        self._predicted = _Prediction(dict(self._shapes), shapes)
        bound = {name: b for name, b in self._outputs.items() if results[name] is not None}
        windows = {name: binding.window(results[name].shape) for name, binding in bound.items()}
        for name, window in windows.items():
            result = results[name]
            if result is not placed.get(name):
                bound[name].write(np.asarray(result), window)
            results[name] = bound[name].source if isinstance(window, Resident) else window

    def clear(self) -> None:
        self._inputs.clear()
        self._outputs.clear()

    def _feed(self, state: Sequence[Array]) -> tuple[Feed, Copies]:
        copies = Copies({}, {}, set())
        buffers = [buffer for binding in self._outputs.values() for buffer in binding.buffers]

        def read(binding: Binding) -> Array | Resident:
            name = binding.info.name
            shape = self._shapes.get(name, binding.info.shape)
            content = binding.content(shape)
            binding.check_type(content.dtype)
            check_shape(binding.info, shape, binding.input_shape(content), content.dtype)
            buffers.extend(binding.buffers)
            copies.inputs[name] = copies.inputs.get(name) or binding.why_copied(content)
            if isinstance(content, Resident) and content.is_misaligned:
                copies.misaligned.add(("input", name))
            return binding.read(content)

        def item(name: str) -> Any:
            bound = self._inputs.get(name)
            return [*map(read, bound)] if isinstance(bound, list) else bound and read(bound)

        carried = self._carried.by_input
        fed = [name for name in self._shapes if name not in carried]
        if unbound := [
            name for name in fed if name not in self._inputs and not self._declared[name].optional
        ]:
            raise InputError(f"no array is bound to the inputs {unbound}")
        names = (name for name in self._declared if name in self._shapes or name in self._inputs)
        items = {name: None if name in carried else item(name) for name in names}
        if carried:
            items |= self._carried.contents(
                items, lambda name: np.asarray(item(name)) if name in self._inputs else None
            )
        feed = self._runner.feeder.assemble(items, state, buffers)
        if carried:
            fed_as = {
                name: getattr(feed.request, name) for name in ("inputs", "structure", "resident_inputs")
            }
            feed.request = self._carried.request._replace(**fed_as)
        on_devices = []
        for name, binding in self._outputs.items():
            self._check_writable(binding)
            content = binding.content()
            copies.outputs[name] = binding.why_copied(content)
            if isinstance(content, Resident) and not copies.outputs[name]:
                on_devices.append((name, content.memory.name))
                if content.is_misaligned:
                    copies.misaligned.add(("output", name))
        if on_devices:
            feed.request = feed.request._replace(resident_outputs=tuple(on_devices))
        return feed, copies

    def _binding(
        self,
        source: Any,
        key: Key,
        info: TensorInfo,
        side: Direction,
        layout: ArrayLayout | None,
        quantization: Any,
    ) -> Binding:
        what, runner = f"{side} {info.name!r}", self._runner
        order = axis_order(layout, self._description.layout, info, what)
        memories = runner.memories.values()
        return Binding(source, key, info, what, runner.gate, order, as_quantization(quantization), memories)

    def _share_with_input(self, name: str, source: Any) -> None:
        """Keep a carried tensor in the caller's array, which must be the one that its input is bound to."""
        tensor = self._carried.by_output[name]
        bound = self._inputs.get(tensor.info.name)
        is_same = isinstance(bound, Binding) and type(source) is np.ndarray and bound.source is source
        if source is not None and not (is_same and source.flags.writeable and not bound.why_copied(source)):  # type: ignore[union-attr]
            raise InputError(
                f"output {name!r} is carried, so it can be bound only to the array of input "
                f"{tensor.info.name!r}, which must be writable, contiguous and of the model's type"
            )
        tensor.content, tensor.store, tensor.home = None, None, source

    def _bindings(self) -> Iterator[Binding]:
        for bound in (*self._inputs.values(), *self._outputs.values()):
            yield from bound if isinstance(bound, list) else [bound]

    def _check_writable(self, output: Binding) -> None:
        """Refuse an array that is read-only, or that overlaps another bound one.

        A closed buffer fails the run, but must not stop others from being bound.
        """
        content = output.content()
        if isinstance(content, np.ndarray) and not content.flags.writeable:
            raise InputError(f"the array for {output.what} is read-only")
        for other in self._bindings():
            with suppress(StateError):
                if other.what != output.what and overlap(content, other.content()):
                    raise InputError(f"the array for {output.what} overlaps the one for {other.what}")

    def _check_resizable(self, name: str, new: tuple[int, ...]) -> None:
        """Inputs that must agree are resized one at a time, so the others may be about to follow."""
        alone = self._shapes | {name: new}
        together = {n: _following(shape, self._shapes[name], new) for n, shape in self._shapes.items()}
        if any(self._runner.variants.linked_shapes(shapes) for shapes in (alone, together)):
            return
        try:
            self._predict(alone)
        except InputError as error:
            try:
                self._predict(together)
            except InputError:
                raise error from error.__cause__

    def _predict(self, shapes: _Shapes) -> _Shapes:
        if self._predicted.inputs != shapes:
            if (outputs := self._runner.variants.linked_shapes(shapes)) is None:
                inputs = [replace(info, shape=shapes[info.name]) for info in self._description.inputs]
                outputs = self._runner.variants.inferred_shapes(inputs)
            self._predicted = _Prediction(dict(shapes), outputs)
        return self._predicted.outputs


def _name(key: Key, indexed: Sequence[str], named: Container[str], side: Direction) -> str:
    if isinstance(key, str) and key in named:
        return key
    if isinstance(key, int | np.integer) and 0 <= key < len(indexed):
        return indexed[key]
    raise InputError(f"the model has no {side} {key!r}; its {side}s are {list(indexed)}")


def _following(shape: Pattern | None, old: Pattern | None, new: tuple[int, ...]) -> Pattern | None:
    """`shape` after the change from `old` to `new`, on the axes where it had the same size."""
    if shape == old or shape is None or old is None:
        return new if shape == old else shape
    changes = {(axis, before): after for axis, (before, after) in enumerate(zip(old, new, strict=False))}
    return tuple(changes.get(pair, pair[1]) for pair in enumerate(shape))
