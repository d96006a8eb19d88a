"""Box decoding and non-maximum suppression."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import (
    Array,
    Dim,
    Op,
    TensorType,
    Value,
    constant,
    dims,
    named,
    read_count,
    same_shape,
)
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import broadcast, concat, move_axis, narrow, pad, reshape, split, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import gather_nd
from nnjit.compiler.ops.selection import nonzero, top_k
from nnjit.errors import require

NO_SCORE = -math.inf
"""The score of a place that no box fills."""
_FEW_BOXES = 512
"""If each class may keep more, it is cheaper to count the candidates than to make room for so many."""


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """For each image and class, the indices and scores of the `most` best boxes that no better one overlaps.

    It takes boxes [images, N, 4] as two opposite corners, scores [images, classes, N] and scalars: the
    intersection over union above which a box is dropped, the score that a box must exceed, and perhaps a
    `decay`. With that, as in Soft-NMS, each chosen box multiplies the others' scores by
    `exp(decay * overlap ** 2)`. Places that stay empty hold -1 and `NO_SCORE`.
    """

    most: Dim
    drops_at_limit: bool = False
    """Whether an overlap that only equals the limit drops a box too."""

    def infer(self, boxes: TensorType, scores: TensorType, *settings: TensorType) -> tuple[TensorType, ...]:
        fits = scores.rank == 3 and same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4))
        require(fits, f"boxes {boxes} do not fit scores {scores}")
        require(all(x.rank == 0 for x in settings), "the thresholds must be scalars")
        require(all(x.dtype == np.float32 for x in (boxes, scores, *settings)), "needs float32")
        require(self.most >= 0, f"cannot select {self.most} boxes")
        shape = (*scores.shape[:2], self.most)
        return TensorType(np.dtype(np.int32), shape), scores.with_shape(shape)

    def reference(
        self, boxes: Array, scores: Array, limit: Array, least: Array, decay: Array | None = None
    ) -> tuple[Array, Array]:
        shape = (*scores.shape[:2], int(self.most))
        indices, chosen = np.full(shape, -1), np.full(shape, NO_SCORE)
        for row in np.ndindex(shape[:2]):
            left = np.argsort(-scores[row], kind="stable")[: np.count_nonzero(scores[row] > least)]
            current = scores[row][left]
            for place in range(shape[2]):
                if not left.size:
                    break
                best = np.argmax(current)
                indices[row][place], chosen[row][place] = left[best], current[best]
                overlaps = _overlaps(boxes[row[0], left], best)
                current = current if decay is None else current * np.exp(decay * overlaps * overlaps)
                stays = ~(overlaps >= limit if self.drops_at_limit else overlaps > limit) & (current > least)
                stays[best] = False
                left, current = left[stays], current[stays]
        return indices, chosen


@dataclass(frozen=True)
class Selection:
    most: int
    classes_per_box: int
    """Each box has this many rows, for its best classes."""
    per_class: int | None
    """If set, boxes compete only within a class, which keeps this many. Each then has one row."""
    overlap: float
    least_score: float


def decode_boxes(offsets: Value, anchors: Value) -> Value:
    """Corners (y, x, y, x), from anchors (y, x, height, width) and offsets that are relative to them."""
    (shift, growth), (center, size) = split(offsets, -1, [2, 2]), split(anchors, -1, [2, 2])
    center, half = shift * size + center, apply("exp", growth) * (size * 0.5)
    return concat([center - half, center + half], -1)


def select_detections(boxes: Value, scores: Value, selection: Selection) -> list[Value]:
    """From boxes [N, 4] and their class scores [N, C], the best boxes.

    It gives boxes [1, rows, 4], classes [1, rows], scores [1, rows] and their count [1]. Unused rows are 0.
    """
    counts = selection.most, selection.classes_per_box, selection.per_class
    require(all(n is None or n > 0 for n in counts), "the numbers of detections must be positive")
    rows = selection.most * selection.classes_per_box
    select = _across_classes if selection.per_class is None else _within_classes
    anchors, classes, chosen, count = select(boxes, scores, selection)

    def padded(x: Value) -> Value:
        x = where(reshape(chosen > NO_SCORE, (-1, *[1] * (x.rank - 1))), cast(x, boxes.dtype), 0)
        return unsqueeze(pad(x, [(0, rows - x.shape[0]), *[(0, 0)] * (x.rank - 1)]), 0)

    return [*map(padded, (gather(boxes, anchors, 0), classes, chosen)), cast(count, boxes.dtype)]


def select_boxes(
    boxes: Value, scores: Value, count: Dim, overlap: Value, least_score: Value, sigma: Value | None = None
) -> list[Value]:
    """Return the indices and scores [count] of the best boxes [N, 4], padded with 0, and their number.

    A box that is taken puts out those whose overlap with it reaches `overlap`. With a positive `sigma`
    it also lowers the scores of the others, as in Soft-NMS. A score must stay above `least_score`.
    """
    decay = [where(sigma > 0, -0.5 / sigma, 0)] if sigma else []
    operands = unsqueeze(boxes, 0), unsqueeze(scores, 0, 1), overlap, least_score, *decay
    indices, chosen = (reshape(x, [count]) for x in _suppress(count, *operands, drops_at_limit=True))
    return [clip(indices, 0, None), cast(where(indices < 0, 0, chosen), scores.dtype), _count(chosen)]


def list_boxes(boxes: Value, scores: Value, most: Dim, overlap: Value, least_score: Value) -> Value:
    """Return a row of (image, class, box) for each box that `NonMaxSuppression` chooses."""
    require(scores.rank == 3, f"needs scores for each image, class and box, got {scores.type}")
    if isinstance(most, int) and isinstance(scores.shape[2], int):
        most = min(most, scores.shape[2])
    if not isinstance(most, int) or most > _FEW_BOXES:
        passed = reduce("sum", cast(cast(scores, np.float32) > cast(least_score, np.float32), np.int32), [2])
        count = read_count(clip(reduce("maximum", passed, [0, 1, 2]), 0, None), scores.shape[2])
        most = named(dims.lesser_of(most, count), [0], [count])
    indices, _ = _suppress(most, boxes, scores, overlap, least_score)
    places = move_axis(nonzero(indices >= 0), 0, 1)
    return concat([narrow(places, 1, 0, 2), unsqueeze(cast(gather_nd(indices, places), np.int64), 1)], 1)


def _across_classes(boxes: Value, scores: Value, selection: Selection) -> list[Value]:
    """Return the anchor, the class and the score of each row, and the number of boxes."""
    best = move_axis(reduce("maximum", scores, [-1]), 0, 1)
    anchors, best = (reshape(x, (-1, 1)) for x in _best_boxes(boxes, best, selection.most, selection))
    candidates = where(best > NO_SCORE, gather(scores, reshape(anchors, [-1]), 0), NO_SCORE)
    spare = dims.maximum(selection.classes_per_box - scores.shape[1], 0)
    chosen, classes = top_k(pad(candidates, [(0, 0), (0, spare)], fill=NO_SCORE), selection.classes_per_box)
    return [*(reshape(x, [-1]) for x in (broadcast(anchors, classes.shape), classes, chosen)), _count(best)]


def _within_classes(boxes: Value, scores: Value, selection: Selection) -> list[Value]:
    each = min(selection.per_class or 1, selection.most)
    kept = _best_boxes(boxes, move_axis(scores, 0, 1), each, selection)
    anchors, candidates = (reshape(x, [-1]) for x in kept)
    chosen, places = top_k(candidates, dims.minimum(selection.most, candidates.size))
    return [gather(anchors, places, 0), apply("div", places, each), chosen, _count(chosen)]


def _best_boxes(boxes: Value, scores: Value, count: int, selection: Selection) -> tuple[Value, ...]:
    """Here a score may equal its threshold."""
    least = np.nextafter(np.float32(selection.least_score), np.float32(-np.inf))
    return _suppress(
        count, unsqueeze(boxes, 0), unsqueeze(scores, 0), *map(constant, (selection.overlap, least))
    )


def _suppress(most: Dim, *operands: Value, drops_at_limit: bool = False) -> tuple[Value, ...]:
    return NonMaxSuppression(most, drops_at_limit).apply(*(cast(x, np.float32) for x in operands))


def _overlaps(boxes: Array, index: np.intp) -> Array:
    """Return the intersection over union of each box with one of them, and 0 where it is undefined."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    shared = np.maximum(np.minimum(high, high[index]) - np.maximum(low, low[index]), 0).prod(1)
    areas = (high - low).prod(1)
    return np.asarray(np.fmax(shared / (areas + areas[index] - shared), 0))


def _count(scores: Value) -> Value:
    return reduce("sum", cast(reshape(scores, [-1]) > NO_SCORE, np.int32), [0])
