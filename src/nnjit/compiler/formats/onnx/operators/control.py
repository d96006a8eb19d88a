"""If, Loop and Scan.

A branch is inlined, under a guard if its condition can change. A loop of known length and steady shapes
becomes a `Scan`, and one that carries sequences is unrolled. What remains is interpreted in each run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.operators.arguments import number, scalar, size
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Dim,
    NeedsInputs,
    Sizes,
    TensorType,
    Value,
    constant,
    example_contents,
    is_setting,
    known_sizes,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.ops.movement import Iota, flip, full, move_axis, narrow, pad, select, stack
from nnjit.compiler.ops.scan import scan, settled
from nnjit.errors import InputError, ModelError, require

_Step = Callable[[Subgraph, list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]

_HEAVY = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Attention")
_NOT_TENSORS = ("Sequence", "Optional")


@onnx_op("If", typed_by=None)
def branch(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, outputs: int
) -> tuple[Item, ...]:
    """Each guard on data can double the builds, so only branches that need it get one."""
    branches = [then_branch, else_branch]
    is_steady = condition.is_constant or isinstance(condition.op, Sizes) or is_setting(condition)
    if is_steady or any(_mentions(body, _HEAVY) or _has_sequences(body) for body in branches):
        return tuple((then_branch if number(condition) else else_branch)())

    def run(graphs: Sequence[Subgraph], inputs: Sequence[Value]) -> Sequence[Value]:
        return graphs[0 if number(inputs[0]) else 1].tensors()[:outputs]

    return _interpreted("If", run, branches, [condition], outputs)


@onnx_op("Loop", typed_by=None)
def loop(
    trips: Value | None = None, proceed: Value | None = None, *states: Item, body: Subgraph
) -> tuple[Item, ...]:
    """Without `proceed`, the body's condition still ends it: that is how ONNX Script writes `break`."""
    proceed = proceed or constant(True)
    require(len(body.body.outputs) > len(states), "its graph gives fewer values than it carries")
    tensors = [state for state in states if isinstance(state, Value)]
    if len(tensors) < len(states) or _has_sequences(body):
        return _unrolled(body, trips, proceed, states)
    if trips and _is_true(proceed):
        try:
            return _counted(body, trips, tensors)
        except (NeedsInputs, ModelError):
            pass  # Its shapes or its end depend on the trip. A true fault shows again below.

    def run(graphs: Sequence[Subgraph], inputs: Sequence[Value]) -> Sequence[Any]:
        return _unrolled(graphs[0], trips and inputs[0], inputs[1], inputs[2:])

    inputs = [trips or constant(0), proceed, *tensors]
    return _interpreted("Loop", run, [body], inputs, len(body.body.outputs) - 1)


