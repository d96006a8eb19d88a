"""The sliding window of depthwise convolution and pooling, with vectors along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.graph import DType, dims
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.views import View

_WIDEST_UNROLLED, _LEAST_TALL = 9, 5


class DepthwiseOrPool(LayerKernel):
    """Combines each window by `function`: "add", "max", or "fma" with `weights` [*kernel, planes, channels].

    Each column of the feature map is a run of pixels in the source, one for each plane.
    """

    is_channelwise = True

    def __init__(
        self, machine: Machine, layer: Layer, dtype: DType, function: str, weights: View | None = None
    ) -> None:
        self.reads, self.function, self.weights = dtype, function, weights
        self.planes, self.fill, (rows, (left, right)) = layer.planes, layer.fill, layer.window.pads
        self.window = replace(layer.window, pads=(rows, (left * self.planes, right * self.planes)))
        self.lanes = self.channel_granule = machine.target.vector_bytes // dtype.itemsize
        taps = self.planes * math.prod(self.window.kernel)
        self.cycles_per_pixel = (taps + 3) / 2 * -(-dims.example(layer.shape[-1]) // self.lanes)
        self.count, (height, width) = machine.target.registers // 2, self.window.kernel
        self.is_upright = self.planes == width == 1 and height >= _LEAST_TALL
        """Whether a tile is a column of pixels, since those of a row would share no inputs."""
        if self.is_upright:
            self.tile_pixels = self.count * dims.example(layer.shape[-2])

    def emit(self, k: KernelBuilder, region: Region) -> None:
        rows, width, channels = map(k.size, region.epilogue.target.shape)
        views = [region.source, *region.epilogue.views]
        weights = self.weights and self.weights.narrow(-1, region.channel, k.dim(channels))
        if self.is_upright:
            views = [view.transpose((1, 0, 2)) for view in views]
            weights = weights and weights.transpose((1, 0, 2, 3))
        source, writer = Tensor(k, views[0]), EpilogueWriter(k, region.epilogue.with_views(views[1:]))
        factors = Tensor(k, weights) if weights else None

        def finish(y: Size, x: Size, c: Size, results: list[Vector]) -> None:
            writer.write_tile(lambda i: [y, x + i, c], results)

        with k.keeping_subnormals(not weights and self.reads.kind == "f"):
            for y, x, count in self._tiles(k, rows, width):
                for c, lanes in k.pieces(channels, [self.lanes, 1]):
                    finish(y, x, c, self._tile(k, source, factors, (y, x, c), count, lanes))

    def _tiles(self, k: KernelBuilder, rows: Size, width: Size) -> Iterator[tuple[Size, Size, int]]:
        """Yield each tile's line, its start along that line, and its length."""
        if self.is_upright:
            for y, count in k.even_pieces(rows, [self.count, 2, 1]):
                with k.loop(0, width) as x:
                    yield x, y, count
        else:
            with k.loop(0, rows) as y:
                yield from ((y, *piece) for piece in k.even_pieces(width, [self.count, 2, 1]))

    def _tile(
        self,
        k: KernelBuilder,
        source: Tensor,
        weights: Tensor | None,
        at: tuple[Size, Size, Size],
        count: int,
        lanes: int,
    ) -> list[Vector]:
        """`count` neighbouring pixels. Each input that they share is loaded once for a row of the kernel."""
        (y, x, c), window = at, self.window.along(slice(None, None, -1 if self.is_upright else 1))
        (height, width), (down, across), (row_gap, gap) = window.kernel, window.strides, window.dilations
        results = [k.full(0 if self.function != "max" else self.fill, self.reads, lanes)] * count
        with k.loops([height, self.planes], results) as (i, plane):
            for first, taps in k.pieces(width, [min(width, _WIDEST_UNROLLED)], carried=results):
                factors = [
                    weights.load([i, first + j, plane, c], lanes) if weights else None for j in range(taps)
                ]
                meetings = sorted((p * across + j * gap, p, j) for p in range(count) for j in range(taps))
                loaded: dict[int, Vector] = {}
                for column, pixel, j in meetings:
                    if column not in loaded:
                        place = (x * across + first * gap + column) * self.planes + plane
                        loaded[column] = source.load([y * down + i * row_gap, place, c], lanes)
                    weight, value = factors[j], loaded[column]
                    results[pixel] = (
                        value.fma(weight, results[pixel])
                        if weight
                        else scalars.apply(self.function, results[pixel], value)
                    )
        return results
