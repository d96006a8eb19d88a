"""Sequences and optionals. They exist only while importing: as lists of tensors, and as `None`."""

from __future__ import annotations

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.operators.arguments import number
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.graph import Value, constant, normalize_axis, read_sizes
from nnjit.compiler.ops.movement import concat, narrow, split, squeeze, stack
from nnjit.errors import require
from nnjit.types import TensorInfo


@onnx_op("SequenceEmpty", typed_by=None)
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@onnx_op("SequenceConstruct", typed_by=None)
def construct(*items: Value) -> list[Value]:
    return list(items)


@onnx_op("SequenceLength", typed_by=None)
def length(sequence: list[Value]) -> Value:
    return constant(len(sequence), np.int64)


@onnx_op("SequenceAt", typed_by=None)
def item_at(sequence: list[Value], position: Value) -> Value:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


@onnx_op("SequenceInsert", typed_by=None)
def insert(sequence: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    index = _index(position, len(sequence), len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


@onnx_op("SequenceErase", typed_by=None)
def erase(sequence: list[Value], position: Value | None = None) -> list[Value]:
    index = _index(position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@onnx_op("SplitToSequence", typed_by=None)
def split_to_sequence(
    x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if lengths and lengths.rank:
        return split(x, axis, read_sizes(lengths))
    total, each = int(x.shape[normalize_axis(axis, x.rank)]), number(lengths) if lengths else 1
    require(each > 0, f"cannot split {x.type} into parts of {each}")
    limits.NODES.check(total // each, "the sequence")
    parts = [narrow(x, axis, start, min(each, total - start)) for start in range(0, total, each)]
    return parts if lengths or keepdims else [squeeze(part, axis) for part in parts]


@onnx_op("ConcatFromSequence", typed_by=None)
def concat_sequence(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return stack(sequence, axis) if new_axis else concat(sequence, axis)


@onnx_op("SequenceMap", typed_by=None)
def map_sequence(
    sequence: list[Value], *others: Value | list[Value], body: Subgraph
) -> tuple[list[Value], ...]:
    columns = [item if isinstance(item, list) else [item] * len(sequence) for item in others]
    require(all(len(column) == len(sequence) for column in columns), "its sequences differ in length")
    rows = [body.tensors(*items) for items in zip(sequence, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.body.outputs)))


@onnx_op("Optional", typed_by=None)
def optional(item: Item = None, *, type: TensorInfo | None = None) -> Item:
    return item


@onnx_op("OptionalHasElement", typed_by=None)
def has_element(item: Item = None) -> Value:
    return constant(item is not None)


@onnx_op("OptionalGetElement", typed_by=None)
def get_element(item: Value | list[Value]) -> Item:
    return item


def _index(position: Value | None, length: int, last: int) -> int:
    """A position from `-length` to `last`, which is also the default."""
    index: int = number(position) if position else last
    require(
        length + last >= 0 and -length <= index <= last, f"a sequence of {length} has no position {index}"
    )
    return index + length if index < 0 else index
