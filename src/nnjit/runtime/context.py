"""One variant in one workspace: the calls into its code, and the service that the code asks for."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nnjit import abi, deadline, limits
from nnjit.abi import CallWord, PortWord, Status, Word
from nnjit.errors import BackendError, InputError, OversizeError
from nnjit.lazy import importing
from nnjit.runtime.inputs import Feed, holds_strings
from nnjit.runtime.memory import (
    HOST,
    Allocator,
    Buffers,
    Memory,
    Recycler,
    Resident,
    address_of,
    aligned_bytes,
)
from nnjit.runtime.steps import Action, Control, Port, Tensors, stored_type
from nnjit.runtime.variants import MOST_VARIANTS, Variant
from nnjit.types import Array, flat_names

if TYPE_CHECKING:
    from nnjit.runtime.native import NativeLibrary
    from nnjit.runtime.overlap import Overlap

PAUSE_NS = 50_000_000
"""How often a long run returns to Python, so that Ctrl-C works."""

_SMALLEST_TAKEN = 1 << 18
"""Copying a smaller result takes less time than finding the next run another buffer."""

Lists: TypeAlias = Mapping[str, Sequence[Any] | None]
"""The outputs that a caller gets as lists, each with its keys for `as_list`."""


def as_list(array: Array, keys: Sequence[Any] | None) -> Any:
    """Return an array's items. With `keys`, each row becomes a dict."""
    return array.tolist() if keys is None else [*map(dict, map(zip, repeat(keys), array.tolist()))]


class Workspace:
    """The working memory of one run at a time, which the variants of a network share."""

    def __init__(self, memories: Mapping[str, Memory], allocators: Mapping[str, Allocator]) -> None:
        self.buffers = Buffers(memories, allocators)
        self.in_use = threading.Lock()
        """Held by the execution that owns this workspace, while it runs."""
        self._contexts: dict[Variant, Context] = {}
        self.context: Context | None = None
        self.call: Callable[..., dict[str, Any] | None] = _decline
        """Repeats the last run natively, on other inputs. It returns `None` for anything unusual."""

    def context_for(self, variant: Variant) -> Context:
        if self.context is None or self.context.variant is not variant:
            self.context, self.call = None, _decline
            if len(self._contexts) > MOST_VARIANTS:
                self._contexts.clear()
            if variant not in self._contexts:
                self._contexts[variant] = Context(variant, self.buffers)
            self._contexts[variant].tensors.bind_buffers()
            self.context = self._contexts[variant]
        return self.context

    def release(self) -> None:
        self.context, self.call = None, _decline
        self._contexts.clear()
        self.buffers.free()


def _decline(*arguments: object) -> None:
    return None


