"""Operators that choose elements by their values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import UNKNOWN, Array, Dim, Op, TensorType, Value, equal, is_float, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.functions import widen
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

_INDEX = np.dtype(np.int64)
_BLOCK = 80


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest or smallest elements along `axis` and their indices. Ties go to the lower index."""

    k: Dim
    axis: int
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require(0 <= self.axis < x.rank and x.dtype.kind != "O", f"cannot sort axis {self.axis} of {x}")
        require(0 <= self.k <= x.shape[self.axis], f"cannot take {self.k} along axis {self.axis} of {x}")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return x.with_shape(shape), TensorType(_INDEX, shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        keys = widen(x)
        if self.largest:
            keys = -keys if is_float(x.dtype) else ~keys
        indices = np.take(np.argsort(keys, self.axis, kind="stable"), np.arange(int(self.k)), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices


@dataclass(frozen=True)
class NonZero(Op):
    """The coordinates of the elements that are not zero: [rank, count]."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_INDEX, (x.rank, UNKNOWN))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x.astype(bool)).T


@dataclass(frozen=True)
class Unique(Op):
    """For the distinct rows of `x`: where each first occurs, which of them each row is, and their counts."""

    is_sorted: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.rank == 2, f"needs rows, got {x}")
        return tuple(TensorType(_INDEX, (size,)) for size in (UNKNOWN, x.shape[0], UNKNOWN))

    def reference(self, x: Array) -> tuple[Array, ...]:
        ranks = np.unique(widen(x), return_inverse=True)[1].reshape(x.shape)  # Rows of strings do not sort.
        _, first, inverse, counts = np.unique(ranks, True, True, True, axis=0)
        order = np.arange(len(first)) if self.is_sorted else np.argsort(first)
        return first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Rows of (image, class, box), for boxes [images, N, 4] as two corners and scores [images, classes, N].

    The other inputs are scalars: the most boxes for each class, the overlap above which a box is dropped,
    and the score that a box must exceed.
    """

    def infer(self, boxes: TensorType, scores: TensorType, *settings: TensorType) -> TensorType:
        fits = boxes.rank == scores.rank == 3 and equal(boxes.shape[2], 4)
        fits = fits and equal(boxes.shape[0], scores.shape[0]) and equal(boxes.shape[1], scores.shape[2])
        require(fits, f"boxes {boxes} do not fit scores {scores}")
        require([x.rank for x in settings] == [0, 0, 0], "the count and the thresholds must be scalars")
        return TensorType(_INDEX, (UNKNOWN, 3))

    def reference(self, boxes: Array, scores: Array, most: Array, overlap: Array, least: Array) -> Array:
        rows = [
            (image, label, box)
            for image, label in np.ndindex(scores.shape[:2])
            for box in suppress(boxes[image], scores[image, label], int(most), float(overlap), float(least))
        ]
        return np.array(rows, _INDEX).reshape(-1, 3)


def suppress(boxes: Array, scores: Array, most: int, overlap: float, least: float) -> list[int]:
    """Greedily, the best boxes whose intersection over union with each better one is at most `overlap`."""
    kept: list[int] = []
    for block in _best_first(scores, least):
        rivals = np.array([*kept, *block.tolist()])
        clashes = _overlaps(boxes[rivals]) > overlap
        dropped = np.asarray(clashes[: len(kept)].any(0))
        for i in range(len(kept), len(rivals)):
            if len(kept) >= most:
                return kept
            if not dropped[i]:
                kept.append(int(rivals[i]))
                dropped |= clashes[i]
    return kept


def _best_first(scores: Array, least: float) -> Iterator[Array]:
    """The indices of the scores above `least`, in blocks. The first, often enough, is sorted apart."""
    is_left = scores > least
    bar = np.partition(scores, -_BLOCK)[-_BLOCK] if len(scores) > _BLOCK else least
    for is_taken in (is_left & (scores >= bar), is_left & ~(scores >= bar)):
        indices = np.flatnonzero(is_taken)
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        yield from (indices[start : start + _BLOCK] for start in range(0, len(indices), _BLOCK))


def _overlaps(boxes: Array) -> Array:
    """The intersection over union of each pair."""
    corners = np.ascontiguousarray(boxes.T)
    low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
    sides = np.maximum(
        np.minimum(high[:, None], high[..., None]) - np.maximum(low[:, None], low[..., None]), 0
    )
    shared = sides[0] * sides[1]
    areas = shared.diagonal()
    return np.asarray(shared / (areas + areas[:, None] - shared))


def top_k(x: Value, k: Dim, axis: int = -1, *, largest: bool = True) -> tuple[Value, ...]:
    return TopK(k, normalize_axis(axis, x.rank), largest).apply(x)


def arg_extreme(function: str, x: Value, axis: int, *, keep: bool = False, last: bool = False) -> Value:
    """The int64 index of the first, or last, "maximum" or "minimum" along `axis`. A NaN wins."""
    axis = normalize_axis(axis, x.rank)
    size, others = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    require(size > 0 or not all(others), f"the empty axis {axis} of {x.type} has no {function}")
    is_extreme = apply("eq", x, reduce(function, x, [axis]))
    if is_float(x.dtype):
        is_extreme = is_extreme | apply("ne", x, x)
    indices = cast(positions(x.shape, axis), np.int32 if size < 2**31 else np.int64)
    candidates = where(is_extreme, indices, 0 if last else size - 1)
    return cast(reduce("maximum" if last else "minimum", candidates, [axis], keep=keep), _INDEX)
