"""What every way of running a network shares: admission, working memory, watchers and counting."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nnjit import deadline
from nnjit.errors import expect
from nnjit.plan.backend import Backend, failure, wrap_errors
from nnjit.plan.memory import Allocator
from nnjit.runtime.boundary.buffer import Buffer
from nnjit.runtime.boundary.feeding import Feed, Feeder
from nnjit.runtime.process import host
from nnjit.runtime.process.gate import Gate, through
from nnjit.runtime.process.workers import Job, Priority, Workers
from nnjit.runtime.running.supervision import Recorder, Supervisor
from nnjit.runtime.running.workspace import Workspace
from nnjit.runtime.variants.request import nest
from nnjit.runtime.variants.variant import Variant
from nnjit.runtime.variants.variants import Variants
from nnjit.runtime.watching import debugging
from nnjit.runtime.watching.counters import Counters
from nnjit.runtime.watching.profiler import Profiler
from nnjit.runtime.watching.timeline import Event, Timeline, message, span_messages

if TYPE_CHECKING:
    from concurrent.futures import Future

Outputs: TypeAlias = dict[str, Any]
Outcome: TypeAlias = tuple[Outputs, list[Any], Variant | None]
"""The outputs by name, all results in flat order with the variables last, and the variant that ran."""


class Services(NamedTuple):
    """What a runtime lends to its networks."""

    allocators: Mapping[str, Allocator]
    workers: Workers
    timeline: Timeline
    counters: Counters


class Engine:
    def __init__(self, number: int, variants: Variants, services: Services) -> None:
        self.number, self.variants = number, variants
        self.guid = os.urandom(16).hex()
        self.gate = Gate(f"network {number}")
        self.feeder = Feeder(variants.description, self.gate, variants.targets.memories.values())
        self.profiler = Profiler()
        self.debug_callback: debugging.Callback | None = None
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._services, self._timeline, self._counters = services, services.timeline, services.counters
        self._idle: list[Workspace] = []
        self._lent: list[weakref.ref[Workspace]] = []
        """The workspaces that runs borrow, idle or not. The others each belong to an execution."""
        self._owned: list[weakref.ref[Workspace]] = []
        self._runs = itertools.count()
        self._map_outputs = [info.name for info in variants.description.outputs if info.map_types]
        self._hooked = [b for b in variants.targets.backends if type(b).after_run is not Backend.after_run]
        self._after_fork()
        host.reset_after_fork(self)

    def run(
        self,
        feed: Feed,
        own_workspace: Workspace | None = None,
        supervisor: Supervisor | None = None,
        finish: Callable[[Outputs], None] | None = None,
    ) -> Outcome:
        """The caller has passed the gates. The run counts as a success only if `finish` does not raise."""
        try:
            workspace = own_workspace or self._idle.pop()
        except IndexError:
            workspace = self.new_workspace(is_owned=False)
        try:
            if self.profiler.enabled or self._timeline._subscriptions or self.debug_callback:
                outcome = self._run_watched(feed, workspace, supervisor or Supervisor())
            else:
                outcome = self._compute(feed, workspace, supervisor)
            if finish:
                finish(outcome[0])
        except MemoryError as error:
            raise failure("the run", error) from error
        finally:
            if not own_workspace:
                self._idle.append(workspace)
            for backend in self._hooked:
                tell(backend, "after_run", self.number)
        self._counters._add("inferences")
        return outcome

    def run_inputs(self, inputs: Any, names: Sequence[str] | None, timeout: float | None) -> Outputs:
        """`Network.run`, inside the gate."""
        feed = self.feeder.read(inputs)
        if names is None and timeout is None and not feed.gates:
            return self.run(feed)[0]
        if names is not None:
            names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
            expect(all(isinstance(name, str) for name in names), "outputs", "names of tensors", names)
            if not set(names) <= set(feed.request.outputs):
                feed.request = feed.request._replace(outputs=tuple(names))
        is_valid = timeout is None or (isinstance(timeout, Real) and timeout >= 0)
        expect(is_valid, "timeout", "0 or more seconds", timeout)
        end = None if timeout is None else time.monotonic() + float(timeout)
        with deadline.imposed(end):
            outputs = through(feed.gates, self.run, feed, None, None if end is None else Supervisor(end))[0]
        return outputs if names is None else {name: outputs[name] for name in names}

    def enqueue(
        self, work: Callable[[], Outputs], gates: Iterable[Gate], priority: Priority
    ) -> Future[Outputs]:
        """From now until its future is done, the run keeps the network and `gates` from closing."""
        from concurrent.futures import Future

        future: Future[Outputs] = Future()
        held, ticket = [self.gate, *gates], object()

        def release() -> None:
            for gate in held:
                gate.release(ticket)

        future.add_done_callback(lambda done: release() if done.cancelled() else None)
        try:
            for gate in held:
                gate.reserve(ticket)
            with wrap_errors("starting a worker thread"):
                self._services.workers.submit(Job(future, work, release), priority)
        except BaseException:
            future.cancel()
            raise
        return future

    def import_buffer(self, source: Any) -> Buffer:
        buffer = Buffer(source, self.gate, self.variants.targets.memories.values())
        self._buffers.add(buffer)
        return buffer

    def new_workspace(self, *, is_owned: bool) -> Workspace:
        workspace = Workspace(self.variants.targets, self._services.allocators)
        known = self._owned if is_owned else self._lent
        known.append(weakref.ref(workspace, known.remove))
        return workspace

    def workspaces(self) -> list[Workspace]:
        return [workspace for ref in self._lent + self._owned if (workspace := ref())]

    def release_memory(self) -> None:
        for _ in range(len(self._idle)):
            try:
                self._idle.pop().release()
            except IndexError:
                break
        for ref in self._owned.copy():
            if (workspace := ref()) and workspace.in_use.acquire(blocking=False):
                try:
                    workspace.release()
                finally:
                    workspace.in_use.release()

    def free(self) -> None:
        """Call once the gate is closed."""
        for buffer in list(self._buffers):
            buffer.close()
        for workspace in self.workspaces():
            workspace.release()
        self._idle.clear()
        self.variants.close()

    def _compute(self, feed: Feed, workspace: Workspace, supervisor: Supervisor | None) -> Outcome:
        flat, structure, variant = self.variants.run(feed, workspace, supervisor)
        items = flat if variant and variant.is_flat else nest(structure, flat)
        outputs: Outputs = dict(zip(feed.request.outputs, items))  # noqa: B905 - variables may follow
        for name in self._map_outputs:
            if outputs.get(name) is not None:
                outputs[name] = outputs[name].tolist()
        return outputs, flat, variant

    def _run_watched(self, feed: Feed, workspace: Workspace, supervisor: Supervisor) -> Outcome:
        subscriptions, is_profiled = self._timeline._subscriptions, self.profiler.enabled
        run, thread, start = next(self._runs), threading.get_ident(), time.perf_counter_ns()

        def publish(*messages: dict[str, Any]) -> None:
            for subscription in subscriptions:
                subscription._deliver(messages)

        def emit(event: Event) -> None:
            if is_profiled:
                self.profiler._events.append(event)
            if subscriptions and event.kind != "run":
                publish(*span_messages(event, self.guid))

        supervisor.recorder = Recorder(run, emit) if subscriptions or is_profiled else None
        publish(message("run_start", self.guid, time=start, run=run, thread=thread))
        problem = None
        try:
            if not (callback := self.debug_callback):
                return self._compute(feed, workspace, supervisor)
            nodes = self.variants.description.nodes
            tensors, flat, variant = self._compute(debugging.widened(feed, nodes), workspace, supervisor)
            debugging.show(callback, nodes, tensors)
            return {name: tensors[name] for name in feed.request.outputs}, flat, variant
        except BaseException as error:
            problem = repr(error)
            raise
        finally:
            end = time.perf_counter_ns()
            emit(Event("run", run, "run", (), "", thread, start, end - start))
            publish(message("run_end", self.guid, time=end, run=run, thread=thread, error=problem))

    def _after_fork(self) -> None:
        self.unloading = threading.RLock()


def tell(backend: Backend, hook: str, network: int) -> None:
    """Call a hook whose failure must not stop what is under way."""
    try:
        getattr(backend, hook)(network)
    except Exception as error:
        host.warn(f"{hook} of backend {backend.name!r} failed: {error!r}")
