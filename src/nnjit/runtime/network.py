"""A loaded model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from nnjit.compiler.edges import Edge
from nnjit.compiler.placement import Placement
from nnjit.errors import expect
from nnjit.runtime.boundary.buffer import Buffer
from nnjit.runtime.loading.options import LoadOptions
from nnjit.runtime.process.workers import Priority, check_priority
from nnjit.runtime.running.engine import Engine, Outputs
from nnjit.runtime.watching import debugging, reports

if TYPE_CHECKING:
    from concurrent.futures import Future

    from nnjit.runtime.execution import Execution
    from nnjit.runtime.runtime import Runtime


class Network:
    """Made by `load`. Any number of threads may use it at once."""

    def __init__(self, runtime: Runtime, engine: Engine, options: LoadOptions) -> None:
        self._runtime, self._engine, self._options = runtime, engine, options
        variants = engine.variants
        self.id, self.guid, self.profiler = engine.number, engine.guid, engine.profiler
        self.inputs, self.outputs = variants.description.inputs, reports.declared_outputs(variants)
        self.graph = reports.GraphView(variants.description.nodes, self.inputs, self.outputs)
        self.metadata: Mapping[str, Any] = MappingProxyType(variants.description.metadata)
        self.cached = not variants.source.was_parsed
        """Whether the load came from the cache."""

    def run(
        self, inputs: Any, *, outputs: Sequence[str] | None = None, timeout: float | None = None
    ) -> Outputs:
        """Run on a mapping by name, a sequence in input order, or the one input's array.

        `outputs` may name any of the model's tensors. After `timeout` seconds, raises `TimeoutError`.
        """
        engine = self._engine
        return engine.gate.call(engine.run_inputs, inputs, outputs, timeout)

    def submit(self, inputs: Any, priority: Priority = "medium") -> Future[Outputs]:
        """Check and copy the inputs, and queue a run. It can be cancelled until it begins."""
        engine = self._engine
        engine.gate.check()
        check_priority(priority)
        feed = engine.feeder.read_carefully(inputs, copy=True)
        return engine.enqueue(lambda: engine.run(feed)[0], feed.gates, priority)

    async def run_async(self, inputs: Any, priority: Priority = "medium") -> Outputs:
        """`submit` for asyncio. Cancelling the task cancels a run that is still queued."""
        import asyncio

        return await asyncio.wrap_future(self.submit(inputs, priority))

    def execution(self) -> Execution:
        """A new set of working memory, bindings and state."""
        from nnjit.runtime.execution import Execution

        self._engine.gate.check()
        return Execution(self)

    def import_buffer(self, source: Any, /) -> Buffer:
        """Register a NumPy array, a buffer-protocol object or a DLPack tensor, for use in many runs."""
        return self._engine.gate.call(self._engine.import_buffer, source)

    def set_debug_callback(self, callback: debugging.Callback | None, /) -> None:
        """Have each run call `callback(node, slot, array)` for every tensor of the model."""
        self._engine.gate.check()
        expect(callback is None or callable(callback), "the debug callback", "a function or None", callback)
        self._engine.debug_callback = callback

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each of the model's nodes runs, and why."""
        return self._engine.gate.call(reports.placement, self._engine.variants)

    @property
    def edges(self) -> tuple[Edge, ...]:
        """How each tensor that leaves a partition reaches its readers."""
        self._engine.gate.check()
        plan = reports.main_plan(self._engine.variants)
        return plan.edges if plan else ()

    @property
    def memory(self) -> Mapping[str, reports.MemoryUse]:
        """The bytes of weights and of arenas, by the name of each memory."""
        self._engine.gate.check()
        return reports.memory_use(self._engine)

    def release_memory(self) -> None:
        """Free the arenas that no run is using. The next run allocates them again."""
        self._engine.gate.call(self._engine.release_memory)

    def close(self) -> None:
        """Wait for the accepted runs, and free the network's memory and code."""
        self._runtime.unload(self)

    def __enter__(self) -> Self:
        self._engine.gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed " if self._engine.gate.is_closed else ""
        return f"<{state}nnjit.Network {self.id} of {self._engine.variants.source.files.label}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is loaded from the model's bytes, on the default runtime."""
        from nnjit.runtime.default import load_with

        self._engine.gate.check()
        return load_with, (self._engine.variants.source.files, self._options)
