"""Pooling over regions of interest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.errors import require
from nnjit.graph import Array, Op, TensorType, equal, is_float
from nnjit.ops.indexing import checked_indices

_MOST_SAMPLES = 256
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
        require(fits and x.shape[1] * x.shape[2] > 0, f"cannot pool boxes {boxes} of {images} from {x}")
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

    def _taps(self, start: float, end: float, bins: int, size: int) -> tuple[Array, Array]:
        """For each bin, the two pixels of each sample and their weights."""
        width = (end - start if self.is_aligned else max(end - start, 1)) / bins
        count = int(np.clip(self.samples if self.samples > 0 else np.ceil(width), 0, _MOST_SAMPLES))
        places = start + width * (np.arange(bins)[:, None] + (np.arange(max(count, 1)) + 0.5) / max(count, 1))
        counts = np.tile((places >= -1) & (places <= size) & (count > 0), 2)
        low, fraction = np.divmod(np.clip(np.nan_to_num(places), 0, size - 1), 1)
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
        return pixels, np.hstack([1 - fraction, fraction]) * counts
