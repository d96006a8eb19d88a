"""Dense convolution and MatMul as a stage: each pixel's window is one row of a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.epilogue import Writer
from nnjit.backends.cpu.kernels.frame import LINE, Frame, Machine, Tensor
from nnjit.backends.cpu.kernels.matrix import Columns, Product, Rows, Tile
from nnjit.backends.cpu.kernels.stage import Region, Stage
from nnjit.codegen.index import Size, divide
from nnjit.codegen.vector import Vector
from nnjit.graph import Array, Dim, dims
from nnjit.ops.windows import Window
from nnjit.plan.views import View, coalesce, reshape_all

_FEWEST_ROWS = 16
_FEW_CHANNELS = 8


class Dense(Stage):
    def __init__(
        self,
        machine: Machine,
        arithmetic: Arithmetic,
        window: Window,
        weights: Array | View,
        groups: int,
        pixels: Dim,
        fill: int,
    ) -> None:
        """`weights` are a constant [*kernel, depth, columns], or a view [*batch, whole depth, columns]."""
        self.arithmetic, self.window, self.reads = arithmetic, window, arithmetic.left
        self.fill = fill
        self._joins_columns = False
        self.is_packed = not isinstance(weights, View)
        if not isinstance(weights, View):
            weights, groups = _merge_groups(weights, groups, arithmetic)
        self.groups, self.columns = groups, weights.shape[-1] // groups
        columns = dims.example(self.columns)
        self.panel = arithmetic.panel(columns, max(1, pixels) if isinstance(pixels, int) else 1 << 10)
        if isinstance(weights, View):
            self.weights, depth = weights, dims.example(weights.shape[-2])
            self.needs_place = weights.rank > 2
        else:
            # Each run is padded to whole words. The longer the runs, the less that wastes.
            self._joins_columns = (
                bool(weights.shape[2] % arithmetic.group) and groups == window.dilations[1] == 1
            )
            runs = weights.reshape(
                -1, weights.shape[2] * (weights.shape[1] if self._joins_columns else 1), columns * groups
            )
            spare = -runs.shape[1] % arithmetic.group
            padded = np.pad(runs, [(0, 0), (0, spare), (0, 0)]) if spare else runs
            depth = padded.shape[0] * padded.shape[1]
            matrices = padded.reshape(depth, groups, columns).swapaxes(0, 1)
            self.weights = View.of_array(arithmetic.pack(matrices, self.panel))
        vectors = -(-columns // arithmetic.lanes) * groups
        self.channel_granule = self.panel if groups == 1 else 0
        self.weight_bytes = depth * vectors * arithmetic.lanes * arithmetic.right.itemsize
        self.cycles_per_pixel = (depth / arithmetic.group + 2) * vectors / 2
        self.tile_pixels = arithmetic.tile_rows(self.panel)
        self._resident = machine.caches.l2 // 4

    def reads_in_place(self, source: View) -> bool:
        is_near = source.has_dense_rows or self.keeps_planes(source)
        fits = source.dtype == self.reads and source.shape[-1] // self.groups % self.arithmetic.group == 0
        return source.is_memory and is_near and fits and not self.window.is_padded

    def keeps_planes(self, source: View) -> bool:
        is_planar = source.strides[-2] == 1 and source.shape[-1] != 1
        return is_planar and self.arithmetic.group == 1 and dims.example(source.shape[-1]) <= _FEW_CHANNELS

    def working_set(self, pixels: int, source_bytes: float, share: float) -> float:
        weights = self.weight_bytes * share
        return (
            weights
            if weights <= self._resident
            else source_bytes + 2 * self.weight_bytes * self.panel / dims.example(self.columns)
        )

    def emit(self, k: Frame, region: Region) -> None:
        source, epilogue = region.source, region.epilogue
        if self.groups == 1:
            self._multiply(k, region, 0)
            return
        depth = source.shape[-1] // self.groups
        with k.loop(0, self.groups) as counter:
            group = k.dim(counter)
            views = [view.narrow(-1, group * self.columns, self.columns) for view in epilogue.views]
            part = replace(
                region, source=source.narrow(-1, group * depth, depth), epilogue=epilogue.with_views(views)
            )
            self._multiply(k, part, group)

    def _multiply(self, k: Frame, region: Region, group: Dim) -> None:
        source, epilogue = region.source, region.epilogue
        height, width, channels = epilogue.target.shape
        steps = [a * b for a, b in zip(self.window.strides, source.strides, strict=False)]
        corners = replace(source, shape=(height, width, channels), strides=(*steps, 0))
        views, multiple_of = [corners, *epilogue.views], None
        if flat := reshape_all(views, (1, height * width, channels)):
            views = flat
            if region.rows_multiple_of and isinstance(width, int):
                multiple_of = (region.rows_multiple_of[0] * width, region.rows_multiple_of[1] * width)
        lines, count = map(k.size, views[0].shape[:2])
        # Tiles keep to one line, where addresses differ by constants, unless lines are too short for that.
        wraps = not flat and isinstance(count, int) and count < 2 * self.tile_pixels + 2

        def place(line: Size, row: Size) -> Sequence[Size]:
            return divide(row, count) if wraps else (line, row)

        corner, writer = Tensor(k, views[0]), Writer(k, epilogue.with_views(views[1:]))
        rows = Rows(
            count * lines if wraps else count,
            lambda line, row: corner.at(*place(line, row)),
            self._walk(k, source),
            1 if wraps else lines,
            multiple_of,
        )
        columns = self._columns(k, region, group, channels)
        share = min(1, (region.block or math.inf) / dims.example(self.columns))
        is_resident = self.weight_bytes / self.groups * share <= self._resident
        # With the rows outermost, each panel fetches its share of the next tile's rows.
        streams = is_resident and k.is_far(source) and self.window.kernel == (1, 1) and source.has_dense_rows
        row_bytes = dims.example(source.shape[-1]) * source.dtype.itemsize
        share_bytes = -(-row_bytes // math.ceil(dims.example(self.columns) * share / self.panel))

        def begin(tile: Tile) -> None:
            for i in range(tile.height):
                writer.prefetch([*place(tile.line, tile.row + i), tile.column], tile.width)
                ahead = (
                    rows.start(tile.line, tile.row + tile.height + i)
                    + divide(tile.column, self.panel)[0] * share_bytes
                )
                for offset in range(
                    0, min(share_bytes, 8 * LINE) if streams and row_bytes >= LINE else 0, LINE
                ):
                    (ahead + offset).prefetch()

        def finish(tile: Tile, sums: list[Vector]) -> None:
            writer.write_tile(lambda i: [*place(tile.line, tile.row + i), tile.column], sums)

        fewest = None if is_resident else rows.count if isinstance(rows.count, int) else _FEWEST_ROWS
        Product(self.arithmetic, rows, columns, finish, begin, is_resident, fewest).emit(k)

    def _walk(self, k: Frame, source: View) -> list[tuple[Size, Size]]:
        group = self.arithmetic.group
        gaps = [a * b for a, b in zip(self.window.dilations, source.strides, strict=False)]
        (height, width), depth = self.window.kernel, source.shape[-1]
        width, depth = (1, width * depth) if self._joins_columns else (width, depth)
        shape, step = (
            (height, width, dims.ceil_div(depth, group)),
            source.strides[-1] if group == 1 else group,
        )
        taps = replace(source, shape=shape, strides=(*gaps, step))
        (taps,), _ = coalesce([taps], [None] * 3)
        sizes = zip(taps.shape, taps.strides, strict=True)
        return [(k.size(count), k.size(stride * source.dtype.itemsize)) for count, stride in sizes] or [
            (1, 0)
        ]

    def _columns(self, k: Frame, region: Region, group: Dim, count: Dim) -> Columns:
        leftover = self.columns % self.panel if isinstance(self.columns, int) else None
        if self.is_packed:
            packed = self.weights.item(group)
            depth = packed.shape[0] // dims.round_up(self.columns, self.arithmetic.lanes)
            start = k.pointer(packed.narrow(0, region.channel * depth, 1))
            return Columns(k.size(count), start, self.panel, None, leftover)
        matrix = self.weights
        for index in region.image[len(region.image) + 2 - matrix.rank :]:
            matrix = matrix.item(index)
        start = k.pointer(matrix.narrow(1, group * self.columns + region.channel, count))
        return Columns(
            k.size(count), start, self.panel, k.size(matrix.strides[0] * matrix.dtype.itemsize), leftover
        )


def _merge_groups(weights: Array, groups: int, arithmetic: Arithmetic) -> tuple[Array, int]:
    """Join narrow groups into block-diagonal ones that fill a vector."""
    depth, width = weights.shape[-2], weights.shape[-1] // groups
    divisors = [n for n in range(1, groups + 1) if groups % n == 0]
    joined = next((n for n in divisors if n * width >= arithmetic.lanes), groups)
    if joined == 1:
        return weights, groups
    split = weights.reshape(*weights.shape[:-1], groups // joined, joined, width)
    merged = np.zeros((*weights.shape[:-2], joined, *split.shape[-4:]), weights.dtype)
    for member in range(joined):
        merged[..., member, :, :, member, :] = split[..., member, :]
    return merged.reshape(*weights.shape[:-2], joined * depth, groups * width), groups // joined
