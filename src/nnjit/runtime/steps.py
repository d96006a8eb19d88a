"""The steps that an image hands back to Python: NumPy nodes, plug-ins, copies and GPU launches."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.abi import Slot, Status, Word
from nnjit.errors import wrap_errors
from nnjit.lazy import importing
from nnjit.runtime.backends import Targets
from nnjit.runtime.image import Image
from nnjit.runtime.memory import HOST, Buffers, Memory, address_of
from nnjit.types import Array, DType, dtype_named, read_only

_HANDLE = np.dtype(np.int64)


class Port(NamedTuple):
    """A dense tensor of a run. All but its memory and its type are numbers of words."""

    memory: str
    dtype: DType
    shape: Sequence[int]
    base: int
    offset: int
    nbytes: int
    is_late: bool
    """Whether data decides its size."""

    @staticmethod
    def of(fields: Sequence[Any]) -> Port:
        memory, dtype, *words = fields
        return Port(memory, dtype_named(dtype), *words)

    def shape_in(self, words: Sequence[int]) -> tuple[int, ...]:
        return tuple([words[axis] for axis in self.shape])


class Control:
    """What a caller asks of one run, beyond its outputs."""

    def __init__(self, deadline: float | None = None, destinations: Callable[..., Any] | None = None) -> None:
        self.deadline = deadline
        """On the clock of `time.monotonic`."""
        self.destinations = destinations
        """Takes an output's name, shape, type and memory, and returns the caller's tensor for it, or `None`.
        """
        self.prepare: Callable[..., bool] | None = None
        """Does `Variant.set_shapes` for a run with carried tensors, and lays those out."""
        self.on_step: Callable[..., None] | None = None
        """Takes each step's description, start, duration, flops and bytes, after the run."""
        self.hold: Callable[[Callable[..., int]], None] | None = None
        """Takes a launch of `cuda`, which is then not made: see its launcher."""
        self.spans: dict[int, tuple[int, int]] = {}
        """The first start and the total duration of each step that native code cannot time."""

    def add_span(self, step: int, start: int, duration: int) -> None:
        first, total = self.spans.get(step, (start, 0))
        self.spans[step] = first, total + duration