@onnx_op("Scan", since=9, typed_by=None)
def scan_axes(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Value, ...]:
    require(0 < num_scan_inputs <= len(inputs), f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    require(len(body.body.outputs) >= count, "its graph gives fewer values than it carries")

    def step(graph: Subgraph, states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        results = graph.tensors(*states, *items)
        return results[:count], results[count:]

    def run(graphs: Sequence[Subgraph], inputs: Sequence[Value]) -> Sequence[Value]:
        states, rows = list(inputs[:count]), []
        for index in range(int(inputs[count].shape[0])):
            states, items = step(graphs[0], states, [select(x, 0, index) for x in inputs[count:]])
            rows.append(items)
        items = [Value(x.type.with_shape(x.shape[1:])) for x in inputs[count:]]
        return [*states, *_stacked(graphs[0], rows, count, [*states, *items])]

    sequences = [
        _directed(move_axis(x, axis, 0), backwards)
        for x, axis, backwards in _with_defaults(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    try:
        results = _scanned(body, step, inputs[:count], sequences)
    except NeedsInputs:
        results = _interpreted("Scan", run, [body], [*inputs[:count], *sequences], len(body.body.outputs))
    stacked = _with_defaults(results[count:], scan_output_axes, scan_output_directions)
    return *results[:count], *(move_axis(_directed(y, backwards), 0, axis) for y, axis, backwards in stacked)


@onnx_op("Scan", typed_by=None)
def scan_batches(
    lengths: Value | None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Ints = ()
) -> tuple[Value, ...]:
    """In opset 8, every tensor has a batch axis first. Past its length, a sequence gives zeros."""
    require(0 < num_scan_inputs <= len(inputs) and inputs[-1].rank > 1, "needs a batch of sequences to scan")
    count, batch, longest = len(inputs) - num_scan_inputs, int(inputs[-1].shape[0]), inputs[-1].shape[1]
    limits.NODES.check(batch, "its batch")

    def scan_one(item: Sequence[Value], length: Dim) -> list[Value]:
        cut = [*item[:count], *(narrow(x, 0, 0, length) for x in item[count:])]
        results = scan_axes(
            *cut, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        padded = (pad(y, [(0, longest - length), *[(0, 0)] * (y.rank - 1)]) for y in results[count:])
        return [*results[:count], *padded]

    if not batch:
        results = scan_one([full(x.shape[1:], 0, x.dtype) for x in inputs], longest)
        return tuple(full((0, *y.shape), 0, y.dtype) for y in results)
    ends = read_sizes(lengths) if lengths else [longest] * batch
    require(len(ends) == batch, f"needs {batch} sequence lengths, got {len(ends)}")
    rows = [scan_one([select(x, 0, i) for x in inputs], end) for i, end in enumerate(ends)]
    return tuple(stack(column, 0) for column in zip(*rows, strict=True))


def _counted(body: Subgraph, trips: Value, states: Sequence[Value]) -> tuple[Value, ...]:
    def step(graph: Subgraph, states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        proceed, *results = graph.tensors(items[0], constant(True), *states)
        require(_is_true(proceed), "the loop may stop early")
        return results[: len(states)], results[len(states) :]

    count = max(size(trips), 0)
    require(count <= limits.TRIPS.most, "the trip count stands for no limit")
    return _scanned(body, step, states, [Iota.of(length=count)])


def _scanned(
    body: Subgraph, step: _Step, states: Sequence[Value], sequences: Sequence[Value]
) -> tuple[Value, ...]:
    # Sizes are made anew inside the body, where they go on folding.
    sizes = [value for value in body.outer_values if isinstance(value.op, Sizes)]
    shared = [value for value in body.outer_values if value not in sizes]

    def inner(
        states: list[Value], items: list[Value], values: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        copies = [size_tensor(known_sizes(value), value.dtype) for value in sizes]
        return step(body.reading([*shared, *sizes], [*values, *copies]), states, items)

    last, stacked = scan(inner, states, sequences, shared)
    return *last, *stacked


def _unrolled(
    body: Subgraph, trips: Value | None, condition: Value, states: Sequence[Item]
) -> tuple[Item, ...]:
    count, rows = len(states), []
    for trip in range(number(trips)) if trips else itertools.count():
        if not number(condition):
            break
        limits.TRIPS.check(trip, "the loop")
        results = body(constant(trip, np.int64), condition, *states)
        following, *items = (item for item in (results[0], *results[1 + count :]) if isinstance(item, Value))
        require(
            1 + count + len(items) == len(results), "its condition and its stacked outputs must be tensors"
        )
        if trips and following is condition:  # Nothing will end it early.
            limits.TRIPS.check(number(trips), "the loop")
        condition = following
        states = [settled(x) if isinstance(x, Value) else x for x in results[1 : 1 + count]]
        rows.append(items)
    return *states, *_stacked(body, rows, 1 + count, [constant(0, np.int64), constant(True), *states])


def _stacked(
    body: Subgraph, rows: Sequence[Sequence[Value]], first: int, inputs: Sequence[Item]
) -> list[Value]:
    """The items of the graph's outputs from `first` on.

    Without a trip, their types are those for any `inputs` of the same types, or else what the file records.
    """
    if rows:
        return [stack(column, 0) for column in zip(*rows, strict=True)]
    unknown = TensorType(np.dtype(np.float32), ())
    types = [body.body.when_empty.get(name, unknown) for name in body.body.outputs[first:]]
    if types:
        with suppress(NeedsInputs, ModelError, InputError):
            results = body(*(Value(x.type) if isinstance(x, Value) else x for x in inputs))
            types = [x.type if isinstance(x, Value) else unknown for x in results[first:]]
    return [full((0, *type.shape), 0, type.dtype) for type in types]


def _interpreted(
    name: str,
    build: Callable[[Sequence[Subgraph], Sequence[Value]], Sequence[Value]],
    graphs: Sequence[Subgraph],
    inputs: Sequence[Value],
    outputs: int,
) -> tuple[Value, ...]:
    """A node that calls `build` in each run with constants for inputs, so that all it builds folds."""
    outer = list(dict.fromkeys(value for graph in graphs for value in graph.outer_values))

    def run(arrays: list[Array], attributes: object) -> list[Array]:
        values = [constant(array) for array in arrays]
        bound = [replace(graph.reading(outer, values[len(inputs) :]), is_run=True) for graph in graphs]
        with Assumptions().active():
            return example_contents(build(bound, values[: len(inputs)]))

    return Custom(name, run, count=outputs, is_loop=name != "If").apply(*inputs, *outer)


def _mentions(graph: Subgraph, words: Sequence[str]) -> bool:
    return any(word in call.op for call in graph.body.walk() for word in words)


def _has_sequences(graph: Subgraph) -> bool:
    return _mentions(graph, _NOT_TENSORS) or not all(isinstance(x, Value) for x in graph.captured.values())


def _is_true(condition: Value) -> bool:
    return condition.is_constant and bool(scalar(condition).array)


def _directed(x: Value, backwards: int) -> Value:
    return flip(x, 0) if backwards else x


def _with_defaults(values: Sequence[Value], axes: Ints, directions: Ints) -> list[tuple[Value, int, int]]:
    return list(zip(values, axes or [0] * len(values), directions or [0] * len(values), strict=True))
