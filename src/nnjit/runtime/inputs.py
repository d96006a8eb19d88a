"""Checks a caller's inputs, and turns them into the arrays that kernels read."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np

from nnjit import dlpack
from nnjit.errors import InputError, StateError, expect, wrap_errors
from nnjit.runtime.memory import Memory, Resident
from nnjit.runtime.raw import MappedDescriptor, is_vector_of, plain_bytes, typed
from nnjit.runtime.threads import Gate
from nnjit.types import (
    Array,
    Description,
    DType,
    Pattern,
    Request,
    TensorInfo,
    fits,
    integer_range,
    is_float,
    is_integer,
)

T = TypeVar("T")
Direction: TypeAlias = Literal["input", "output"]
Key: TypeAlias = str | int


class Feed:
    """The inputs of one run, in the order and the form that variants take."""

    def __init__(self, request: Request, arrays: list[Any], buffers: Sequence[Buffer] = ()) -> None:
        self.request, self.arrays = request, arrays
        """Flat and dense, each of its input's type: an array or a `Resident`."""
        self.shapes = tuple([array.shape for array in arrays])
        self.buffers = buffers
        """The imported ones that the run uses."""

    @property
    def gates(self) -> list[Gate]:
        return [buffer._gate for buffer in self.buffers]


class Feeder:
    """Checks and converts what callers give as a network's inputs."""

    def __init__(self, description: Description, owner: object, memories: Collection[Memory]) -> None:
        self.inputs = {info.name: info for info in description.inputs}
        self.overridable = {info.name: info for info in description.overridable}
        self.initial_state = list(description.variables.values())
        self.plain_request = Request.default(description)
        self._variables = tuple(description.variables)
        self.owner, self.memories = owner, memories
        """Networks with the same `owner` can use each other's buffers."""

    def read(self, inputs: Any, *, copy: bool = False) -> Feed:
        """Return the feed for what a caller gave.

        With `copy`, it shares memory only with imported buffers.
        """
        buffers: list[Buffer] = []

        def tensor(given: Any, info: TensorInfo) -> Array | Resident:
            what = f"input {info.name!r}"
            if info.map_types:
                return as_maps(given, info.kind == "map sequence", what)
            content = self.content_of(given, info.dtype, info.shape, what)
            check_shape(info, info.shape, content.shape, content.dtype)
            own = [given] if isinstance(given, Buffer) else []
            buffers.extend(own)
            is_usable = content.dtype == info.dtype and not self.why_copied(content, info.dtype)
            if is_usable and not info.dtype.hasobject and (own or not copy):
                return content
            array = accessing(own, convert, np.asarray(content), info.dtype, what)
            return array.copy() if copy and not own else array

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
        request = Request(
            (*items, *self._variables), structure, self.plain_request.outputs, resident_inputs=resident
        )
        return Feed(request, arrays, buffers)

    def content_of(self, given: Any, dtype: DType, pattern: Pattern | None, what: str) -> Array | Resident:
        """Return a caller's memory as it is now. Plain bytes take the type and the shape of their use.

        A device's tensor is imported anew for each run, which orders the run after its producer's stream.
        """
        if type(given) is np.ndarray:
            return given
        if isinstance(given, Buffer):
            return given._content(self.owner, dtype, pattern, what)
        if not dtype.hasobject and (raw := plain_bytes(given)) is not None:
            is_vector = not isinstance(given, bytes) and is_vector_of(raw, dtype, pattern)
            return raw if is_vector else typed(raw, dtype, pattern, what)
        if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack_device__"):
            with suppress(TypeError, BufferError, RuntimeError):  # Then it may still serve as an array.
                if given.__dlpack_device__()[0] not in dlpack.HOST:
                    return _wrap(given, self.memories)
        return as_array(given, dtype, what)

    def why_copied(self, content: Array | Resident, dtype: DType) -> str:
        """Return why a kernel cannot use `content` as it is, or an empty string if it can."""
        if content.dtype != dtype:
            is_swapped = not content.dtype.isnative
            return "its byte order is not native" if is_swapped else f"it is {content.dtype}, not {dtype}"
        if isinstance(content, Resident):
            is_reached = content.memory in self.memories
            return "" if is_reached else f"no backend of this network uses memory {content.memory.name!r}"
        if not content.flags.c_contiguous:
            return "it is not contiguous"
        return "" if content.flags.aligned else "it is misaligned"

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        names = list(self.inputs)
        if not isinstance(inputs, Mapping) or not all(type(key) is str for key in inputs):
            inputs = by_name(inputs, names, self.inputs | self.overridable, "input")
        missing = [name for name, info in self.inputs.items() if name not in inputs and not info.optional]
        unknown = [name for name in inputs if name not in self.inputs and name not in self.overridable]
        if missing or unknown:
            problems = [f"missing: {missing}"] * bool(missing) + [f"unknown: {unknown}"] * bool(unknown)
            raise InputError(f"the model takes the inputs {names}; {'; '.join(problems)}")
        return {name: inputs.get(name) for name in [*names, *(n for n in self.overridable if n in inputs)]}