class Context:
    """The words of one variant's runs in one workspace."""

    def __init__(self, variant: Variant, buffers: Buffers) -> None:
        self.variant = variant
        self._array = aligned_bytes(variant.words.nbytes, 128).view(np.int64)  # Cores fetch lines in pairs.
        self._array[:], self._array[Word.PAUSE] = variant.words, PAUSE_NS
        self._address, self.tensors = address_of(self._array), Tensors(self._array, variant, buffers)
        self._words = self.tensors.words
        self._actions: dict[int, Action] = {}
        self._recyclers = [Recycler() for _ in variant.outputs]
        self._names = [*flat_names(variant.request.outputs, variant.structure)]
        self._ports_at = Counter(port.base for port in variant.outputs)
        self._call: Any = None
        self._overlap: Overlap | None = None
        if spans := variant.program.get("overlaps"):
            with importing:
                from nnjit.runtime import overlap

            self._overlap = overlap.Overlap(spans, self.tensors, variant.pool.helpers)
        if calls := variant.program.get("plugin_calls"):
            for name, address, _ in calls:
                self._words[address] = variant.targets.libraries[name].address
            states = [(variant.targets.libraries[name], state) for name, _, state in calls]
            weakref.finalize(self, _release_states, self._words, states).atexit = False
        self._has_objects = any(port.dtype.hasobject for port in (*variant.inputs, *variant.outputs))

    def run(self, feed: Feed, control: Control | None) -> list[Any] | None:
        """Return the flat outputs, or `None` if a guard does not hold."""
        variant, self._words[Word.CHECK] = self.variant, 0
        if control and control.prepare:
            if not control.prepare(variant, self._words, feed):
                return None
        elif not variant.set_shapes(self._words, feed.shapes):
            return None
        try:
            for index, port in variant.fed:
                given = feed.arrays[index]
                self._bind(port, self.tensors.encode(given) if port.dtype.hasobject else given)
            outputs: list[Any] = [None] * len(variant.outputs)
            for index, _ in variant.placed:
                outputs[index] = self._place_output(index, control)
            if control is None:
                is_done = self._finish(variant.run(self._address, 0), None)
            else:
                is_done = self._run_controlled(control)
            for index, port in variant.placed if is_done else ():
                outputs[index] = self._collect(port, outputs[index])
            return outputs if is_done else None
        finally:
            self.tensors.clear()

    def suits(self, tensors: Sequence[Array | Resident]) -> bool:
        """Return whether `tensors` are on devices, and are one for each port as the last run had it."""
        ports = (*self.variant.inputs, *self.variant.outputs)
        return len(tensors) == len(ports) and all(
            isinstance(tensor, Resident)
            and not port.is_late
            and (tensor.memory.name, tensor.dtype, tensor.shape)
            == (port.memory, port.dtype, port.shape_in(self._words))
            for port, tensor in zip(ports, tensors, strict=True)
        )

    def rerun(self, tensors: Iterable[Array | Resident]) -> bool:
        """Repeat the last run on tensors that suit it, and return whether its guards held."""
        try:
            for port, tensor in zip((*self.variant.inputs, *self.variant.outputs), tensors, strict=True):
                self._bind(port, tensor)
            return self._finish(self.variant.run(self._address, 0), None)
        finally:
            self.tensors.clear()

    def observed(self) -> dict[str, int]:
        """Return the sizes on which a guard on data has just failed."""
        symbols = (
            self.variant.report["checks"].get(str(self._words[Word.CHECK]), ())
            if self._words[Word.CHECK]
            else ()
        )
        return {name: self._words[word] for name, word in symbols}

    def native_call(self, state: Sequence[Array], counter: Array, lists: Lists) -> Callable[..., Any]:
        """Return a builtin `call(inputs[, bound])` that checks arrays, makes outputs and runs, all natively.

        `bound` has an array or `None` for each port. The function lives as long as this context.
        """
        if self._call is None:
            self._call = self._make_call(state, counter) if self._suits_native_call(state) else _decline
            if (self._has_objects or lists) and self._call is not _decline:
                self._call = _with_handles(self._call, self.variant, self.tensors, lists)
        return self._call  # type: ignore[no-any-return]

    def _bind(self, port: Port, tensor: Array | Resident) -> None:
        if isinstance(tensor, Resident):
            owner = tensor.tensor
            self._words[port.base] = tensor.memory._address(owner)
        else:
            owner, self._words[port.base] = tensor, address_of(tensor)
        self.tensors.owners[port.base] = owner

    def _place_output(self, index: int, control: Control | None) -> Array | Resident | None:
        port = self.variant.outputs[index]
        if port.is_late:
            return None
        shape, output = port.shape_in(self._words), None
        if control and control.destinations and index < len(self._names) and not port.dtype.hasobject:
            output = control.destinations(self._names[index], shape, port.dtype, port.memory)
        if output is None and self._words[port.nbytes] >= Recycler.SMALLEST:
            limits.check_tensor(shape, port.dtype.itemsize, "a result")
            output = self._recyclers[index].take(shape, stored_type(port.dtype))
        elif output is None:
            output = np.empty(shape, stored_type(port.dtype))
        self._bind(port, output)
        return output

    def _take_output(self, number: int) -> Array | None:
        """Return a large array for that port of the native call, or `None` if there is none to be had."""
        port = self.variant.outputs[index := number - len(self.variant.inputs)]
        if port.is_late:
            return self._take_late(port)
        if self._words[port.nbytes] <= limits.TENSOR_BYTES.most:
            with suppress(MemoryError):
                return self._recyclers[index].take(port.shape_in(self._words), port.dtype)
        return None

    def _collect(self, port: Port, output: Any) -> Any:
        if port.dtype.hasobject:
            return self.tensors.read(port)
        if not port.is_late:
            return output
        return self.tensors.get(port).copy() if (taken := self._take_late(port)) is None else taken

    def _take_late(self, port: Port) -> Array | None:
        """Return the result in the run's own buffer, if that is quicker than a copy and no other is there."""
        if self._words[port.nbytes] < _SMALLEST_TAKEN or self._ports_at[port.base] > 1:
            return None
        return self.tensors.take(port)

    def _run_controlled(self, control: Control) -> bool:
        words = self._words
        timings = np.zeros((self.variant.program["steps"], 4), np.int64) if control.on_step else None
        try:
            words[Word.TIMINGS] = 0 if timings is None else address_of(timings)
            self._check_deadline(control)
            return self._finish(self.variant.run(self._address, 0), control)
        finally:
            words[Word.TIMINGS], words[Word.PAUSE] = 0, PAUSE_NS
            if timings is not None:
                self._report_steps(timings, control)

    def _finish(self, status: int, control: Control | None) -> bool:
        """Serve the run until it ends, and return whether its guards held."""
        try:
            return self._serve(status, control)
        finally:
            if self._overlap:
                self._overlap.abandon()

    def _serve(self, status: int, control: Control | None) -> bool:
        words = self._words
        while status:
            if status == Status.HOST:
                status = self._perform(words[Word.STEP], control) or status
            elif status == Status.MEMORY:
                slot, nbytes, kept = words[Word.DETAILS : Word.DETAILS + 3]
                if nbytes > limits.TENSOR_BYTES.most and slot not in self.variant.program["arenas"]:
                    raise self._bad_size(f"{nbytes:,} bytes")
                self.tensors.reserve(slot, nbytes, kept)
            elif status == Status.THREADS:
                self.variant.pool.grow(words[Word.DETAILS])
            if status == Status.GUARD:
                return False
            if status == Status.PLUGIN_FAILED:
                raise self._plugin_failure()
            if status > Status.GUARD:
                raise self._bad_index() if status == Status.BAD_INDEX else self._bad_size("a size")
            deadline.check()  # A native call has no control, and may still be cancelled.
            if control:
                self._check_deadline(control)
            status = self.variant.run(self._address, 1)
        if self.variant.fallbacks.nodes:
            self.variant.fallbacks.add_run(time.perf_counter_ns() - words[Word.STARTED])
        return True

    def _resume(self, arrays: Sequence[Array | None], status: int) -> bool | None:
        """Serve a run that the native call has begun. `arrays` has an item for each port."""
        try:
            for port, array in zip((*self.variant.inputs, *self.variant.outputs), arrays, strict=True):
                self.tensors.owners[port.base] = array
            return self._finish(status, None) or None
        finally:
            if not self._has_objects:  # Otherwise the results' handles have yet to be read.
                self.tensors.clear()

    def _perform(self, step: int, control: Control | None) -> int | None:
        if (overlap := self._overlap) and step in overlap.joins:
            return overlap.join(step)
        action = self._actions.get(step) or self._actions.setdefault(step, self.variant.steps[step]())
        if overlap and step in overlap.starts:
            return overlap.start(step, action, control)
        start = time.perf_counter_ns()
        try:
            return action(self.tensors, control)
        finally:
            duration = time.perf_counter_ns() - start
            if control and control.on_step:
                control.add_span(step, start, duration)
            if step in self.variant.fallbacks.nodes:
                self.variant.fallbacks.add_step(step, duration)

    def _check_deadline(self, control: Control) -> None:
        if control.deadline is not None:
            deadline.check(control.deadline)
            self._words[Word.PAUSE] = int(min(PAUSE_NS, (control.deadline - time.monotonic()) * 1e9))

    def _report_steps(self, timings: Array, control: Control) -> None:
        assert control.on_step
        for step, span in control.spans.items():
            timings[step, :2] = span
        steps = self.variant.report["steps"]
        for step in np.argsort(timings[:, 0], kind="stable").tolist():
            if timings[step, 0] and steps[step]["label"]:
                control.on_step(steps[step], *timings[step].tolist())

    def _bad_index(self) -> InputError:
        step = self.variant.report["steps"][self._words[Word.STEP]]
        gather, index, size = self._words[Word.DETAILS : Word.DETAILS + 3]
        if gather < 0:  # A GPU tells only the step.
            return InputError(f"an index is out of range in {_named(step['gathers'] or step['nodes'])}")
        node = _named(step["gathers"][gather : gather + 1] or step["nodes"])
        if size == abi.NO_CATEGORY:
            string = self.tensors.decode(np.array(index)).item()
            return InputError(f"{node}: {string!r} is none of the model's categories")
        return InputError(f"index {index} is out of range for an axis of size {size} in {node}")

    def _plugin_failure(self) -> BackendError:
        step = self.variant.report["steps"][self._words[Word.STEP]]
        message = ctypes.string_at(self._words[Word.MESSAGE]).decode(errors="replace")
        return BackendError(f"the plug-in {step['backend']!r} failed in {_named(step['nodes'])}: {message}")

    def _bad_size(self, amount: str) -> InputError:
        nodes = self.variant.report["steps"][self._words[Word.STEP]]["nodes"]
        limit = f"nnjit's limit for one tensor is {limits.TENSOR_BYTES.most:,} bytes"
        return OversizeError(f"with these inputs, {_named(nodes)} needs {amount} of memory; {limit}")

    def _suits_native_call(self, state: Sequence[Array]) -> bool:
        ports = (*self.variant.inputs, *self.variant.outputs)
        is_plain = all(port.memory == HOST for port in ports) and not (state and self._has_objects)
        return is_plain and self.variant.is_flat and not self.variant.calls_user_code and bool(_c_api())

    def _make_call(self, state: Sequence[Array], counter: Array) -> Any:
        variant, request = self.variant, self.variant.request
        ports, sinks = (*variant.inputs, *variant.outputs), [*map(np.empty_like, state)]
        fed, returned = len(variant.inputs) - len(state), len(variant.outputs) - len(state)
        defaults = (*[None] * fed, *state, *[None] * returned, *sinks)
        names = [*request.inputs, *request.outputs, *[None] * len(state)]
        self._kept = defaults, names, counter, (method_name := ctypes.create_string_buffer(b"call"))

        table = np.zeros(CallWord.PORTS + PortWord.SIZE * len(ports), np.int64)
        entry = variant.code.address + variant.program["entries"]["call"]
        table[:3] = ctypes.addressof(method_name), entry, 0x80  # METH_FASTCALL
        table[CallWord.WORDS : CallWord.DEFAULTS] = _padded(
            CallWord.DEFAULTS - CallWord.WORDS,
            [self._address, id(self), id(Context._resume), address_of(counter)],
            [Recycler.SMALLEST, fed, len(variant.inputs), len(variant.inputs) + returned, len(ports)],
            [*map(id, (None, np.ndarray, dict, list, tuple)), *_c_api()],
        )
        table[CallWord.TAKE_OUTPUT], table[CallWord.DEFAULTS] = id(Context._take_output), id(defaults)
        rows = table[CallWord.PORTS :].reshape(-1, PortWord.SIZE)
        patterns = [*variant.patterns, *(port.shape for port in variant.outputs)]
        for row, name, port, pattern in zip(rows, names, ports, patterns, strict=True):
            axes = [-word if size is None else word for word, size in zip(port.shape, pattern, strict=True)]
            dtype = stored_type(port.dtype)
            fields = [id(name), id(dtype), port.base, port.offset, port.nbytes, port.is_late, len(axes)]
            row[:] = _padded(PortWord.SIZE, fields, axes)
        return _new_builtin()(address_of(table), table, None)


