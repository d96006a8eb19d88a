"""Operators that choose elements by their values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Dim,
    Op,
    Shape,
    TensorType,
    Value,
    equal,
    is_float,
    normalize_axis,
    product,
    read_count,
)
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.functions import widen
from nnjit.compiler.ops.indexing import Gather, positions
from nnjit.compiler.ops.movement import Iota, full, move_axis, reshape, select
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import gather_elements, scatter
from nnjit.errors import require

FLAGS_PER_BLOCK = 1 << 15
_MOST_COLUMNS_SORTED = 4
_INDEX = np.dtype(np.int64)


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest or smallest elements of each row, in order, and their indices.

    Ties go to the lower index, and a NaN comes last.
    """

    k: Dim
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require(x.rank == 2 and 0 <= self.k <= x.shape[1], f"cannot take {self.k} from each row of {x}")
        require(x.dtype.kind != "O" or not self.largest, "cannot find the largest of strings")
        shape = (x.shape[0], self.k)
        return x.with_shape(shape), TensorType(_INDEX, shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        keys = widen(x)
        if self.largest:
            keys = -keys if is_float(x.dtype) else ~keys
        indices = np.argsort(keys, kind="stable")[:, : int(self.k)]
        return np.take_along_axis(x, indices, 1), indices


@dataclass(frozen=True)
class SortRows(Op):
    """The indices that put a matrix's rows in lexical order, stably. A NaN comes last."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 2, f"needs a matrix, got {x}")
        return TensorType(_INDEX, x.shape[:1])

    def reference(self, x: Array) -> Array:
        order = np.arange(len(x))
        for column in widen(x).T[::-1]:
            order = order[np.argsort(column[order], kind="stable")]
        return order


@dataclass(frozen=True)
class CountNonZero(Op):
    """How many flags are set in each block of `FLAGS_PER_BLOCK`. The last block is shorter, or empty."""

    def infer(self, flags: TensorType) -> TensorType:
        require(flags.rank == 1 and flags.dtype == np.bool_, f"needs a vector of flags, got {flags}")
        return TensorType(_INDEX, (flags.size // FLAGS_PER_BLOCK + 1,))

    def reference(self, flags: Array) -> Array:
        return np.bincount(np.flatnonzero(flags) // FLAGS_PER_BLOCK, None, flags.size // FLAGS_PER_BLOCK + 1)


@dataclass(frozen=True)
class NonZero(Op):
    """The coordinates [rank, count] in `shape` of a vector's flags that are set.

    `ends` must be the running sums of `CountNonZero`, and `count` the last of them.
    """

    shape: Shape
    count: Dim

    def infer(self, flags: TensorType, ends: TensorType) -> TensorType:
        fits = ends == CountNonZero().infer(flags) and equal(flags.size, product(self.shape))
        require(fits, f"{flags} and {ends} do not fit {list(self.shape)}")
        return TensorType(_INDEX, (len(self.shape), self.count))

    def reference(self, flags: Array, ends: Array) -> Array:
        return np.argwhere(flags.reshape([int(size) for size in self.shape])).T


def top_k(x: Value, k: Dim, axis: int = -1, *, largest: bool = True) -> tuple[Value, ...]:
    """Return the `k` largest or smallest elements along `axis`, and their indices."""
    axis = normalize_axis(axis, x.rank)
    require(0 <= k <= x.shape[axis], f"cannot take {k} along axis {axis} of {x.type}")
    if k == 1 and x.dtype.kind in "iuf":
        index = _index_of_best(x, axis, largest=largest)
        return gather_elements(x, index, axis), index
    others = (*x.shape[:axis], *x.shape[axis + 1 :])
    rows = reshape(move_axis(x, axis, -1), (product(others), x.shape[axis]))
    return tuple(move_axis(reshape(y, (*others, k)), -1, axis) for y in TopK(k, largest).apply(rows))


def argsort(x: Value) -> Value:
    """Return the indices that sort the last axis, stably."""
    return top_k(x, x.shape[-1], largest=False)[1]


def nonzero(x: Value) -> Value:
    """Return the coordinates [rank, count] of the elements that are not zero."""
    flags = reshape(
        apply("ne", x, np.array("", object)) if x.dtype.kind == "O" else cast(x, np.bool_), [x.size]
    )
    ends = accumulate("add", CountNonZero.of(flags), 0)
    count = read_count(select(ends, 0, ends.size - 1), x.size)
    return NonZero.of(flags, ends, shape=x.shape, count=count)


def flat_nonzero(x: Value) -> Value:
    """Return the indices of a vector's elements that are not zero."""
    return select(nonzero(x), 0, 0)


def unique(rows: Value, *, is_sorted: bool) -> tuple[Value, Value, Value]:
    """Return where each distinct row first occurs, which of them each row is, and how often each occurs.

    They come in ascending order, or else in the order in which they occur. All NaNs are equal.
    """
    order, places = _lexical_order(rows), Iota.of(length=rows.shape[0])
    ordered = Gather.of(rows, order, axis=0)
    previous = Gather.of(ordered, places - 1, axis=0)
    differs = apply("ne", ordered, previous)
    if is_float(rows.dtype):
        differs = differs & (apply("eq", ordered, ordered) | apply("eq", previous, previous))
    is_first = reduce("maximum", differs, [1], keep=False) | (places < 1)
    starts, groups = flat_nonzero(is_first), accumulate("add", cast(is_first, _INDEX), 0) - 1
    first = Gather.of(order, starts, axis=0)
    following = Gather.of(starts, Iota.of(length=starts.size) + (1 - starts.size), axis=0)
    counts = where(following > starts, following, rows.shape[0]) - starts
    if not is_sorted:
        by_occurrence = argsort(first)
        first, counts = (Gather.of(x, by_occurrence, axis=0) for x in (first, counts))
        groups = Gather.of(_moved_to(by_occurrence, Iota.of(length=starts.size)), groups, axis=0)
    return first, _moved_to(order, groups), counts


def _index_of_best(x: Value, axis: int, *, largest: bool) -> Value:
    """Return the first index of `top_k`, by reductions, which suit any axis."""
    function, size = "maximum" if largest else "minimum", x.shape[axis]
    if not is_float(x.dtype):
        return arg_extreme(function, x, axis, keep=True)
    best = reduce(function, where(apply("eq", x, x), x, -np.inf if largest else np.inf), [axis])
    first = reduce("minimum", where(apply("eq", x, best), _indices(x, axis), size), [axis])
    return cast(where(first < size, first, 0), _INDEX)


def _indices(x: Value, axis: int) -> Value:
    """Return the positions along `axis`, in 32 bits if they fit."""
    return cast(positions(x.shape, axis), np.int32 if x.shape[axis] < 2**31 else np.int64)


def _lexical_order(rows: Value) -> Value:
    """A few columns are sorted by each in turn, from the last, which is quicker than comparing rows."""
    width = rows.shape[1]
    if not isinstance(width, int) or not 0 < width <= _MOST_COLUMNS_SORTED:
        return SortRows.of(rows)
    order = argsort(select(rows, 1, width - 1))
    for column in reversed(range(width - 1)):
        order = Gather.of(order, argsort(Gather.of(select(rows, 1, column), order, axis=0)), axis=0)
    return order


def _moved_to(permutation: Value, items: Value) -> Value:
    return scatter(full(items.shape, 0, items.dtype), permutation, items)


def arg_extreme(function: str, x: Value, axis: int, *, keep: bool = False, last: bool = False) -> Value:
    """The int64 index of the first, or last, "maximum" or "minimum" along `axis`. A NaN wins."""
    axis = normalize_axis(axis, x.rank)
    size, others = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    require(size > 0 or not all(others), f"the empty axis {axis} of {x.type} has no {function}")
    is_extreme = apply("eq", x, reduce(function, x, [axis]))
    if is_float(x.dtype):
        is_extreme = is_extreme | apply("ne", x, x)
    candidates = where(is_extreme, _indices(x, axis), 0 if last else size - 1)
    return cast(reduce("maximum" if last else "minimum", candidates, [axis], keep=keep), _INDEX)
