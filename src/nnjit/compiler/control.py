"""Lowers branches, loops and the reading of sizes into jumps and assignments around other steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import numpy as np

from nnjit.compiler.graph import Dim, Expr, Graph, Guard, Node, Origin, Read, TensorType, Value, dims, product
from nnjit.compiler.ops.control import If, Loop
from nnjit.compiler.parallel_loops import add_fork
from nnjit.compiler.program import Address, Assign, Check, Instruction, Jump, Load, Program, Swap
from nnjit.compiler.views import Storage, View


class Lowers(Protocol):
    """What control flow needs of a `Lowering`."""

    program: Program
    origins: tuple[Origin, ...]
    trip: Dim

    def view(self, value: Value) -> View: ...
    def in_memory(self, view: View) -> View: ...
    def with_dense_rows(self, view: View) -> View: ...
    def destination(self, value: Value) -> View: ...
    def place(self, value: Value, view: View) -> View: ...
    def copy(self, source: View, target: View) -> None: ...
    def address(self, storage: Storage, offset: Dim) -> Address: ...
    def conditional(self) -> AbstractContextManager[None]: ...
    def lower_graph(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None: ...


def lower(lowering: Lowers, node: Node) -> None:
    views = map(lowering.view, node.inputs)
    match node.op:
        case Read(sizes):
            _read(lowering, [*map(lowering.in_memory, views)], sizes, node.learns[0])
        case If() as op:
            _branch(lowering, op, node, [*views])
        case Loop():
            lower_loops(lowering, [node])


def lower_loops(lowering: Lowers, nodes: Sequence[Node]) -> None:
    """Lower one loop, or several that do not need each other and may then run at the same time."""
    program, loops, starts = lowering.program, [_Loop(lowering, node) for node in nodes], []
    with program.in_any_order() if len(loops) > 1 else nullcontext():
        for loop in loops:
            starts.append(len(program.instructions))
            loop.lower_trips()
    if len(loops) > 1:
        add_fork(program, [loop.op for loop in loops], starts)
    for loop in loops:
        loop.finish()


def _read(lowering: Lowers, given: Sequence[View], sizes: Sequence[Dim], symbols: Sequence[str]) -> None:
    """Give symbols these sizes, or the items of a tensor. Floats are read as their bits."""
    if sizes:
        lowering.program.add(Assign(dict(zip(symbols, sizes, strict=True))))
    for view in given:
        dtype = view.dtype if view.dtype.kind in "biu" else np.dtype(f"i{view.dtype.itemsize}")
        for name, place in zip(symbols, np.ndindex(*map(int, view.shape)), strict=True):
            offset = view.offset + sum(
                index * stride for index, stride in zip(place, view.strides, strict=True)
            )
            lowering.program.add(Load(name, lowering.address(view.storage, offset * dtype.itemsize), dtype))
    lowering.program.add(Check(symbols))


def _branch(lowering: Lowers, op: If, node: Node, given: Sequence[View]) -> None:
    program, otherwise, after = lowering.program, lowering.program.label(), lowering.program.label()
    results: list[View | Storage] = [
        lowering.destination(value) if a.type == b.type == value.type else _new_buffer(lowering)
        for value, a, b in zip(node.outputs, *(arm.outputs for arm in op.arms), strict=True)
    ]
    program.add(Jump(otherwise, unless=_guard(op.condition, "!=")))
    endings: list[list[Instruction]] = [[Jump(after), otherwise], [after]]
    for arm, sizes, ending in zip(op.arms, op.sizes, endings, strict=True):
        with _entered(lowering, arm):
            pairs = zip(results, arm.outputs, strict=True)
            lowering.lower_graph(
                arm, given, [x if isinstance(x, View) else _in_buffer(x, y.type) for x, y in pairs]
            )
            program.add(Assign(dict(zip(op.learnt, sizes, strict=True))))
        for instruction in ending:
            program.add(instruction)
    program.add(Check(op.learnt))
    for value, result in zip(node.outputs, results, strict=True):
        if isinstance(result, Storage):
            lowering.place(value, _filled(lowering, result, value.type))


class _Loop:
    """A loop whose states and symbols have their first values."""

    def __init__(self, lowering: Lowers, node: Node) -> None:
        op = node.op
        assert isinstance(op, Loop)
        self._lowering, self._node, self.op, lowering.origins = lowering, node, op, node.origins
        given, count = [*map(lowering.view, node.inputs)], op.states
        self._counter = dims.symbol(op.carried[0].name)
        self._shared = [*map(lowering.with_dense_rows, given[count:])]
        self._states = [
            _Swapped(lowering, first) if grows else _Turns(lowering, first, self._counter)
            for first, grows in zip(given[:count], op.grows, strict=False)
        ]
        self._joined: list[View | Storage] = [
            _new_buffer(lowering) if grows else lowering.destination(value)
            for value, grows in zip(node.outputs[count:], op.grows[count:], strict=True)
        ]
        lowering.program.add(Assign({x.name: x.first for x in op.carried}))
        lowering.program.add(Check([x.name for x in op.carried]))

    def lower_trips(self) -> None:
        lowering, op, states = self._lowering, self.op, self._states
        program, body = lowering.program, op.body
        head, after = program.label(), program.label()
        outer, lowering.trip = lowering.trip, self._counter
        with (
            program.repeated(*(x.storage if isinstance(x, View) else x for x in self._joined)),
            _entered(lowering, body, head, Jump(after, unless=_guard(op.condition - 1, ">="))),
        ):
            inputs = [state.current(x.type) for state, x in zip(states, body.inputs, strict=False)]
            outputs = [state.following(x.type) for state, x in zip(states, body.outputs, strict=False)]
            for whole, offset, part in zip(self._joined, op.offsets, body.outputs[op.states :], strict=True):
                outputs.append(
                    whole.narrow(0, offset, part.shape[0])
                    if isinstance(whole, View)
                    else _in_buffer(whole, part.type, offset)
                )
            lowering.lower_graph(body, [*inputs, *self._shared], outputs)
            for state in states:
                state.advance()
            program.add(Assign({x.name: x.following for x in op.carried}))
            program.add(Jump(head))
        program.add(after)
        lowering.trip = outer

    def finish(self) -> None:
        lowering, op, results = self._lowering, self.op, self._node.outputs
        lowering.program.add(Assign(dict(zip(op.learnt, op.sizes, strict=True))))
        lowering.program.add(Check(op.learnt))
        for value, state in zip(results, self._states, strict=False):
            lowering.place(value, state.current(value.type))
        for value, whole in zip(results[op.states :], self._joined, strict=True):
            if isinstance(whole, Storage):
                lowering.place(value, _filled(lowering, whole, value.type))


class _Turns:
    """A state of one size, which the two halves of a buffer hold by turns."""

    def __init__(self, lowering: Lowers, first: View, counter: Dim) -> None:
        self._storage, self._counter = Storage("temporary", 2 * first.type.nbytes), counter
        lowering.copy(first, View.dense(self._storage, first.type))

    def current(self, type: TensorType) -> View:
        return View.dense(self._storage, type, self._counter % 2 * type.size)

    def following(self, type: TensorType) -> View:
        return View.dense(self._storage, type, (self._counter + 1) % 2 * type.size)

    def advance(self) -> None:
        pass


class _Swapped:
    """A state whose size changes. It has two buffers that grow, and change places after each trip."""

    def __init__(self, lowering: Lowers, first: View) -> None:
        self._lowering, self._buffers = lowering, (_new_buffer(lowering), _new_buffer(lowering))
        lowering.copy(first, _in_buffer(self._buffers[0], first.type))

    def current(self, type: TensorType) -> View:
        return _filled(self._lowering, self._buffers[0], type)

    def following(self, type: TensorType) -> View:
        return _in_buffer(self._buffers[1], type)

    def advance(self) -> None:
        for buffer in self._buffers:
            self._lowering.address(buffer, 0)
        self._lowering.program.add(Swap(*self._buffers))


@contextmanager
def _entered(lowering: Lowers, body: Graph, *opening: Instruction) -> Iterator[None]:
    assert body.scope
    origins = lowering.origins
    with lowering.conditional(), body.entered():
        for instruction in (*opening, Check([body.scope.name])):
            lowering.program.add(instruction)
        yield
    lowering.origins = origins


def _guard(difference: Dim, relation: dims.Relation) -> Guard:
    assert isinstance(difference, Expr)
    return Guard(difference, relation)


def _new_buffer(lowering: Lowers) -> Storage:
    lowering.address(buffer := Storage("temporary", grows=True), 0)
    return buffer


def _in_buffer(buffer: Storage, type: TensorType, rows_before: Dim = 0) -> View:
    """Return a place after some rows in a buffer, which grows to hold it when it is first written."""
    kept = rows_before * product(type.shape[1:])
    nbytes = kept * type.dtype.itemsize
    return View.dense(Storage("temporary", nbytes + type.nbytes, parent=buffer, kept=nbytes), type, kept)


def _filled(lowering: Lowers, buffer: Storage, type: TensorType) -> View:
    view = _in_buffer(buffer, type)
    lowering.program.mark_reserved(view.storage)
    return view
