"""Dense convolution and MatMul as a kernel: each pixel's window is one row of a matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnjit.compiler.cpu import amx
from nnjit.compiler.cpu.depth_parts import emit_in_parts
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.cpu.matmul import MatMulKernel, Rows, Tile, Walk
from nnjit.compiler.cpu.skinny import SkinnyMatMul
from nnjit.compiler.cpu.weights import Weights
from nnjit.compiler.graph import Dim, dims
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View, coalesce, reshape_all

_FEW_CHANNELS = 8
_FEWEST_ROWS = 16  # for which a matmul with a dynamic number of rows still prefetches all its weights
_PANEL_SHARE, _LEAST_PARTS = 0.1, 1.75  # of L2, for a part of a deep panel
_LONGEST_PREFETCH = 8 * LINE


class DenseConv(LayerKernel):
    def __init__(self, machine: Machine, window: Window, weights: Weights, fill: int, trip: Dim = 0) -> None:
        """`trip` counts those of a loop around the layer."""
        self.window, self.weights, self.fill = window, weights, fill
        self.arithmetic, self.reads = weights.arithmetic, weights.arithmetic.left
        self.needs_place = weights.varies_by_image
        self.channel_granule = weights.panel if weights.groups == 1 else 0
        self.weight_bytes = weights.nbytes
        finishing = 2 / max(1, dims.example(weights.words))
        self.cycles_per_pixel = weights.vectors * self.arithmetic.cycles * (1 + finishing)
        self._has_tiles = isinstance(self.arithmetic, amx.TileArithmetic)
        self.tile_pixels = (
            2 * self.arithmetic.lanes if self._has_tiles else self.arithmetic.tile_rows(weights.panel)
        )
        self._width, self._resident = max(1, dims.example(weights.width)), machine.caches.l2 // 4
        self._part = self._choose_part(machine)
        # In one order, weights that nearly fit the cache would each be evicted just before their turn.
        self._turn = trip % 2 if self.weight_bytes > self._resident and not self._part else 0

    def _choose_part(self, machine: Machine) -> int | None:
        """Return the words of the depth to multiply at a time, unless a whole panel is small enough."""
        weights = self.weights
        has_rows = not isinstance(weights.rows, int) or weights.rows > 2 * self.tile_pixels
        if (
            not (weights.has_parts and has_rows)
            or self._has_tiles
            or isinstance(self.arithmetic, SkinnyMatMul)
        ):
            return None
        words = int(_PANEL_SHARE * machine.caches.l2) // (weights.panel * self.arithmetic.word.itemsize)
        return words if dims.example(weights.words) > _LEAST_PARTS * words else None

    def reads_in_place(self, source: View) -> bool:
        is_near = source.has_dense_rows or self.keeps_planes(source)
        has_whole_words = source.shape[-1] // self.weights.groups % self.arithmetic.group == 0
        fits = source.is_memory and source.dtype == self.reads and has_whole_words
        return fits and is_near and not self.window.is_padded

    def keeps_planes(self, source: View) -> bool:
        is_planar = source.strides[-2] == 1 and source.shape[-1] != 1
        reads_singly = self.arithmetic.group == 1 and not isinstance(self.arithmetic, SkinnyMatMul)
        return is_planar and reads_singly and dims.example(source.shape[-1]) <= _FEW_CHANNELS

    def working_set(self, pixels: Any, source_bytes: Any, share: Any) -> Any:
        weights, two_panels = (
            self.weight_bytes * share,
            2 * self.weight_bytes * self.weights.panel / self._width,
        )
        if self._part:
            fraction = self._part / dims.example(self.weights.words)
            return (source_bytes + two_panels) * fraction + pixels * self._width * share * 4
        return np.where(weights <= self._resident, weights, source_bytes + two_panels)

    def emit(self, k: KernelBuilder, region: Region) -> None:
        groups, width = self.weights.groups, self.weights.width
        if groups == 1:
            self._multiply(k, region, 0)
            return
        depth = region.source.shape[-1] // groups
        with k.loop(0, groups) as counter:
            group = k.dim(counter)
            source = region.source.narrow(-1, group * depth, depth)
            views = [view.narrow(-1, group * width, width) for view in region.epilogue.views]
            self._multiply(
                k, replace(region, source=source, epilogue=region.epilogue.with_views(views)), group
            )

    def _multiply(self, k: KernelBuilder, region: Region, group: Dim) -> None:
        pixels = _Pixels(k, region, self.window, 0 if self._has_tiles else self.tile_pixels)
        rows = Rows(
            pixels.count, pixels.corner, self._walk(k, region.source), pixels.lines, pixels.multiple_of
        )
        channels = region.epilogue.target.shape[-1]
        columns = self.weights.columns(k, region.image, group, region.channel, channels)
        width = min(region.block or self._width, self._width)
        own_bytes = self.weight_bytes / self.weights.groups * width / self._width
        is_resident = own_bytes <= self._resident and not self._part
        # With the rows outermost, each panel fetches its share of the next tile's rows.
        row_bytes = dims.example(region.source.shape[-1]) * self.reads.itemsize
        streams = (
            is_resident and self.window.kernel == (1, 1) and row_bytes >= LINE and k.is_far(region.source)
        )
        share = -(-row_bytes // math.ceil(width / columns.panel)) if streams else 0

        def begin(tile: Tile) -> None:
            for row in (tile.row + i for i in range(tile.height)):
                pixels.writer.prefetch([*pixels.place(tile.line, row), tile.column], tile.width)
                ahead = (
                    pixels.corner(tile.line, row + tile.height)
                    + divide(tile.column, columns.panel)[0] * share
                )
                for offset in range(0, min(share, _LONGEST_PREFETCH), LINE):
                    (ahead + offset).prefetch()

        def finish(tile: Tile, sums: list[Vector]) -> None:
            pixels.writer.write_tile(lambda i: [*pixels.place(tile.line, tile.row + i), tile.column], sums)

        users = rows.count if isinstance(rows.count, int) else _FEWEST_ROWS
        product = MatMulKernel(
            self.arithmetic,
            rows,
            columns,
            finish,
            begin,
            is_resident,
            None if is_resident else users,
            turn=k.size(self._turn),
        )
        if self._has_tiles and pixels.even:
            amx.emit_on_tiles(k, product, pixels.even)
        elif isinstance(self.arithmetic, SkinnyMatMul):
            self.arithmetic.emit(k, product)
        elif self._part:
            most_rows = region.capacity * region.epilogue.target.shape[1]
            emit_in_parts(k, product, self._part, most_rows, width)
        else:
            product.emit(k)

    def _walk(self, k: KernelBuilder, source: View) -> Walk:
        group, (height, width), depth = self.arithmetic.group, self.window.kernel, source.shape[-1]
        step = source.strides[-1] if group == 1 else group
        if block := self.weights.block:
            walk = [(depth // block, block * step), (block, step)]
        else:
            if (joined := self.weights.joined_taps) > 1:
                height, width, depth = height * width // joined, 1, joined * depth
            gaps = [a * b for a, b in zip(self.window.dilations, source.strides, strict=False)]
            taps = replace(source, shape=(height, width, dims.ceil_div(depth, group)), strides=(*gaps, step))
            (taps,), _ = coalesce([taps], [None] * 3)
            walk = list(zip(taps.shape, taps.strides, strict=True)) or [(1, 0)]
        return [(k.size(count), k.size(stride * self.reads.itemsize)) for count, stride in walk]


class _Pixels:
    """A region's pixels as `lines` runs of `count` rows of the matmul.

    Tiles keep to one line, where addresses differ by constants. So lines are joined where all views allow
    it, and tiles wrap from line to line only where those are too short.
    """

    def __init__(self, k: KernelBuilder, region: Region, window: Window, tile_rows: int) -> None:
        height, width, channels = shape = region.epilogue.target.shape
        steps = [a * b for a, b in zip(window.strides, region.source.strides, strict=False)]
        views = [replace(region.source, shape=shape, strides=(*steps, 0)), *region.epilogue.views]
        joined = reshape_all(views, (1, height * width, channels))
        views = joined or views
        self._corners, self.writer = (
            Tensor(k, views[0]),
            EpilogueWriter(k, region.epilogue.with_views(views[1:])),
        )
        self.lines, self.count = map(k.size, views[0].shape[:2])
        self._wrap = width if not joined and isinstance(width, int) and width < 2 * tile_rows + 1 else None
        if self._wrap:
            self.lines, self.count = 1, self.lines * self.count
        self.even = None
        down, across = views[0].strides[:2]
        is_forward = all(isinstance(n, int) and n > 0 for n in (down, across, width))
        if joined or (is_forward and not self._wrap and down % across == 0 and down >= width * across):
            pitch = 0 if joined else int(down // across)
            self.even = amx.EvenRows(
                self._corners.at(), self._corners.strides[1], self.lines, self.count, pitch
            )
        self.multiple_of = None
        if region.rows_multiple_of and isinstance(width, int) and (joined or self._wrap):
            self.multiple_of = (region.rows_multiple_of[0] * width, region.rows_multiple_of[1] * width)

    def place(self, line: Size, row: Size) -> Sequence[Size]:
        return divide(row, self._wrap) if self._wrap else (line, row)

    def corner(self, line: Size, row: Size) -> Pointer:
        return self._corners.at(*self.place(line, row))
