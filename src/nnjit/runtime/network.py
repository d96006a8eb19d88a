"""A loaded model."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from threading import Event, get_ident
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnjit import deadline
from nnjit.errors import InputError, StateError, expect
from nnjit.lazy import cached_property, importing
from nnjit.runtime import saved
from nnjit.runtime.bindings import Destinations, call_natively, output_binding
from nnjit.runtime.inputs import Buffer, Direction, Feed, Key, accessing, by_name, importable, name_for
from nnjit.runtime.probes import DebugCallback
from nnjit.runtime.runner import Outputs, Runner
from nnjit.runtime.source import LoadOptions
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Priority, check_priority, through
from nnjit.types import Request, flat_names

if TYPE_CHECKING:
    from concurrent.futures import Future

    from nnjit.runtime.batcher import Batcher
    from nnjit.runtime.context import Workspace
    from nnjit.runtime.execution import Execution
    from nnjit.runtime.reports import Edge, GraphView, MemoryUse, Placement, Reports, VariantInfo
    from nnjit.types import ModelTensor


class Network:
    """A model that `load` has made ready to run. Any number of threads may use it at once."""

    def __init__(self, runner: Runner, options: LoadOptions, unload: Callable[[Network], None]) -> None:
        self._runner, self._options, self._unload = runner, options, unload
        self._gate, self._source = runner.gate, runner.variants.source
        self.id, self.guid, self.profiler = runner.number, runner.guid, runner.profiler
        self.inputs, self.outputs = runner.description.inputs, runner.variants.declared_outputs()
        self.metadata: Mapping[str, Any] = MappingProxyType(runner.description.metadata)
        self.threads = runner.variants.targets.threads
        self.cached = not self._source.was_parsed
        """Whether the load came from the cache."""
        self._output_names = [info.name for info in self.outputs]

    def run(
        self,
        inputs: Any,
        *,
        outputs: Sequence[Key] | None = None,
        out: Any = None,
        timeout: float | None = None,
        cancel: Event | None = None,
    ) -> Outputs:
        """Run on a mapping by name or index, a sequence in input order, or the one input's array.

        `outputs` may name any of the model's tensors. `out` has arrays to write into, in the same forms.
        After `timeout` seconds, raises `TimeoutError`, and once `cancel` is set, `StateError`.
        """
        # This is `Gate.call` written out, because each call of a Python function costs a tiny model a tenth.
        gate, runner, thread = self._gate, self._runner, get_ident()
        try:
            gate.tickets.append(thread)
            if gate.is_closed:
                gate.check()
            is_watched = self.profiler.enabled or runner.timeline._subscriptions or runner.debug_callback
            if outputs is None and timeout is None and not is_watched:
                try:
                    workspace = runner.idle.pop()
                except IndexError:
                    pass
                else:
                    try:
                        call = workspace.call  # Python is slower to look it up as a method.
                        if out is None and cancel is None:
                            results = call(inputs)
                        else:
                            results = self._call_with(workspace, inputs, out, cancel)
                    finally:
                        runner.idle.append(workspace)
                    if results is not None:
                        return results
            feed, work = self._plan_run(inputs, outputs, out, timeout, cancel)
            return through(feed.gates, work)
        finally:
            gate.tickets.remove(thread)
            if gate.is_closed:
                gate.wake_closers()

    def submit(
        self, inputs: Any, priority: Priority = "medium", *, out: Any = None, cancel: Event | None = None
    ) -> Future[Outputs]:
        """Check and copy the inputs, and queue a run. Its future can be cancelled until it begins."""
        self._gate.check()
        check_priority(priority)
        feed, work = self._plan_run(inputs, None, out, None, cancel, copy=True)
        return self._runner.enqueue(work, feed.gates, priority)

    async def run_async(
        self, inputs: Any, priority: Priority = "medium", *, out: Any = None, cancel: Event | None = None
    ) -> Outputs:
        """Await a submitted run. Cancelling the task cancels a run that is still queued."""
        with importing:
            import asyncio

        return await asyncio.wrap_future(self.submit(inputs, priority, out=out, cancel=cancel))

    def execution(self, carry: Mapping[Any, Key] | None = None) -> Execution:
        """Return a new set of working memory, bindings and state.

        `carry` names outputs, each with the input that it becomes in the next run.
        """
        with importing:
            from nnjit.runtime.carrying import carried_pairs
            from nnjit.runtime.execution import Execution

        description = self._runner.description
        if isinstance(carry, Mapping):
            inputs = [info.name for info in self.inputs]
            carry = {
                _named(a, self._output_names, "output"): _named(b, inputs, "input") for a, b in carry.items()
            }
        request = Request.default(description)._replace(carried=carried_pairs(description, carry))
        return self._gate.call(Execution, self._runner, self.outputs, self, request)

    def batcher(self, *, max_batch: int = 32, max_wait: float = 0.002, max_queue: int = 1024) -> Batcher:
        """Return a queue that joins requests of equal shapes into runs of up to `max_batch` rows.

        A request waits up to `max_wait` seconds for others. Raises `UnsupportedError`, with the node at
        fault, unless the graph proves that rows cannot affect each other.
        """
        with importing:
            from nnjit.runtime.batcher import Batcher

        return self._gate.call(Batcher, self._runner, self, max_batch, max_wait, max_queue)

    def import_buffer(self, source: Any, /, *, offset: int = 0, size: int | None = None) -> Buffer:
        """Register memory for use in many runs, by any network of this runtime.

        `source` is a NumPy array, a buffer-protocol object, a DLPack tensor, or a file descriptor, of which
        `size` bytes from `offset` on are mapped.
        """
        return self._gate.call(self._runner.import_buffer, importable(source, offset, size))

    def set_debug_callback(self, callback: DebugCallback | None, /) -> None:
        """Have each run call `callback(node, slot, array)` for every tensor that it computes."""
        self._gate.check()
        expect(callback is None or callable(callback), "the debug callback", "a function or None", callback)
        self._runner.debug_callback = callback

    @cached_property
    def graph(self) -> GraphView:
        """The model's main graph, as its file has it."""
        return self._reports.graph(self.outputs)

    def tensors(self, subgraph: int = 0) -> tuple[ModelTensor, ...]:
        """Read the file again, and return the tensors that it declares."""
        return self._gate.call(self._source.tensors, subgraph)

    @property
    def variants(self) -> tuple[VariantInfo, ...]:
        """The programs that are loaded now. An input that none of them serves costs a compile."""
        return self._gate.call(self._reports.variants)

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each of the model's nodes runs, and why."""
        return self._gate.call(self._reports.placement)

    @property
    def edges(self) -> tuple[Edge, ...]:
        """How each tensor that leaves a partition reaches its readers."""
        return self._gate.call(self._reports.edges)

    @property
    def memory(self) -> Mapping[str, MemoryUse]:
        """The bytes of weights and of arenas, by the name of each memory."""
        return self._gate.call(self._reports.memory_use, self._runner.workspaces())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the variants that are loaded now to a `.nnjit` file, which loads without the compiler."""
        self._gate.call(self._save, path)

    def release_memory(self) -> None:
        """Free the arenas that no run is using. The next run allocates them again."""
        self._gate.call(self._runner.release_memory)

    def close(self) -> None:
        """Wait for the accepted runs, and free the network's memory and code."""
        self._unload(self)

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._gate.is_closed}nnjit.Network {self.id} of {self._source.label}>"

    @cached_property
    def _reports(self) -> Reports:
        with importing:
            from nnjit.runtime.reports import Reports

        return Reports(self._runner.variants)

    def _save(self, path: str | os.PathLike[str]) -> None:
        variants = self._runner.variants
        saved.check_savable(variants)
        if not (programs := [(x.image, x.program) for x in variants.linked if x.request.debugged is None]):
            raise StateError("this model is compiled in its first run: run it once, and then save it")
        saved.save(path, variants.description, self._source.signature, programs)

    def _call_with(self, workspace: Workspace, inputs: Any, out: Any, cancel: Event | None) -> Outputs | None:
        """Make the native call with arrays to write into, or with an event that it looks at in each pause."""
        if cancel is not None:
            if type(cancel) is not Event or cancel.is_set():
                return None
            with deadline.imposed(None, cancel):
                if out is None:
                    return workspace.call(inputs)
                return self._call_with(workspace, inputs, out, None)
        names, state = self._output_names, self._runner.feeder.initial_state
        arrays = by_name(out, names, names, "output")
        return call_natively(workspace, inputs, arrays, state, [*map(np.empty_like, state)])

    def _plan_run(
        self,
        inputs: Any,
        outputs: Any,
        out: Any,
        timeout: float | None,
        cancel: Event | None,
        *,
        copy: bool = False,
    ) -> tuple[Feed, Callable[[], Outputs]]:
        """Check a run that the native call does not serve, and return its feed and what performs it."""
        runner, names = self._runner, None if outputs is None else self._tensor_names(outputs)
        feed = runner.feeder.read(inputs, copy=copy)
        if names is not None and not set(names) <= set(feed.request.outputs):
            feed.request = feed.request._replace(outputs=tuple(names))
        bound = None if out is None else self._destinations(out, feed, names)
        end = _deadline(timeout, cancel)
        place, deliver = (bound.place, bound.deliver) if bound else (None, None)
        control = Control(end, place) if end or bound else None
        run = partial(accessing, feed.buffers, runner.run, feed, None, control, deliver)

        def perform() -> Outputs:
            if end is None:
                results = run()[0]
            else:
                with deadline.imposed(end, cancel):
                    results = run()[0]
            return results if names is None else {name: results[name] for name in names}

        return feed, perform

    def _tensor_names(self, keys: Any) -> list[str]:
        keys = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        names = [_named(key, self._output_names, "output") for key in keys]
        expect(all(isinstance(name, str) for name in names), "outputs", "names of tensors, or indices", keys)
        return names

    def _destinations(self, out: Any, feed: Feed, wanted: Sequence[str] | None) -> Destinations:
        infos = {info.name: info for info in self.outputs}
        bindings = {
            name: output_binding(source, name, infos[name], self._runner.feeder)
            for name, source in by_name(out, self._output_names, infos, "output").items()
            if source is not None
        }
        if unwanted := [name for name in bindings if wanted is not None and name not in wanted]:
            raise InputError(f"out has arrays for {unwanted}, which outputs does not name")
        fed = [f"input {name!r}" for name in flat_names(feed.request.inputs, feed.request.structure)]
        return Destinations(bindings, feed, zip(fed, feed.arrays, strict=True))


def _deadline(timeout: float | None, cancel: Event | None) -> float | None:
    """Return when a run must end. One that can be cancelled gets a deadline too, so that devices look up."""
    is_valid = timeout is None or (isinstance(timeout, Real) and timeout >= 0)
    expect(is_valid, "timeout", "0 or more seconds", timeout)
    expect(cancel is None or hasattr(cancel, "is_set"), "cancel", "a threading.Event", cancel)
    if timeout is not None:
        return time.monotonic() + float(timeout)
    return None if cancel is None else math.inf


def _named(key: Any, names: Sequence[str], side: Direction) -> Any:
    """Return the name for an index, and any other key as it is."""
    return name_for(key, names, (), side) if isinstance(key, int | np.integer) else key
