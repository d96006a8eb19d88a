"""Resizing and box detection."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import sizes
from nnjit.compiler.formats.tflite.quantization import dequantize
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import Dim, Value, same_shape
from nnjit.compiler.ops.detection import Selection, decode_boxes, select_boxes, select_detections
from nnjit.compiler.ops.elementwise import apply, as_value, cast, clip
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, narrow, reshape, squeeze
from nnjit.compiler.ops.resize import Sampling, resize
from nnjit.errors import require


@builtin("RESIZE_BILINEAR")
def resize_bilinear(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    require(not (align_corners and half_pixel_centers), "cannot both align corners and use pixel centres")
    if align_corners:
        return resize(x, _space(x, size), Sampling("linear", "align_corners"))
    return resize(
        x, _space(x, size), Sampling("linear", "half_pixel" if half_pixel_centers else "asymmetric")
    )


@builtin("RESIZE_NEAREST_NEIGHBOR", Domain.STORED)
def resize_nearest_neighbor(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    """LiteRT finds each position in float32, which decides where one falls exactly between two pixels."""
    for axis, length in reversed(_space(x, size).items()):
        old = x.shape[axis]
        require(old > 0 and length > 0, f"cannot resize axis {axis} of {x} to {length}")
        factor = length // old
        repeats = isinstance(factor, int) and factor * old == length and not align_corners
        if repeats and (half_pixel_centers or float(np.float32(1 / int(factor))) * int(factor) >= 1):
            x = resize(x, {axis: length}, Sampling("nearest", "asymmetric", "floor"))
            continue
        spans = (old - 1, length - 1) if align_corners and length > 1 else (old, length)
        scale = apply("div", *(as_value(span, np.float32) for span in spans))
        places = cast(Iota.of(length=length), np.float32) + 0.5 * half_pixel_centers
        halves = cast(places * (scale * 2), np.int32)
        x = gather(x, clip((halves + int(align_corners)) >> 1, None, old - 1), axis)
    return x


def _space(x: Value, size: Value) -> dict[int, Dim]:
    require(x.rank == 4, f"needs an input of rank 4, got {x}")
    return dict(zip((1, 2), sizes(size, 2), strict=True))


@builtin("NON_MAX_SUPPRESSION_V4")
def non_max_suppression(
    boxes: Value, scores: Value, most: Value, overlap: Value, least: Value
) -> list[Value]:
    indices, _, count = soft_non_max_suppression(boxes, scores, most, overlap, least)
    return [indices, count]


@builtin("NON_MAX_SUPPRESSION_V5")
def soft_non_max_suppression(
    boxes: Value, scores: Value, most: Value, overlap: Value, least: Value, sigma: Value | None = None
) -> list[Value]:
    fits = scores.rank == 1 and same_shape(boxes.shape, (scores.size, 4))
    require(fits, f"boxes {boxes.type} do not fit scores {scores.type}")
    sigma = reshape(sigma, ()) if sigma and (not sigma.is_constant or sigma.array.any()) else None
    thresholds = reshape(overlap, ()), reshape(least, ())
    indices, chosen, count = select_boxes(boxes, scores, sizes(most, 1)[0], *thresholds, sigma)
    return [indices, chosen, reshape(count, ())]


@custom("TFLite_Detection_PostProcess", Domain.STORED)
def detection_post_process(
    encodings: Value, scores: Value, anchors: Value,
    *, max_detections: int, max_classes_per_detection: int, num_classes: int,
    nms_score_threshold: float, nms_iou_threshold: float,
    y_scale: float, x_scale: float, h_scale: float, w_scale: float,
    detections_per_class: int = 100, use_regular_nms: bool = False, node: Call,
) -> list[Value]:  # fmt: skip
    """The scores may begin with a background class, and keypoints may follow a box's four numbers."""
    fits = encodings.rank == scores.rank == 3 and same_shape(anchors.shape, (encodings.shape[1], 4))
    require(fits, f"boxes {encodings.type}, scores {scores.type} and anchors {anchors.type} do not fit")
    require(0 < num_classes <= scores.shape[2], f"scores {scores.type} do not hold {num_classes} classes")
    encodings = dequantize(encodings, node.tensor(0).quantization)
    offsets = narrow(squeeze(encodings, 0), 1, 0, 4) / np.array([y_scale, x_scale, h_scale, w_scale])
    boxes = decode_boxes(offsets, dequantize(anchors, node.tensor(2).quantization))
    scores = narrow(squeeze(scores, 0), 1, scores.shape[2] - num_classes, num_classes)
    selection = Selection(
        max_detections,
        max_classes_per_detection,
        detections_per_class if use_regular_nms else None,
        nms_iou_threshold,
        nms_score_threshold,
    )
    return select_detections(boxes, dequantize(scores, node.tensor(1).quantization), selection)
