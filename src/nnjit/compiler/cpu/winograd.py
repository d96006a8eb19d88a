"""Winograd's minimal filtering: two kernels around the matmul.

Bytes are transformed in 16-bit integers, exactly. Float tiles are screened, and a few are convolved directly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.cpu.winograd_scheme import Scheme
from nnjit.compiler.cpu.winograd_screen import DIRECT, Locate, Mender, Patch, Screen
from nnjit.compiler.graph import Array, Dim, Shape, TensorType, dims
from nnjit.compiler.llvm.index import Size, divide, less
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_Store = Callable[[Size, Size, Vector], None]
"""Takes a position in a tile, a place in the depth and the values."""


class TransformTiles(LayerKernel):
    """Each tile of the source becomes a run of pixels, one for each position. A row holds a row of blocks.

    In float, a last pixel holds the tile's marks, in the first channel of each group. A tile that is marked
    `DIRECT` keeps its inputs as they are. Marks depend on all channels of a group, so tasks do not split one.
    """

    def __init__(
        self,
        arithmetic: Arithmetic,
        scheme: Scheme,
        window: Window,
        shape: Shape,
        depth: int,
        groups: int,
        fill: int,
    ) -> None:
        """`window` and `shape` are those of the whole convolution, and `depth` is that of a group."""
        (*batch, height, width, _), (down, across) = shape, scheme.axes
        self.window = Window.of(
            [
                (axis.block - 1) * axis.stride + span
                for axis, span in zip(scheme.axes, window.spans, strict=True)
            ],
            [axis.block * axis.stride for axis in scheme.axes],
            pads=[
                (before, after + -size % axis.block * axis.stride)
                for axis, (before, after), size in zip(scheme.axes, window.pads, (height, width), strict=True)
            ],
        )
        pixels, channels = down.gap * across.tiles(width) * _run(scheme), groups * scheme.pieces * depth
        self.shape = (*batch, dims.ceil_div(height, down.block), pixels, channels)
        self.scheme, self.reads, self.fill = scheme, arithmetic.left, fill
        self.height, self.width, self.depth = height, width, depth
        self.offsets = View.of_array(np.array(scheme.offsets, I32)) if scheme.pieces > 1 else None
        self.lanes, self.is_channelwise = arithmetic.lanes * arithmetic.group, scheme.pieces == 1
        self.channel_granule = 0 if self.offsets else depth if self.reads == F32 else self.lanes
        self.cycles_per_pixel = 3.0 * channels / self.lanes

    def emit(self, k: KernelBuilder, region: Region) -> None:
        (rows, pixels, _), channels = region.epilogue.target.shape, region.source.shape[-1]
        scheme, source, writer = self.scheme, Tensor(k, region.source), EpilogueWriter(k, region.epilogue)
        (down, across), run = scheme.axes, _run(scheme)
        groups, depth = (
            (channels // self.depth, self.depth) if self.reads == F32 or self.offsets else (1, channels)
        )
        with k.loops([k.size(rows), k.size(pixels // run), k.size(groups)]) as (row, tile, group):
            y, x = _first_result(k, scheme, self.width, row, tile)

            def pixel_of(piece: Size) -> list[Size]:
                starts = [
                    Tensor(k, self.offsets).load([piece, n], 1).lane(0) if self.offsets else 0 for n in (0, 1)
                ]
                return [y * down.stride + starts[0], x * across.stride + starts[1]]

            def load(start: Sequence[Size], channel: Size, lanes: int, i: Size, j: Size) -> Vector:
                place = [start[0] + i * down.step, start[1] + j * across.step, group * self.depth + channel]
                return source.load(place, lanes)

            def store(position: Size, place: Size, value: Vector) -> None:
                writer.write(
                    ([row, tile * run + position, group * scheme.pieces * self.depth + place], value)
                )

            top = k.size(region.row) * down.block + y
            results = down.inside(k.size(self.height), top), across.inside(k.size(self.width), x)
            patch = Patch(k, scheme, results, k.size(depth), lambda n: functools.partial(load, pixel_of(n)))
            screen = Screen(patch) if self.reads == F32 else None
            self._transform(k, patch, screen, store)
            if screen:
                self._mark(k, patch, screen, store)

    def _transform(self, k: KernelBuilder, patch: Patch, screen: Screen | None, store: _Store) -> None:
        (height, width), (down, across) = (axis.span for axis in self.scheme.axes), self.scheme.transforms
        squares = screen.squares if screen else None
        for place, lanes, load in patch.vectors(self.lanes, squares):
            if screen:
                screen.add_centres(load)
            if 1 in (height, width):
                line = [load(i, j) for i in range(height) for j in range(width)]
                if screen:
                    screen.add_inputs(line)
                for n, value in enumerate((across if height == 1 else down).of_inputs(line)):
                    store(n, place, value)
                continue
            with k.loop(0, width, 1, squares) as j:
                column = [load(i, j) for i in range(height)]
                if screen:
                    screen.add_inputs(column)
                for i, value in enumerate(down.of_inputs(column)):
                    _slot(k, i, j, width).store(value)
            with k.loop(0, height) as at:
                row = [_slot(k, at, n, width).load(self.reads, lanes) for n in range(width)]
                for n, value in enumerate(across.of_inputs(row)):
                    store(at * width + n, place, value)

    def _mark(self, k: KernelBuilder, patch: Patch, screen: Screen, store: _Store) -> None:
        positions, marks = self.scheme.positions, [k.full(0, I32, 1)]
        with k.rarely(screen.clears().binary("xor", 1).any(), marks):
            marks[0] = screen.marks()
            with k.when(marks[0].binary("eq", DIRECT).any()), k.loop(0, positions) as position:
                for place, _, load in patch.vectors(self.lanes):
                    store(position, place, load(*divide(position, self.scheme.across.span)))
        store(positions, 0, marks[0].bitcast(F32))


class MultiplyTiles(LayerKernel):
    """For one panel at a time: a matmul at each position, then the transform back to pixels."""

    needs_place = True

    def __init__(
        self, arithmetic: Arithmetic, scheme: Scheme, weights: Array, groups: int, shape: Shape
    ) -> None:
        self.scheme, self.row_granule = scheme, scheme.down.block
        self.arithmetic, self.reads = arithmetic, arithmetic.left
        self.depth, self.columns = scheme.pieces * weights.shape[-2], weights.shape[-1]
        self.tiles = dims.example(scheme.down.tiles(shape[-3]) * scheme.across.tiles(shape[-2]))
        self.groups, width = groups, self.columns // groups
        panel = arithmetic.panel(width, self.tiles)
        self.panel = self.channel_granule = panel if groups == 1 else math.gcd(panel, width)
        self.weights = View.of_array(arithmetic.pack(scheme.of_filters(weights), self.panel))
        self.mender = Mender(scheme, weights.shape[-2]) if self.reads == F32 else None
        vectors, words = -(-self.columns // arithmetic.lanes), self.depth / arithmetic.group
        self.weight_bytes = int(self.weights.nbytes)
        self.cycles_per_pixel = scheme.positions / scheme.results * (words + 8) * vectors * arithmetic.cycles
        self.tile_pixels = arithmetic.tile_rows(self.panel) * scheme.results

    def source_rows(self, first: Dim, end: Dim) -> tuple[Dim, Dim]:
        return first // self.row_granule, dims.ceil_div(end, self.row_granule)

    def working_set(self, pixels: Any, source_bytes: Any, share: Any) -> Any:
        return source_bytes + pixels / self.scheme.results * self.scheme.positions * self.panel * 4

    def emit(self, k: KernelBuilder, region: Region) -> None:
        source, (_, results, channels) = region.source, region.epilogue.target.shape
        run, positions = _run(self.scheme), self.scheme.positions
        across = source.shape[1] // run
        tiles = source.shape[0] * across
        type = TensorType(self.reads, (tiles, run, source.shape[-1]))
        left = Tensor(k, View.dense(source.storage, type, source.offset))
        products = k.scratch_tensor(self.arithmetic.sums, region.source_capacity * across, run, self.panel)
        words = self.depth // self.arithmetic.group
        weights = k.pointer(self.weights) + k.size(region.channel) * (positions * words * 4)
        lanes, count = self.arithmetic.lanes, k.size(tiles)
        for column, width in k.pieces(k.size(channels), [self.panel], self.columns % self.panel):
            padded = -(-width // lanes) * lanes
            group = divide(k.size(region.channel) + column, self.columns // self.groups)[0]
            first = group * self.depth if self.groups > 1 else 0
            panels = weights + column * (positions * words * 4)
            with k.loop(0, positions) as position:
                panel = panels + position * (padded * words * 4)
                MatMulKernel(
                    self.arithmetic,
                    Rows(count, functools.partial(_row, left, position, first), [(words, 4)]),
                    Columns(padded, panel, padded),
                    functools.partial(_keep, products, position),
                    prefetch_for=count if isinstance(count, int) else min(self.tiles, 12),
                ).emit(k)
            with k.loop(0, count) as tile:
                y, x = _first_result(k, self.scheme, results, *divide(tile, k.size(across)))
                for c, used in k.pieces(width, [lanes]):
                    inputs = functools.partial(_input, left, tile, first)
                    filters = functools.partial(_weight, panels + c * 4, words, padded)
                    self._untransform(
                        k, region, products.at(tile, 0, c), (y, x, column + c), used, (inputs, filters)
                    )

    def _untransform(
        self,
        k: KernelBuilder,
        region: Region,
        products: Pointer,
        at: Sequence[Size],
        lanes: int,
        factors: tuple[Locate, Locate],
    ) -> None:
        """Write a tile's results. `factors` locate the inputs and the weights that gave `products`."""
        (down, across), (by_column, by_row) = self.scheme.axes, self.scheme.transforms
        (height, width), span = map(k.size, region.epilogue.target.shape[:2]), across.span
        (y, x, channel), writer, sums = at, EpilogueWriter(k, region.epilogue), self.arithmetic.sums
        with k.loop(0, span) as j:
            column = [
                (products + (i * span + j) * (self.panel * 4)).load(sums, lanes) for i in range(down.span)
            ]
            for i, value in enumerate(by_column.of_products(column)):
                _slot(k, i, j, span).store(value)
        always = (
            ((width - 1) % across.block + 1) // across.gap if isinstance(width, int) else int(across.gap == 1)
        )
        with k.loop(0, down.inside(height, y)) as row:
            values = by_row.of_products([_slot(k, row, n, span).load(sums, lanes) for n in range(span)])
            values = [*map(self.scheme.without_gain, values)]
            if self.mender:
                self.mender.mend(k, values, row, *factors)
            results = [([y + row * down.gap, x + n * across.gap, channel], v) for n, v in enumerate(values)]
            writer.write(*results[:always])
            for place, value in results[always:]:
                with k.when(less(place[1], width)):
                    writer.write((place, value))


