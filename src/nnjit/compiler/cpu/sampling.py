"""Sampling between pixels, as in GridSample and deformable convolution.

The taps of a vector of points are found at once. Many channels then lie along the lanes, a point at a time.
With few, the points stay along the lanes, and each channel is gathered.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, smaller
from nnjit.compiler.llvm.vector import I32, I64, Vector
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.terms import Term, literal
from nnjit.compiler.views import View

_FEWEST_ALONG_LANES = 4
_POINTS_PER_TASK = 1024, 64
"""With gathers, and with channels along the lanes."""


def lower_sample(lowering: CpuLowering, op: Sample, node: Node, graph: Graph) -> None:
    x, *points = (lowering.in_memory(lowering.view(value)) for value in node.inputs)
    *batch, count, channels = node.output.shape
    rank, points = len(points) - 1, [view.broadcast((*batch, count)) for view in points]
    reads = node.output.size * len(op.taps(rank, x.dtype))
    repays_copy = x.has_dense_rows or dims.example(reads) > 2 * dims.example(x.type.size)
    gathers = dims.example(channels) < _FEWEST_ALONG_LANES or not repays_copy
    target = written = lowering.destination(node.output, dense_rows=not gathers)
    if not gathers:
        x = lowering.with_dense_rows(x)
    elif target.strides[-2] != 1:
        planes = View.temporary(TensorType(x.dtype, (*batch, channels, count)))
        written = planes.transpose([*range(len(batch)), len(batch) + 1, len(batch)])
    span = sum(x.shape[axis] * abs(x.strides[axis]) for axis in range(len(batch), x.rank - 1))
    arguments = op, x, points, written, gathers, span < 2**31
    lowering.add_kernel(op.name, 2 * reads, [written, x, *points], emit_sample, *arguments)
    lowering.copy(written, target)


def emit_sample(
    k: KernelBuilder, op: Sample, x: View, points: Sequence[View], target: View, gathers: bool, is_small: bool
) -> Dim:
    """`points` are the gains and coordinates. Offsets within a map that `is_small` fit 32 bits."""
    *batch, count, _ = target.shape
    block = _POINTS_PER_TASK[not gathers]
    # The inner batch axes count fastest, since their results tend to lie side by side.
    counts = [*batch[:1], dims.ceil_div(count, block), *batch[1:]]
    indices = k.task_indices(counts)
    first = indices.pop(len(batch[:1])) * block
    for index in map(k.dim, indices):
        x, target, *points = (view.item(index) for view in (x, target, *points))
    sampler = _Sampler(k, op, x, points, target, is_small)
    lanes, write = k.target.vector_bytes // x.dtype.itemsize, sampler.gather if gathers else sampler.blend
    leftover = count % lanes if isinstance(count, int) else None
    for start, width in k.pieces(smaller(block, k.size(count) - first), [lanes, 1], leftover):
        write(first + start, width)
    return product(counts)


class _Sampler:
    """Writes the results of a few points from one map."""

    def __init__(
        self, k: KernelBuilder, op: Sample, x: View, points: Sequence[View], target: View, is_small: bool
    ) -> None:
        self.k, self.x, self.target = k, Tensor(k, x), Tensor(k, target)
        self.points, self.integer = [Tensor(k, view) for view in points], I32 if is_small else I64
        self.taps, self.channels = op.taps(x.rank - 1, x.dtype, self.integer), k.size(x.shape[-1])

    def gather(self, start: Size, lanes: int) -> None:
        taps = self._taps(start, lanes)
        with self.k.loop(0, self.channels) as channel:
            plane = self.x.at() + channel * self.x.strides[-1]
            parts = [
                is_inside.where(plane.gather(weight.dtype, offset) * weight, 0)
                for offset, weight, is_inside in taps
            ]
            self.target.store([start, channel], functools.reduce(operator.add, parts), along=0)

    def blend(self, start: Size, lanes: int) -> None:
        k, dtype, shape = self.k, self.x.element, (len(self.taps), lanes)
        rows, weights = (k.scratch_tensor(kind, *shape) for kind in (I64, dtype))
        zeros = k.scratch_tensor(dtype, self.x.view.shape[-1])
        LoopNest.plan(literal(0, dtype), (), [], zeros.view, k.target.lanes).emit(k)
        outside = Vector.counting(k, zeros.at().address - self.x.at().address, 0, lanes)
        for number, (offset, weight, is_inside) in enumerate(self._taps(start, lanes)):
            rows.store([number, 0], is_inside.where(offset.cast(I64) * dtype.itemsize, outside))
            weights.store([number, 0], is_inside.where(weight, 0))
        widest = k.target.vector_bytes // dtype.itemsize
        with k.loop(0, lanes) as point:
            taps = [
                (self.x.at() + rows.at(number, point).word(), weights.load([number, point], 1))
                for number in range(len(self.taps))
            ]
            for channel, width in k.pieces(self.channels, [2 * widest, _FEWEST_ALONG_LANES, 1]):
                total = k.full(0, dtype, width)
                for row, weight in taps:
                    total = (
                        (row + channel * dtype.itemsize).load(dtype, width).fma(weight.splat(width), total)
                    )
                self.target.store([start + point, channel], total)

    def _taps(self, start: Size, lanes: int) -> list[list[Vector]]:
        k, view = self.k, self.x.view
        inputs = [tensor.load([start], lanes) for tensor in self.points]
        for size in (*view.shape[:-1], *view.strides[:-1]):
            inputs.append(Vector.counting(k, k.size(size), 0, 1).cast(self.integer).splat(lanes))
        known: dict[Term, Vector] = {}
        return [
            [scalars.evaluate(k, term, lanes, inputs.__getitem__, known) for term in tap] for tap in self.taps
        ]
