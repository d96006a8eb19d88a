"""Strided views: how a compiling backend sees a tensor. Most data movement only changes the view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from nnjit.compiler.graph import Array, Dim, DType, Origin, Shape, TensorType, product


@dataclass(eq=False)
class Storage:
    """A run of bytes. "counting" has none: each of its elements is its own offset."""

    space: Literal["input", "output", "temporary", "blob", "scratch", "counting", "arena", "import"]
    nbytes: Dim = 0
    index: int = 0
    """A blob's number in the image, once its `content` has gone there."""
    content: Array | None = None
    memory: str = ""
    """By default, the memory of the backend that first uses it."""
    grows: bool = False
    """Whether it needs a buffer of its own even if its size is known early."""
    parent: Storage | None = None
    """The storage whose bytes it is at another time, when they have another size."""
    kept: Dim = 0
    """The bytes of the parent that must survive if the buffer grows."""
    imported_from: Storage | None = None

    @property
    def root(self) -> Storage:
        return self.parent.root if self.parent else self


@dataclass(frozen=True)
class Lookup:
    """Adds `indices * stride` to a view's offset. Each index must lie in [-bound, bound)."""

    indices: View
    stride: Dim
    bound: Dim
    origin: Origin = field(compare=False)


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. The stride of an axis of size 1 is 0."""

    storage: Storage
    dtype: DType
    shape: Shape
    strides: tuple[Dim, ...]
    offset: Dim = 0
    lookups: tuple[Lookup, ...] = ()

    def __post_init__(self) -> None:
        strides = tuple(
            0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(storage: Storage, type: TensorType, offset: Dim = 0) -> View:
        return View(storage, type.dtype, type.shape, dense_strides(type.shape), offset)

    @staticmethod
    def temporary(type: TensorType) -> View:
        return View.dense(Storage("temporary", type.nbytes), type)

    @staticmethod
    def of_array(array: Array) -> View:
        """A constant. Axes along which it only repeats take no memory."""
        compact = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
        storage = Storage("blob", compact.nbytes, content=np.ascontiguousarray(compact))
        return View.dense(storage, TensorType(array.dtype, compact.shape)).broadcast(array.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_dense_rows(self) -> bool:
        """Whether it is plain memory whose last axis is contiguous."""
        return self.is_memory and (not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1)

    @property
    def is_memory(self) -> bool:
        return not self.lookups and self.storage.space != "counting"

    @property
    def nbytes(self) -> Dim:
        """The bytes of its distinct elements."""
        distinct = (size for axis, size in enumerate(self.shape) if self.varies_along(axis))
        return product(distinct) * self.dtype.itemsize

    def varies_along(self, axis: int) -> bool:
        return self.strides[axis] != 0 or any(lookup.indices.varies_along(axis) for lookup in self.lookups)

    def gathers_from_run(self, axis: int) -> bool:
        """Whether all that changes along `axis` is one index into adjacent elements."""
        strides = [lookup.stride for lookup in self.lookups if lookup.indices.varies_along(axis)]
        return self.strides[axis] == 0 and strides == [1]

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(items[axis] for axis in order) for items in (self.shape, self.strides))
        return self._changed(shape, strides, self.offset, lambda indices: indices.transpose(order))

    def slice(self, starts: Sequence[Dim], steps: Sequence[int], shape: Shape) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return self._changed(shape, strides, offset, lambda indices: indices.slice(starts, steps, shape))

    def narrow(self, axis: int, start: Dim, count: Dim) -> View:
        axis %= self.rank
        starts = [start if i == axis else 0 for i in range(self.rank)]
        return self.slice(starts, [1] * self.rank, (*self.shape[:axis], count, *self.shape[axis + 1 :]))

    def item(self, index: Dim) -> View:
        """One index of the first axis, which goes."""
        return self.narrow(0, index, 1).transpose(range(1, self.rank))

    def broadcast(self, shape: Shape) -> View:
        strides = (0,) * (len(shape) - self.rank) + self.strides
        return self._changed(shape, strides, self.offset, lambda indices: indices.broadcast(shape))

    def reshape(self, shape: Shape) -> View | None:
        """`None` if that needs a copy."""
        strides = _reshaped_strides(self, shape)
        lookups = [(lookup, lookup.indices.reshape(shape)) for lookup in self.lookups]
        if strides is None or any(indices is None for _, indices in lookups):
            return None
        kept = tuple(replace(lookup, indices=indices) for lookup, indices in lookups if indices)
        return View(self.storage, self.dtype, shape, strides, self.offset, kept)

    def frames(self, axis: int, count: Dim, hop: Dim, width: Dim) -> View:
        """Split `axis` into frames, which may overlap."""
        shape = (*self.shape[:axis], count, width, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], self.strides[axis] * hop, *self.strides[axis:])
        return self._changed(
            shape, strides, self.offset, lambda indices: indices.frames(axis, count, hop, width)
        )

    def gather(self, axis: int, indices: View, origin: Origin) -> View:
        """No lookup of this view may vary along `axis`."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        shape = (*before, *indices.shape, *after)

        def widened(view: View) -> View:
            strides = (*view.strides[:axis], *[0] * indices.rank, *view.strides[axis + 1 :])
            return view._changed(shape, strides, view.offset, widened)

        spread = replace(
            indices, shape=shape, strides=(*[0] * len(before), *indices.strides, *[0] * len(after))
        )
        result = widened(self)
        return replace(
            result, lookups=(*result.lookups, Lookup(spread, self.strides[axis], self.shape[axis], origin))
        )

    def elements_at(self, axes: Sequence[int], indices: Sequence[View], shape: Shape, origin: Origin) -> View:
        """Return the view whose coordinates on `axes` come from `indices`. This one must be plain memory."""
        lookups = tuple(
            Lookup(view.broadcast(shape), self.strides[axis], self.shape[axis], origin)
            for axis, view in zip(axes, indices, strict=True)
        )
        strides = tuple(0 if axis in axes else stride for axis, stride in enumerate(self.strides))
        return View(self.storage, self.dtype, shape, strides, self.offset, lookups)

    def _changed(
        self, shape: Shape, strides: tuple[Dim, ...], offset: Dim, change: Callable[[View], View]
    ) -> View:
        lookups = tuple(replace(lookup, indices=change(lookup.indices)) for lookup in self.lookups)
        return View(self.storage, self.dtype, tuple(shape), strides, offset, lookups)


