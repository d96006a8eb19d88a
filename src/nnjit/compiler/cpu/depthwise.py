"""The sliding window of depthwise convolution and pooling, with vectors along the channels."""

from __future__ import annotations

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.graph import Dim, DType, dims
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_WIDEST_UNROLLED = 9


class DepthwiseOrPool(LayerKernel):
    """Combines each window by `function`: "add", "max", or "fma" with `weights` [*kernel, channels]."""

    is_channelwise = True

    def __init__(
        self,
        machine: Machine,
        window: Window,
        dtype: DType,
        channels: Dim,
        function: str,
        fill: float,
        weights: View | None = None,
    ) -> None:
        self.window, self.reads, self.function, self.fill = window, dtype, function, fill
        self.weights = weights
        self.lanes = self.channel_granule = machine.target.vector_bytes // dtype.itemsize
        self.cycles_per_pixel = (
            (window.kernel[0] * window.kernel[1] + 3) / 2 * -(-dims.example(channels) // self.lanes)
        )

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
        with k.loop(0, height, 1, results) as i:
            for first, taps in k.pieces(width, [min(width, _WIDEST_UNROLLED)], carried=results):
                factors = [weights.load([i, first + j, c], lanes) if weights else None for j in range(taps)]
                meetings = sorted((p * across + j * gap, p, j) for p in range(count) for j in range(taps))
                loaded: dict[int, Vector] = {}
                for column, pixel, j in meetings:
                    if column not in loaded:
                        indices = [y * down + i * row_gap, x * across + first * gap + column, c]
                        loaded[column] = source.load(indices, lanes)
                    weight, value = factors[j], loaded[column]
                    results[pixel] = (
                        value.fma(weight, results[pixel])
                        if weight
                        else scalars.apply(self.function, results[pixel], value)
                    )
        return results
