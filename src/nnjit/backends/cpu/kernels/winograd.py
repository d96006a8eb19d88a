"""Winograd's minimal filtering for 3×3 convolution: two stages around the matrix kernel.

A tile of m×m results takes (m + 2)² multiplications for each pair of channels, and not 9 m².
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.epilogue import Writer
from nnjit.backends.cpu.kernels.frame import Frame, Tensor
from nnjit.backends.cpu.kernels.matrix import Columns, Product, Rows, Tile
from nnjit.backends.cpu.kernels.stage import Region, Stage
from nnjit.codegen.index import Size, divide, less, smaller
from nnjit.codegen.memory import Pointer
from nnjit.codegen.vector import F32, Vector
from nnjit.graph import Array, Dim, Shape, TensorType, dims
from nnjit.ops.windows import Window
from nnjit.plan.views import View

# Each tile size interpolates at 0, at plus and minus these, and at infinity. For 4, the pair on either
# side of 1 rounds less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_BYTES_PER_CYCLE = 6  # at which weights arrive from memory


def choose_tile(arithmetic: Arithmetic, window: Window, shape: Shape, weights: Array) -> int | None:
    """The tile size with the fewest estimated cycles, if it beats direct convolution.

    In 16-bit integers the smaller tile is exact. Four 8-bit products at a time are quicker without.
    """
    depth = weights.shape[-2]
    tiles = {F32: (2, 4), np.dtype(np.int16): (2,)}.get(arithmetic.left)
    if (
        not tiles
        or depth % arithmetic.group
        or replace(window, pads=()) != Window((3, 3), (1, 1), (1, 1), ())
    ):
        return None
    height, width, columns = map(dims.example, shape[-3:])
    words, vectors = depth // arithmetic.group, -(-columns // arithmetic.lanes)

    def cycles(count: int, positions: int, transforms: float) -> float:
        multiplying = max(count, 4) * positions * (words + 3) * vectors / 2
        fetching = positions * words * columns * 4 / _BYTES_PER_CYCLE
        overlapped: float = max(multiplying, fetching) + min(multiplying, fetching) / 6
        return overlapped + count * positions * transforms

    transformed = vectors + -(-words // arithmetic.lanes)
    options = {
        m: cycles(-(-height // m) * -(-width // m), (m + 2) ** 2, 0.7 * (m + 1) * transformed) for m in tiles
    }
    best = min(options, key=options.__getitem__)
    return best if options[best] < 0.9 * cycles(height * width, 9, 0) else None


class TransformTiles(Stage):
    """Each tile of the source becomes a run of pixels, one for each position."""

    is_channelwise = True

    def __init__(
        self, arithmetic: Arithmetic, tile: int, window: Window, shape: Shape, depth: int, fill: int
    ) -> None:
        """`window` and `shape` are those of the whole convolution."""
        *batch, height, width, _ = shape
        pads = tuple(
            (before, after + -size % tile)
            for (before, after), size in zip(window.pads, (height, width), strict=True)
        )
        self.tile, self.window = tile, Window((tile + 2,) * 2, (tile,) * 2, (1, 1), pads)
        self.shape = (*batch, dims.ceil_div(height, tile), dims.ceil_div(width, tile) * _run(tile), depth)
        self.reads, self.fill, self.channel_granule = (
            arithmetic.left,
            fill,
            arithmetic.lanes * arithmetic.group,
        )
        self.cycles_per_pixel = 3.0 * depth / self.channel_granule

    def emit(self, k: Frame, region: Region) -> None:
        rows, width, channels = region.epilogue.target.shape
        source, writer, span = Tensor(k, region.source), Writer(k, region.epilogue), self.tile + 2
        inward = _matrices(self.tile)[0]
        with k.loops([k.size(rows), k.size(width // _run(self.tile))]) as (y, x):
            for c, lanes in k.pieces(k.size(channels), [self.channel_granule]):
                with k.loop(0, span) as j:
                    column = [
                        source.load([y * self.tile + i, x * self.tile + j, c], lanes) for i in range(span)
                    ]
                    for i, value in enumerate(_transform(inward, column)):
                        _slot(k, i, j, span).store(value)
                with k.loop(0, span) as at:
                    row = [_slot(k, at, n, span).load(self.reads, lanes) for n in range(span)]
                    for n, value in enumerate(_transform(inward, row)):
                        writer.write(([y, x * _run(self.tile) + at * span + n, c], value))


class MultiplyTiles(Stage):
    """For one panel at a time: a matrix product at each position, then the transform back to pixels."""

    needs_place = True

    def __init__(self, arithmetic: Arithmetic, tile: int, weights: Array, shape: Shape) -> None:
        self.tile = self.row_granule = tile
        self.arithmetic, self.reads = arithmetic, arithmetic.left
        self.is_integer = arithmetic.sums != F32
        self.positions, (self.depth, self.columns) = (tile + 2) ** 2, weights.shape[-2:]
        self.tiles = dims.example(dims.ceil_div(shape[-3], tile) * dims.ceil_div(shape[-2], tile))
        self.panel = self.channel_granule = self.arithmetic.panel(self.columns, self.tiles)
        filters = _matrices(tile)[1].astype(F32) * (2 if self.is_integer else 1)  # Doubled, they are whole.
        transformed = (np.kron(filters, filters) @ weights.reshape(9, -1)).reshape(-1, self.columns)
        self.weights = View.of_array(self.arithmetic.pack(transformed, self.panel))
        vectors = -(-self.columns // self.arithmetic.lanes)
        self.weight_bytes = int(self.weights.nbytes)
        self.cycles_per_pixel = self.positions / tile**2 * (self.depth / arithmetic.group + 8) * vectors / 2
        self.tile_pixels = self.arithmetic.tile_rows(self.panel) * tile**2

    def source_rows(self, first: Dim, end: Dim) -> tuple[Dim, Dim]:
        return first // self.tile, dims.ceil_div(end, self.tile)

    def working_set(self, pixels: int, source_bytes: float, share: float) -> float:
        return source_bytes + pixels / self.tile**2 * self.positions * self.panel * 4

    def emit(self, k: Frame, region: Region) -> None:
        source, (_, _, channels) = region.source, region.epilogue.target.shape
        across = source.shape[1] // _run(self.tile)
        tiles = source.shape[0] * across
        left = Tensor(
            k,
            View.dense(
                source.storage, TensorType(self.reads, (tiles, _run(self.tile), self.depth)), source.offset
            ),
        )
        room = TensorType(
            self.arithmetic.sums, (region.source_capacity * across, _run(self.tile), self.panel)
        )
        products = Tensor(k, View.dense(k.scratch(room.nbytes), room))
        words = self.depth // self.arithmetic.group
        weights = k.pointer(self.weights) + k.size(region.channel) * (self.positions * words * 4)
        lanes, count = self.arithmetic.lanes, k.size(tiles)
        for column, width in k.pieces(k.size(channels), [self.panel], self.columns % self.panel):
            padded = -(-width // lanes) * lanes
            with k.loop(0, self.positions) as position:
                panel = weights + (column * self.positions + position * padded) * (words * 4)
                Product(
                    self.arithmetic,
                    Rows(count, functools.partial(_row, left, position), [(words, 4)]),
                    Columns(padded, panel, padded),
                    functools.partial(_keep, products, position),
                    prefetch_for=count if isinstance(count, int) else min(self.tiles, 12),
                ).emit(k)
            with k.loop(0, count) as tile:
                for c, used in k.pieces(width, [lanes]):
                    self._untransform(
                        k, region, products, tile, divide(tile, k.size(across)), c, column + c, used
                    )

    def _untransform(
        self,
        k: Frame,
        region: Region,
        products: Tensor,
        tile: Size,
        place: Sequence[Size],
        c: Size,
        channel: Size,
        lanes: int,
    ) -> None:
        span, outward = self.tile + 2, _matrices(self.tile)[2]
        height, width, _ = region.epilogue.target.shape
        y, x, writer = place[0] * self.tile, place[1] * self.tile, Writer(k, region.epilogue)
        with k.loop(0, span) as j:
            column = [products.load([tile, i * span + j, c], lanes) for i in range(span)]
            for i, value in enumerate(_transform(outward, column)):
                _slot(k, i, j, span).store(value)
        with k.loop(
            0, self.tile if height % self.tile == 0 else smaller(self.tile, k.size(height) - y)
        ) as at:
            row = [_slot(k, at, n, span).load(self.arithmetic.sums, lanes) for n in range(span)]
            always = width % self.tile or self.tile if isinstance(width, int) else 1
            values = [
                value.binary("shr", 2) if self.is_integer else value for value in _transform(outward, row)
            ]
            results = [([y + at, x + n, channel], value) for n, value in enumerate(values)]
            writer.write(*results[:always])
            for n in range(always, self.tile):
                with k.when(less(x + n, k.size(width))):
                    writer.write(results[n])


def _row(tiles: Tensor, position: Size, line: Size, tile: Size) -> Pointer:
    return tiles.at(tile, position)


def _keep(products: Tensor, position: Size, tile: Tile, sums: list[Vector]) -> None:
    for i, row in enumerate(sums):
        products.store([tile.row + i, position, tile.column], row)


def _run(tile: int) -> int:
    """The pixels that a transformed tile takes. The spare one keeps tiles off each other's cache sets."""
    return (tile + 2) ** 2 + 1


