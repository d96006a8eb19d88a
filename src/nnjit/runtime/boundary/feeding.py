"""Check the inputs of a run and put them in the order and the form that plans take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.formats.model import TensorInfo
from nnjit.compiler.graph import Array, DType
from nnjit.errors import InputError
from nnjit.plan.backend import wrap_errors
from nnjit.plan.memory import Memory
from nnjit.runtime.boundary.buffer import Buffer, Resident, content_of
from nnjit.runtime.boundary.conversion import DENSE, as_maps, convert
from nnjit.runtime.bounded import SHAPES_KEPT, Bounded
from nnjit.runtime.loading.source import Description
from nnjit.runtime.process.gate import Gate
from nnjit.runtime.variants.request import Pattern, Request, fits


@dataclass(slots=True)
class Feed:
    request: Request
    arrays: list[Any]
    """Flat and dense, each of its input's type: an array or a `Resident`."""
    shapes: tuple[tuple[int, ...], ...]
    gates: Sequence[Gate] = ()
    """Those of the imported buffers that the run uses."""


class Feeder:
    def __init__(self, description: Description, owner: Gate, memories: Collection[Memory]) -> None:
        self.inputs = {info.name: info for info in description.inputs}
        self.overridable = {info.name: info for info in description.overridable}
        self.initial_state = list(description.variables.values())
        self._variables = tuple(description.variables)
        self._outputs = tuple(info.name for info in description.outputs)
        self._owner, self._memories = owner, memories
        self._dtypes = [info.dtype for info in description.inputs]
        self._patterns = [info.shape for info in description.inputs]
        self._plain = default_request(description)
        self._has_plain_inputs = not description.variables and all(
            info.kind == "tensor" and not info.dtype.hasobject for info in description.inputs
        )
        self._fitting: Bounded[tuple[tuple[int, ...], ...], None] = Bounded(SHAPES_KEPT)

    def read(self, inputs: Any) -> Feed:
        """Arrays that need no conversion take a short cut."""
        if type(inputs) is dict:
            arrays = [*map(inputs.get, self.inputs)] if len(inputs) == len(self._dtypes) else []
        else:
            arrays = [*inputs] if type(inputs) is list or type(inputs) is tuple else [inputs]
        if len(arrays) != len(self._dtypes) or not arrays:
            return self.read_carefully(inputs)
        shapes: tuple[tuple[int, ...], ...] = ()
        for array, dtype in zip(arrays, self._dtypes):  # noqa: B905 - checked above, and a keyword is slow
            if type(array) is not np.ndarray or array.dtype != dtype or array.flags.num & DENSE != DENSE:
                return self.read_carefully(inputs)
            shapes += (array.shape,)
        if shapes not in self._fitting:
            if not self._has_plain_inputs or not all(map(fits, shapes, self._patterns)):
                return self.read_carefully(inputs)
            self._fitting.put(shapes, None)
        return Feed(self._plain, arrays, shapes)

    def read_carefully(self, inputs: Any, *, copy: bool = False) -> Feed:
        """With `copy`, the feed shares memory only with imported buffers."""
        buffers: list[Buffer] = []

        def tensor(given: Any, info: TensorInfo) -> Array | Resident:
            what = f"input {info.name!r}"
            if info.map_types:
                return as_maps(given, info.kind == "map sequence", what)
            if isinstance(given, Buffer):
                buffers.append(given)
                content = given._content(self._owner, info.dtype, info.shape)
            else:
                content = content_of(given, info.dtype, what, self._memories)
            check_shape(info, info.shape, content.shape, content.dtype)
            is_copied = copy and not isinstance(given, Buffer)
            if isinstance(content, Resident) and content.dtype == info.dtype and not is_copied:
                return content
            array = convert(np.asarray(content), info.dtype, what)
            return array.copy() if is_copied else array

        items: dict[str, Any] = {}
        for name, given in self._by_name(inputs).items():
            info = self.inputs.get(name) or self.overridable[name]
            with wrap_errors(f"reading input {name!r}"):
                items[name] = map_item(given, info, tensor)
        return self.assemble(items, self.initial_state, buffers)

    def assemble(self, items: Mapping[str, Any], state: Sequence[Array], buffers: Sequence[Buffer]) -> Feed:
        """`items` are already converted, and in order."""
        given = [*items.values(), *state]
        structure = tuple(len(item) if isinstance(item, list) else item is not None for item in given)
        arrays = [a for item in given for a in (item if isinstance(item, list) else [item]) if a is not None]
        resident = tuple((i, a.memory.name) for i, a in enumerate(arrays) if isinstance(a, Resident))
        request = Request((*items, *self._variables), structure, self._outputs, resident_inputs=resident)
        return Feed(
            request, arrays, tuple(array.shape for array in arrays), [buffer._gate for buffer in buffers]
        )

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        names = list(self.inputs)
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                problem = f"the model takes the inputs {names}, got {len(given)} of them."
                if len(names) == 1:
                    problem += " A list is the sequence of inputs: wrap nested lists in another."
                raise InputError(problem)
            return dict(zip(names, given, strict=True))
        missing = [name for name, info in self.inputs.items() if name not in inputs and not info.optional]
        unknown = [name for name in inputs if name not in self.inputs and name not in self.overridable]
        if missing or unknown:
            problems = [f"missing: {missing}"] * bool(missing) + [f"unknown: {unknown}"] * bool(unknown)
            raise InputError(f"the model takes the inputs {names}; {'; '.join(problems)}")
        return {name: inputs.get(name) for name in [*names, *(n for n in self.overridable if n in inputs)]}


def default_request(description: Description) -> Request:
    """For a run that feeds a tensor to each input and asks for the model's outputs."""
    inputs = (*(info.name for info in description.inputs), *description.variables)
    return Request(inputs, (True,) * len(inputs), tuple(info.name for info in description.outputs))


def map_item(given: Any, info: TensorInfo, tensor: Callable[[Any, TensorInfo], Any]) -> Any:
    """Apply `tensor(part, info)` to a tensor, or to each item of a sequence."""
    if given is None and not info.optional:
        raise InputError(f"input {info.name!r} is not optional, got None")
    if given is None or info.kind != "sequence":
        return None if given is None else tensor(given, info)
    if not isinstance(given, list | tuple):
        raise InputError(f"input {info.name!r} is a sequence and must be a list, got {type(given).__name__}")
    return [tensor(part, info) for part in given]


def checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    is_sequence = isinstance(shape, Sequence) or getattr(shape, "ndim", None) == 1
    if not is_sequence or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InputError(f"a shape for input {name!r} must be whole numbers, 0 or more, got {shape!r}")
    return tuple(map(int, shape))


def check_shape(info: TensorInfo, pattern: Pattern | None, shape: tuple[int, ...], dtype: DType) -> None:
    if pattern is None or fits(shape, pattern):
        return
    labels = dict(enumerate(info.dim_names))
    wanted = ", ".join(str(labels.get(i) or "?") if n is None else str(n) for i, n in enumerate(pattern))
    message = f"input {info.name!r} must be {info.dtype.name}[{wanted}], got {dtype.name}{list(shape)}."
    for order, place in [((0, 3, 1, 2), "last"), ((0, 2, 3, 1), "first")]:
        if len(shape) == 4 and fits([shape[axis] for axis in order], pattern):
            raise InputError(f"{message}\nThe channels seem to be {place}: try transpose{order}.")
    if fits((1, *shape), pattern):
        message += "\nThe batch axis seems to be missing: try array[None]."
    raise InputError(message)
