"""The matrix product on tile registers. It reads the same panels as the vector kernel, and finishes alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.frame import LINE, Frame
from nnjit.backends.cpu.kernels.matrix import Product, Tile, walked
from nnjit.codegen.index import Size, divide, larger, less, smaller
from nnjit.codegen.memory import Pointer
from nnjit.codegen.tiles import TileRegisters
from nnjit.graph import Array
from nnjit.plan.views import View

_LEFT, _RIGHT = 4, 6  # after the four registers of sums


@dataclass(frozen=True)
class TileArithmetic(Arithmetic):
    @staticmethod
    def options(vectors: Arithmetic, weights: Array) -> list[TileArithmetic]:
        """The same arithmetic on tile registers, where the target has them and each tap fills whole ones."""
        target, fits = (
            vectors.target,
            weights.shape[-2] * vectors.left.itemsize % vectors.target.vector_bytes == 0,
        )
        if "amx-tile" in target.features and vectors.left.name in ("uint8", "bfloat16") and fits:
            return [TileArithmetic(target, vectors.left, vectors.right, vectors.sums)]
        return []

    @property
    def cycles(self) -> float:
        return 1 / 6  # in practice, bound by the cache

    def panel(self, columns: int, rows: int) -> int:
        return min(2, -(-columns // self.lanes)) * self.lanes


@dataclass(frozen=True)
class EvenRows:
    """A tile register loads evenly spaced rows. So the product's lines lie `pitch` rows apart here, and the
    rows between them are multiplied to no purpose.
    """

    start: Pointer
    stride: Size
    lines: Size
    width: Size
    pitch: Size

    @property
    def count(self) -> Size:
        return (self.lines - 1) * self.pitch + self.width


def emit_on_tiles(k: Frame, product: Product, rows: EvenRows) -> None:
    side = product.arithmetic.lanes
    too_few = less(rows.count, side)
    if too_few is not False:
        with k.when(too_few):
            product.emit(k)
    if too_few is True:
        return
    registers, room = TileRegisters(k), k.scratch(4 * side * k.target.vector_bytes)
    results = k.pointer(View(room, product.arithmetic.sums, (), ()))
    with k.when(less(side - 1, rows.count)), registers.in_use(results):
        for first, column, width in _blocks(k, product, rows.count, 2 * side):
            # The last rows overlap those before them, so as not to read past the end.
            starts = [smaller(first + n, rows.count - side) for n in (0, side)]
            stride = _multiply(k, registers, product, rows, starts, first, column, width, results)
            for half, start in enumerate(starts):
                with k.loop(larger(start, first + half * side), start + side) as row:
                    line, place = (0, row) if rows.lines == 1 else divide(row, rows.pitch)
                    with k.when(rows.lines == 1 or less(place, rows.width)):
                        at = results + (row - start + half * side) * stride
                        sums = at.load(product.arithmetic.sums, width)
                        product.finish(Tile(line, place, 1, column, width), [sums])


def _blocks(k: Frame, product: Product, count: Size, height: int) -> Iterator[tuple[Size, Size, int]]:
    columns = product.columns
    if product.rows_outermost:
        with k.loop(0, count, height) as first:
            for column, width in k.pieces(columns.count, [columns.panel], columns.leftover):
                yield first, column, width
    else:
        for column, width in k.pieces(columns.count, [columns.panel], columns.leftover):
            with k.loop(0, count, height) as first:
                yield first, column, width


def _multiply(
    k: Frame,
    registers: TileRegisters,
    product: Product,
    rows: EvenRows,
    starts: list[Size],
    first: Size,
    column: Size,
    width: int,
    results: Pointer,
) -> int:
    """Leave two tiles of rows times one panel in `results`, and return their stride."""
    side, size = product.arithmetic.lanes, k.target.vector_bytes
    vectors = -(-width // side)
    stride, depth = vectors * size, math.prod(count for count, _ in product.rows.walk)
    panel, sums = (
        product.columns.start + column * depth * 4,
        [(i, j) for i in range(2) for j in range(vectors)],
    )
    for i, j in sums:
        registers.clear(2 * i + j)
    # Each block of rows fetches its share of the next panel.
    blocks = divide(rows.count + 2 * side - 1, 2 * side)[0]
    lines = -(-side * stride // LINE // (blocks if isinstance(blocks, int) else 2))
    ahead = panel + depth * stride + divide(first, 2 * side)[0] * divide(depth * stride, blocks)[0]
    *outer, (count, _) = product.rows.walk
    with k.loops([n for n, _ in outer]) as counters, k.loop(0, count, side) as at:
        offset = sum(counter * gap for counter, (_, gap) in zip(counters, outer, strict=True)) + at * 4
        position = walked(counters, outer) * count + at
        for i, j in sums:
            if j == 0:
                registers.load(_LEFT + i, rows.start + (starts[i] * rows.stride + offset), rows.stride)
            if i == 0:
                registers.load(_RIGHT + j, panel + (position * stride + j * size), stride)
            registers.multiply(2 * i + j, _LEFT + i, _RIGHT + j, product.arithmetic.left)
        for line in range(lines if product.prefetch_for else 0):
            (ahead + position * divide(stride + blocks - 1, blocks)[0] + line * LINE).prefetch(2)
    for i, j in sums:
        registers.store(2 * i + j, results + (i * side * stride + j * size), stride)
    return stride
