"""Pooling over regions of interest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Dim, Op, TensorType, Value, equal, is_float
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import checked_indices, gather
from nnjit.compiler.ops.movement import Iota, reshape, split, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

MOST_SAMPLES = 256
"""For one bin on one axis, so that a wild box cannot exhaust memory."""


@dataclass(frozen=True)
class RoiAlign(Op):
    """Channels-last images, boxes [N, (x1, y1, x2, y2)] and each box's image [N] -> [N, *bins, channels].

    A bin pools `samples` by `samples` bilinear samples; with 0, as many as it spans pixels.
    """

    bins: tuple[int, int]
    scale: float
    samples: int
    is_aligned: bool
    takes_maximum: bool

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        fits = is_float(x.dtype) and (x.rank, boxes.rank, images.rank) == (4, 2, 1) and min(self.bins) > 0
        fits = fits and equal(boxes.shape[1], 4) and equal(boxes.shape[0], images.shape[0])
        needs = "needs images of rank 4 with pixels, boxes of [N, 4], N indices and at least one bin"
        require(fits and x.shape[1] * x.shape[2] > 0, needs)
        return x.with_shape((boxes.shape[0], *self.bins, x.shape[3]))

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        result = np.zeros((len(boxes), *self.bins, x.shape[3]))
        corners = np.nan_to_num(boxes.astype(np.float64) * self.scale - self.is_aligned / 2)
        for out, (left, top, right, bottom), image in zip(
            result, corners, checked_indices(images, len(x)), strict=True
        ):
            rows, row_weights = self._taps(top, bottom, self.bins[0], x.shape[1])
            columns, column_weights = self._taps(left, right, self.bins[1], x.shape[2])
            weights = np.multiply.outer(row_weights, column_weights)[..., None]
            met = x[image][rows[:, :, None, None], columns] * weights
            out[...] = met.max((1, 3)) if self.takes_maximum else 4 * met.mean((1, 3))
        return result

    @property
    def decomposes(self) -> bool:
        return 0 < self.samples <= MOST_SAMPLES and not self.takes_maximum

    def decompose(self, x: Value, boxes: Value, images: Value) -> Value | None:
        if not self.decomposes:
            return None
        batch, height, width, channels = x.shape
        corners = cast(boxes, x.dtype) * self.scale - self.is_aligned / 2
        left, top, right, bottom = split(corners, 1, [1] * 4)
        first_rows = unsqueeze(gather(Iota.of(length=batch) * height, images, 0), 1)
        pixels = reshape(x, (batch * height * width, channels))
        met = [
            gather(pixels, unsqueeze((first_rows + row) * width, 2) + unsqueeze(column, 1), 0)
            * unsqueeze(unsqueeze(row_weight, 2) * unsqueeze(column_weight, 1), 3)
            for row, row_weight in self._neighbours(top, bottom, self.bins[0], height)
            for column, column_weight in self._neighbours(left, right, self.bins[1], width)
        ]
        shape = (boxes.shape[0], self.bins[0], self.samples, self.bins[1], self.samples, channels)
        return reduce("mean", reshape(sum(met[1:], met[0]), shape), [2, 4], keep=False)

    def _neighbours(self, start: Value, end: Value, bins: int, size: Dim) -> list[tuple[Value, Value]]:
        """The pixel before and the pixel after each sample, with their weights: [N, bins * samples]."""
        count = bins * self.samples
        extent = end - start if self.is_aligned else clip(end - start, 1, None)
        places = start + extent * ((cast(Iota.of(length=count), start.dtype) + 0.5) / count)
        is_near = (places >= -1) & (places <= size)
        inside = where(is_near, clip(places, 0, size - 1), 0)
        fraction, low = inside - apply("floor", inside), cast(inside, np.int64)
        return [(low, where(is_near, 1 - fraction, 0)), (clip(low + 1, None, size - 1), fraction)]

    def _taps(self, start: float, end: float, bins: int, size: int) -> tuple[Array, Array]:
        """For each bin, the two pixels of each sample and their weights."""
        width = (end - start if self.is_aligned else max(end - start, 1)) / bins
        count = int(np.clip(self.samples if self.samples > 0 else np.ceil(width), 0, MOST_SAMPLES))
        places = start + width * (np.arange(bins)[:, None] + (np.arange(max(count, 1)) + 0.5) / max(count, 1))
        counts = np.tile((places >= -1) & (places <= size) & (count > 0), 2)
        low, fraction = np.divmod(np.clip(np.nan_to_num(places), 0, size - 1), 1)
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
        return pixels, np.hstack([1 - fraction, fraction]) * counts


@dataclass(frozen=True)
class RoiPool(Op):
    """Channels-last images and regions [N, (image, x1, y1, x2, y2)] -> [N, *bins, channels].

    A bin gives its maximum, or 0 outside the image. The corners are rounded to pixels, which are both inside.
    """

    bins: tuple[int, int]
    scale: float

    def infer(self, x: TensorType, regions: TensorType) -> TensorType:
        fits = is_float(x.dtype) and (x.rank, regions.rank) == (4, 2) and equal(regions.shape[1], 5)
        require(fits and min(self.bins) > 0, "needs images of rank 4, regions of [N, 5] and at least one bin")
        return x.with_shape((regions.shape[0], *self.bins, x.shape[3]))

    def reference(self, x: Array, regions: Array) -> Array:
        result = np.zeros((len(regions), *self.bins, x.shape[3]), x.dtype)
        places = np.nan_to_num(regions[:, 1:] * np.float32(self.scale)).astype(np.float64)
        corners = np.trunc(places + np.copysign(0.5, places)).clip(-(2**30), 2**30).astype(np.int64)
        for out, (left, top, right, bottom), image in zip(
            result, corners, checked_indices(regions[:, 0], len(x)), strict=True
        ):
            columns = _bins(left, right, self.bins[1], x.shape[2])
            for row, rows in _bins(top, bottom, self.bins[0], x.shape[1]):
                strip = x[image, rows].max(0)
                for column, cells in columns:
                    out[row, column] = strip[cells].max(0)
        return result


def _bins(first: int, last: int, count: int, size: int) -> list[tuple[int, slice]]:
    """Return the number and the pixels of each bin that has any. The edges are float32, as in Caffe."""
    edges = np.arange(count + 1, dtype=np.float32) * (
        np.float32(max(last - first + 1, 1)) / np.float32(count)
    )
    starts, ends = (np.clip(e.astype(np.int64) + first, 0, size) for e in (np.floor(edges), np.ceil(edges)))
    return [(i, slice(starts[i], ends[i + 1])) for i in range(count) if starts[i] < ends[i + 1]]
