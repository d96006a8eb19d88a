"""Sequences of tensors whose length, or whose index, is not known while building.

A plain `list` serves all others. These exist only in the importer: the graph sees the tensors behind them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Dim,
    DType,
    Op,
    TensorType,
    Value,
    constant,
    dims,
    normalize_axis,
    product,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.ops.bodies import Body
from nnjit.compiler.ops.branching import Mismatch
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.looping import Trip, loop
from nnjit.compiler.ops.movement import concat, move_axis, narrow, reshape, stack, unsqueeze


class Layout(NamedTuple):
    """The type of a sequence's items, with `None` for each size in which they differ."""

    dtype: DType
    shape: tuple[Dim | None, ...]

    def __or__(self, other: Layout | None) -> Layout:
        other = other or self
        if (self.dtype, len(self.shape)) != (other.dtype, len(other.shape)):
            raise Mismatch
        return Layout(
            self.dtype, tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        )

    def where(self, is_kept: Callable[[Dim], bool]) -> Layout:
        return Layout(self.dtype, tuple(n if n is not None and is_kept(n) else None for n in self.shape))


class Dynamic(ABC):
    @property
    @abstractmethod
    def length(self) -> Dim: ...

    @abstractmethod
    def item(self, index: Dim) -> Value:
        """Build the nodes that give one item. The index is not negative."""


Tensors: TypeAlias = "list[Value] | Dynamic"


@dataclass(frozen=True)
class Computed(Dynamic):
    """Each item is built when it is asked for."""

    count: Dim
    build: Callable[[Dim], Value]

    @property
    def length(self) -> Dim:
        return self.count

    def item(self, index: Dim) -> Value:
        return self.build(index)


@dataclass(frozen=True)
class Packed(Dynamic):
    """Items of one shape are stacked in one tensor.

    Others lie flat in one, and a second has a row for each: its start, and then the sizes that differ.
    """

    layout: Layout
    tensors: Sequence[Value]

    @property
    def length(self) -> Dim:
        return self.tensors[-1].shape[0]

    def item(self, index: Dim) -> Value:
        row = gather(self.tensors[-1], size_tensor(index), 0)
        if len(self.tensors) == 1:
            return row

        def cut() -> Value:
            start, *sizes = read_sizes(row)
            shape = [sizes.pop(0) if n is None else n for n in self.layout.shape]
            return reshape(narrow(self.tensors[0], 0, start, product(shape)), shape)

        return Assumptions.current().retrying(cut)

    def extended(self, items: Sequence[Value]) -> Packed:
        """Return it with more items, which fit its layout."""
        if len(self.tensors) == 1:
            return Packed(self.layout, [concat([self.tensors[0], *(unsqueeze(x, 0) for x in items)], 0)])
        (data, table), start, rows = self.tensors, self.tensors[0].size, []
        for x in items:
            sizes = (size for size, n in zip(x.shape, self.layout.shape, strict=True) if n is None)
            rows.append(size_tensor([[start, *sizes]]))
            start += x.size
        return Packed(
            self.layout,
            [concat([data, *(reshape(x, [x.size]) for x in items)], 0), concat([table, *rows], 0)],
        )


@dataclass(frozen=True)
class Unpack(Op):
    """The items of a `Packed` sequence, as an array of arrays for the caller."""

    shape: tuple[Dim | None, ...]

    def infer(self, *tensors: TensorType) -> TensorType:
        return TensorType(np.dtype(object), tensors[-1].shape[:1])

    def reference(self, data: Array, table: Array | None = None) -> Array:
        def item(index: int) -> Array:
            if table is None:
                return data[index, ...].copy()
            start, *sizes = table[index].tolist()
            shape: list[Any] = [sizes.pop(0) if n is None else n for n in self.shape]
            return data[start : start + product(shape)].reshape(shape).copy()

        count = len(data if table is None else table)
        return np.fromiter(map(item, range(count)), object, count)


def length_of(sequence: Tensors) -> Dim:
    return len(sequence) if isinstance(sequence, list) else sequence.length


def item_of(sequence: Tensors, index: Dim) -> Value:
    if not isinstance(sequence, list):
        return sequence.item(index)
    try:
        return pack(sequence).item(index) if dims.is_data(index) else sequence[int(index)]
    except Mismatch:
        return sequence[int(index)]


def layout_of(sequence: Tensors) -> Layout | None:
    """Return the layout that all items fit; `None` if there is no item."""
    if isinstance(sequence, Packed):
        return sequence.layout
    if isinstance(sequence, list):
        layout = None
        for x in sequence:
            layout = Layout(x.dtype, x.shape) | layout
        return layout
    assumptions = Assumptions.current()
    undo = assumptions.checkpoint()
    with (body := Body(is_loop=True)).entered():
        x = sequence.item(
            assumptions.unknown(assumptions.fresh_name("trip"), [0], [sequence.length - 1], guess=2)
        )
    layout = Layout(x.dtype, x.shape).where(body.is_invariant)
    undo()
    return layout


def pack(sequence: Tensors, layout: Layout | None = None) -> Packed:
    """Return the items in a layout that they fit, by default their own."""
    if not (layout := layout or layout_of(sequence)):
        raise Mismatch
    if isinstance(sequence, Packed) and sequence.layout == layout:
        return sequence
    sizes = [n for n in layout.shape if n is not None]
    if varying := len(layout.shape) - len(sizes):
        empty = Packed(layout, [_empty((), layout.dtype), _empty((1 + varying,), np.dtype(np.int64))])
    else:
        empty = Packed(layout, [_empty(sizes, layout.dtype)])
    if isinstance(sequence, list):
        return empty.extended(sequence)

    def trip(index: Dim, tensors: list[Value]) -> Trip:
        return Trip(1, Packed(empty.layout, tensors).extended([sequence.item(index)]).tensors)

    return Packed(layout, loop(trip, empty.tensors, sequence.length)[0])


def joined(sequence: Tensors, axis: int, *, is_new_axis: bool) -> Value:
    """Return the concatenation of the items, or their stack."""
    if isinstance(sequence, list):
        return stack(sequence, axis) if is_new_axis else concat(sequence, axis)
    if isinstance(sequence, Packed) and len(sequence.tensors) == 1:
        (x,) = sequence.tensors
        x = move_axis(x, 0, axis := normalize_axis(axis, x.rank - (not is_new_axis)))
        return (
            x
            if is_new_axis
            else reshape(x, (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))
        )

    def part(index: Dim) -> Value:
        return unsqueeze(sequence.item(index), axis) if is_new_axis else sequence.item(index)

    def trip(index: Dim, states: list[Value]) -> Trip:
        x = part(index)
        return Trip(1, [Assumptions.current().retrying(lambda: concat([states[0], x], axis))])

    return loop(trip, [narrow(part(0), axis, 0, 0)], sequence.length)[0][0]


def _empty(shape: Sequence[Dim], dtype: DType) -> Value:
    return reshape(constant(np.empty(0, dtype)), (0, *shape))
