"""Convolutions and pools with too few channels to fill a vector. The lanes run along the rows instead."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.graph import DType, dims
from nnjit.compiler.llvm.index import Size, divide, less, smaller
from nnjit.compiler.views import View

_MOST_VECTORS = 8
_TAP_CYCLES = 0.75  # Nearly half of the loads span two cache lines.


class FewChannels(LayerKernel):
    """Combines each window by `function`: "add", "max", or "fma" with `weights` [*kernel, depth, channels].

    A pixel of the source is [groups, depth], and a pool has a group for each channel.
    """

    channel_granule, needs_planes = 0, True

    def __init__(
        self, machine: Machine, layer: Layer, dtype: DType, function: str, weights: View | None = None
    ) -> None:
        self.reads, self.function, self.weights = dtype, function, weights
        self.window, self.fill = layer.window, layer.fill
        self.lanes, channels = machine.target.vector_bytes // dtype.itemsize, dims.example(layer.shape[-1])
        self.depth = dims.example(weights.shape[-2]) if weights else layer.planes
        self.per_group = channels // layer.groups
        taps = self.depth * math.prod(self.window.kernel)
        self.cycles_per_pixel = channels * ((taps + 3) * _TAP_CYCLES / self.lanes + (channels > 1))

    def reads_in_place(self, source: View) -> bool:
        is_planar = source.is_memory and source.strides[-2] == 1
        return is_planar and source.dtype == self.reads and not self.window.is_padded

    def emit(self, k: KernelBuilder, region: Region) -> None:
        rows, width, channels = map(k.size, region.epilogue.target.shape)
        planes = region.epilogue.with_views([view.transpose((0, 2, 1)) for view in region.epilogue.views])
        source, writer = Tensor(k, region.source.transpose((0, 2, 1))), EpilogueWriter(k, planes)
        with (
            k.keeping_subnormals(not self.weights and self.reads.kind == "f"),
            k.loops([rows, channels]) as (y, c),
        ):
            for x, count, lanes in self._tiles(k, width):
                self._tile(k, source, writer, (y, c, x), count, lanes)

    def _tiles(self, k: KernelBuilder, width: Size) -> Iterator[tuple[Size, int, int]]:
        """Yield each tile's first pixel, vectors and lanes. A row's last tile overlaps the one before."""
        forms = [(_MOST_VECTORS // 2, self.lanes), (1, self.lanes), (1, 1)]
        if isinstance(width, int):
            lanes = min(self.lanes, 1 << width.bit_length() - 1)
            tiles = -(-width // (_MOST_VECTORS * lanes))
            forms = [(min(-(-width // (tiles * lanes)), width // lanes), lanes)]
        left = width
        for count, lanes in forms:
            end = k.select(less(left, count * lanes), 0, left)
            with k.loop(0, end, count * lanes) as x:
                yield smaller(x, width - count * lanes), count, lanes
            left -= end

    def _tile(
        self,
        k: KernelBuilder,
        source: Tensor,
        writer: EpilogueWriter,
        at: tuple[Size, Size, Size],
        count: int,
        lanes: int,
    ) -> None:
        (y, c, x), (down, across), (row_gap, gap) = at, self.window.strides, self.window.dilations
        first, pitch = divide(c, self.per_group)[0] * self.depth, source.strides[2] * across
        results = [k.full(self.fill if self.function == "max" else 0, self.reads, lanes)] * count
        with k.loops([self.window.kernel[0], self.depth, self.window.kernel[1]], results) as (i, word, j):
            start = source.at(y * down + i * row_gap, first + word, x * across + j * gap)
            weight = self.weights and Tensor(k, self.weights).load([i, j, word, c], 1).splat(lanes)
            for n, total in enumerate(results):
                value = (start + n * lanes * pitch).load(self.reads, lanes, pitch)
                results[n] = (
                    value.fma(weight, total) if weight else scalars.apply(self.function, total, value)
                )
        writer.write_tile(lambda n: [y, c, x + n * lanes], results)