def name_for(key: Any, indexed: Sequence[str], named: Container[str], side: Direction) -> str:
    """Return the name of the input or output that a name or an index stands for."""
    if isinstance(key, str) and key in named:
        return key
    if isinstance(key, int | np.integer) and 0 <= key < len(indexed):
        return indexed[int(key)]
    raise InputError(f"the model has no {side} {key!r}; its {side}s are {list(indexed)}")


def by_name(given: Any, indexed: Sequence[str], named: Container[str], side: Direction) -> dict[str, Any]:
    """Return the tensors in a mapping by key, in a sequence in the model's order, or the only one."""
    if isinstance(given, Mapping):
        found = {name_for(key, indexed, named, side): item for key, item in given.items()}
        if len(found) < len(given):
            raise InputError(f"an {side} is given twice, by name and by index: {list(given)}")
        return found
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) != len(indexed):
        verb = "takes" if side == "input" else "gives"
        problem = f"the model {verb} the {side}s {list(indexed)}, got {len(items)} of them."
        if len(indexed) == 1:
            problem += f" A list is the sequence of {side}s: wrap nested lists in another."
        raise InputError(problem)
    return dict(zip(indexed, items, strict=True))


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


class Buffer:
    """Made by `Network.import_buffer`. It goes wherever an array goes, and keeps its source alive."""

    def __init__(self, source: Any, owner: object, memories: Iterable[Memory]) -> None:
        is_mapped = isinstance(source, MappedDescriptor)
        raw = source.content if is_mapped else plain_bytes(source)
        content = _wrap(source, memories) if raw is None else raw
        self.shape: tuple[int, ...] = content.shape
        self.dtype: DType = content.dtype
        self._held: tuple[Any, Array | Resident] | None = source, content
        self._is_raw = raw is not None
        self._dma_buf: MappedDescriptor | None = source if is_mapped and source.is_dma_buf else None
        self._owner, self._gate = owner, Gate("the buffer")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def close(self) -> None:
        """Wait for the runs that use this buffer, then let go of its source."""
        self._gate.close()
        self._held = self._dma_buf = None

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nnjit.Buffer {self.dtype.name}{list(self.shape)}>"

    @property
    def _whole(self) -> Array | Resident:
        """Only for a caller inside the gate."""
        assert self._held
        return self._held[1]

    def _content(self, user: object, dtype: DType, pattern: Pattern | None, what: str) -> Array | Resident:
        held = self._held
        if user is not self._owner:
            raise StateError("the buffer was imported by a network of another runtime")
        if held is None:
            raise StateError("the buffer is closed")
        source, content = held
        if not self._is_raw or dtype.hasobject or not isinstance(content, np.ndarray):
            return content
        is_vector = not isinstance(source, MappedDescriptor) and is_vector_of(content, dtype, pattern)
        return content if is_vector else typed(content, dtype, pattern, what)


