"""An execution's inputs and outputs: what is bound to them, their shapes, and how their tensors travelled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnjit.errors import InputError, StateError, wrap_errors
from nnjit.runtime.bindings import (
    ArrayLayout,
    Binding,
    Destinations,
    as_quantization,
    axis_order,
    check_writable,
    output_binding,
)
from nnjit.runtime.carrying import CarriedState
from nnjit.runtime.inputs import (
    Buffer,
    Direction,
    Feed,
    Key,
    by_name,
    check_shape,
    checked_shape,
    map_item,
    name_for,
)
from nnjit.runtime.memory import Resident
from nnjit.runtime.runner import Outputs, Runner
from nnjit.runtime.variants import Variant
from nnjit.types import Array, DType, Pattern, Request, Strategy, TensorInfo, flat_names

T = TypeVar("T")
_Shapes: TypeAlias = dict[str, Pattern | None]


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

    def any(self) -> bool:
        return any((*self.inputs.values(), *self.outputs.values()))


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
        self._output_names = [info.name for info in outputs]
        self._output_infos = {info.name: info for info in outputs}
        self._shapes = {name: info.shape for name, info in runner.feeder.inputs.items()}
        """Each input's current shape."""
        self._allowed = {name: info.shape for name, info in self._declared.items()}
        """The declared shapes, with the fixed sizes that have been changed."""
        self._resized: _Shapes = {}
        """The shapes that the caller has set, which plain bytes take even if they are longer."""
        self._inputs: dict[str, list[Binding] | Binding] = {}
        self._outputs: dict[str, Binding] = {}
        self._predicted = _Prediction(dict(self._shapes), {info.name: info.shape for info in outputs})

    @property
    def has_bindings(self) -> bool:
        return bool(self._inputs or self._outputs)

    def _input_name(self, key: Key) -> str:
        return name_for(key, list(self._shapes), self._declared, "input")

    def output_name(self, key: Key) -> str:
        return name_for(key, self._output_names, self._output_infos, "output")

    def outputs_by_name(self, out: Any) -> dict[str, Any]:
        return {} if out is None else by_name(out, self._output_names, self._output_infos, "output")

    def with_tensors(self, inputs: Any, out: Any, work: Callable[[], T]) -> T:
        """Do `work` with these tensors in the place of their ports' bindings.

        A carried input that is given `None`, as it must be in a sequence, goes on with its content.
        """
        given = {} if inputs is None else by_name(inputs, list(self._shapes), self._declared, "input")
        given = {name: x for name, x in given.items() if x is not None or name not in self._carried.by_input}
        wanted = self.outputs_by_name(out)
        if carried := [name for name in self._carried.by_output if wanted.get(name) is not None]:
            raise InputError(f"the outputs {carried} are carried, so only set_output can bind them")
        if kept := [key for key, x in self._carried.by_input.items() if key in given and x.home is not None]:
            raise InputError(f"the inputs {kept} are carried in a bound array, so write into that array")
        lasting = self._inputs, self._outputs, self._shapes, self._resized
        try:
            self._inputs, self._shapes, self._resized = {**self._inputs}, {**self._shapes}, {**self._resized}
            self._outputs = {name: binding for name, binding in self._outputs.items() if name not in wanted}
            for name, source in given.items():
                self.bind_input(name, source, None, None)
            for name, source in wanted.items():
                if source is not None:
                    self.bind_output(name, source, None, None)
            return work()
        finally:
            self._inputs, self._outputs, self._shapes, self._resized = lasting

    def bind_input(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name = self._input_name(key)

        def bind(part: Any, info: TensorInfo) -> Binding:
            current = info if info.shape == self._allowed[name] else replace(info, shape=self._allowed[name])
            order = axis_order(layout, self._description.layout, current)
            feeder = self._runner.feeder
            binding = Binding(part, key, current, "input", feeder, order, as_quantization(quantization))
            content = self._first_content(binding)
            binding.check_type(content.dtype)
            check_shape(info, self._allowed[name], binding.input_shape(content), content.dtype)
            if name in self._shapes and info.kind == "tensor":
                self._shapes[name] = binding.input_shape(content)
                if self._resized.get(name) != self._shapes[name]:
                    self._resized.pop(name, None)
            return binding

        if source is None:
            self._inputs.pop(name, None)
        elif self._declared[name].map_types:
            raise InputError(f"input {name!r} is a map, which cannot be bound: give it to Network.run")
        else:
            self._inputs[name] = map_item(source, self._declared[name], bind)
        if carried := self._carried.by_input.get(name):
            carried.content = carried.store = carried.home = None

    def bind_output(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name = self.output_name(key)
        info = self._output_infos[name]
        if name in self._carried.by_output:
            self._share_with_input(name, source)
            return
        if source is None:
            self._outputs.pop(name, None)
            return
        order = axis_order(layout, self._description.layout, info)
        binding = output_binding(source, key, info, self._runner.feeder, order, as_quantization(quantization))
        check_writable(binding.what, binding.content(), self._open_contents())
        self._outputs[name] = binding

    def resize(self, key: Key, shape: Sequence[int]) -> None:
        name = self._input_name(key)
        if name not in self._shapes or self._declared[name].kind != "tensor":
            raise InputError(f"{name!r} is not one of the model's input tensors, so it cannot be resized")
        new, declared = checked_shape(shape, name), self._declared[name].shape
        self._check_resizable(name, new)
        self._shapes[name] = self._resized[name] = new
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

    def feed(self, state: Sequence[Array]) -> tuple[Feed, Destinations, Copies]:
        """The bound arrays' current content, checked and converted."""
        with wrap_errors("reading the bound arrays"):
            return self._feed(state)

    def arrays_in_place(self, copies: Copies) -> list[Array | None] | None:
        """Return what is bound to each output, if the last run used plain arrays and copied none."""
        if copies.any() or not all(type(binding.source) is np.ndarray for binding in self._bindings()):
            return None
        return [
            binding.source if (binding := self._outputs.get(name)) else None for name in self._output_infos
        ]

    def buffers_in_place(
        self, request: Request, copies: Copies
    ) -> tuple[list[Buffer], list[Callable[[], bool]]] | None:
        """Return a buffer for each input and output, if all can have one and none was copied.

        Those of tensors that the caller has not imported serve only while the functions return true.
        """
        bound = [*map(self._inputs.get, request.inputs), *map(self._outputs.get, request.outputs)]
        usable = [x for x in bound if isinstance(x, Binding) and (x.buffers or x.watched)]
        if len(usable) < len(bound) or copies.any():
            return None
        feeder = self._runner.feeder
        buffers = [x.source if x.buffers else Buffer(x.source, feeder.owner, feeder.memories) for x in usable]
        return buffers, [watch for binding in usable for watch in binding.watched]

    def destination(
        self, bound: Destinations, name: str, shape: tuple[int, ...], dtype: DType, memory: str
    ) -> Any:
        """Return where a kernel may write an output in place, or `None`."""
        if name in self._carried.by_output:
            return self._carried.destination(name, shape, dtype)
        return bound.place(name, shape, dtype, memory)

    def deliver(self, bound: Destinations, results: Outputs) -> None:
        """Note the results' shapes, and fill the bound arrays."""
        shapes = {name: getattr(item, "shape", None) for name, item in results.items()}
        # Sizes that depend on data hold until an input is resized.
        self._predicted = _Prediction(dict(self._shapes), shapes)
        bound.deliver(results)

    def clear(self) -> None:
        self._inputs.clear()
        self._outputs.clear()

    def _feed(self, state: Sequence[Array]) -> tuple[Feed, Destinations, Copies]:
        reasons: dict[str, str] = {}
        buffers: list[Buffer] = []
        contents: list[tuple[str, Array | Resident]] = []
        misaligned: set[tuple[Direction, str]] = set()

        def read(binding: Binding) -> Array | Resident:
            name = binding.info.name
            shape = self._shapes.get(name, binding.info.shape)
            content = binding.content(shape)
            binding.check_type(content.dtype)
            check_shape(binding.info, shape, binding.input_shape(content), content.dtype)
            buffers.extend(binding.buffers)
            contents.append((binding.what, content))
            reasons[name] = reasons.get(name) or binding.why_copied(content)
            if isinstance(content, Resident) and content.is_misaligned:
                misaligned.add(("input", name))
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
        if carried and self._outputs:  # A first value is not read in every run.
            contents += self._open_contents()
        bound = Destinations(dict(self._outputs), feed, contents)
        for name, content in bound.contents.items():
            if isinstance(content, Resident) and not bound.copies[name] and content.is_misaligned:
                misaligned.add(("output", name))
        return feed, bound, Copies(reasons, bound.copies, misaligned)

    def _first_content(self, binding: Binding) -> Array | Resident:
        """Return a new input. Plain bytes take the shape that was set, or else one that they fill."""
        name = binding.info.name
        try:
            return binding.content(self._resized.get(name, binding.info.shape))
        except InputError:
            current: Any = self._shapes.get(name)
            if current is None or None in current or binding.content().shape != (math.prod(current),):
                raise
            return binding.content(current)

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

    def _open_contents(self) -> Iterator[tuple[str, Array | Resident]]:
        """Yield all that is bound, except what is closed or too short. That fails only a run."""
        for binding in self._bindings():
            with suppress(StateError, InputError):
                shape = self._shapes.get(binding.info.name) if binding.side == "input" else None
                yield binding.what, binding.content(shape)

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


def _following(shape: Pattern | None, old: Pattern | None, new: tuple[int, ...]) -> Pattern | None:
    """`shape` after the change from `old` to `new`, on the axes where it had the same size."""
    if shape == old or shape is None or old is None:
        return new if shape == old else shape
    changes = {(axis, before): after for axis, (before, after) in enumerate(zip(old, new, strict=False))}
    return tuple(changes.get(pair, pair[1]) for pair in enumerate(shape))
