"""What all runs of a network share: admission, workspaces, the choice of a variant, and watchers."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.errors import failure, wrap_errors
from nnjit.lazy import importing
from nnjit.runtime import threads
from nnjit.runtime.backends import Backend, call_hook
from nnjit.runtime.context import Workspace, as_list
from nnjit.runtime.inputs import Buffer, Feed, Feeder
from nnjit.runtime.memory import Allocator
from nnjit.runtime.probes import DebugCallback, reporting
from nnjit.runtime.profiling import Counters, Event, Profiler, Timeline, message, span_messages
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Gate, Job, Priority, Workers
from nnjit.runtime.variants import Variant, Variants
from nnjit.types import nest

if TYPE_CHECKING:
    from concurrent.futures import Future

Outputs: TypeAlias = dict[str, Any]
Outcome: TypeAlias = tuple[Outputs, list[Any], Variant | None]
"""The outputs by name, all results in flat order with the variables last, and the variant that ran."""


_MOST_BUILDS = 4
"""For one run. Trips of a loop that need opposite guards would never find their variant."""


class Services(NamedTuple):
    """What a runtime lends to its networks."""

    allocators: Mapping[str, Allocator]
    workers: Workers
    timeline: Timeline
    counters: Counters


class Runner:
    """Runs one network's feeds, for the network itself and for its executions."""

    def __init__(self, number: int, variants: Variants, services: Services) -> None:
        self.number, self.variants, self.timeline = number, variants, services.timeline
        self.description, self.memories = variants.description, variants.targets.memories
        self.guid = os.urandom(16).hex()
        self.gate = Gate(f"network {number}")
        self.feeder = Feeder(self.description, services, self.memories.values())
        self.profiler = Profiler()
        self.debug_callback: DebugCallback | None = None
        self.idle: deque[Workspace] = deque()  # A list would be reallocated twice in each run.
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._services = services
        self._lent: list[weakref.ref[Workspace]] = []
        """The workspaces that runs borrow, idle or not. The others each belong to an execution."""
        self._owned: list[weakref.ref[Workspace]] = []
        self._runs = itertools.count()
        self._hooked = [b for b in variants.targets.backends if type(b).after_run is not Backend.after_run]
        self._map_outputs = [info.name for info in self.description.outputs if info.map_types]
        self._after_fork()
        threads.reset_after_fork(self)

    def run(
        self,
        feed: Feed,
        own_workspace: Workspace | None = None,
        control: Control | None = None,
        finish: Callable[[Outputs], None] | None = None,
    ) -> Outcome:
        """Run for a caller that has passed the gates. It counts as a success if `finish` does not raise."""
        try:
            workspace = own_workspace or self.idle.pop()
        except IndexError:
            workspace = self.new_workspace(is_owned=False)
        try:
            if self.profiler.enabled or self.timeline._subscriptions or self.debug_callback:
                outcome = self._run_watched(feed, workspace, control or Control())
            else:
                outcome = self._compute(feed, workspace, control)
            if finish:
                finish(outcome[0])
        except MemoryError as error:
            raise failure("the run", error) from error
        finally:
            if not own_workspace:
                self.idle.append(workspace)
            for backend in self._hooked:
                call_hook(backend, "after_run", self.number)
        self._services.counters._add("inferences")
        return outcome

    def rerun(self, workspace: Workspace, buffers: Sequence[Buffer]) -> bool:
        """Repeat the last run of an execution on its buffers. If this returns false, `run` must serve."""
        with workspace.in_use:
            if not workspace.context or self._hooked:
                return False
            try:
                is_done = workspace.context.rerun([buffer._whole for buffer in buffers])
            except MemoryError as error:
                raise failure("the run", error) from error
        if is_done:
            self._services.counters._add("inferences")
        return is_done

    def enqueue(
        self, work: Callable[[], Outputs], gates: Iterable[Gate], priority: Priority
    ) -> Future[Outputs]:
        """Queue a run. Until its future is done, it keeps the network and `gates` from closing."""
        with importing:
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
        buffer = Buffer(source, self._services, self.memories.values())
        self._buffers.add(buffer)
        return buffer

    def new_workspace(self, *, is_owned: bool) -> Workspace:
        workspace = Workspace(self.memories, self._services.allocators)
        known = self._owned if is_owned else self._lent
        known.append(weakref.ref(workspace, known.remove))
        return workspace

    def workspaces(self) -> list[Workspace]:
        return [workspace for ref in self._lent + self._owned if (workspace := ref())]

    def release_memory(self) -> None:
        for _ in range(len(self.idle)):
            try:
                self.idle.pop().release()
            except IndexError:
                break
        for ref in self._owned.copy():
            if (workspace := ref()) and workspace.in_use.acquire(blocking=False):
                try:
                    workspace.release()
                finally:
                    workspace.in_use.release()

    def free(self) -> None:
        """Free all memory and code. Call it once the gate is closed."""
        for buffer in list(self._buffers):
            buffer.close()
        for workspace in self.workspaces():
            workspace.release()
        self.idle.clear()
        self.variants.close()

    def _compute(self, feed: Feed, workspace: Workspace, control: Control | None) -> Outcome:
        tried: list[Variant] = []
        observed: dict[str, int] = {}
        flat, builds, latest = None, 0, workspace.context.variant if workspace.context else None
        while flat is None and builds < _MOST_BUILDS:
            variant, is_new = self.variants.next_to_try(feed, tried, latest, observed)
            if not variant:
                break
            tried.append(variant)
            builds += is_new
            if (flat := (context := workspace.context_for(variant)).run(feed, control)) is None:
                observed |= context.observed()
        lists = dict.fromkeys(self._map_outputs)
        if variant and flat is not None:
            lists |= variant.program["lists"]
            items = flat if variant.is_flat else nest(variant.structure, flat)
            if feed.request == self.feeder.plain_request and not self._hooked:
                workspace.call = context.native_call(
                    self.feeder.initial_state, self._services.counters._native_inferences, lists
                )
        else:
            flat, structure = self.variants.evaluate(feed)
            variant, items = None, nest(structure, flat)
        outputs: Outputs = dict(zip(feed.request.outputs, items))  # noqa: B905 - variables may follow
        for name, keys in lists.items():
            if isinstance(outputs.get(name), np.ndarray):
                outputs[name] = as_list(outputs[name], keys)
        return outputs, flat, variant

    def _run_watched(self, feed: Feed, workspace: Workspace, control: Control) -> Outcome:
        subscriptions, is_profiled = self.timeline._subscriptions, self.profiler.enabled
        run, thread, start = next(self._runs), threading.get_ident(), time.perf_counter_ns()

        def publish(*messages: dict[str, Any]) -> None:
            for subscription in subscriptions:
                subscription._deliver(messages)

        def emit(event: Event) -> None:
            if is_profiled:
                self.profiler._events.append(event)
            if subscriptions and event.kind != "run":
                publish(*span_messages(event, self.guid))

        def on_step(step: Mapping[str, Any], *figures: int) -> None:
            nodes, kind = tuple(name for name, _ in step["nodes"]), "step" if step["backend"] else "copy"
            emit(Event(kind, run, step["label"], nodes, step["backend"], thread, *figures))  # type: ignore[arg-type]

        control.on_step = on_step if subscriptions or is_profiled else None
        publish(message("run_start", self.guid, time=start, run=run, thread=thread))
        problem = None
        try:
            if callback := self.debug_callback:
                probed = Feed(feed.request._replace(debugged=0), feed.arrays)
                return reporting(callback, lambda: self._compute(probed, workspace, control))
            return self._compute(feed, workspace, control)
        except BaseException as error:
            problem = repr(error)
            raise
        finally:
            end = time.perf_counter_ns()
            emit(Event("run", run, "run", (), "", thread, start, end - start))
            publish(message("run_end", self.guid, time=end, run=run, thread=thread, error=problem))

    def _after_fork(self) -> None:
        self.unloading = threading.RLock()