def _slot(k: Frame, row: Size, column: Size, span: int) -> Pointer:
    return k.spill + (row * span + column) * k.target.vector_bytes


@functools.cache
def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """The Toom-Cook transforms of the input, the filter and the result."""
    points = np.array([0.0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inward = np.linalg.inv(powers(tile + 2)).T
    inward[np.abs(inward) < 1e-12] = 0
    # Scaled so that each row ends in a factor of 1, which saves a multiplication.
    scale = np.array([row[np.nonzero(row)[0][-1]] for row in inward])[:, None]
    return np.round(inward / scale, 12), powers(3) * scale, powers(tile).T


def _transform(matrix: Array, values: Sequence[Vector]) -> list[Vector]:
    """matrix @ values. Opposite points make pairs of rows or columns that differ only in some signs."""
    pairs = range(1, len(values) - 1, 2)
    if len(matrix) < len(values):
        sums, differences = list(values), list(values)
        for n in pairs:
            sums[n], differences[n] = values[n] + values[n + 1], values[n] - values[n + 1]
        halved = np.where(np.isin(np.arange(len(values)), [n + 1 for n in pairs]), 0, matrix)
        return [_combine(row, differences if i % 2 else sums) for i, row in enumerate(halved)]
    results = [_combine(matrix[0], values)]
    for n in pairs:
        common, opposite = _combine((matrix[n] + matrix[n + 1]) / 2, values), (matrix[n] - matrix[n + 1]) / 2
        factor = opposite[np.nonzero(opposite)[0][-1]]
        rest = _combine(opposite / factor, values)
        results += [_add_multiple(common, rest, factor), _add_multiple(common, rest, -factor)]
    return [*results, _combine(matrix[-1], values)]


def _combine(factors: Array, values: Sequence[Vector]) -> Vector:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = _add_multiple(total, value, factor)
    return total


def _add_multiple(total: Vector, value: Vector, factor: float) -> Vector:
    return total + value if factor == 1 else total - value if factor == -1 else value.fma(factor, total)