def _first_result(k: KernelBuilder, scheme: Scheme, width: Dim, row: Size, tile: Size) -> tuple[Size, Size]:
    """Return the pixel of a tile's first result, from its row of blocks and its number in that row."""
    (down, across) = scheme.axes
    phase, tile = divide(tile, k.size(across.tiles(width))) if down.gap > 1 else (0, tile)
    block, offset = divide(tile, across.gap)
    return row * down.block + phase, block * across.block + offset


def _input(tiles: Tensor, tile: Size, first: Size, position: Size, channel: Size) -> Pointer:
    return tiles.at(tile, position, first + channel)


def _weight(start: Pointer, depth: int, width: int, position: Size, channel: Size) -> Pointer:
    return start + (position * depth + channel) * (width * 4)


def _row(tiles: Tensor, position: Size, channel: Size, line: Size, tile: Size) -> Pointer:
    return tiles.at(tile, position, channel)


def _keep(products: Tensor, position: Size, tile: Tile, sums: list[Vector]) -> None:
    for i, row in enumerate(sums):
        products.store([tile.row + i, position, tile.column], row)


def _run(scheme: Scheme) -> int:
    """The pixels that a transformed tile takes. The last one also keeps tiles off each other's cache sets."""
    return scheme.positions + 1


def _slot(k: KernelBuilder, row: Size, column: Size, span: int) -> Pointer:
    return k.spill + (row * span + column) * k.target.vector_bytes
