"""The register-tiled matmul behind MatMul, dense convolution, Winograd and attention.

The left operand is read in place, one word at a time, so its rows may lie anywhere and be windows. The
right operand is read in vectors, from packed panels if it is constant.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnjit.compiler.cpu.arithmetic import TALLEST, Arithmetic
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder
from nnjit.compiler.llvm.index import Size, divide, equals, less
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import join
from nnjit.compiler.llvm.vector import Vector

Walk = Sequence[tuple[Size, Size]]
"""How to step through a row: nested (count, stride in bytes), outermost first, in words."""

Decode = Callable[[Pointer, tuple[Sequence[Size], int], Size], Vector]
"""Takes a vector's address, the outer counters of the walk with the unrolled step, and the column."""

Amend = Callable[[list[Vector], Size, Callable[[Size], list[Pointer]]], None]
"""Takes a tile's sums, its column, and a function from a word's number to its address in each row."""

_LONGEST_UNROLLED = 9
_ROWS_TO_WIDEN_FOR = 40


@dataclass(frozen=True)
class Rows:
    """The left operand: `lines` runs of `count` rows. Only rows of one line share a tile."""

    count: Size
    start: Callable[[Size, Size], Pointer]
    walk: Walk
    lines: Size = 1
    multiple_of: tuple[int, int] | None = None
    """(m, r) where a run-time `count` is known to be a multiple of m, or r more than one."""


@dataclass(frozen=True)
class Columns:
    """The right operand, in panels of `panel` columns. Without a `stride` in bytes, the panels are packed."""

    count: Size
    start: Pointer
    panel: int
    stride: Size | None = None
    leftover: int | None = None
    """The width of the last panel, where a run-time `count` may include it."""
    bits: int = 32
    """What a packed word of 32 bits takes in memory. If less, `decode` widens it."""
    decode: Decode | None = None
    amend: Amend | None = None
    """Corrects the sums, where the panels differ from the weights."""
    part: tuple[Size, Size] | None = None
    """The first word and the whole depth of packed panels, of which the rows meet only a part."""


class Run(NamedTuple):
    """Where the innermost loop of a walk starts."""

    counters: Sequence[Size]
    offset: Size
    """In bytes."""
    position: Size
    """The words that come before."""


class Tile(NamedTuple):
    line: Size
    row: Size
    height: int
    column: Size
    width: int


