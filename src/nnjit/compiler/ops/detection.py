"""Box decoding and non-maximum suppression, from core operators: their results have fixed sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnjit import limits
from nnjit.compiler.graph import Dim, Value, dims
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import (
    Iota,
    broadcast,
    concat,
    full,
    move_axis,
    pad,
    reshape,
    split,
    unsqueeze,
)
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.selection import arg_extreme
from nnjit.errors import require

_OUT = -math.inf
"""The score of a box that is taken, suppressed or too weak."""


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
    limits.TRIPS.check(rows, "the selection of boxes")
    select = _across_classes if selection.per_class is None else _within_classes
    anchors, classes, chosen, count = select(boxes, scores, selection)

    def padded(x: Value) -> Value:
        x = where(reshape(chosen > _OUT, (-1, *[1] * (x.rank - 1))), cast(x, boxes.dtype), 0)
        return unsqueeze(concat([x, full((rows - x.shape[0], *x.shape[1:]), 0, x.dtype)], 0), 0)

    return [*map(padded, (gather(boxes, anchors, 0), classes, chosen)), cast(count, boxes.dtype)]


def select_boxes(
    boxes: Value, scores: Value, count: Dim, overlap: Value, least_score: Value, sigma: Value | None = None
) -> list[Value]:
    """Return the indices and scores [count] of the best boxes [N, 4], padded with 0, and their number.

    A box that is taken puts out those whose overlap with it reaches `overlap`. With a positive `sigma`
    it also lowers the scores of the others, as in Soft-NMS. A score must stay above `least_score`.
    """

    def step(states: list[Value], _: list[Value], shared: list[Value]) -> tuple[list[Value], list[Value]]:
        (left,), (corners, limit, least, *decay) = states, shared
        index = arg_extreme("maximum", left, 0, keep=True)
        ratios = _overlaps(gather(corners, index, 1), corners)
        ratios = where(ratios > 0, ratios, 0)  # Two boxes with no area give NaN.
        lowered = left * apply("exp", decay[0] * ratios * ratios) if decay else left
        is_taken = apply("eq", cast(positions(left.shape, 0), np.int32), cast(index, np.int32))
        stays = (ratios < limit) & (lowered > least) & ~is_taken
        return [where(stays, lowered, _OUT)], [index, reduce("maximum", left, [0])]

    trips = dims.minimum(count, scores.size)
    if trips <= 0:
        return [full([count], 0, np.int32), full([count], 0, scores.dtype), full([1], 0, np.int32)]
    shared = [_ordered_corners(boxes), overlap, least_score]
    shared += [where(sigma > 0, -0.5 / sigma, 0)] if sigma else []
    first = where(scores > least_score, scores, _OUT)
    indices, chosen = scan(step, [first], [Iota.of(length=trips)], shared)[1]
    kept = [reshape(where(chosen > _OUT, x, 0), [trips]) for x in (cast(indices, np.int32), chosen)]
    return [*(pad(x, [(0, count - trips)]) for x in kept), _count(chosen)]


def _across_classes(boxes: Value, scores: Value, selection: Selection) -> list[Value]:
    """The anchor, the class and the score of each row, and the number of boxes."""
    best = move_axis(reduce("maximum", scores, [-1]), 0, 1)
    anchors, best = _suppress(boxes, best, selection.most, selection)
    candidates = where(best > _OUT, gather(scores, reshape(anchors, [-1]), 0), _OUT)
    classes, chosen = _take_best(candidates, selection.classes_per_box)
    columns = broadcast(anchors, classes.shape[::-1]), move_axis(classes, 0, 1), move_axis(chosen, 0, 1)
    return [*(reshape(column, [-1]) for column in columns), _count(best)]


def _within_classes(boxes: Value, scores: Value, selection: Selection) -> list[Value]:
    each = min(selection.per_class or 1, selection.most)
    kept = _suppress(boxes, move_axis(scores, 0, 1), each, selection)
    anchors, candidates = (reshape(move_axis(x, 0, 1), [-1]) for x in kept)
    places, chosen = (reshape(x, [-1]) for x in _take_best(unsqueeze(candidates, 0), selection.most))
    return [gather(anchors, places, 0), apply("div", places, each), chosen, _count(chosen)]


def _suppress(boxes: Value, scores: Value, count: int, selection: Selection) -> list[Value]:
    candidates = where(scores >= selection.least_score, scores, _OUT)
    return _take_best(candidates, count, _ordered_corners(boxes), selection.overlap)


def _ordered_corners(boxes: Value) -> Value:
    """Return the top, left, bottom and right [4, N] of boxes [N, 4] that give any two opposite corners."""
    first, second = split(move_axis(boxes, 0, 1), 0, [2, 2])
    return concat([apply("min", first, second), apply("max", first, second)], 0)


def _take_best(scores: Value, count: int, corners: Value | None = None, overlap: float = 0) -> list[Value]:
    """The indices and the scores [count, rows] of each row's best. Ties go to the lower index.

    With `corners` [4, columns], a box that is taken also puts out all that it overlaps too much.
    """

    def step(states: list[Value], _: list[Value], shared: list[Value]) -> tuple[list[Value], list[Value]]:
        (left,) = states
        index = arg_extreme("maximum", left, -1)
        is_out = apply("eq", cast(positions(left.shape, 1), np.int32), cast(unsqueeze(index, 1), np.int32))
        if shared:
            is_out = is_out | (_overlaps(unsqueeze(gather(shared[0], index, 1), 2), shared[0]) > overlap)
        return [where(is_out, _OUT, left)], [index, reduce("maximum", left, [-1], keep=False)]

    return scan(step, [scores], [Iota.of(length=count)], [corners] if corners else [])[1]


def _overlaps(first: Value, second: Value) -> Value:
    """The intersection over union of boxes whose first axis is top, left, bottom and right."""
    a, b = ([reshape(side, x.shape[1:]) for side in split(x, 0, [1] * 4)] for x in (first, second))
    height, width = (
        apply("max", apply("min", a[i + 2], b[i + 2]) - apply("max", a[i], b[i]), 0) for i in (0, 1)
    )
    areas = [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    return height * width / (areas[0] + areas[1] - height * width)


def _count(scores: Value) -> Value:
    return reduce("sum", cast(reshape(scores, [-1]) > _OUT, np.int32), [0])
