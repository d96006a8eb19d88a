"""Joins waiting requests of equal shapes into one run, for a model whose rows are proven independent."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np

from nnjit.errors import Error, StateError, UnsupportedError, expect
from nnjit.host import usable_cores
from nnjit.runtime.inputs import Feed, accessing
from nnjit.runtime.runner import Outputs, Runner
from nnjit.runtime.source import is_count
from nnjit.runtime.threads import Gate, reset_after_fork, through
from nnjit.runtime.variants import MOST_VARIANTS
from nnjit.types import Array, Request

if TYPE_CHECKING:
    from nnjit.runtime.variants import Proof

_TURN_SECONDS = 0.05
"""After this long, a batcher lets other background runs have its worker, and sees if the network closes."""
_MOST_REMEMBERED = 4096

_Shapes: TypeAlias = tuple[tuple[int, ...], ...]
_Outcome: TypeAlias = Outputs | BaseException


class _Form(NamedTuple):
    """What follows from the types and shapes of a request's inputs."""

    row_shapes: _Shapes | None
    """The shapes for one row, or `None` if the request must run alone."""
    rows: int


class _Waiting(NamedTuple):
    request: Request
    arrays: list[Array]
    form: _Form
    due: float
    future: Future[Outputs] | asyncio.Future[Outputs]


class _Group(deque[_Waiting]):
    """Requests that can be joined, oldest first."""

    rows = 0