class FallbackWatch:
    """Times the nodes that fell back to NumPy, and warns once if they take over a tenth of the runs."""

    _LEAST_NS = 10_000_000
    """Less time than this may be one page fault or context switch."""

    def __init__(self, nodes: Mapping[int, str], warn: Callable[[str], None]) -> None:
        self.nodes, self._warn = nodes, warn
        """By step, the description of each node that is watched. There is none after the warning."""
        self._durations, self._total = dict.fromkeys(nodes, 0), 0

    def add_step(self, step: int, duration: int) -> None:
        self._durations[step] += duration

    def add_run(self, duration: int) -> None:
        self._total += duration
        if (spent := sum(self._durations.values())) > max(self._LEAST_NS, self._total // 10):
            nodes, self.nodes = self.nodes, {}
            if slowest := nodes.get(max(self._durations, key=self._durations.__getitem__)):
                share = min(spent / self._total, 1)
                self._warn(
                    f"{share:.0%} of the time goes to the slow 'reference' backend, most for node {slowest}"
                )


class Tensors:
    """Turns ports into the tensors of their memories, for one context.

    In memory, a string or a map is a handle: its position in a table that lasts for one run. A string
    that equals one of the constants always has that one's handle.
    """

    def __init__(self, words: Array, variant: Any, buffers: Buffers) -> None:
        self.words: Any = words.data
        self.memories: Mapping[str, Memory] = variant.targets.memories
        self.owners: dict[int, Any] = {}
        """By base word, the buffer behind each input, output and imported tensor of the current run."""
        self._constants: Mapping[int, Any] = variant.constants
        self._slots: Mapping[int, str] = variant.slots
        self._buffers, self._handles = buffers, variant.handles
        self._objects: Array = variant.objects
        self._object_count = self._constant_count = len(self._objects)

    def clear(self) -> None:
        """Let go of all that the last run used."""
        self.owners.clear()
        if self._object_count > self._constant_count:
            self._objects[self._constant_count : self._object_count] = None
            self._object_count = self._constant_count

    def bind_buffers(self) -> None:
        numbers = dict.fromkeys(self.memories, 0)
        for slot, memory in self._slots.items():
            self.words[slot + Slot.NUMBER] = numbers[memory]
            self._bind(slot)
            numbers[memory] += 1

    def reserve(self, slot: int, nbytes: int, kept: int = 0) -> None:
        """Make a buffer hold at least `nbytes`, of which the first `kept` stay as they are."""
        if self.words[slot + Slot.CAPACITY] < nbytes:
            self.words[slot + Slot.CAPACITY] = 0  # In case there is no memory.
            self._buffers.grow(self._key(slot), nbytes, kept)
            self._bind(slot)

    def get(self, port: Port, shape: tuple[int, ...] | None = None) -> Any:
        shape = port.shape_in(self.words) if shape is None else shape
        if port.base in self._slots:
            owner = self._buffers.allocations[self._key(port.base)].buffer
        else:
            owner = self.owners[port.base] if port.base in self.owners else self._constants[port.base]
        offset = 0 if 0 in shape else self.words[port.offset]
        return self.memories[port.memory].tensor(owner, offset, shape, stored_type(port.dtype))

    def take(self, port: Port) -> Array | None:
        """Return a late result together with its buffer, or `None` if it must be copied."""
        array: Array = self.get(port)
        if port.base not in self._slots or not self._buffers.give_away(self._key(port.base), array.nbytes):
            return None
        self._bind(port.base)
        return array

    def read(self, port: Port) -> Array:
        return self.decode(self.get(port)) if port.dtype.hasobject else self.get(port)

    def write(self, port: Port, array: Array, shape: tuple[int, ...] | None = None) -> None:
        np.copyto(self.get(port, shape), self.encode(array) if port.dtype.hasobject else array)

    def encode(self, objects: Array) -> Array:
        start, end = self._object_count, self._object_count + objects.size
        if end > len(self._objects):
            self._objects = np.concatenate([self._objects[:start], np.empty(end, object)])
        self._objects[start:end], self._object_count = (flat := objects.reshape(-1)), end
        if self._handles and objects.size and isinstance(flat[0], str | bytes):
            handles = map(self._handles.get, flat.tolist(), range(start, end))
            return np.fromiter(handles, _HANDLE, end - start).reshape(objects.shape)
        return np.arange(start, end, dtype=_HANDLE).reshape(objects.shape)

    def decode(self, handles: Array) -> Array:
        return self._objects[handles.reshape(-1)].reshape(handles.shape)

    def _key(self, slot: int) -> tuple[str, int]:
        return self._slots[slot], self.words[slot + Slot.NUMBER]

    def _bind(self, slot: int) -> None:
        found = self._buffers.allocations.get(self._key(slot))
        self.words[slot + Slot.ADDRESS] = found.address if found else 0
        self.words[slot + Slot.CAPACITY] = found.nbytes if found else 0


def stored_type(dtype: DType) -> DType:
    return _HANDLE if dtype.hasobject else dtype


Action: TypeAlias = Callable[[Tensors, Control | None], int | None]
"""Performs a step. If the run cannot go on, it returns the `Status` that says why."""


class Failure(NamedTuple):
    """Why a run cannot go on."""

    status: int
    step: int
    detail: int

    def report(self, words: Any) -> int:
        words[Word.STEP], words[Word.DETAILS] = self.step, self.detail
        return self.status


Work: TypeAlias = Callable[[], Failure | None]


@dataclass(frozen=True)
class Detachable:
    """An action whose work another thread may do. `bind` takes from the run all that the run may change."""

    bind: Callable[[Tensors, Control | None], Work]

    def __call__(self, tensors: Tensors, control: Control | None) -> int | None:
        failure = self.bind(tensors, control)()
        return failure.report(tensors.words) if failure else None


def link_step(
    step: Mapping[str, Any], image: Image, targets: Targets, functions: Sequence[Any]
) -> Callable[[], Action]:
    """Do what all runs of a step share, and return a function that makes one context's action.

    `functions` are the Python objects that the compiler could not store: plug-ins' kernels and custom
    operators.
    """
    match step["kind"]:
        case "numpy":
            return lambda: _numpy_node(step, functions)
        case "plugin":
            return lambda: _plugin_call(step, functions[step["function"]])
        case "native":
            return lambda: _native_calls(step)
        case "move":
            return lambda: _move(step, targets.memories)
    backend = next(backend for backend in targets.backends if backend.name == step["backend"])
    with wrap_errors(f"linking a partition of backend {backend.name!r}"):
        executable = backend._link(step, [image.blobs[number] for number in step["modules"]])
    return lambda: _launch(step, executable.launcher())


def _numpy_node(step: Mapping[str, Any], functions: Sequence[Any]) -> Action:
    with importing:
        from nnjit.compiler.ops import stored

    op = functions[step["function"]] if "function" in step else stored.decode(step["op"])
    inputs, outputs = ([*map(Port.of, step[side])] for side in ("inputs", "outputs"))
    dtypes, symbols, learns = [port.dtype for port in outputs], step["symbols"], step["learns"]

    def run(tensors: Tensors, control: Control | None) -> int | None:
        words, arrays = tensors.words, [read_only(tensors.read(port)) for port in inputs]
        sizes = {name: words[word] for name, word in symbols}
        results = stored.run_node(op, step["node"], arrays, dtypes, sizes)
        if not learns:
            for port, result in zip(outputs, results, strict=True):
                tensors.write(port, result)
            return None
        if [result.ndim for result in results] != [*map(len, learns)]:
            return Status.GUARD
        for port, result, axes in zip(outputs, results, learns, strict=True):
            for word, size in zip(axes, result.shape, strict=True):
                words[word] = size
            tensors.reserve(port.base, result.nbytes + 1)
            tensors.write(port, result, result.shape)
        return None

    return run


def _plugin_call(step: Mapping[str, Any], kernel: Callable[..., object]) -> Action:
    inputs, outputs = ([*map(Port.of, step[side])] for side in ("inputs", "outputs"))

    activity = f"a run on backend {step['backend']!r}"

    def work(given: Sequence[Any], results: Sequence[Any]) -> None:
        with wrap_errors(activity):
            kernel(given, results)

    def bind(tensors: Tensors, control: Control | None) -> Work:
        with wrap_errors(activity):
            return partial(work, [*map(tensors.get, inputs)], [*map(tensors.get, outputs)])

    return Detachable(bind)


def _native_calls(step: Mapping[str, Any]) -> Action:
    """Call a function of the image that runs the steps of a native plug-in's partition."""
    steps, signature = (
        np.array([len(step["steps"]), *step["steps"]], np.int64),
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3),
    )

    def work(words: Any) -> Failure | None:
        culprit = signature(words[Word.CODE] + step["entry"])(address_of(words.obj), address_of(steps))
        return Failure(Status.PLUGIN_FAILED, culprit - 1, 0) if culprit else None

    return Detachable(lambda tensors, control: partial(work, tensors.words))