def importable(source: Any, offset: int, size: int | None) -> Any:
    """Return what a `Buffer` is made of: the mapping of a file descriptor, or else `source` itself."""
    if type(source) is int:
        return MappedDescriptor(source, offset, size)
    expect(
        (offset, size) == (0, None), "a source with an offset or a size", "a file descriptor", type(source)
    )
    return source


def accessing(buffers: Iterable[Buffer], work: Callable[..., T], *arguments: Any) -> T:
    """Do `work`, which reads or writes `buffers`, within the synchronisation that any dma-bufs need."""
    for dma_buf in {buffer._dma_buf for buffer in buffers}:
        if dma_buf:
            work, arguments = dma_buf.access, (work, *arguments)
    return work(*arguments)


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


_ONLY_STR = {str}
DENSE = 0x101
"""NumPy's flags for C order and element alignment."""


def as_array(given: Any, dtype: DType, what: str) -> Array:
    """`given` as an array, with no copy if it has memory of its own. Python's numbers become `dtype`."""
    if type(given) is np.ndarray:
        return given
    try:
        if hasattr(given, "__array__") or hasattr(given, "__array_interface__"):
            return np.asarray(given)
        if hasattr(given, "__dlpack__"):
            return dlpack.host_array(given)
        array = np.asarray(given, object if dtype.hasobject else None)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    if array.dtype not in (np.bool_, np.int64, np.uint64, np.float64):
        return array
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    if not is_float(dtype) and not np.array_equal(typed, array):
        raise InputError(f"{what} must be {dtype.name}, which cannot hold all of the numbers given")
    return typed


def is_convertible(source: DType, target: DType) -> bool:
    return source == target or _family(source) == _family(target)


def convert(array: Array, dtype: DType, what: str) -> Array:
    """A dense array of `dtype`: `array` itself if it is one."""
    if not is_convertible(array.dtype, dtype):
        raise InputError(f"{what} must be {dtype.name}, got {array.dtype.name}. Convert it with astype.")
    if dtype.hasobject:
        array = array.astype(object, copy=False)
        if not holds_strings(array):
            raise InputError(f"{what} must hold strings")
    if array.dtype == dtype:
        return array if array.flags.num & DENSE == DENSE else array.copy()
    if is_integer(dtype) and array.size:
        low, high = integer_range(dtype)
        array = array if array.dtype.kind in "iu" else array.astype(np.int8)
        if outside := [n for n in (int(array.min()), int(array.max())) if not low <= n <= high]:
            raise InputError(f"{what} must be {dtype.name}, which cannot hold {outside[0]}")
    elif dtype.kind in "SU" and (needed := array.astype(dtype.kind).dtype).itemsize > dtype.itemsize:
        raise InputError(f"{what} is {dtype}, and its strings need {needed}")
    elif is_float(dtype) and array.itemsize <= 2 and dtype.itemsize <= 2:
        array = array.astype(np.float32)  # The narrow types do not all convert to each other.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def holds_strings(objects: Array) -> bool:
    kinds = {*map(type, objects.ravel().tolist())}
    return kinds == _ONLY_STR or all(issubclass(kind, str | bytes) for kind in kinds)


def _family(dtype: DType) -> str:
    if dtype.kind in "OSUT":
        return "string"
    return "float" if is_float(dtype) else "integer" if is_integer(dtype) else dtype.kind


def as_maps(given: Any, is_sequence: bool, what: str) -> Array:
    """Return a copy of a dict, or of a list of dicts, as an array of objects."""
    maps = given if is_sequence else [given]
    if not isinstance(maps, list | tuple) or not all(isinstance(item, Mapping) for item in maps):
        wanted = "a list of dicts" if is_sequence else "a dict"
        raise InputError(f"{what} must be {wanted}, got {type(given).__name__}")
    return np.array([*map(dict, maps)], object).reshape(-1 if is_sequence else ())
