"""Winograd's minimal filtering for 3×3 convolution: two kernels around the matrix kernel.

A tile of m×m results takes (m + 2)² multiplications for each pair of channels, and not 9 m². Bytes are
transformed in 16-bit integers, exactly. Float tiles are screened, and a few are convolved directly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.cpu.toom_cook import transforms
from nnjit.compiler.cpu.winograd_screen import DIRECT, Locate, Mender, Patch, Screen
from nnjit.compiler.graph import Array, Dim, Shape, TensorType, dims
from nnjit.compiler.llvm.index import Size, divide, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_LEAST_DEPTH = 5  # With fewer channels, the transforms cost more than they save.
_BYTES_PER_CYCLE = 6  # at which weights arrive from memory

_Store = Callable[[Size, Size, Vector], None]
"""Takes a position in a tile, a channel and the values."""


def suits(window: Window) -> bool:
    return window == Window.of((3, 3), pads=window.pads)


def choose_tile(
    arithmetic: Arithmetic, direct: Arithmetic, shape: Shape, depth: int, groups: int, tiles: Sequence[int]
) -> int | None:
    """That of `tiles` with the fewest estimated cycles, if it beats a direct convolution in `direct`."""
    splits_a_vector = groups > 1 and shape[-1] // groups % arithmetic.lanes != 0
    if not tiles or depth < _LEAST_DEPTH or depth % arithmetic.group or splits_a_vector:
        return None
    height, width, columns = map(dims.example, shape[-3:])
    vectors = -(-columns // arithmetic.lanes)

    def cycles(arithmetic: Arithmetic, count: int, positions: int, transforming: float) -> float:
        words = depth / arithmetic.group
        multiplying = max(count, 4) * positions * (words + 3) * arithmetic.cycles * vectors
        fetching = positions * words * columns * 4 / _BYTES_PER_CYCLE
        overlapped: float = max(multiplying, fetching) + min(multiplying, fetching) / 6
        return overlapped + count * positions * transforming

    transformed = vectors + -(-depth * groups // arithmetic.group // arithmetic.lanes)
    options = {
        m: cycles(arithmetic, -(-height // m) * -(-width // m), (m + 2) ** 2, 0.7 * (m + 1) * transformed)
        for m in tiles
    }
    best = min(options, key=options.__getitem__)
    return best if options[best] < 0.9 * cycles(direct, height * width, 9, 0) else None


class TransformTiles(LayerKernel):
    """Each tile of the source becomes a run of pixels, one for each position.

    In float, a last pixel holds the tile's marks, in the first channel of each group. A tile that is marked
    `DIRECT` keeps its inputs as they are. Marks depend on all channels of a group, so tasks do not split one.
    """

    is_channelwise = True

    def __init__(
        self,
        arithmetic: Arithmetic,
        tile: int,
        window: Window,
        shape: Shape,
        depth: int,
        groups: int,
        fill: int,
    ) -> None:
        """`window` and `shape` are those of the whole convolution, and `depth` is that of a group."""
        *batch, height, width, _ = shape
        pads = tuple(
            (before, after + -size % tile)
            for (before, after), size in zip(window.pads, (height, width), strict=True)
        )
        self.tile, self.window = tile, Window((tile + 2,) * 2, (tile,) * 2, (1, 1), pads)
        down, across = dims.ceil_div(height, tile), dims.ceil_div(width, tile)
        self.shape = (*batch, down, across * _run(tile), depth * groups)
        self.reads, self.fill = arithmetic.left, fill
        self.height, self.width, self.depth = height, width, depth
        self.lanes = arithmetic.lanes * arithmetic.group
        self.channel_granule = depth if self.reads == F32 else self.lanes
        self.cycles_per_pixel = 3.0 * depth * groups / self.lanes

    def emit(self, k: KernelBuilder, region: Region) -> None:
        rows, width, channels = region.epilogue.target.shape
        source, writer = Tensor(k, region.source), EpilogueWriter(k, region.epilogue)
        groups, depth = (channels // self.depth, self.depth) if self.reads == F32 else (1, channels)
        with k.loops([k.size(rows), k.size(width // _run(self.tile)), k.size(groups)]) as (y, x, group):
            top, left, first = y * self.tile, x * self.tile, group * self.depth

            def load(row: Size, column: Size, channel: Size, lanes: int) -> Vector:
                return source.load([top + row, left + column, first + channel], lanes)

            def store(position: Size, channel: Size, value: Vector) -> None:
                writer.write(([y, x * _run(self.tile) + position, first + channel], value))

            results = (
                _inside(k, self.tile, self.height, k.size(region.row) * self.tile + top),
                _inside(k, self.tile, self.width, left),
            )
            patch = Patch(k, self.tile, results, k.size(depth), load)
            screen = Screen(patch) if self.reads == F32 else None
            self._transform(k, patch, screen, store)
            if screen:
                self._mark(k, patch, screen, store)

    def _transform(self, k: KernelBuilder, patch: Patch, screen: Screen | None, store: _Store) -> None:
        span, inward = self.tile + 2, transforms(self.tile, self.reads != F32).of_inputs
        squares = screen.squares if screen else None
        for c, lanes in k.pieces(patch.depth, [self.lanes], carried=squares):
            with k.loop(0, span, 1, squares) as j:
                column = [patch.load(i, j, c, lanes) for i in range(span)]
                if screen:
                    screen.add_inputs(column)
                for i, value in enumerate(inward(column)):
                    _slot(k, i, j, span).store(value)
            if screen:
                screen.add_centres(c, lanes)
            with k.loop(0, span) as at:
                row = [_slot(k, at, n, span).load(self.reads, lanes) for n in range(span)]
                for n, value in enumerate(inward(row)):
                    store(at * span + n, c, value)

    def _mark(self, k: KernelBuilder, patch: Patch, screen: Screen, store: _Store) -> None:
        span, marks = self.tile + 2, [k.full(0, I32, 1)]
        with k.rarely(screen.clears().binary("xor", 1).any(), marks):
            marks[0] = screen.marks()
            with k.when(marks[0].binary("eq", DIRECT).any()), k.loop(0, span**2) as position:
                for c, lanes in k.pieces(patch.depth, [self.lanes]):
                    store(position, c, patch.load(*divide(position, span), c, lanes))
        store(span**2, 0, marks[0].bitcast(F32))


class MultiplyTiles(LayerKernel):
    """For one panel at a time: a matmul at each position, then the transform back to pixels."""

    needs_place = True

    def __init__(self, arithmetic: Arithmetic, tile: int, weights: Array, groups: int, shape: Shape) -> None:
        self.tile = self.row_granule = tile
        self.arithmetic, self.reads = arithmetic, arithmetic.left
        self.transforms = transforms(tile, self.reads != F32)
        self.positions, (self.depth, self.columns) = (tile + 2) ** 2, weights.shape[-2:]
        self.tiles = dims.example(dims.ceil_div(shape[-3], tile) * dims.ceil_div(shape[-2], tile))
        self.groups, width = groups, self.columns // groups
        panel = arithmetic.panel(width, self.tiles)
        self.panel = self.channel_granule = panel if groups == 1 else math.gcd(panel, width)
        transformed = self.transforms.of_filters(weights)
        self.weights = View.of_array(arithmetic.pack(transformed.reshape(-1, self.columns), self.panel))
        self.mender = Mender(tile, self.depth) if self.reads == F32 else None
        vectors = -(-self.columns // self.arithmetic.lanes)
        self.weight_bytes = int(self.weights.nbytes)
        self.cycles_per_pixel = (
            self.positions / tile**2 * (self.depth / arithmetic.group + 8) * vectors * arithmetic.cycles
        )
        self.tile_pixels = self.arithmetic.tile_rows(self.panel) * tile**2

    def source_rows(self, first: Dim, end: Dim) -> tuple[Dim, Dim]:
        return first // self.tile, dims.ceil_div(end, self.tile)

    def working_set(self, pixels: Any, source_bytes: Any, share: Any) -> Any:
        return source_bytes + pixels / self.tile**2 * self.positions * self.panel * 4

    def emit(self, k: KernelBuilder, region: Region) -> None:
        source, (_, _, channels) = region.source, region.epilogue.target.shape
        across = source.shape[1] // _run(self.tile)
        tiles = source.shape[0] * across
        positions = TensorType(self.reads, (tiles, _run(self.tile), source.shape[-1]))
        left = Tensor(k, View.dense(source.storage, positions, source.offset))
        capacity = region.source_capacity * across
        room = TensorType(self.arithmetic.sums, (capacity, _run(self.tile), self.panel))
        products = Tensor(k, View.dense(k.scratch(room.nbytes), room))
        words = self.depth // self.arithmetic.group
        weights = k.pointer(self.weights) + k.size(region.channel) * (self.positions * words * 4)
        lanes, count = self.arithmetic.lanes, k.size(tiles)
        for column, width in k.pieces(k.size(channels), [self.panel], self.columns % self.panel):
            padded = -(-width // lanes) * lanes
            group = divide(k.size(region.channel) + column, self.columns // self.groups)[0]
            first = group * self.depth if self.groups > 1 else 0
            panels = weights + column * (self.positions * words * 4)
            with k.loop(0, self.positions) as position:
                panel = panels + position * (padded * words * 4)
                MatMulKernel(
                    self.arithmetic,
                    Rows(count, functools.partial(_row, left, position, first), [(words, 4)]),
                    Columns(padded, panel, padded),
                    functools.partial(_keep, products, position),
                    prefetch_for=count if isinstance(count, int) else min(self.tiles, 12),
                ).emit(k)
            with k.loop(0, count) as tile:
                y, x = (index * self.tile for index in divide(tile, k.size(across)))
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
        span, outward = self.tile + 2, self.transforms.of_products
        height, width, _ = region.epilogue.target.shape
        (y, x, channel), writer, sums = at, EpilogueWriter(k, region.epilogue), self.arithmetic.sums
        with k.loop(0, span) as j:
            column = [(products + (i * span + j) * (self.panel * 4)).load(sums, lanes) for i in range(span)]
            for i, value in enumerate(outward(column)):
                _slot(k, i, j, span).store(value)
        always = (width % self.tile or self.tile) if isinstance(width, int) else 1
        with k.loop(0, _inside(k, self.tile, height, y)) as row:
            values = outward([_slot(k, row, n, span).load(sums, lanes) for n in range(span)])
            values = [self.transforms.without_gain(value) for value in values]
            if self.mender:
                self.mender.mend(k, values, row, *factors)
            results = [([y + row, x + n, channel], value) for n, value in enumerate(values)]
            writer.write(*results[:always])
            for n in range(always, self.tile):
                with k.when(less(x + n, k.size(width))):
                    writer.write(results[n])


def _inside(k: KernelBuilder, tile: int, size: Dim, start: Size) -> Size:
    """Return how many results a tile has along an axis of `size`, if it begins at `start`."""
    return tile if size % tile == 0 else smaller(tile, k.size(size) - start)


def _input(tiles: Tensor, tile: Size, first: Size, position: Size, channel: Size) -> Pointer:
    return tiles.at(tile, position, first + channel)


def _weight(start: Pointer, depth: int, width: int, position: Size, channel: Size) -> Pointer:
    return start + (position * depth + channel) * (width * 4)


def _row(tiles: Tensor, position: Size, channel: Size, line: Size, tile: Size) -> Pointer:
    return tiles.at(tile, position, channel)


def _keep(products: Tensor, position: Size, tile: Tile, sums: list[Vector]) -> None:
    for i, row in enumerate(sums):
        products.store([tile.row + i, position, tile.column], row)


def _run(tile: int) -> int:
    """The pixels that a transformed tile takes. The last one also keeps tiles off each other's cache sets."""
    return (tile + 2) ** 2 + 1


def _slot(k: KernelBuilder, row: Size, column: Size, span: int) -> Pointer:
    return k.spill + (row * span + column) * k.target.vector_bytes