def _move(step: Mapping[str, Any], memories: Mapping[str, Memory]) -> Action:
    """Make a tensor available in another memory: by a mechanism that moves no byte, or else by a copy."""
    source, target, mechanism = Port.of(step["source"]), Port.of(step["target"]), step["mechanism"]
    origin, destination = memories[source.memory], memories[target.memory]

    def run(tensors: Tensors, control: Control | None) -> None:
        shape = source.shape_in(tensors.words)
        with wrap_errors(f"moving {step['tensor']!r} from {origin.name!r} to {destination.name!r}"):
            if mechanism:
                handle = origin.export_tensor(tensors.get(source), mechanism)
                imported = destination.import_tensor(handle, mechanism, shape, source.dtype)
                tensors.owners[target.base] = imported
                tensors.words[target.base] = destination._address(imported)
            elif origin.name == HOST:
                destination.upload(tensors.get(source), tensors.get(target))
            elif destination.name == HOST:
                origin.download(tensors.get(source), tensors.get(target))
            else:
                origin.download(tensors.get(source), relay := np.empty(shape, source.dtype))
                destination.upload(relay, tensors.get(target))

    return run


def _launch(step: Mapping[str, Any], launch: Callable[..., int | None]) -> Action:
    """Launch the GPU kernels that native code has recorded since the last launch."""
    records = Port.of(step["records"])

    def work(recorded: bytes, words: Sequence[int], control: Control | None) -> Failure | None:
        culprit = launch(recorded, words, control) if recorded else None
        return Failure(Status.BAD_INDEX, culprit - 1, -1) if culprit else None

    def bind(tensors: Tensors, control: Control | None) -> Work:
        words = tensors.words
        count, words[Word.RECORDED] = words[Word.RECORDED], 0
        return partial(work, tensors.get(records, (count,)).tobytes() if count else b"", words, control)

    return Detachable(bind)
