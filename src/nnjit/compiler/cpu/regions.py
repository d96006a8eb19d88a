"""RoiAlign and RoiPool. A task takes one box, with channels along the lanes.

Both are separable. For each axis a task first lists each bin's taps: a pixel's offset and its weight. An
average's samples that meet the same pixel share one tap, so a bin reads each of its pixels once.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, Origin
from nnjit.compiler.llvm.index import Size, equals, larger, smaller
from nnjit.compiler.llvm.vector import F32, I64, Vector
from nnjit.compiler.ops.regions import MOST_SAMPLES, RoiAlign, RoiPool
from nnjit.compiler.views import Lookup, View

_F64 = np.dtype(np.float64)
_VECTORS_AT_ONCE = 8
_FARTHEST = 2**30


def lower_regions(lowering: CpuLowering, op: RoiAlign | RoiPool, node: Node, graph: Graph) -> None:
    x, boxes, *given = map(lowering.view, node.inputs)
    x, boxes = lowering.with_dense_rows(x), lowering.in_memory(boxes)
    images = given[0] if given else boxes.transpose((1, 0)).item(0)
    target = lowering.destination(node.output, dense_rows=True)
    origin = node.origins[0] if node.origins else Origin(node.name, op.name)
    arguments = op, x, boxes.narrow(1, boxes.shape[1] - 4, 4), Lookup(images, 0, x.shape[0], origin), target
    lowering.add_kernel(op.name, 32 * node.output.size, [target, x, boxes], emit_regions, *arguments)


def regions_reason(op: RoiAlign | RoiPool, node: Node) -> str | None:
    odd = [x.dtype.name for x in node.inputs[:2] if x.dtype not in (F32, _F64)]
    return f"there is no {op.name} kernel for {odd[0]}" if odd else None


def emit_regions(
    k: KernelBuilder, op: RoiAlign | RoiPool, x: View, boxes: View, images: Lookup, target: View
) -> Dim:
    (box,) = k.task_indices(target.shape[:1])
    image = k.checked_index(Tensor(k, images.indices).load([box], 1), images).lane(0)
    source, result = Tensor(k, x.item(k.dim(image))), Tensor(k, target.item(k.dim(box)))
    left, top, right, bottom = (Tensor(k, boxes).load([box, i], 1) for i in range(4))
    rows, columns = (_Taps(k, op, source, axis) for axis in range(2))
    for taps, start, end in ((rows, top, bottom), (columns, left, right)):
        if isinstance(op, RoiAlign):
            taps.list_samples(op, start, end)
        else:
            taps.list_pixels(op, start, end)
    is_sum = isinstance(op, RoiAlign) and not op.takes_maximum
    lanes = k.target.vector_bytes // x.dtype.itemsize
    for channel, width in k.pieces(k.size(x.shape[-1]), [_VECTORS_AT_ONCE * lanes, lanes, 1]):
        with k.loops(op.bins) as (i, j):
            (first_row, last_row), (first, last) = rows.of_bin(i), columns.of_bin(j)
            total = [k.full(0 if is_sum else -math.inf, x.dtype, width)]
            with k.loop(first_row, last_row, 1, total) as row:
                line, share = source.at(0, 0, channel) + rows.offset(row), rows.weight(row)
                with k.loop(first, last, 1, total) as column:
                    pixel = (line + columns.offset(column)).load(x.dtype, width)
                    weight = (share * columns.weight(column)).splat(width)
                    total[0] = (
                        pixel.fma(weight, total[0]) if is_sum else total[0].extreme("max", pixel * weight)
                    )
            if not is_sum:
                with k.when(equals(smaller(last_row - first_row, last - first), 0), total):
                    total[0] = total[0].like(0)
            result.store([i, j, channel], total[0])
    return target.shape[0]


class _Taps:
    """The taps of each bin on one axis of a box, in scratch memory."""

    def __init__(self, k: KernelBuilder, op: RoiAlign | RoiPool, image: Tensor, axis: int) -> None:
        self.k, self.bins, self.dtype = k, op.bins[axis], image.element
        self.size, self.stride = k.size(image.view.shape[axis]), image.strides[axis]
        each = 2 * _most_samples(op) if isinstance(op, RoiAlign) else image.view.shape[axis]
        self._offsets = k.scratch_tensor(I64, self.bins * each)
        self._weights = k.scratch_tensor(self.dtype, self.bins * each)
        self._starts = k.scratch_tensor(I64, self.bins + 1)
        self._starts.at(0).set_word(0)

    def of_bin(self, number: Size) -> tuple[Size, Size]:
        return self._starts.at(number).word(), self._starts.at(number + 1).word()

    def offset(self, tap: Size) -> Size:
        return self._offsets.at(tap).word()

    def weight(self, tap: Size) -> Vector:
        return self._weights.load([tap], 1)

    def list_samples(self, op: RoiAlign, start: Vector, end: Vector) -> None:
        """A sample that is far from the image has no tap in a sum, and one of weight 0 in a maximum."""
        k = self.k
        start, end = (_or_zero(edge.cast(_F64) * op.scale - op.is_aligned / 2) for edge in (start, end))
        width = (end - start if op.is_aligned else (end - start).extreme("max", 1)) / self.bins
        wanted = width.like(op.samples) if op.samples > 0 else _or_zero(width.real("ceil"))
        samples, size = _clipped(wanted, 0, _most_samples(op)), self._real(self.size)
        share = samples.like(1) if op.takes_maximum else samples.like(1) / samples
        count: list[Any] = [k.variable(0)]
        with k.loop(0, self.bins, 1, count) as number:
            first = count[0]
            with k.loop(0, samples.lane(0), 1, count) as sample:
                place = start + width * (self._real(number) + (self._real(sample) + 0.5) / samples)
                is_near = place.like(-1).binary("le", place).binary("and", place.binary("le", size))
                inside = _clipped(is_near.where(place, 0), 0, size - 1)
                low, fraction = inside.lane(0), inside - inside.real("floor")
                pixels = low, smaller(low + 1, self.size - 1)
                weights = [is_near.where(part * share, 0) for part in (-fraction + 1, fraction)]
                with k.when(op.takes_maximum or is_near.any(), count):
                    for pixel, weight in zip(pixels, weights, strict=True):
                        count[0] = self._add(count[0], pixel, weight, None if op.takes_maximum else first)
            self._starts.at(number + 1).set_word(count[0])

    def list_pixels(self, op: RoiPool, start: Vector, end: Vector) -> None:
        k, scale = self.k, float(np.float32(op.scale))
        first, last = (_rounded(_or_zero(edge * scale).cast(_F64)) for edge in (start, end))
        width = self._real(larger(last - first + 1, 1)).cast(F32) / self.bins

        def boundary(number: Size, rounding: str) -> Size:
            pixel = first + (self._real(number).cast(F32) * width).real(rounding).lane(0)
            return smaller(larger(pixel, 0), self.size)

        count: list[Any] = [k.variable(0)]
        with k.loop(0, self.bins, 1, count) as number:
            with k.loop(boundary(number, "floor"), boundary(number + 1, "ceil"), 1, count) as pixel:
                count[0] = self._add(count[0], pixel, k.full(1, self.dtype, 1), None)
            self._starts.at(number + 1).set_word(count[0])

    def _add(self, count: Size, pixel: Size, weight: Vector, first: Size | None) -> Size:
        """Add a tap, and return the new count. It joins one of the last two from `first` on, if it can."""
        k, offset, slot = self.k, pixel * self.stride, count
        self._weights.store([count], k.full(0, self.dtype, 1))
        self._offsets.at(count).set_word(offset)
        for earlier in () if first is None else (larger(count - 1, first), larger(count - 2, first)):
            slot = k.select(equals(self.offset(earlier), offset), earlier, slot)
        self._weights.store([slot], self.weight(slot) + weight.cast(self.dtype))
        return larger(count, slot + 1)

    def _real(self, number: Size) -> Vector:
        return Vector.counting(self.k, number, 0, 1).cast(_F64)


def _most_samples(op: RoiAlign) -> int:
    return min(op.samples, MOST_SAMPLES) if op.samples > 0 else MOST_SAMPLES


def _or_zero(x: Vector) -> Vector:
    return x.binary("eq", x).where(x, 0)


def _clipped(x: Vector, low: float, high: Vector | float) -> Vector:
    return x.extreme("max", low).extreme("min", high)


def _rounded(x: Vector) -> Size:
    """Return the nearest integer, with halves away from zero."""
    return _clipped(x + x.binary("lt", 0).where(x.like(-0.5), 0.5), -_FARTHEST, _FARTHEST).lane(0)
