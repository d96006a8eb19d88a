"""The sliding window of depthwise convolution and pooling, with vectors along the channels."""

from __future__ import annotations

import math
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

_WIDEST_UNROLLED = 9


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

    def emit(self, k: KernelBuilder, region: Region) -> None:
        rows, width, channels = map(k.size, region.epilogue.target.shape)
        source, writer = Tensor(k, region.source), EpilogueWriter(k, region.epilogue)
        weights = (
            Tensor(k, self.weights.narrow(-1, region.channel, k.dim(channels))) if self.weights else None
        )

        def finish(y: Size, x: Size, c: Size, results: list[Vector]) -> None:
            writer.write_tile(lambda i: [y, x + i, c], results)

        with k.keeping_subnormals(not weights and self.reads.kind == "f"), k.loop(0, rows) as y:
            for x, count in k.even_pieces(width, [k.target.registers // 2, 2, 1]):
                for c, lanes in k.pieces(channels, [self.lanes, 1]):
                    finish(y, x, c, self._tile(k, source, weights, (y, x, c), count, lanes))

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
        y, x, c = at
        (height, width), (down, across), (row_gap, gap) = (
            self.window.kernel,
            self.window.strides,
            self.window.dilations,
        )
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
