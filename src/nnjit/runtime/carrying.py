"""The outputs that an execution feeds back as inputs, and the memory in which they stay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.errors import InputError, OutputSizeError, expect
from nnjit.runtime.context import Context
from nnjit.runtime.inputs import Feed
from nnjit.runtime.memory import HOST, Allocation, Memory, Resident, address_of, empty
from nnjit.runtime.steps import Control
from nnjit.runtime.variants import Variant
from nnjit.types import Array, Description, DType, Request, TensorInfo, fits, flat_names

_LEAST_CAPACITY = 64
_LEAST_DEVICE_CAPACITY = 2048
"""A tensor on a device grows by way of the host, so it should do so seldom."""
_UNREAD = np.empty(0)


def carried_pairs(description: Description, carry: Any) -> tuple[tuple[str, str], ...]:
    """Check a caller's mapping from outputs to inputs, and return it in the order of the outputs."""
    expect(isinstance(carry, Mapping | None), "carry", "a mapping from outputs' names to inputs'", carry)
    inputs, outputs = (
        {info.name: info for info in side} for side in (description.inputs, description.outputs)
    )
    for result, given in (carry or {}).items():
        for name, side, infos in [(result, "output", outputs), (given, "input", inputs)]:
            if not isinstance(name, str) or name not in infos:
                raise InputError(
                    f"carry names the {side} {name!r}, but the model's {side}s are {list(infos)}"
                )
        old, new = inputs[given], outputs[result]
        is_tensor = old.kind == new.kind == "tensor" and old.dtype == new.dtype and not old.dtype.hasobject
        sizes = zip(old.shape or (), new.shape or (), strict=False)
        has_rank = not old.shape or not new.shape or len(old.shape) == len(new.shape)
        if not (is_tensor and has_rank and all(None in pair or pair[0] == pair[1] for pair in sizes)):
            found = " to ".join(f"{x.name!r} ({x.dtype.name}{list(x.shape or '?')})" for x in (new, old))
            raise InputError(f"cannot carry {found}: both must be tensors of numbers, of one type and shape")
    expect(len({*(carry or {}).values()}) == len(carry or {}), "carry", "one output for each input", carry)
    return tuple((name, carry[name]) for name in outputs if name in (carry or {}))