@dataclass(frozen=True)
class MatMulKernel:
    arithmetic: Arithmetic
    rows: Rows
    columns: Columns
    finish: Callable[[Tile, list[Vector]], None]
    """Takes a tile's sums, one vector for each row."""
    begin: Callable[[Tile], None] = lambda tile: None
    """A chance to prefetch."""
    rows_outermost: bool = False
    """For a right operand that stays in cache, so that the rest streams through once."""
    prefetch_for: int | None = None
    """About how many rows use each panel, if the next panel should be fetched meanwhile."""
    tallest: int = TALLEST
    """The most rows of a tile."""
    turn: Size = 0
    """If it is 1, the whole panels go from the last to the first, unless the rows are outermost."""

    def emit(self, k: KernelBuilder) -> None:
        """Emit all tiles. Many rows share a widened copy of a panel of 8- or 4-bit codes."""
        rows = self.rows.count * self.rows.lines
        may_widen = self.columns.bits <= 8 and not self.rows_outermost
        widens = k.select(less(rows, _ROWS_TO_WIDEN_FOR), 0, 1) if may_widen else 0
        if (is_direct := equals(widens, 0)) is not False:
            with k.when(is_direct):
                self._emit_tiles(k, None)
        if is_direct is not True:
            depth = self.columns.part[1] if self.columns.part else words_in(self.rows.walk)
            copy = k.scratch_tensor(self.arithmetic.word, k.dim(depth), self.columns.panel)
            with k.when(equals(widens, 1)):
                self._emit_tiles(k, copy.at())

    def _emit_tiles(self, k: KernelBuilder, copy: Pointer | None) -> None:
        if self.rows_outermost:
            for line, row, height in self.row_tiles(k, self.columns.panel):
                for column, width in self._panels(k):
                    self._multiply(k, Tile(line, row, height, column, width))
        else:
            panel = self.columns.panel
            last = (divide(self.columns.count, panel)[0] - 1) * panel
            for column, width in self._panels(k):
                if width == panel and not isinstance(self.turn, int):
                    column = k.variable(k.select(less(0, self.turn), last - column, column))
                if copy:
                    self._widen(k, column, width, copy)
                for line, row, height in self.row_tiles(k, width):
                    self._multiply(k, Tile(line, row, height, column, width), copy)

    def complete(self, tile: Tile, sums: list[Vector]) -> None:
        """For a tile that has been multiplied by its panel."""
        if self.columns.amend:
            lefts, walk = self._lefts(tile), self.rows.walk
            self.columns.amend(sums, tile.column, lambda word: [left + _offset(word, walk) for left in lefts])
        rows = self.arithmetic.totals(sums, -(-tile.width // self.arithmetic.lanes))[: tile.height]
        self.finish(tile, [join(row).first(tile.width) for row in rows])

    def _lefts(self, tile: Tile) -> list[Pointer]:
        return [self.rows.start(tile.line, tile.row + i) for i in range(tile.height)]

    def _panels(self, k: KernelBuilder) -> Iterator[tuple[Size, int]]:
        widths = dict.fromkeys([self.columns.panel, self.arithmetic.lanes, 1])
        return k.pieces(self.columns.count, list(widths), self.columns.leftover)

    def row_tiles(self, k: KernelBuilder, width: int) -> Iterator[tuple[Size, Size, int]]:
        leftover: int | None
        tallest, leftover = min(self.arithmetic.tile_rows(width), self.tallest), None
        if self.rows.multiple_of and self.rows.multiple_of[0] % tallest == 0:
            leftover = self.rows.multiple_of[1] % tallest
        heights = dict.fromkeys([tallest, *(h for h in (4, 3, 2, 1) if h < tallest)])
        with k.loop(0, self.rows.lines) as line:
            for row, height in k.even_pieces(self.rows.count, list(heights), leftover):
                yield line, row, height

    def _panel_at(self, column: Size, width: int) -> tuple[Pointer, Size, list[int]]:
        """Return a panel's address, the bytes from one word to the next once it is wide, and its vectors."""
        columns, lanes = self.columns, self.arithmetic.lanes
        widths = [min(lanes, width - start) for start in range(0, width, lanes)]
        first, depth = columns.part or (0, words_in(self.rows.walk))
        word, stride = self.arithmetic.word.itemsize, columns.stride
        if stride is None:
            widths, stride = [lanes] * len(widths), len(widths) * lanes * word
        panel = columns.start + column * (
            _narrowed(word * depth, columns.bits) if columns.stride is None else word
        )
        return panel + first * _narrowed(stride, columns.bits), stride, widths

    def _widen(self, k: KernelBuilder, column: Size, width: int, copy: Pointer) -> None:
        (panel, stride, widths), bits = self._panel_at(column, width), self.columns.bits
        with each_run(k, self.rows.walk) as run, k.loop(0, self.rows.walk[-1][0], 8 // bits) as at:
            start = panel + (run.position + at) * _narrowed(stride, bits)
            for step in range(8 // bits):
                vectors = [
                    self._load(start, stride, run.counters, column, widths, step, n)
                    for n in range(len(widths))
                ]
                (copy + (run.position + at + step) * stride).store(join(vectors))

    def _multiply(self, k: KernelBuilder, tile: Tile, copy: Pointer | None = None) -> None:
        """`copy` holds the tile's panel, widened."""
        arithmetic, columns = self.arithmetic, self.columns
        panel, stride, widths = self._panel_at(tile.column, tile.width)
        reader = replace(self, columns=replace(columns, decode=None)) if copy else self
        lefts, sums = self._lefts(tile), arithmetic.zeros(k, tile.height, widths)
        prefetch = self._prefetcher(k, panel, _narrowed(stride, columns.bits), tile)
        self.begin(tile)

        count, step = self.rows.walk[-1]
        unroll = count if isinstance(count, int) and 0 < count <= _LONGEST_UNROLLED else arithmetic.unroll
        unroll = max(unroll, 8 // columns.bits)  # The steps that share a byte go together.
        with each_run(k, self.rows.walk, sums) as run:
            for at, length in k.pieces(count, [unroll, 1], carried=sums):
                position = run.position + at
                prefetch(position, length)
                start = (
                    copy + position * stride if copy else panel + position * _narrowed(stride, columns.bits)
                )
                right = functools.partial(reader._load, start, stride, run.counters, tile.column, widths)
                arithmetic.multiply(
                    sums, [left + (run.offset + at * step) for left in lefts], length, step, right
                )
        self.complete(tile, sums)

    def _load(
        self,
        start: Pointer,
        stride: Size,
        counters: Sequence[Size],
        column: Size,
        widths: Sequence[int],
        step: int,
        index: int,
    ) -> Vector:
        """Vector `index` of the right operand, `step` words after `start`."""
        columns, word, lanes = self.columns, self.arithmetic.word, widths[index]
        offset = index * self.arithmetic.lanes * word.itemsize
        if columns.decode is None:
            return (start + (step * stride + offset)).load(word, lanes)
        shared = max(1, 8 // columns.bits)  # steps in one byte
        pointer = start + _narrowed((step // shared * stride + offset) * shared, columns.bits)
        return columns.decode(pointer, (counters, step), column + index * lanes)

    def _prefetcher(
        self, k: KernelBuilder, panel: Pointer, stride: Size, tile: Tile
    ) -> Callable[[Size, int], None]:
        """Each tile fetches its rows' share of the next panel, evenly over its own depth."""
        columns, height, depth = self.columns, tile.height, words_in(self.rows.walk)
        waits_for_memory = height <= 2  # Then the processor's own prefetcher does better undisturbed.
        is_packed = columns.stride is None
        if self.prefetch_for is None or waits_for_memory or not is_packed or not isinstance(stride, int):
            return lambda position, length: None
        rows, row = self.rows.count * self.rows.lines, tile.line * self.rows.count + tile.row
        ahead = panel + depth * stride * (1 - 2 * self.turn)
        if columns.part:  # After the last panel comes the next part of the first.
            first, whole = columns.part
            pitch = _narrowed(columns.panel * self.arithmetic.word.itemsize, columns.bits)
            is_last = less(columns.count - 1, tile.column + columns.panel)
            again, following = columns.start + (first + depth) * pitch, panel + whole * stride
            ahead = Pointer.to(k.variable(k.select(is_last, again.address, following.address)))
        ahead += row * divide(depth * stride, rows)[0]
        rate = divide(stride * height + rows - 1, rows)[0]
        share = min(1.0, height / self.prefetch_for)

        def prefetch(position: Size, length: int) -> None:
            for line in range(math.ceil(length * stride * share / LINE)):
                (ahead + position * rate + line * LINE).prefetch(2)

        return prefetch


def words_in(walk: Walk) -> Size:
    return math.prod(count for count, _ in walk)


def _narrowed(nbytes: Size, bits: int) -> Size:
    return nbytes if bits == 32 else nbytes * bits // 32


@contextmanager
def each_run(k: KernelBuilder, walk: Walk, carried: list[Vector] | None = None) -> Iterator[Run]:
    """All loops of a walk but the innermost."""
    *outer, (length, _) = walk
    with k.loops([count for count, _ in outer], carried) as counters:
        offset: Size = 0
        number: Size = 0
        for counter, (count, stride) in zip(counters, outer, strict=True):
            offset, number = offset + counter * stride, number * count + counter
        yield Run(counters, offset, number * length)


def _offset(steps: Size, walk: Walk) -> Size:
    """In bytes, after so many steps."""
    total: Size = 0
    for count, stride in reversed(walk[1:]):
        steps, counter = divide(steps, count)
        total += counter * stride
    return total + steps * walk[0][1]