class Batcher:
    """Made by `Network.batcher`. Any number of threads and event loops may use it at once."""

    _count: int
    """The requests that wait."""
    _servers: int
    _busy: int
    """The workers that serve the queue, and those of them that are running a batch."""

    def __init__(
        self, runner: Runner, network: object, max_batch: int, max_wait: float, max_queue: int
    ) -> None:
        expect(is_count(max_batch), "max_batch", "at least 1", max_batch)
        is_time = isinstance(max_wait, Real) and 0 <= max_wait <= 3600
        expect(is_time, "max_wait", "0 to 3600 seconds", max_wait)
        expect(is_count(max_queue), "max_queue", "at least 1", max_queue)
        self._runner = runner
        self._network = network  # The default runtime frees a network that nobody holds.
        self._max_batch, self._max_wait, self._max_queue = max_batch, max_wait, max_queue
        self._most_servers = max(usable_cores() // runner.variants.targets.threads, 1)
        self._gate = Gate("the batcher")
        proof = runner.variants.prove_independent_rows(None, max_batch)
        self._proofs, self._axes = [proof], proof.input_axes
        self._names = [*runner.feeder.inputs]
        self._shared = [index for index, axis in enumerate(self._axes) if axis is None]
        self._joined = runner.feeder.plain_request._replace(opens_batch=proof.opens_batch)
        self._forms: dict[Hashable, _Form] = {}
        self._verdicts: dict[_Shapes, Proof | None] = {}
        self._is_closing, self._refusal = False, ""
        self._after_fork()
        reset_after_fork(self)
        self._compile_ahead(proof)

    def submit(self, inputs: Any) -> Future[Outputs]:
        """Check and copy the inputs, and queue them. If the queue is full, raise `StateError` at once."""
        future: Future[Outputs] = Future()
        self._queue(inputs, future)
        return future

    async def run_async(self, inputs: Any) -> Outputs:
        """Await a request. Cancelling the task withdraws one that is still waiting."""
        future: asyncio.Future[Outputs] = asyncio.get_running_loop().create_future()
        self._queue(inputs, future)
        return await future

    def close(self) -> None:
        """Refuse new requests, and answer those that wait without delay."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        try:
            self._gate.close()
        finally:
            self._is_closing = self._gate.is_closed

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _queue(self, inputs: Any, future: Future[Outputs] | asyncio.Future[Outputs]) -> None:
        request, arrays, form = self._read(inputs)
        key = (form.row_shapes, *[_content(arrays[i]) for i in self._shared]) if form.row_shapes else future
        with self._lock:
            if self._gate.is_closed or self._runner.gate.is_closed:
                self._gate.check()
                self._runner.gate.check()
            if self._count >= self._max_queue:
                raise StateError(f"the batcher's queue is full, with {self._count} requests")
            if not self._servers:
                self._start_server()
            group = self._groups.get(key) or _Group()
            group.append(_Waiting(request, arrays, form, time.monotonic() + self._max_wait, future))
            group.rows += form.rows
            self._groups[key], self._count = group, self._count + 1
            self._start_spare_server()
            if group.rows >= self._max_batch:
                self._changed.notify()

    def _read(self, inputs: Any) -> tuple[Request, list[Array], _Form]:
        """Return a copy of the inputs. Arrays like those of an earlier request need no checks."""
        feeder = self._runner.feeder
        if type(inputs) is dict and len(inputs) == len(self._names):
            given: Sequence[Any] = [*map(inputs.get, self._names)]
        else:
            given = inputs if type(inputs) in (list, tuple) else [inputs]
        types = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in given])
        if form := self._forms.get(types):
            return feeder.plain_request, [x.copy() for x in given], form
        feed = feeder.read(inputs, copy=True)
        arrays = through(feed.gates, accessing, feed.buffers, lambda: [np.array(x) for x in feed.arrays])
        request = feed.request._replace(resident_inputs=())
        if request != feeder.plain_request:
            return request, arrays, _Form(None, self._max_batch)
        form = self._form_of(feed.shapes)
        if not any(x.dtype.hasobject for x in arrays):
            _remember(self._forms, tuple([(x.dtype, x.shape) for x in arrays]), form)
        return request, arrays, form

    def _form_of(self, shapes: _Shapes) -> _Form:
        rows, *others = {
            shape[axis] for shape, axis in zip(shapes, self._axes, strict=True) if axis is not None
        }
        if others or not 0 < rows < self._max_batch:
            return _Form(None, self._max_batch)
        return _Form(self._with_rows(shapes, 1), rows)

    def _with_rows(self, shapes: Sequence[tuple[int, ...]], rows: int) -> _Shapes:
        pairs = zip(shapes, self._axes, strict=True)
        return tuple(x if axis is None else (*x[:axis], rows, *x[axis + 1 :]) for x, axis in pairs)

    def _start_server(self) -> None:
        """Have a worker serve the queue. Until it ends, neither the batcher nor the network can close."""
        self._runner.enqueue(self._serve, [self._gate], "medium")
        self._servers += 1

    def _start_spare_server(self) -> None:
        """Start one more if requests wait, all are busy, and cores are left. The others can do without."""
        if self._busy == self._servers < self._most_servers and self._groups:
            with suppress(Error):
                self._start_server()

    def _serve(self) -> Outputs:
        turn_ends = time.monotonic() + _TURN_SECONDS
        while True:
            taken = self._next_batch()
            if batch := [x for x in taken if _begins(x.future)]:
                _answer(batch, self._outcomes(batch))
            with self._lock, suppress(Error):  # While closing, this server must finish the work itself.
                self._busy -= bool(taken)
                if not self._groups or time.monotonic() > turn_ends:
                    if self._groups:
                        self._start_server()
                    self._servers -= 1
                    return {}

    def _next_batch(self) -> list[_Waiting]:
        """Take from the oldest group that is full or due. If there is none, wait a while and take nothing."""
        with self._changed:
            now, groups = time.monotonic(), sorted(self._groups.items(), key=lambda item: item[1][0].due)
            is_closing = self._is_closing or self._runner.gate.is_closed
            for key, group in groups:
                if group[0].due <= now or is_closing or group.rows >= self._max_batch:
                    return self._take(key, group)
            if groups:
                self._changed.wait(min(groups[0][1][0].due - now, _TURN_SECONDS))
            return []

    def _take(self, key: Hashable, group: _Group) -> list[_Waiting]:
        batch, room = [], self._max_batch
        while group and group[0].form.rows <= room:
            batch.append(group.popleft())
            room -= batch[-1].form.rows
        group.rows -= self._max_batch - room
        if not group:
            del self._groups[key]
        self._count, self._busy = self._count - len(batch), self._busy + 1
        self._start_spare_server()
        return batch

    def _outcomes(self, batch: Sequence[_Waiting]) -> list[_Outcome]:
        """Run requests together. If that fails, run each half, so that a bad request fails alone."""
        first, half = batch[0], len(batch) // 2
        try:
            if not half:
                return [self._runner.run(Feed(first.request, first.arrays))[0]]
            if first.form.row_shapes and (proof := self._proof_for(first.form.row_shapes)):
                return [*self._run_joined(batch, proof)]
        except BaseException as error:
            if not half:
                return [error]
        return [*self._outcomes(batch[:half]), *self._outcomes(batch[half:])]

    def _run_joined(self, batch: Sequence[_Waiting], proof: Proof) -> list[Outputs]:
        columns = zip(zip(*[x.arrays for x in batch], strict=True), self._axes, strict=True)
        arrays = [parts[0] if axis is None else np.concatenate(parts, axis) for parts, axis in columns]
        results = self._runner.run(Feed(self._joined, arrays))[0]
        counts, answers = [x.form.rows for x in batch], [dict.fromkeys(results) for _ in batch]
        for name, axis in dict(zip(self._joined.outputs, proof.output_axes, strict=True)).items():
            for answer, part in zip(answers, _split(results[name], axis, counts), strict=True):
                answer[name] = part
        return answers

    def _proof_for(self, shapes: _Shapes) -> Proof | None:
        """Return a proof that covers rows of these shapes. Other shapes may give another graph."""
        with suppress(KeyError):
            return self._verdicts[shapes]
        proof = next((x for x in self._proofs if not x.doubt(shapes, self._max_batch)), None)
        if proof is None:
            try:
                proof = self._runner.variants.prove_independent_rows(shapes, self._max_batch)
                self._proofs = [proof, *self._proofs[:MOST_VARIANTS]]
            except UnsupportedError as error:
                self._refusal = (
                    self._refusal or f"requests such as {[*map(list, shapes)]} run one by one: {error}"
                )
                self._runner.variants.warn_once(self._refusal)
        _remember(self._verdicts, shapes, proof)
        return proof

    def _compile_ahead(self, proof: Proof) -> None:
        """Link what batches of each size will need, if their other sizes are like the proof's examples."""
        feeder = self._runner.feeder
        for rows in range(1, self._max_batch + 1):
            shapes = zip(self._with_rows(proof.example_shapes, rows), feeder.inputs.values(), strict=True)
            arrays = [
                np.broadcast_to(np.array("" if x.dtype.hasobject else 0, x.dtype), n) for n, x in shapes
            ]
            self._runner.variants.link_for(Feed(self._joined if rows > 1 else feeder.plain_request, arrays))

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._groups: dict[Hashable, _Group] = {}
        self._count = self._servers = self._busy = 0


def _content(array: Array) -> Hashable:
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def _remember(table: dict[Any, Any], key: Hashable, item: object) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = item


def _split(result: Any, axis: int | None, counts: Sequence[int]) -> list[Any]:
    """Return each request's part of an output. It is a copy, which keeps no other request's alive."""
    if axis is None:
        return [result.copy() for _ in counts]
    is_list = isinstance(result, list)
    length, before = (len(result) if is_list else result.shape[axis]) // sum(counts), (slice(None),) * axis
    ends = [*accumulate(count * length for count in counts)]
    parts = map(slice, [0, *ends], ends)
    return [result[part] if is_list else result[*before, part].copy() for part in parts]


def _begins(future: Future[Outputs] | asyncio.Future[Outputs]) -> bool:
    return future.set_running_or_notify_cancel() if isinstance(future, Future) else not future.cancelled()


def _answer(batch: Sequence[_Waiting], outcomes: Sequence[_Outcome]) -> None:
    """Give each future its outcome. An event loop is woken once for all of its own."""
    by_loop: dict[asyncio.AbstractEventLoop | None, list[tuple[Any, _Outcome]]] = {}
    for waiting, outcome in zip(batch, outcomes, strict=True):
        loop = None if isinstance(waiting.future, Future) else waiting.future.get_loop()
        by_loop.setdefault(loop, []).append((waiting.future, outcome))
    for loop, pairs in by_loop.items():
        if loop is None:
            _settle(pairs)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_settle, pairs)


def _settle(pairs: Sequence[tuple[Any, _Outcome]]) -> None:
    for future, outcome in pairs:
        if not future.cancelled():
            (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