class _OnDevice:
    """The first elements along each axis of a tensor in a device's memory."""

    __slots__ = ("_allocation", "_whole", "address", "dtype", "memory", "shape")

    def __init__(self, allocation: Allocation, whole: Resident, shape: tuple[int, ...]) -> None:
        self._allocation, self._whole, self.shape = allocation, whole, shape
        self.address, self.memory, self.dtype = allocation.address, whole.memory, whole.dtype

    @staticmethod
    def empty(memory: Memory, shape: tuple[int, ...], dtype: DType) -> _OnDevice:
        allocation = Allocation(memory, memory, max(math.prod(shape) * dtype.itemsize, 1))
        return _OnDevice(allocation, Resident(memory, allocation.buffer, shape, dtype), shape)

    def start_with(self, content: Array) -> _OnDevice:
        """Copy `content` to the first elements, and return those."""
        if content.size:
            _corner(whole := np.empty(self.shape, self.dtype), content.shape)[...] = content
            self.memory.upload(whole, self._whole.tensor)
        return _OnDevice(self._allocation, self._whole, content.shape)

    def first(self, axis: int, count: int) -> _OnDevice:
        shape = self.shape
        return _OnDevice(
            self._allocation, self._whole, (*shape[:axis], min(count, shape[axis]), *shape[axis + 1 :])
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return _corner(np.asarray(self._whole), self.shape)


class _Carried:
    """One tensor. `content` is a part of `store`, which may have room for more."""

    def __init__(self, info: TensorInfo, output: str) -> None:
        self.info, self.output = info, output
        self.content: Array | _OnDevice | None = None
        self.store: Array | _OnDevice | None = None
        self.home: Array | None = None
        """The caller's array, if it is bound to both ends."""
        self.spare: Array | None = None
        self.older: Array | None = None
        """Flat memory for results that cannot be computed in place. The two take turns."""
        self.axis: int | None = None

    def start(self, first: Array) -> None:
        """Take a first value. Memory from before is used again, if it is large enough."""
        if first is not self.home:
            if (
                not isinstance(self.store, np.ndarray)
                or self.store.ndim != first.ndim
                or any(map(int.__gt__, first.shape, self.store.shape))
            ):
                self.store = empty(first.shape, self.info.dtype)
            _corner(self.store, first.shape)[...] = first
        else:
            self.store = first
        self.content = _corner(self.store, first.shape)

    def capacity_for(self, length: int, axis: int, least: int) -> int:
        assert self.store is not None
        if length <= self.store.shape[axis]:
            return int(self.store.shape[axis])
        return length if self.home is not None else max(2 * length, least)

    def lay_out(self, shape: tuple[int, ...], device: Memory | None = None) -> Any:
        """Make `store` have this shape, in the host's memory or a device's, and return the content in it."""
        assert self.content is not None and self.store is not None
        if self.store.shape != shape or getattr(self.store, "memory", None) is not device:
            if self.home is not None:
                has = f"shares an array of {list(self.home.shape)} with its input"
                problem = f"output {self.output!r} needs the shape {list(shape)}, but {has}"
                raise OutputSizeError(problem, self.output, shape, math.prod(shape) * self.home.itemsize)
            limits.check_tensor(shape, self.store.dtype.itemsize, f"the state {self.output!r}")
            old = np.asarray(self.content)
            if device:
                moved = _OnDevice.empty(device, shape, old.dtype)
                self.store, self.content = moved, moved.start_with(old)
            else:
                (content := _corner(store := empty(shape, old.dtype), old.shape))[...] = old
                self.store, self.content = store, content
        return self.content


class CarriedState:
    """An execution's carried tensors. A failed run leaves them as they were, but for any overwritten part."""

    def __init__(self, description: Description, request: Request, first_variant: Variant | None) -> None:
        infos = {info.name: info for info in description.inputs}
        self.request, self._description = request, description
        if request.carries_float16:
            infos = {name: replace(info, dtype=np.dtype(np.float16)) for name, info in infos.items()}
        self.by_input = {given: _Carried(infos[given], result) for result, given in request.carried}
        self.by_output = {tensor.output: tensor for tensor in self.by_input.values()}
        self._starts = first_variant and [plan["start"] for plan in first_variant.carried]
        self._words: Any = None
        """Those of the context in which the tensors are bound now."""
        self._capacities: dict[int, int] = {}
        """By the word of each length that grows."""
        self._lengths: set[int] = set()
        """The words of the inputs' lengths, if all tensors grow in place."""

    def reset(self) -> None:
        for tensor in self.by_input.values():
            tensor.content = None

    def set_length(self, length: int) -> None:
        """Keep the first `length` positions of each tensor that grows. Runs must have written them."""
        for tensor in self.by_input.values():
            if tensor.content is not None and tensor.store is not None and tensor.axis is not None:
                tensor.content = _first(tensor.store, tensor.axis, length)

    def run_at(
        self, length: int, context: Context, inputs: Mapping[str, Any], control: Control
    ) -> list[Any] | None:
        """Run like the last time, after `length` positions, at a cost that the tensors do not add to.

        It returns the flat outputs without the carried ones, or `None` if that takes a full run. The inputs
        must have the model's types. Call `set_length` before the next full run.
        """
        if not self._lengths or context.tensors.words is not self._words:
            return None
        lengths = dict.fromkeys(self._lengths, length)
        control.prepare = lambda variant, _, feed: self._set_sizes(variant, feed, lengths)
        return context.run(Feed(self.request, [inputs.get(x, _UNREAD) for x in self.request.inputs]), control)

    def contents(
        self, items: Mapping[str, Any], first_value: Callable[[str], Array | None]
    ) -> dict[str, Any]:
        """Return each carried input of the next run, given the other inputs."""
        for number, (name, tensor) in enumerate(self.by_input.items()):
            if tensor.content is None:
                first, self._words = first_value(name), None
                shape = self._first_shape(number, tensor.info, items) if first is None else first.shape
                tensor.start(np.zeros(shape, tensor.info.dtype) if first is None else first)
        return {name: tensor.content for name, tensor in self.by_input.items()}

    def prepare(self, variant: Variant, words: Any, feed: Feed) -> bool:
        """Do `Variant.set_shapes`, and bind the tensors that stay in place. Put the others into `feed`."""
        tensors = [*zip(self.by_input.values(), variant.carried, strict=True)]
        if self._words is words and self._repeat(variant, feed):
            return True
        self._words, self._capacities = None, {}
        if not variant.set_shapes(words, feed.shapes):
            return False
        values: dict[int, int] = {}
        for tensor, plan in tensors:
            shape, axis, word = feed.shapes[plan["input"]], plan["axis"], plan["capacity"]
            port = variant.inputs[plan["input"]]
            device = None if port.memory == HOST else variant.targets.memories[port.memory]
            if word is not None:
                least = _LEAST_DEVICE_CAPACITY if device else _LEAST_CAPACITY
                needed = variant.outputs[plan["output"]].shape[axis]
                self._capacities[needed] = values.setdefault(
                    word, tensor.capacity_for(words[needed], axis, least)
                )
                shape = (*shape[:axis], values[word], *shape[axis + 1 :])
            tensor.axis, feed.arrays[plan["input"]] = axis, (content := tensor.lay_out(shape, device))
            words[port.base] = content.address if device else address_of(content)
        growing = [plan for plan in variant.carried if plan["capacity"] is not None]
        lengths = {variant.inputs[plan["input"]].shape[plan["axis"]] for plan in growing}
        self._words, self._lengths = words, lengths if len(growing) == len(tensors) else set()
        return variant.set_words(words, values)

    def destination(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return where a run writes a carried output that cannot stay in place."""
        tensor, count = self.by_output[name], math.prod(shape)
        if tensor.spare is None or tensor.spare.size < count:
            limits.check_tensor(shape, dtype.itemsize, f"the state {name!r}")
            tensor.spare = empty(count if tensor.axis is None else 2 * count, dtype)
        return tensor.spare[:count].reshape(shape)

    def advance(self, outputs: dict[str, Any], variant: Variant | None) -> None:
        """Take a successful run's results as the next inputs. `variant` is `None` if NumPy evaluated it."""
        for number, (name, tensor) in enumerate(self.by_output.items()):
            result, plan = outputs[name], variant and variant.carried[number]
            if variant and plan and plan["is_shared"]:
                assert tensor.store is not None
                axis, shape = plan["axis"], variant.outputs[plan["output"]].shape
                whole = tensor.store if axis is None else _first(tensor.store, axis, self._words[shape[axis]])
                outputs[name] = tensor.content = whole
            elif tensor.home is not None:
                tensor.lay_out(result.shape)[...] = result
                outputs[name] = tensor.home
            else:  # In one statement, which Ctrl-C cannot split.
                tensor.spare, tensor.older, tensor.store, tensor.content = (
                    tensor.older,
                    tensor.spare,
                    result,
                    result,
                )
        self._words = self._words if variant else None

    def _repeat(self, variant: Variant, feed: Feed) -> bool:
        """Prepare as last time, if all tensors stay in place and have room."""
        sizes: dict[int, int] = {}
        for plan in variant.carried:
            if not plan["is_shared"]:
                return False
            if (axis := plan["axis"]) is not None:
                sizes[variant.inputs[plan["input"]].shape[axis]] = feed.shapes[plan["input"]][axis]
        return self._set_sizes(variant, feed, sizes)

    def _set_sizes(self, variant: Variant, feed: Feed, lengths: Mapping[int, int]) -> bool:
        """Write the other inputs' sizes and these, and return whether the guards hold and there is room."""
        sizes, words = dict[int, int](), self._words
        for index, port in variant.fed:
            if not fits(feed.shapes[index], variant.patterns[index]):
                return False
            sizes.update(zip(port.shape, feed.shapes[index], strict=True))
        sizes.update(lengths)
        return variant.set_words(words, sizes) and all(
            words[n] <= most for n, most in self._capacities.items()
        )

    def _first_shape(self, number: int, info: TensorInfo, items: Mapping[str, Any]) -> tuple[int, ...]:
        """Return the shape of the zeros that a tensor starts as."""
        flat: list[Any] = [
            items.get(name) for name in flat_names(self.request.inputs, self.request.structure)
        ]
        if self._starts and None not in self._starts[number]:
            sizes = [np.shape(flat[x[0]])[x[1]] if isinstance(x, list) else x for x in self._starts[number]]
        else:  # No program ties the dynamic dimension to another input's, so it is taken to be the batch.
            batch = next((item.shape[0] for item in flat if np.ndim(item)), None)
            sizes = [batch if size is None else size for size in info.shape or [None]]
            sizes = sizes if info.shape is not None and info.shape.count(None) < 2 else [None]
        if None in sizes:
            raise InputError(
                f"nothing tells the shape of the carried input {info.name!r}: bind its first value"
            )
        return tuple(sizes)


def _first(array: Array | _OnDevice, axis: int, count: int) -> Array | _OnDevice:
    if isinstance(array, _OnDevice):
        return array.first(axis, count)
    return array[(slice(None),) * axis + (slice(count),)]


def _corner(store: Array, shape: Sequence[int]) -> Array:
    """Return the first elements along each axis."""
    index: Any = (*map(slice, shape), ...)
    part: Array = store[index]
    return part
