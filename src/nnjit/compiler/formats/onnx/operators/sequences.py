"""Sequences and optionals. They exist only while importing: as lists, as `ops.sequences`, and as `None`."""

from __future__ import annotations

from typing import Any

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx import carrying
from nnjit.compiler.formats.onnx.operators.arguments import size
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.graph import (
    Dim,
    Value,
    ceil_div,
    constant,
    dims,
    equal,
    has_known_sizes,
    named,
    normalize_axis,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.ops.branching import branch, merge_tensors
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import (
    Broadcast,
    move_axis,
    slice_axis,
    split,
    stack,
    unsqueeze,
)
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.sequences import (
    Computed,
    Dynamic,
    Layout,
    Packed,
    Tensors,
    item_of,
    joined,
    layout_of,
    length_of,
    pack,
)
from nnjit.errors import require
from nnjit.types import TensorInfo


@onnx_op("SequenceEmpty", typed_by=None)
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@onnx_op("SequenceConstruct", typed_by=None)
def construct(*items: Value) -> list[Value]:
    return list(items)


@onnx_op("SequenceLength", typed_by=None)
def length(sequence: list[Value] | Dynamic) -> Value:
    return size_tensor(length_of(sequence))


@onnx_op("SequenceAt", typed_by=None)
def item_at(sequence: list[Value] | Dynamic, position: Value) -> Value:
    count = length_of(sequence)
    return item_of(sequence, _index(position, count, count - 1))


@onnx_op("SequenceInsert", typed_by=None)
def insert(sequence: list[Value] | Dynamic, item: Value, position: Value | None = None) -> Tensors:
    count = length_of(sequence)
    index = _index(position, count, count)
    if isinstance(sequence, list) and (not dims.is_data(index) or not sequence):
        return [*sequence[: int(index)], item, *sequence[int(index) :]] if sequence else [item]
    if index == count:
        return pack(sequence, Layout(item.dtype, item.shape) | layout_of(sequence)).extended([item])

    def build(at: Dim) -> Value:
        is_after = dims.at_least(at, index + 1)
        is_new = dims.at_least(at, index) - is_after
        return branch(is_new, lambda: [item], lambda: [item_of(sequence, at - is_after)], merge_tensors)[0]

    return Computed(count + 1, build)


@onnx_op("SequenceErase", typed_by=None)
def erase(sequence: list[Value] | Dynamic, position: Value | None = None) -> Tensors:
    count = length_of(sequence)
    index = _index(position, count, count - 1)
    if isinstance(sequence, list) and not dims.is_data(index):
        return [*sequence[: int(index)], *sequence[int(index) + 1 :]]
    return (
        Computed(count - 1, lambda at: item_of(sequence, at + dims.at_least(at, index))) if count != 1 else []
    )


@onnx_op("SplitToSequence", typed_by=None)
def split_to_sequence(x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    total = x.shape[axis := normalize_axis(axis, x.rank)]
    if lengths and lengths.rank and (same := _repeated_length(lengths)):
        require(equal(same * lengths.size, total), f"the lengths do not add up to axis {axis} of {x.type}")
        lengths = constant(same)
    if lengths and lengths.rank:
        if has_known_sizes(lengths) or lengths.is_constant:
            return split(x, axis, read_sizes(lengths))
        require(
            equal(size(reduce("sum", lengths, [0])), total),
            f"the lengths do not add up to axis {axis} of {x.type}",
        )
        require(size(reduce("minimum", lengths, [0])) >= 0, "a length is negative")
        table = stack([accumulate("add", lengths, 0) - lengths, lengths], 1)

        def part(index: Dim) -> Value:
            start, count = read_sizes(gather(table, size_tensor(index), 0))
            return slice_axis(x, axis, start, start + count)

        return Computed(lengths.shape[0], part)
    each = size(lengths) if lengths else 1
    require(each > 0, f"cannot split {x.type} into parts of {each}")
    if each == 1:
        rows = move_axis(x, axis, 0)
        rows = unsqueeze(rows, axis + 1) if lengths or keepdims else rows
        return Packed(Layout(x.dtype, rows.shape[1:]), [rows])
    return Computed(ceil_div(total, each), lambda at: slice_axis(x, axis, at * each, (at + 1) * each))


@onnx_op("ConcatFromSequence", typed_by=None)
def concat_sequence(sequence: list[Value] | Dynamic, *, axis: int, new_axis: int = 0) -> Value:
    return joined(sequence, axis, is_new_axis=bool(new_axis))


@onnx_op("SequenceMap", typed_by=None)
def map_sequence(
    sequence: list[Value] | Dynamic, *others: Value | list[Value] | Dynamic, body: Subgraph
) -> tuple[Item, ...]:
    count, results = length_of(sequence), range(len(body.body.outputs))
    lengths = (length_of(x) for x in others if not isinstance(x, Value))
    require(all(equal(n, count) for n in lengths), "its sequences differ in length")

    def row(index: Dim) -> list[Value]:
        return body.tensors(*(x if isinstance(x, Value) else item_of(x, index) for x in (sequence, *others)))

    if isinstance(sequence, list):
        rows = [*map(row, range(len(sequence)))]
        return tuple([row[index] for row in rows] for index in results)

    def trip(index: Dim, states: list[Any]) -> tuple[Dim, list[Item], list[Value]]:
        return 1, [*map(insert, states, row(index))], []

    return tuple(carrying.loop(trip, [[] for _ in results], count, 1)[0])


@onnx_op("Optional", typed_by=None)
def optional(item: Item = None, *, type: TensorInfo | None = None) -> Item:
    return item


@onnx_op("OptionalHasElement", typed_by=None)
def has_element(item: Item = None) -> Value:
    return constant(item is not None)


@onnx_op("OptionalGetElement", typed_by=None)
def get_element(item: Value | list[Value] | Dynamic) -> Item:
    return item


def _repeated_length(lengths: Value) -> int | None:
    """Return the constant that fills `lengths`. The parts' shapes are then known, however many they are."""
    node = lengths.producer
    fill = node.inputs[0] if node and isinstance(node.op, Broadcast) else None
    return fill.array.item() if fill and fill.is_constant and fill.size == 1 else None


def _index(position: Value | None, length: Dim, last: Dim) -> Dim:
    """Return a position from `-length` to `last`, which is also the default."""
    index = size(position) if position else last
    require(
        length + last >= 0 and -length <= index <= last, f"a sequence of {length} has no position {index}"
    )
    return named(index + length * dims.at_least(-1, index), [0], [last], 0) if position else index
