"""One set of working memory, bindings and state for a network."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from nnjit.errors import StateError
from nnjit.runtime import host
from nnjit.runtime.bindings import ArrayLayout, Key, Transfer
from nnjit.runtime.engine import Outputs, admitted
from nnjit.runtime.feeding import Feed
from nnjit.runtime.gate import Gate
from nnjit.runtime.ports import Copies, Ports
from nnjit.runtime.request import Pattern
from nnjit.runtime.supervision import Supervisor
from nnjit.runtime.variant import Variant

if TYPE_CHECKING:
    from nnjit.runtime.network import Network


class Execution:
    """Made by `Network.execution`. A `key` is the name or the index of an input or an output."""

    def __init__(self, network: Network) -> None:
        self._network, self._engine = network, network._engine
        self._ports = Ports(self._engine, network.outputs)
        self._workspace = self._engine.new_workspace(is_owned=True)
        self._state = self._engine.feeder.initial_state
        self._gate, self._turn = Gate("the execution"), threading.RLock()
        self._last: Future[Outputs] | None = None
        self._last_route: tuple[Feed, Copies, Variant | None] | None = None
        host.reset_after_fork(self)

    def set_input(
        self, key: Key, array: Any, layout: ArrayLayout | None = None, *, quantization: Any = None
    ) -> None:
        """Bind `array` by reference, or clear the binding with `None`."""
        with self._idle():
            self._ports.bind_input(key, array, layout, quantization)

    def set_output(
        self, key: Key, array: Any, layout: ArrayLayout | None = None, *, quantization: Any = None
    ) -> None:
        """Have runs write into `array`, or allocate the output again with `None`."""
        with self._idle():
            self._ports.bind_output(key, array, layout, quantization)

    def set_input_shape(self, key: Key, shape: Sequence[int]) -> None:
        """Resize an input for this execution, even one that the model declares fixed."""
        with self._idle():
            self._ports.resize(key, shape)

    def input_shape(self, key: Key) -> Pattern | None:
        with self._open():
            return self._ports.shapes.get(self._ports.input_name(key))

    def output_shape(self, key: Key) -> Pattern | None:
        """In the model's layout. A size that depends on data is `None` until a run ends."""
        with self._open():
            return self._ports.output_shape(self._ports.output_name(key))

    def reset(self) -> None:
        """Give the model's variables their initial content."""
        with self._idle():
            self._state = self._engine.feeder.initial_state

    def run(self) -> Outputs:
        with self._idle():
            self._last = outcome = Future()
            try:
                feed, copies = self._ports.feed(self._state)
                with admitted([buffer._gate for buffer in feed.buffers], threading.get_ident()):
                    outputs = self._execute(feed, copies)
            except BaseException as error:
                outcome.set_exception(error)
                raise
            outcome.set_result(outputs)
            return dict(outputs)

    def start(self) -> None:
        """Check the bindings and begin a run in the background."""
        with self._idle():
            feed, copies = self._ports.feed(self._state)
            gates = [self._gate, *(buffer._gate for buffer in feed.buffers)]
            self._last = self._engine.enqueue(functools.partial(self._execute, feed, copies), gates, "medium")

    def wait(self, timeout: float | None = None) -> Outputs:
        """The outputs of the last run, or its error. After a `TimeoutError` the run goes on."""
        self._check_open()
        if self._last is None:
            raise StateError("no run has begun: call start first")
        return dict(self._last.result(timeout))

    @property
    def done(self) -> bool:
        """Whether the last run that began has ended, even in error."""
        return self._last is not None and self._last.done()

    def output(self, key: Key) -> Any:
        """One output of the last run: a view of the bound array, if there is one."""
        with self._open():
            name, last = self._ports.output_name(key), self._last
            if last is None or not last.done() or last.cancelled() or last.exception():
                raise StateError(f"output {name!r} has no content until a run succeeds")
            return last.result()[name]

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """Each input and output of the last successful run, with the reason for any copy."""
        route = self._last_route
        return self._ports.transfers(*route) if route else ()

    def close(self) -> None:
        """Wait for a run in flight, and free the working memory."""
        self._gate.close()
        with self._workspace.in_use:
            self._workspace.release()
        self._ports.clear()
        self._last_route = None

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _execute(self, feed: Feed, copies: Copies) -> Outputs:
        placed: dict[str, Any] = {}
        destinations = functools.partial(self._ports.destination, copies, placed)
        with self._workspace.in_use:
            supervisor = Supervisor(destinations=destinations) if copies.outputs else None
            finish = functools.partial(self._ports.deliver, copies, placed)
            outputs, flat, variant = self._engine.run(feed, self._workspace, supervisor, finish)
        self._state = flat[len(flat) - len(self._state) :]
        self._last_route = Feed(feed.request, [], feed.shapes), copies, variant
        return outputs

    def _check_open(self) -> None:
        self._gate.check()
        self._engine.gate.check()

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._turn, admitted([self._engine.gate, self._gate], threading.get_ident()):
            yield

    @contextmanager
    def _idle(self) -> Iterator[None]:
        with self._open():
            if self._last is not None and not self._last.done():
                raise StateError("a run of this execution is in flight: wait for it first")
            yield

    def _after_fork(self) -> None:
        self._turn, self._workspace.in_use = threading.RLock(), threading.Lock()
        # The future's own lock may have been held, so `done()` is not safe to ask.
        if self._last is not None and self._last._state != "FINISHED":
            self._last = Future()
            self._last.set_exception(StateError("the run stayed in the parent process"))
