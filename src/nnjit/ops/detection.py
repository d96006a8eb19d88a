"""The decoder of an SSD detector. Core operators do all that is done for every anchor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.errors import require
from nnjit.graph import Array, Op, TensorType, Value, same_shape
from nnjit.ops.elementwise import apply
from nnjit.ops.movement import concat, slice_axis, split
from nnjit.ops.reduction import reduce
from nnjit.ops.selection import suppress


@dataclass(frozen=True)
class SelectDetections(Op):
    """From boxes [N, 4], their class scores [N, C] and each box's best score [N], the `most` best boxes.

    It gives boxes [1, rows, 4], classes [1, rows], scores [1, rows] and their count [1]. Unused rows are 0.
    """

    most: int
    classes_per_box: int
    """Each box has this many rows, for its best classes."""
    per_class: int | None
    """If set, boxes compete only within a class, which keeps this many. Each then has one row."""
    overlap: float
    least_score: float
    first_class: int = 0
    """The columns before it, such as a background class, are ignored."""
    scale: float = 1.0
    zero_point: int = 0
    """The scores stay quantised, since few of them are read."""

    def infer(self, boxes: TensorType, scores: TensorType, best: TensorType) -> tuple[TensorType, ...]:
        fits = scores.rank == 2 and same_shape(boxes.shape, (scores.shape[0], 4))
        require(fits and same_shape(best.shape, scores.shape[:1]), f"{boxes} do not fit scores {scores}")
        require(self.most >= 0 and self.classes_per_box > 0, "the numbers of detections must be positive")
        rows = self.most * self.classes_per_box
        return tuple(boxes.with_shape(shape) for shape in ((1, rows, 4), (1, rows), (1, rows), (1,)))

    def reference(self, boxes: Array, scores: Array, best: Array) -> tuple[Array, ...]:
        scores = scores[:, self.first_class :]
        if self.per_class is None:
            rows, anchors, classes, count = self._across_classes(boxes, scores, best)
        else:
            rows, anchors, classes, count = self._within_classes(
                boxes, scores, min(self.per_class, self.most)
            )
        size, chosen = self.most * self.classes_per_box, self._real(scores[anchors, classes])
        results = [np.zeros(shape, boxes.dtype) for shape in ((1, size, 4), (1, size), (1, size))]
        for result, found in zip(results, (boxes[anchors], classes, chosen), strict=True):
            result[0, rows] = found
        return (*results, np.array([count], boxes.dtype))

    def _across_classes(self, boxes: Array, scores: Array, best: Array) -> tuple[Array, Array, Array, int]:
        anchors = self._suppress(boxes, best, self.most)
        if self.classes_per_box == 1:
            return np.arange(len(anchors)), anchors, scores[anchors].argmax(1), len(anchors)
        classes = np.argsort(-self._real(scores[anchors]), kind="stable")[:, : self.classes_per_box]
        rows = np.arange(len(anchors))[:, None] * self.classes_per_box + np.arange(classes.shape[1])
        return rows, anchors[:, None], classes, len(anchors)

    def _within_classes(self, boxes: Array, scores: Array, most: int) -> tuple[Array, Array, Array, int]:
        kept = [self._suppress(boxes, column, most) for column in scores.T]
        anchors, classes = np.concatenate(kept), np.repeat(np.arange(len(kept)), [*map(len, kept)])
        order = np.argsort(-self._real(scores[anchors, classes]), kind="stable")[: self.most]
        return np.arange(len(order)), anchors[order], classes[order], len(order)

    def _suppress(self, boxes: Array, scores: Array, most: int) -> Array:
        exceeded = np.nextafter(np.float32(self.least_score), np.float32(-np.inf))
        return np.array(suppress(boxes, self._real(scores), most, self.overlap, float(exceeded)), np.int64)

    def _real(self, scores: Array) -> Array:
        return np.asarray((scores.astype(np.float32) - self.zero_point) * np.float32(self.scale))


def decode_boxes(offsets: Value, anchors: Value) -> Value:
    """Corners (y, x, y, x), from anchors (y, x, height, width) and offsets that are relative to them."""
    (shift, growth), (center, size) = split(offsets, -1, [2, 2]), split(anchors, -1, [2, 2])
    center, half = shift * size + center, apply("exp", growth) * (size * 0.5)
    return concat([center - half, center + half], -1)


def select_detections(boxes: Value, scores: Value, selection: SelectDetections) -> tuple[Value, ...]:
    classes = slice_axis(scores, -1, selection.first_class, None)
    return selection.apply(boxes, scores, reduce("maximum", classes, [-1], keep=False))