def dense_strides(shape: Shape) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def reshape_all(views: Sequence[View], shape: Shape) -> list[View] | None:
    reshaped = [result for view in views if (result := view.reshape(shape))]
    return reshaped if len(reshaped) == len(views) else None


def coalesce(views: Sequence[View], kinds: Sequence[object]) -> tuple[list[View], list[object]]:
    """Merge neighbouring axes of one kind wherever all `views` allow it, and drop those of size 1."""
    kept = [axis for axis, size in enumerate(views[0].shape) if size != 1]
    views, kinds = [view.transpose(kept) for view in views], [kinds[axis] for axis in kept]
    for axis in reversed(range(len(kinds) - 1)):
        shape = views[0].shape
        merged = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        if kinds[axis] == kinds[axis + 1] and 0 not in shape and (reshaped := reshape_all(views, merged)):
            views = reshaped
            del kinds[axis]
    return views, kinds


def _reshaped_strides(view: View, shape: Shape) -> tuple[Dim, ...] | None:
    if 0 in shape:
        return dense_strides(shape)
    runs: list[tuple[Dim, Dim]] = []  # the size and stride of each evenly spaced run of axes, outermost first
    for size, stride in zip(view.shape, view.strides, strict=True):
        if runs and size != 1 and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    if len(runs) <= 1:  # The sizes agree by the shape rule, even where their form does not show it.
        return tuple(stride * (runs[0][1] if runs else 0) for stride in dense_strides(shape))
    strides: list[Dim] = []
    covered: Dim = 1
    for size in reversed(shape):
        if size != 1 and not runs:
            return None
        strides.append(runs[-1][1] * covered if size != 1 else 0)
        covered *= size
        if runs and covered == runs[-1][0]:
            runs.pop()
            covered = 1
    return None if runs else tuple(reversed(strides))
