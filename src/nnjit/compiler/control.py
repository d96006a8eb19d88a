"""Lowers loops, and the reading of sizes from data, into jumps and assignments around other steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from nnjit.compiler.graph import Dim, Expr, Graph, Guard, Node, Origin, Read, TensorType, Value, dims
from nnjit.compiler.ops.loop import While
from nnjit.compiler.ops.scan import Scan
from nnjit.compiler.program import Address, Assign, Check, Jump, Load, Program
from nnjit.compiler.views import Storage, View


class Lowers(Protocol):
    """What control flow needs of a `Lowering`."""

    program: Program
    origins: tuple[Origin, ...]

    def view(self, value: Value) -> View: ...
    def in_memory(self, view: View) -> View: ...
    def destination(self, value: Value) -> View: ...
    def place(self, value: Value, view: View) -> View: ...
    def copy(self, source: View, target: View) -> None: ...
    def address(self, storage: Storage, offset: Dim) -> Address: ...
    def conditional(self) -> AbstractContextManager[None]: ...
    def lower_graph(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None: ...


def lower(lowering: Lowers, node: Node) -> None:
    given = [lowering.in_memory(lowering.view(value)) for value in node.inputs]
    match node.op:
        case Read():
            _load(lowering, given[0], node.learns[0])
        case Scan() as scan:
            _scan(lowering, scan, node, given)
        case While(body):
            _while(lowering, body, node, given)


def _load(lowering: Lowers, view: View, symbols: Sequence[str]) -> None:
    """Give symbols the items of a tensor. Floats are read as their bits."""
    dtype = view.dtype if view.dtype.kind in "biu" else np.dtype(f"i{view.dtype.itemsize}")
    for name, place in zip(symbols, np.ndindex(*map(int, view.shape)), strict=True):
        offset = view.offset + sum(index * stride for index, stride in zip(place, view.strides, strict=True))
        lowering.program.add(Load(name, lowering.address(view.storage, offset * dtype.itemsize), dtype))
    lowering.program.add(Check(symbols))


def _is_less(counter: Expr, end: Dim) -> Guard:
    difference = end - counter - 1
    assert isinstance(difference, Expr)
    return Guard(difference, ">=")


def _counter(program: Program) -> Expr:
    name = program.fresh_name("@")
    program.add(Assign({name: 0}))
    program.add(Check([name]))
    return dims.symbol(name)


def _in_turns(lowering: Lowers, initial: View) -> View:
    """Return a buffer whose two halves hold a state by turns, the first one now."""
    both = View.temporary(TensorType(initial.dtype, (2, *initial.shape)))
    lowering.copy(initial, both.item(0))
    return both


def _scan(lowering: Lowers, scan: Scan, node: Node, given: Sequence[View]) -> None:
    program, end = lowering.program, scan.states + scan.sequences
    length, states = given[scan.states].shape[0], [_in_turns(lowering, x) for x in given[: scan.states]]
    results = [lowering.destination(value) for value in node.outputs[scan.states :]]
    step, head, after = _counter(program), program.label(), program.label()
    inputs = [*(x.item(step % 2) for x in states), *(x.item(step) for x in given[scan.states : end])]
    outputs = [*(x.item((step + 1) % 2) for x in states), *(x.item(step) for x in results)]
    with program.repeated(*(view.storage for view in results)), lowering.conditional():
        program.add(head)
        program.add(Jump(after, unless=_is_less(step, length)))
        lowering.lower_graph(scan.body, [*inputs, *given[end:]], outputs)
        program.add(Assign({str(step): step + 1}))
        program.add(Jump(head))
    program.add(after)
    for value, state in zip(node.outputs, states, strict=False):
        lowering.place(value, state.item(length % 2))


def _while(lowering: Lowers, body: Graph, node: Node, given: Sequence[View]) -> None:
    program, count = lowering.program, len(body.outputs)
    states = [_in_turns(lowering, view) for view in given[:count]]
    step, head, after, flag = _counter(program), program.label(), program.label(), program.fresh_name("@")
    current, following = ([x.item((step + n) % 2) for x in states] for n in (0, 1))
    with program.repeated(), lowering.conditional():
        program.add(head)
        _load(lowering, current[0], [flag])
        program.add(Jump(after, unless=Guard(dims.symbol(flag), "!=")))
        lowering.lower_graph(body, [*current, *given[count:]], following)
        program.add(Assign({str(step): step + 1}))
        program.add(Jump(head))
    program.add(after)
    for value, view in zip(node.outputs, current, strict=True):
        lowering.place(value, view)
