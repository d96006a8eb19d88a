"""The outputs that an execution feeds back as inputs, and the memory in which they stay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.errors import InputError, OutputSizeError, expect
from nnjit.runtime.memory import empty
from nnjit.runtime.variants import Variant
from nnjit.types import Array, Description, DType, Request, TensorInfo, flat_names

_LEAST_CAPACITY = 64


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


class _Carried:
    """One tensor. `content` is a part of `store`, which may have room for more."""

    def __init__(self, info: TensorInfo, output: str) -> None:
        self.info, self.output = info, output
        self.content: Array | None = None
        self.store: Array | None = None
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
                self.store is None
                or self.store.ndim != first.ndim
                or any(map(int.__gt__, first.shape, self.store.shape))
            ):
                self.store = empty(first.shape, first.dtype)
            _corner(self.store, first.shape)[...] = first
        else:
            self.store = first
        self.content = _corner(self.store, first.shape)

    def lay_out(self, shape: tuple[int, ...]) -> Array:
        """Make `store` have this shape, and return the content in it."""
        assert self.content is not None and self.store is not None
        if self.store.shape != shape:
            if self.home is not None:
                has = f"shares an array of {list(self.home.shape)} with its input"
                problem = f"output {self.output!r} needs the shape {list(shape)}, but {has}"
                raise OutputSizeError(problem, self.output, shape, math.prod(shape) * self.home.itemsize)
            limits.check_tensor(shape, self.store.itemsize, f"the state {self.output!r}")
            store = empty(shape, self.store.dtype)
            _corner(store, self.content.shape)[...] = self.content
            self.store, self.content = store, _corner(store, self.content.shape)
        return self.content


class CarriedState:
    """An execution's carried tensors. A failed run leaves them as they were, but for any overwritten part."""

    def __init__(self, description: Description, request: Request, first_variant: Variant | None) -> None:
        infos = {info.name: info for info in description.inputs}
        self.request, self._description = request, description
        self.by_input = {given: _Carried(infos[given], result) for result, given in request.carried}
        self.by_output = {tensor.output: tensor for tensor in self.by_input.values()}
        self._starts = first_variant and [plan["start"] for plan in first_variant.carried]
        self._shared: set[str] = set()

    def reset(self) -> None:
        for tensor in self.by_input.values():
            tensor.content = None

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` positions of each tensor that grows."""
        for tensor in self.by_input.values():
            if tensor.content is not None and tensor.axis is not None:
                tensor.content = tensor.content[(*[slice(None)] * tensor.axis, slice(length))]

    def contents(
        self, items: Mapping[str, Any], first_value: Callable[[str], Array | None]
    ) -> dict[str, Array]:
        """Return each carried input of the next run, given the other inputs."""
        for number, (name, tensor) in enumerate(self.by_input.items()):
            if tensor.content is None:
                first = first_value(name)
                shape = self._first_shape(number, tensor.info, items) if first is None else first.shape
                tensor.start(np.zeros(shape, tensor.info.dtype) if first is None else first)
        return {name: tensor.content for name, tensor in self.by_input.items()}  # type: ignore[misc]

    def prepare(
        self, variant: Variant, words: Any, arrays: list[Any], shapes: Sequence[Sequence[int]]
    ) -> bool:
        """Do `Variant.set_shapes`, and replace the carried ones of `arrays` by the layout that it needs."""
        tensors = [*zip(self.by_input.values(), variant.carried, strict=True)]
        if not variant.set_shapes(words, shapes):
            return False
        capacities: dict[int, int] = {}
        for tensor, plan in tensors:
            if (word := plan["capacity"]) is not None and word not in capacities:
                assert tensor.store is not None
                axis = plan["axis"]
                needed, capacity = (
                    words[variant.outputs[plan["output"]].shape[axis]],
                    tensor.store.shape[axis],
                )
                roomy = needed if tensor.home is not None else max(2 * needed, _LEAST_CAPACITY)
                capacities[word] = capacity if needed <= capacity else roomy
        for tensor, plan in tensors:
            shape, tensor.axis = tuple(shapes[plan["input"]]), plan["axis"]
            if (word := plan["capacity"]) is not None:
                shape = (*shape[: plan["axis"]], capacities[word], *shape[plan["axis"] + 1 :])
            arrays[plan["input"]] = tensor.lay_out(shape)
        self._shared = {tensor.output for tensor, plan in tensors if plan["is_shared"]}
        return variant.set_words(words, capacities)

    def destination(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return where a run writes a carried output."""
        tensor, count = self.by_output[name], math.prod(shape)
        if name in self._shared:
            assert tensor.store is not None
            return _corner(tensor.store, shape)
        if tensor.spare is None or tensor.spare.size < count:
            limits.check_tensor(shape, dtype.itemsize, f"the state {name!r}")
            tensor.spare = empty(count if tensor.axis is None else 2 * count, dtype)
        return tensor.spare[:count].reshape(shape)

    def advance(self, outputs: dict[str, Any]) -> None:
        """Take a successful run's results as the next inputs."""
        for name, tensor in self.by_output.items():
            result = outputs[name]
            if name in self._shared:
                tensor.content = result
            elif tensor.home is not None:
                tensor.lay_out(result.shape)[...] = result
                outputs[name] = tensor.home
            else:
                tensor.spare, tensor.older, tensor.store, tensor.content = (
                    tensor.older,
                    tensor.spare,
                    result,
                    result,
                )
        self._shared = set()

    def _first_shape(self, number: int, info: TensorInfo, items: Mapping[str, Any]) -> tuple[int, ...]:
        """Return the shape of the zeros that a tensor starts as."""
        flat: list[Any] = [
            items.get(name) for name in flat_names(self.request.inputs, self.request.structure)
        ]
        if self._starts:
            sizes = [np.shape(flat[x[0]])[x[1]] if isinstance(x, list) else x for x in self._starts[number]]
        else:  # The model compiles only in its first run, so a dynamic dimension is taken to be the batch.
            batch = next((item.shape[0] for item in flat if np.ndim(item)), None)
            sizes = [batch if size is None else size for size in info.shape or [None]]
            sizes = sizes if info.shape is not None and info.shape.count(None) < 2 else [None]
        if None in sizes:
            raise InputError(
                f"nothing tells the shape of the carried input {info.name!r}: bind its first value"
            )
        return tuple(sizes)


def _corner(store: Array, shape: Sequence[int]) -> Array:
    """Return the first elements along each axis."""
    index: Any = (*map(slice, shape), ...)
    part: Array = store[index]
    return part
