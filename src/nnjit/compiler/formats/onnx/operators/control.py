"""If, Loop and Scan. A loop that cannot be built once for all its trips is unrolled, under guards."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx import carrying
from nnjit.compiler.formats.onnx.operators.arguments import scalar
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.graph import (
    Dim,
    NeedsInputs,
    TensorType,
    Value,
    equal,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.graph.reading import LARGEST_SIZE
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.looping import attempt, row_of, unroll
from nnjit.compiler.ops.movement import flip, full, move_axis, narrow, pad, select, stack
from nnjit.errors import InputError, ModelError, require


@onnx_op("If", typed_by=None)
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    require(
        len(then_branch.body.outputs) == len(else_branch.body.outputs), "its graphs differ in their outputs"
    )
    return tuple(carrying.branch(_flag(condition), then_branch, else_branch))


@onnx_op("Loop", typed_by=None)
def loop(
    trips: Value | None = None, proceed: Value | None = None, *states: Item, body: Subgraph
) -> tuple[Item, ...]:
    """Without `proceed`, the body's condition still ends it: that is how ONNX Script writes `break`."""
    require(len(body.body.outputs) > len(states), "its graph gives fewer values than it carries")
    limit = read_sizes(scalar(trips), saturate=True)[0] if trips else None
    is_endless = isinstance(limit, int) and limit >= LARGEST_SIZE
    true = full(proceed.shape if proceed else (), True, np.bool_)

    def step(number: Dim, given: Sequence[Item]) -> tuple[Dim, list[Item], list[Value]]:
        goes_on, *results = body(size_tensor(number), true, *given)
        items = [item for item in results[len(states) :] if isinstance(item, Value)]
        if not isinstance(goes_on, Value) or len(states) + len(items) != len(results):
            raise ModelError("its condition and its stacked outputs must be tensors")
        return _flag(goes_on), results[: len(states)], items

    return _repeated(
        step,
        states,
        None if is_endless else limit,
        _flag(proceed) if proceed else 1,
        _recorded(body, 1 + len(states)),
    )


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

    sequences = [
        _directed(move_axis(x, axis, 0), backwards)
        for x, axis, backwards in _with_defaults(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    length = sequences[0].shape[0]
    require(all(equal(x.shape[0], length) for x in sequences), "the sequences differ in length")

    def step(number: Dim, states: Sequence[Item]) -> tuple[Dim, Sequence[Item], list[Value]]:
        results = body.tensors(*states, *(row_of(x, number) for x in sequences))
        return 1, results[:count], results[count:]

    results: Sequence[Any] = _repeated(step, inputs[:count], length, 1, _recorded(body, count))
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


def _repeated(
    step: carrying.Step,
    states: Sequence[Item],
    limit: Dim | None,
    begins: Dim,
    empty: Sequence[TensorType | None],
) -> tuple[Item, ...]:
    """Return the last states, and then the stacked items. `empty` is what the file records of those."""
    if results := attempt(lambda: carrying.loop(step, states, limit, begins)):
        return *results[0], *results[1]
    last, rows = unroll(step, states, limit, begins)
    if rows:
        return *last, *(stack(column, 0) for column in zip(*rows, strict=True))
    types: Sequence[TensorType] = [type or TensorType(np.dtype(np.float32), ()) for type in empty]
    with suppress(NeedsInputs, ModelError, InputError):
        types = [x.type for x in step(0, [*states])[2]] if types else ()
    return *last, *(full((0, *type.shape), 0, type.dtype) for type in types)


def _recorded(body: Subgraph, first: int) -> list[TensorType | None]:
    return [body.body.when_empty.get(name) for name in body.body.outputs[first:]]


def _flag(condition: Value) -> Dim:
    return read_sizes(cast(scalar(condition), np.bool_))[0]


def _directed(x: Value, backwards: int) -> Value:
    return flip(x, 0) if backwards else x


def _with_defaults(values: Sequence[Value], axes: Ints, directions: Ints) -> list[tuple[Value, int, int]]:
    return list(zip(values, axes or [0] * len(values), directions or [0] * len(values), strict=True))
