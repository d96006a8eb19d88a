"""The matmul on tile registers. It reads the same panels as the vector kernel, and finishes alike.

A block is two tiles of rows times one panel. While the tile unit multiplies one, the vector unit finishes
the one before.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder
from nnjit.compiler.cpu.matmul import MatMulKernel, Tile, each_run
from nnjit.compiler.llvm.index import Size, divide, larger, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.tiles import LEFTS, RIGHTS, TileRegisters
from nnjit.compiler.views import View

_CYCLES = 8 / 3  # for each vector of sums and each step along the depth, as bound by the cache


@dataclass(frozen=True)
class TileArithmetic(Arithmetic):
    step: int = 16
    """The words that a tile takes from each row, at the least."""

    @staticmethod
    def options(vectors: Arithmetic, run: int) -> list[TileArithmetic]:
        """The same on tile registers, for rows in which at least `run` elements lie side by side."""
        if "amx-tile" not in vectors.target.features or vectors.left.name not in ("uint8", "bfloat16"):
            return []
        step = _step(-(-run // vectors.group), vectors.lanes)
        return [TileArithmetic(vectors.target, vectors.left, vectors.right, vectors.sums, step)]

    @property
    def own_cycles(self) -> float:
        return _CYCLES / self.step

    def panel(self, columns: int, rows: int) -> int:
        return min(2, -(-columns // self.lanes)) * self.lanes


@dataclass(frozen=True)
class EvenRows:
    """A tile register loads evenly spaced rows. So the matmul's lines lie `pitch` rows apart here, and rows
    between them may be multiplied to no purpose.
    """

    start: Pointer
    stride: Size
    lines: Size
    width: Size
    pitch: int
    """0 if there is one line."""

    @property
    def count(self) -> Size:
        return (self.lines - 1) * self.pitch + self.width

    def tiles(self, side: int) -> Size:
        across = self._tiles_in_a_line(side)
        return self.lines * across if across else divide(self.count + side - 1, side)[0]

    def first(self, tile: Size, side: int) -> Size:
        line, index = divide(tile, across) if (across := self._tiles_in_a_line(side)) else (0, tile)
        return line * self.pitch + index * side

    def _tiles_in_a_line(self, side: int) -> int:
        """0 unless it pays to start a tile with each line."""
        across = -(-self.width // side) if isinstance(self.width, int) else 0
        return across if across * side <= self.pitch else 0


def emit_on_tiles(k: KernelBuilder, product: MatMulKernel, rows: EvenRows) -> None:
    side, columns = product.arithmetic.lanes, product.columns
    too_few = less(rows.count, side)
    if too_few is not False:
        with k.when(too_few):
            product.emit(k)
    if too_few is True:
        return
    run, stride = product.rows.walk[-1]
    assert isinstance(run, int), "the weights are constant"
    assert run == 1 or stride == 4, "a tile's words lie side by side"
    registers, room = TileRegisters(k, _step(run, side)), k.scratch(4 * side * k.target.vector_bytes)
    results = k.pointer(View(room, product.arithmetic.sums, (), ()))
    panels, rest = divide(columns.count, columns.panel)
    with k.when(less(side - 1, rows.count)), registers.in_use(results):
        for first, count, width in [(0, panels, columns.panel), (panels, smaller(rest, 1), columns.leftover)]:
            if width and count != 0:
                _Blocks(k, product, rows, registers, results, first, count, width).emit()


def _step(run: int, side: int) -> int:
    return next(words for words in range(side, 0, -1) if run % words == 0)


@dataclass(frozen=True)
class _Blocks:
    """Those of `panels` panels of one `width`."""

    k: KernelBuilder
    product: MatMulKernel
    rows: EvenRows
    registers: TileRegisters
    results: Pointer
    first_panel: Size
    panels: Size
    width: int

    @property
    def side(self) -> int:
        return self.product.arithmetic.lanes

    @property
    def down(self) -> Size:
        """The blocks of one panel."""
        return divide(self.rows.tiles(self.side) + 1, 2)[0]

    @property
    def vectors(self) -> int:
        return -(-self.width // self.side)

    @property
    def stride(self) -> int:
        """Of the panel's rows, and of the results'."""
        return self.vectors * self.k.target.vector_bytes

    def emit(self) -> None:
        count = self.down * self.panels
        with self.k.loop(0, count) as block:
            self._multiply(block)
        with self.k.when(less(0, count)):
            self._finish(count - 1, 0, self.side)

    def _place(self, block: Size) -> tuple[Size, Size, list[tuple[Size, Size]]]:
        """A block's index in its panel, its column, and for each tile its first own row and its start."""
        if self.product.rows_outermost:
            index, panel = divide(block, self.panels)
        else:
            panel, index = divide(block, self.down)
        firsts = [self.rows.first(2 * index + half, self.side) for half in (0, 1)]
        # The last tiles overlap those before them, so as not to read past the end.
        tiles = [(first, smaller(first, self.rows.count - self.side)) for first in firsts]
        return index, (self.first_panel + panel) * self.product.columns.panel, tiles

    def _multiply(self, block: Size) -> None:
        k, registers, rows, size = self.k, self.registers, self.rows, self.k.target.vector_bytes
        (index, column, tiles), walk = self._place(block), self.product.rows.walk
        depth, sums = math.prod(n for n, _ in walk), [(i, j) for i in (0, 1) for j in range(self.vectors)]
        assert isinstance(depth, int)
        panel = self.product.columns.start + column * depth * 4
        rows_per_step = -(-self.side * registers.words // depth)
        unfinished = k.select(less(0, block), self.side, 0)
        for i, j in sums:
            registers.clear(2 * i + j)
        with each_run(k, walk) as run, k.loop(0, walk[-1][0], registers.words) as at:
            offset, position = run.offset + at * 4, run.position + at
            for i, j in sums:
                if j == 0:
                    registers.load(LEFTS[i], rows.start + (tiles[i][1] * rows.stride + offset), rows.stride)
                if i == 0:
                    registers.load(RIGHTS[j], panel + (position * self.stride + j * size), self.stride)
                registers.multiply(2 * i + j, LEFTS[i], RIGHTS[j], self.product.arithmetic.left)
            if self.product.prefetch_for:
                self._prefetch(panel + depth * self.stride, index, depth, position)
            done = divide(position, registers.words)[0] * rows_per_step
            self._finish(larger(block - 1, 0), done, smaller(done + rows_per_step, unfinished))
        for i, j in sums:
            registers.store(2 * i + j, self.results + (i * self.side * self.stride + j * size), self.stride)

    def _prefetch(self, panel: Pointer, index: Size, depth: int, position: Size) -> None:
        """Each block fetches its share of the next panel."""
        share, rate = (divide(n + self.down - 1, self.down)[0] for n in (depth * self.stride, self.stride))
        blocks = self.down if isinstance(self.down, int) else 2
        for line in range(-(-self.registers.words * self.stride // LINE // blocks)):
            (panel + index * share + position * rate + line * LINE).prefetch(2)

    def _finish(self, block: Size, start: Size, stop: Size) -> None:
        """These rows of both tiles."""
        k, rows, (_, column, tiles) = self.k, self.rows, self._place(block)
        with k.loop(start, stop) as index:
            for half, (first, loaded) in enumerate(tiles):
                row = loaded + index
                line, place = divide(row, rows.pitch) if rows.pitch else (0, row)
                with k.when(less(first - 1, row)), k.when(not rows.pitch or less(place, rows.width)):
                    at = self.results + (half * self.side + index) * self.stride
                    size, dtype = k.target.vector_bytes, self.product.arithmetic.sums
                    sums = [(at + j * size).load(dtype, self.side) for j in range(self.vectors)]
                    self.product.complete(Tile(line, place, 1, column, self.width), sums)