def _with_handles(
    call: Callable[..., Any], variant: Variant, tensors: Tensors, lists: Lists
) -> Callable[..., Any]:
    """Wrap the native call of a variant with strings, maps or lists. Its code knows objects as handles."""
    request = variant.request
    taken, given = (
        [name for name, port in zip(names, ports, strict=False) if port.dtype.hasobject]
        for names, ports in [(request.inputs, variant.inputs), (request.outputs, variant.outputs)]
    )

    def call_with_handles(inputs: Any, bound: object = None) -> Any:
        if bound is not None or (taken and type(inputs) is not dict):
            return None
        try:
            inputs = inputs.copy() if taken else inputs
            for name in taken:
                array = inputs.get(name)
                if type(array) is not np.ndarray or array.dtype != object or not holds_strings(array):
                    return None
                inputs[name] = tensors.encode(array)
            results = call(inputs)
            for name in given if results else ():
                results[name] = tensors.decode(results[name])
            for name in lists if results else ():
                results[name] = as_list(results[name], lists[name])
            return results
        finally:
            tensors.clear()

    return call_with_handles


def _release_states(words: Sequence[int], states: Iterable[tuple[NativeLibrary, int]]) -> None:
    for library, word in states:
        library.release(words[word])


def _padded(length: int, *parts: Sequence[int]) -> list[int]:
    words = [word for part in parts for word in part]
    return words + [0] * (length - len(words))


def _named(nodes: Sequence[Sequence[str]]) -> str:
    return " or ".join(dict.fromkeys(f"{name!r} ({op})" for name, op in nodes[:3])) or "the model"


@functools.cache
def _new_builtin() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _c_api() -> list[int]:
    """Return the addresses of what the native call uses; none if arrays are not as it expects."""
    probe = np.empty((2, 3))
    fields = (ctypes.c_int64 * 8).from_address(id(probe) + abi.OBJECT_HEADER_BYTES - 8)
    expected = id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num
    if (fields[0], fields[1], fields[2] & 0xFFFF_FFFF, fields[6], fields[7] & 0xFFFF) != expected:
        return []
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    numpy = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    python = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in abi.PYTHON_FUNCTIONS)
    return [*(address or 0 for address in python), *(numpy[index] for index in abi.NUMPY_FUNCTIONS.values())]
