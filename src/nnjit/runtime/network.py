"""A loaded model."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from threading import get_ident
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from nnjit import deadline
from nnjit.errors import StateError, expect
from nnjit.lazy import cached_property, importing
from nnjit.runtime import saved
from nnjit.runtime.inputs import Buffer
from nnjit.runtime.runner import DebugCallback, Outputs, Runner
from nnjit.runtime.source import LoadOptions
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Priority, check_priority, through
from nnjit.types import Request

if TYPE_CHECKING:
    from concurrent.futures import Future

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

    def run(
        self, inputs: Any, *, outputs: Sequence[str] | None = None, timeout: float | None = None
    ) -> Outputs:
        """Run on a mapping by name, a sequence in input order, or the one input's array.

        `outputs` may name any of the model's tensors. After `timeout` seconds, raises `TimeoutError`.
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
                        results = workspace.call(inputs)
                    finally:
                        runner.idle.append(workspace)
                    if results is not None:
                        return results
            return self._run_in_python(inputs, outputs, timeout)
        finally:
            gate.tickets.remove(thread)
            if gate.is_closed:
                gate.wake_closers()

    def submit(self, inputs: Any, priority: Priority = "medium") -> Future[Outputs]:
        """Check and copy the inputs, and queue a run. It can be cancelled until it begins."""
        runner = self._runner
        self._gate.check()
        check_priority(priority)
        feed = runner.feeder.read(inputs, copy=True)
        return runner.enqueue(lambda: runner.run(feed)[0], feed.gates, priority)

    async def run_async(self, inputs: Any, priority: Priority = "medium") -> Outputs:
        """Await a submitted run. Cancelling the task cancels a run that is still queued."""
        with importing:
            import asyncio

        return await asyncio.wrap_future(self.submit(inputs, priority))

    def execution(self, carry: Mapping[str, str] | None = None) -> Execution:
        """Return a new set of working memory, bindings and state.

        `carry` names outputs, each with the input that it becomes in the next run.
        """
        with importing:
            from nnjit.runtime.carrying import carried_pairs
            from nnjit.runtime.execution import Execution

        description = self._runner.description
        request = Request.default(description)._replace(carried=carried_pairs(description, carry))
        return self._gate.call(Execution, self._runner, self.outputs, self, request)

    def import_buffer(self, source: Any, /) -> Buffer:
        """Register a NumPy array, a buffer-protocol object or a DLPack tensor, for use in many runs."""
        return self._gate.call(self._runner.import_buffer, source)

    def set_debug_callback(self, callback: DebugCallback | None, /) -> None:
        """Have each run call `callback(node, slot, array)` for every tensor of the model."""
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

    def _run_in_python(self, inputs: Any, names: Sequence[str] | None, timeout: float | None) -> Outputs:
        """Run what the native call declines: a first run, inputs to convert, options and watched runs."""
        feed = self._runner.feeder.read(inputs)
        if names is None and timeout is None:
            return through(feed.gates, self._runner.run, feed)[0]
        if names is not None:
            names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
            expect(all(isinstance(name, str) for name in names), "outputs", "names of tensors", names)
            if not set(names) <= set(feed.request.outputs):
                feed.request = feed.request._replace(outputs=tuple(names))
        is_valid = timeout is None or (isinstance(timeout, Real) and timeout >= 0)
        expect(is_valid, "timeout", "0 or more seconds", timeout)
        end = None if timeout is None else time.monotonic() + float(timeout)
        with deadline.imposed(end):
            outputs = through(feed.gates, self._runner.run, feed, None, Control(end))[0]
        return outputs if names is None else {name: outputs[name] for name in names}
