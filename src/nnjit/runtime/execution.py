"""One set of working memory, bindings and state for a network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from operator import call
from threading import TIMEOUT_MAX, Lock, RLock, get_ident
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from nnjit.errors import StateError, expect
from nnjit.runtime.bindings import ArrayLayout, Destinations, call_natively
from nnjit.runtime.carrying import CarriedState
from nnjit.runtime.inputs import Feed, Key, accessing
from nnjit.runtime.ports import Copies, Ports, Transfer, transfers_of
from nnjit.runtime.runner import Outputs, Runner
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Gate, reset_after_fork, through
from nnjit.runtime.variants import Variant
from nnjit.types import Array, Pattern, Request, TensorInfo

T = TypeVar("T")
_Binding: TypeAlias = tuple[tuple[Array | None, ...], list[Array]]
"""What a native run binds to each port, and the state that it leaves."""


class Execution:
    """Made by `Network.execution`. A `key` is the name or the index of an input or an output."""

    def __init__(
        self, runner: Runner, outputs: Sequence[TensorInfo], network: object, request: Request
    ) -> None:
        self._network = network  # The default runtime frees a network that nobody holds.
        first = runner.variants.first_for(request) if request.carried else None
        self._carried = CarriedState(runner.description, request, first)
        self._runner, self._ports = runner, Ports(runner, outputs, self._carried)
        self._workspace = runner.new_workspace(is_owned=True)
        self._state = runner.feeder.initial_state
        self._gate, self._turn = Gate("the execution"), RLock()
        self._last: _Run | None = None
        self._last_route: tuple[Sequence[str], Copies, Variant | None] | None = None
        self._steady: list[_Binding] | None = None
        """While runs can repeat natively: two bindings that take turns, so that a state is never copied."""
        self._rerun: Callable[[Execution, Any, Any], Outputs | None] | None = None
        """Otherwise, a way around the checks for runs like the last. It returns `None` for any other."""
        reset_after_fork(self)

    def set_input(
        self, key: Key, array: Any, layout: ArrayLayout | None = None, *, quantization: Any = None
    ) -> None:
        """Bind `array` by reference, or clear the binding with `None`."""
        self._at_rest(self._ports.bind_input, key, array, layout, quantization)

    def set_output(
        self, key: Key, array: Any, layout: ArrayLayout | None = None, *, quantization: Any = None
    ) -> None:
        """Have runs write into `array`, or allocate the output again with `None`."""
        self._at_rest(self._ports.bind_output, key, array, layout, quantization)

    def set_input_shape(self, key: Key, shape: Sequence[int]) -> None:
        """Resize an input for this execution, even one that the model declares fixed."""
        self._at_rest(self._ports.resize, key, shape)

    def input_shape(self, key: Key) -> Pattern | None:
        """In the model's layout."""
        return self._in_turn(self._ports.input_shape, key)

    def output_shape(self, key: Key) -> Pattern | None:
        """In the model's layout. A size that depends on data is `None` until a run ends."""
        return self._in_turn(self._ports.output_shape, key)

    def reset(self) -> None:
        """Give the model's variables and the carried inputs their first content."""
        self._at_rest(self._reset)

    def run(self, inputs: Any = None, *, out: Any = None) -> Outputs:
        """Run on the bound arrays' current content.

        `inputs` and `out` are as for `Network.run`, and replace their tensors' bindings for this run only.
        """
        with self._turn:
            runner, steady, rerun = self._runner, self._steady, self._rerun
            if (steady or rerun) and not (
                runner.profiler.enabled or runner.timeline._subscriptions or runner.debug_callback
            ):
                gate, thread, outputs = runner.gate, get_ident(), None
                try:  # As in `Network.run`, the gate is written out.
                    self._steady = self._rerun = None
                    gate.tickets.append(thread)
                    if rerun:
                        outputs = None if gate.is_closed else rerun(self, inputs, out)
                    elif steady and inputs is None and out is None:
                        with (workspace := self._workspace).in_use:
                            if not (gate.is_closed or self._gate.is_closed):
                                native = workspace.call
                                outputs = native(None, steady[0][0])
                except BaseException as error:
                    self._last = _Run()
                    self._last.end(error)
                    raise
                finally:
                    gate.tickets.remove(thread)
                    if gate.is_closed:
                        gate.wake_closers()
                if outputs is not None and self._last:
                    if steady and self._state:
                        self._state = steady[0][1]
                        steady.reverse()
                    self._steady, self._rerun, self._last.outputs = steady, rerun, outputs
                    return outputs.copy()
            return self._at_rest(self._run, inputs, out)

    def start(self) -> None:
        """Check the bindings and begin a run in the background."""
        self._at_rest(self._start)

    def wait(self, timeout: float | None = None) -> Outputs:
        """The outputs of the last run, or its error. After a `TimeoutError` the run goes on."""
        self._gate.check()
        expect(isinstance(timeout, Real | None), "timeout", "a number of seconds", timeout)
        if self._last is None:
            raise StateError("no run has begun: call start first")
        return dict(self._last.wait(timeout))

    @property
    def done(self) -> bool:
        """Whether the last run that began has ended, even in error."""
        return self._last is not None and self._last.has_ended

    def output(self, key: Key) -> Any:
        """One output of the last run: a view of the bound array, if there is one."""
        return self._in_turn(self._output, key)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """Each input and output of the last successful run, with the reason for any copy."""
        route = self._last_route
        return transfers_of(*route) if route else ()

    def close(self) -> None:
        """Wait for a run in flight, and free the working memory."""
        self._gate.close()
        with self._workspace.in_use:
            self._workspace.release()
        self._ports.clear()
        self._carried.by_input.clear()
        self._carried.by_output.clear()
        self._last_route = self._steady = self._rerun = None

    def __enter__(self) -> Self:
        self._gate.check()
        self._runner.gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        with self._turn:
            result: T = self._runner.gate.call(self._gate.call, work, *arguments)
            return result

    def _at_rest(self, work: Callable[..., T], *arguments: Any) -> T:
        with self._turn:
            if self._last is not None and not self._last.has_ended:
                raise StateError("a run of this execution is in flight: wait for it first")
            self._steady = self._rerun = None
            result: T = self._runner.gate.call(self._gate.call, work, *arguments)
            return result

    def _reset(self) -> None:
        self._state = self._runner.feeder.initial_state
        self._carried.reset()

    def _output(self, key: Key) -> Any:
        name = self._ports.output_name(key)
        if self._last is None or self._last.outputs is None:
            raise StateError(f"output {name!r} has no content until a run succeeds")
        return self._last.outputs[name]

    def _run(self, inputs: Any, out: Any) -> Outputs:
        run = _Run()
        try:
            self._last = run
            if inputs is not None or out is not None:
                feed, copies = self._ports.with_tensors(inputs, out, partial(self._run_bound, run))
                is_plain = feed.request == self._runner.feeder.plain_request and not copies.any()
                if is_plain and not self._ports.has_bindings and self._knew_output_shapes():
                    self._rerun = Execution._rerun_with_tensors
            else:
                feed, copies = self._run_bound(run)
                if feed.request == self._runner.feeder.plain_request:
                    self._settle(feed, copies)
                elif feed.request.resident_outputs:
                    with suppress(StateError):  # A buffer has just been closed.
                        through(feed.gates, self._settle_on_devices, feed, copies)
            return dict(run.wait(None))
        except BaseException as error:
            run.end(error)
            raise

    def _run_bound(self, run: _Run) -> tuple[Feed, Copies]:
        feed, bound, copies = self._ports.feed(self._state)
        through(feed.gates, self._execute, run, feed, bound, copies)
        return feed, copies

    def _knew_output_shapes(self) -> bool:
        """Return whether no output's size depended on data. A native repeat would not note a new one."""
        variant = self._last_route and self._last_route[2]
        return bool(variant and not any(port.is_late for port in variant.outputs))

    def _settle(self, feed: Feed, copies: Copies) -> None:
        """After a run that used every array in place, let the next ones repeat it natively."""
        outputs = self._ports.arrays_in_place(copies)
        if outputs is not None and self._knew_output_shapes():
            inputs = feed.arrays[: len(feed.arrays) - len(self._state)]
            state, spare = self._state, [*map(np.empty_like, self._state)]
            self._steady = [
                ((*inputs, *old, *outputs, *new), new) for old, new in [(state, spare), (spare, state)]
            ]

    def _settle_on_devices(self, feed: Feed, copies: Copies) -> None:
        buffers, watches = self._ports.buffers_in_place(feed.request, copies) or ([], [])
        variant, context = self._last_route and self._last_route[2], self._workspace.context
        if buffers and context and context.variant is variant and context.suits([b._whole for b in buffers]):
            repeat = partial(through, [*feed.gates, self._gate], self._runner.rerun, self._workspace, buffers)
            outputs = self._last.outputs if self._last else None
            self._rerun = lambda _, inputs, out: (
                outputs if inputs is None and out is None and all(map(call, watches)) and repeat() else None
            )

    def _rerun_with_tensors(self, inputs: Any, out: Any) -> Outputs | None:
        state = [*map(np.empty_like, self._state)]
        with self._workspace.in_use:
            if self._gate.is_closed:
                return None
            outputs = call_natively(
                self._workspace, inputs, self._ports.outputs_by_name(out), self._state, state
            )
        if outputs is not None:
            self._state = state
        return outputs

    def _start(self) -> None:
        feed, bound, copies = self._ports.feed(self._state)
        run, cancelled = _Run(), StateError("the run was cancelled")
        work = partial(self._execute, run, feed, bound, copies)
        future = self._runner.enqueue(work, [self._gate, *feed.gates], "medium")
        future.add_done_callback(lambda f: run.end(cancelled if f.cancelled() else f.exception()))
        self._last = run

    def _execute(self, run: _Run, feed: Feed, bound: Destinations, copies: Copies) -> Outputs:
        control = None
        if copies.outputs or self._carried.by_input:
            control = Control(destinations=partial(self._ports.destination, bound))
            control.prepare = self._carried.prepare if self._carried.by_input else None
        with self._workspace.in_use:
            finish = partial(self._ports.deliver, bound)
            outputs, flat, variant = accessing(
                feed.buffers, self._runner.run, feed, self._workspace, control, finish
            )
        self._carried.advance(outputs, variant)
        self._state = flat[len(flat) - len(self._state) :]
        self._last_route = feed.request.outputs, copies, variant
        run.outputs = outputs
        run.end(None)
        return outputs

    def _after_fork(self) -> None:
        self._turn = RLock()
        if self._workspace.in_use.locked():  # Its run has stopped halfway, and may wait for other threads.
            self._workspace = self._runner.new_workspace(is_owned=True)
            self._steady = self._rerun = None
        if self._last is not None and not self._last.has_ended:
            self._last = _Run()
            self._last.end(StateError("the run stayed in the parent process"))


class _Run:
    """The outcome of a run, for any thread to wait on. A `Future` would cost as much as a small model."""

    __slots__ = ("_error", "_in_flight", "has_ended", "outputs")

    def __init__(self) -> None:
        self.has_ended = False
        self.outputs: Outputs | None = None
        self._error: BaseException | None = None
        self._in_flight = Lock()
        self._in_flight.acquire()

    def end(self, error: BaseException | None) -> None:
        if not self.has_ended:
            self._error, self.has_ended = error, True
            self._in_flight.release()

    def wait(self, timeout: float | None) -> Outputs:
        if not self.has_ended:
            seconds = -1 if timeout is None else min(max(timeout, 0), TIMEOUT_MAX)
            if not self._in_flight.acquire(timeout=seconds):
                raise TimeoutError(f"the run is still going after {timeout} s")
            self._in_flight.release()
        if self._error:
            raise self._error
        assert self.outputs is not None
        return self.outputs
