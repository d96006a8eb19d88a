"""An execution's bindings and shapes, as they stand between runs."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.formats.model import TensorInfo
from nnjit.compiler.graph import Array, DType
from nnjit.errors import InputError, StateError
from nnjit.plan.backend import wrap_errors
from nnjit.plan.memory import HOST
from nnjit.runtime.boundary.bindings import ArrayLayout, Binding, Key, axis_order, overlap
from nnjit.runtime.boundary.buffer import Buffer, Resident
from nnjit.runtime.boundary.conversion import as_quantization
from nnjit.runtime.boundary.feeding import Feed, check_shape, checked_shape, map_item
from nnjit.runtime.boundary.transfers import Copies, Direction
from nnjit.runtime.running.engine import Engine, Outputs
from nnjit.runtime.variants.request import Pattern
from nnjit.runtime.watching import reports

_Shapes: TypeAlias = dict[str, Pattern | None]


class _Prediction(NamedTuple):
    inputs: _Shapes
    outputs: _Shapes


class _Steady(NamedTuple):
    """A feed that uses every input in place. It serves again while no bound array changes its form."""

    feed: Feed
    copies: Copies
    watched: list[Array]
    forms: list[tuple[object, ...]]


class Ports:
    def __init__(self, engine: Engine, outputs: Sequence[TensorInfo]) -> None:
        self._engine, self._description = engine, engine.variants.description
        self._declared = {**engine.feeder.inputs, **engine.feeder.overridable}
        self._output_infos = {info.name: info for info in outputs}
        self._shapes = {name: info.shape for name, info in engine.feeder.inputs.items()}
        """Each input's current shape."""
        self._allowed = {name: info.shape for name, info in self._declared.items()}
        """The declared shapes, with the fixed sizes that have been changed."""
        self._inputs: dict[str, list[Binding] | Binding] = {}
        self._outputs: dict[str, Binding] = {}
        self._predicted = _Prediction(dict(self._shapes), {info.name: info.shape for info in outputs})
        self._steady: _Steady | None = None

    def _input_name(self, key: Key) -> str:
        return _name(key, list(self._shapes), self._declared, "input")

    def output_name(self, key: Key) -> str:
        return _name(key, [info.name for info in self._description.outputs], self._output_infos, "output")

    def bind_input(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name, self._steady = self._input_name(key), None
        if source is None:
            self._inputs.pop(name, None)
            return
        if self._declared[name].map_types:
            raise InputError(f"input {name!r} is a map, which cannot be bound: give it to Network.run")

        def bind(part: Any, info: TensorInfo) -> Binding:
            current = info if info.shape == self._allowed[name] else replace(info, shape=self._allowed[name])
            binding = self._binding(part, key, current, "input", layout, quantization)
            content = binding.content(self._shapes.get(name, info.shape))
            binding.check_type(content.dtype)
            check_shape(info, self._allowed[name], binding.input_shape(content), content.dtype)
            if name in self._shapes and info.kind == "tensor":
                self._shapes[name] = binding.input_shape(content)
            return binding

        self._inputs[name] = map_item(source, self._declared[name], bind)

    def bind_output(self, key: Key, source: Any, layout: ArrayLayout | None, quantization: Any) -> None:
        name, self._steady = self.output_name(key), None
        info = self._output_infos[name]
        if source is None:
            self._outputs.pop(name, None)
            return
        if info.kind != "tensor":
            raise InputError(f"output {name!r} is a {info.kind}, which cannot be bound")
        if not isinstance(source, Buffer | np.ndarray):
            source = Buffer(source, self._engine.gate, self._engine.variants.targets.memories.values())
        binding = self._binding(source, key, info, "output", layout, quantization)
        content = binding.content()
        binding.check_type(content.dtype)
        if isinstance(content, np.ndarray) and not content.flags.writeable:
            raise InputError(f"the array for output {name!r} is read-only")
        self._check_apart(binding)
        self._outputs[name] = binding

    def resize(self, key: Key, shape: Sequence[int]) -> None:
        name, self._steady = self._input_name(key), None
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
        return self._shapes.get(self._input_name(key))

    def output_shape(self, key: Key) -> Pattern | None:
        name = self.output_name(key)
        return self._predict(self._shapes)[name]

    def feed(self, state: Sequence[Array]) -> tuple[Feed, Copies]:
        """The bound arrays' current content, checked and converted."""
        steady = self._steady
        if steady and steady.forms == _forms(steady.watched):
            known = steady.feed
            arrays = [*known.arrays[: len(known.arrays) - len(state)], *state]
            return Feed(known.request, arrays, known.shapes, known.gates), steady.copies
        with wrap_errors("reading the bound arrays"):
            feed, copies = self._feed_carefully(state)
        sources = [binding.source for binding in self._bindings()]
        if not any(copies.inputs.values()) and all(isinstance(s, np.ndarray | Buffer) for s in sources):
            watched = [source for source in sources if isinstance(source, np.ndarray)]
            self._steady = _Steady(feed, copies, watched, _forms(watched))
        return feed, copies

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
        if name not in self._outputs:
            return None
        window = self._outputs[name].window(shape)
        home = window.memory.name if isinstance(window, Resident) else HOST
        if copies.outputs[name] or (window.dtype, home) != (dtype, memory):
            return None
        placed[name] = window.tensor if isinstance(window, Resident) else window
        return placed[name]

    def deliver(self, placed: dict[str, Any], results: Outputs) -> None:
        """Fill the bound arrays that no kernel wrote, once it is known that all are large enough."""
        shapes = {name: getattr(item, "shape", None) for name, item in results.items()}
        # Sizes that depend on data hold until an input is resized.
        self._predicted = _Prediction(dict(self._shapes), shapes)
        bound = {name: b for name, b in self._outputs.items() if results[name] is not None}
        windows = {name: binding.window(results[name].shape) for name, binding in bound.items()}
        for name, window in windows.items():
            result = results[name]
            if (result.buffer if isinstance(result, Resident) else result) is not placed.get(name):
                bound[name].write(np.asarray(result), window)
            results[name] = bound[name].source if isinstance(window, Resident) else window

    def clear(self) -> None:
        self._steady = None
        self._inputs.clear()
        self._outputs.clear()

    def _feed_carefully(self, state: Sequence[Array]) -> tuple[Feed, Copies]:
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

        if unbound := [n for n in self._shapes if n not in self._inputs and not self._declared[n].optional]:
            raise InputError(f"no array is bound to the inputs {unbound}")
        bound = {n: self._inputs.get(n) for n in self._declared if n in self._shapes or n in self._inputs}
        items = {n: [*map(read, b)] if isinstance(b, list) else b and read(b) for n, b in bound.items()}
        feed = self._engine.feeder.assemble(items, state, buffers)
        on_devices = []
        for name, binding in self._outputs.items():
            self._check_apart(binding)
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
        what, engine = f"{side} {info.name!r}", self._engine
        order = axis_order(layout, self._description.layout, info, what)
        memories = engine.variants.targets.memories.values()
        return Binding(source, key, info, what, engine.gate, order, as_quantization(quantization), memories)

    def _bindings(self) -> Iterator[Binding]:
        for bound in (*self._inputs.values(), *self._outputs.values()):
            yield from bound if isinstance(bound, list) else [bound]

    def _check_apart(self, output: Binding) -> None:
        """A closed buffer fails the run, but must not stop others from being bound."""
        content = output.content()
        for other in self._bindings():
            with suppress(StateError):
                if other.what != output.what and overlap(content, other.content()):
                    raise InputError(f"the array for {output.what} overlaps the one for {other.what}")

    def _check_resizable(self, name: str, new: tuple[int, ...]) -> None:
        """Inputs that must agree are resized one at a time, so the others may be about to follow."""
        alone = self._shapes | {name: new}
        together = {n: _following(shape, self._shapes[name], new) for n, shape in self._shapes.items()}
        if any(reports.planned_shapes(self._engine.variants, shapes) for shapes in (alone, together)):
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
            variants = self._engine.variants
            inputs = [replace(info, shape=shapes[info.name]) for info in self._description.inputs]
            outputs = reports.planned_shapes(variants, shapes) or reports.output_shapes(variants, inputs)
            self._predicted = _Prediction(dict(shapes), outputs)
        return self._predicted.outputs


def _forms(arrays: Sequence[Array]) -> list[tuple[object, ...]]:
    return [(array.shape, array.strides, array.dtype) for array in arrays]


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
