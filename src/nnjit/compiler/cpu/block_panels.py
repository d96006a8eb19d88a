"""Multiplies a band of rows by one panel of block-quantised weights, in 8-bit integers or in float.

The weights stay put and the rows stream by: a few words of the panel are unpacked into registers, and meet
all rows of the band, whose sums lie in the L1 cache. So the same loop reads the weights once and in order for
one row, and spends next to nothing on unpacking for many. Only float panels of one vector are too narrow for
that: a tall band meets two of them at a time, from a widened copy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.block_rows import BIAS, SCALE, START, TOTAL, RowLayout
from nnjit.compiler.cpu.block_sums import block_sums
from nnjit.compiler.cpu.block_weights import U8, BlockLayout
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.graph import DType
from nnjit.compiler.llvm.index import Size, divide, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32, I32, Vector

_PREFETCH_DISTANCE = 4096
_FLOATS_HELD = 8  # of each column
_FLOAT_ROWS = 4
_WORDS_WIDENED = 256  # of a pair of panels, which then take half of the L1 cache

_Tile = Sequence[tuple[Pointer, Sequence[Pointer]]]
"""For each of a few groups of rows: its record, and its vectors of sums."""


class _Factors(NamedTuple):
    """The scales of one vector of columns in one block, and what their zero points add to each weight."""

    scale: Vector
    offset: Vector | None


class PanelMultiplier(ABC):
    """A vector of sums holds `columns` columns of each row of a group."""

    def __init__(
        self, k: KernelBuilder, layout: BlockLayout, rows: RowLayout, band: Tensor, height: Size
    ) -> None:
        self.k, self.layout, self.rows, self.band, self.lanes = k, layout, rows, band, k.target.lanes
        self.groups = divide(height + (rows.group - 1), rows.group)[0]
        self.columns = self.lanes // rows.group
        self.vectors = layout.panel // self.columns

    def multiply(self, panel: Pointer, sums: Pointer) -> None:
        """Set `sums`, which is [rows, panel]."""
        k, layout, width = self.k, self.layout, self.vectors * self.lanes
        with k.loop(0, self.groups) as group:
            (sums + group * (4 * width)).store(k.full(0, F32, width))
        runs = layout.block // layout.run
        with k.loop(0, layout.blocks) as block:
            record = panel + block * layout.record_bytes
            factors = [self._factors(record, vector * self.columns) for vector in range(self.vectors)]
            with k.loop(0, runs) as run:
                self._prefetch(record, run)
                self._add_run(record + run * (layout.code_bytes // runs), factors, block * runs + run, sums)
        if self.rows.group > 1:
            order = np.arange(width).reshape(self.vectors, self.rows.group, -1).swapaxes(0, 1)
            with k.loop(0, self.groups) as group:
                place = sums + group * (4 * width)
                place.store(place.load(F32, width).shuffle(order.ravel().tolist()))

    @abstractmethod
    def _add_run(self, codes: Pointer, factors: Sequence[_Factors], run: Size, sums: Pointer) -> None:
        """Add the products of one run of the depth to the sums of all rows."""

    def _prefetch(self, record: Pointer, run: Size) -> None:
        share = self.layout.record_bytes // (self.layout.block // self.layout.run)
        for offset in range(0, share, LINE):
            (record + run * share + _PREFETCH_DISTANCE + offset).prefetch()

    def _factors(self, record: Pointer, first: int) -> _Factors:
        layout, spread = self.layout, [*range(self.columns)] * self.rows.group
        scale = layout.scales(record, first, self.columns).shuffle(spread)
        if layout.zero_type is None:
            return _Factors(scale, None)
        zero = layout.zero_points(record, first, self.columns).shuffle(spread)
        return _Factors(scale, (zero.like(layout.middle) - zero) * scale)

    def _tiles(self, run: Size, sums: Pointer, tallest: int) -> Iterator[_Tile]:
        """Loop over the band, a few groups at a time."""
        for first, count in self.k.pieces(self.groups, list(dict.fromkeys([tallest, 1]))):
            yield self._tile(run, sums, first, count)

    def _tile(self, run: Size, sums: Pointer, first: Size, count: int) -> _Tile:
        size, vectors = self.k.target.vector_bytes, range(self.vectors)
        return [
            (self.band.at(run, group), [sums + (group * self.vectors + j) * size for j in vectors])
            for group in (first + i for i in range(count))
        ]


class Int8Multiplier(PanelMultiplier):
    """Each run is summed exactly, on top of the bits of `BIAS`. One FMA then converts and scales the sum."""

    def _add_run(self, codes: Pointer, factors: Sequence[_Factors], run: Size, sums: Pointer) -> None:
        layout, arithmetic = self.layout, block_sums(self.k.target, self.layout)
        weights = [arithmetic.prepare(self._unpack(codes, vector)) for vector in range(self.vectors)]
        scales = [factor.scale for factor in factors]
        if layout.scale_type == F32:  # Without its last two bits, a scale's product with the bias is exact.
            scales = [scale.bitcast(I32).binary("and", -4).bitcast(F32) for scale in scales]
        is_fused = self.k.target.has_fma and not layout.has_huge_scales
        unbiases = [scale * -BIAS for scale in scales]
        for tile in self._tiles(run, sums, arithmetic.groups):
            starts = [self._field(left, START, I32) for left, _ in tile]
            exact = arithmetic.sums([left for left, _ in tile], starts, weights)
            for (left, places), row in zip(tile, exact, strict=True):
                step = self._field(left, SCALE, F32)
                for j, place in enumerate(places):
                    biased, offset = row[j].bitcast(F32), factors[j].offset
                    scaled = biased.fma(scales[j], unbiases[j]) if is_fused else (biased - BIAS) * scales[j]
                    total = scaled.fma(step, place.load(F32, self.lanes))
                    place.store(offset.fma(self._field(left, TOTAL, F32), total) if offset else total)

    def _unpack(self, codes: Pointer, vector: int) -> list[Vector]:
        layout, size = self.layout, self.k.target.vector_bytes
        offsets = range(vector * size, layout.panel * layout.run * layout.bits // 8, self.vectors * size)
        return [field for offset in offsets for field in layout.fields((codes + offset).load(U8, size))]

    def _field(self, record: Pointer, number: int, dtype: DType) -> Vector:
        each = self.rows.field(record, number).load(dtype, self.rows.group)
        return each.shuffle([lane // self.columns for lane in range(self.lanes)])


class FloatMultiplier(PanelMultiplier):
    """The weights widen to float32 in registers."""

    def _add_run(self, codes: Pointer, factors: Sequence[_Factors], run: Size, sums: Pointer) -> None:
        k, parts = self.k, self.layout.run // _FLOATS_HELD

        def add_part(part: Size, tiles: Iterable[_Tile]) -> None:
            weights = [self._widen(codes, part * self.layout.bits, *each) for each in enumerate(factors)]
            for tile in tiles:
                self._add_products(
                    [(left + part * 4 * _FLOATS_HELD, places) for left, places in tile], weights
                )

        if (is_single := less(self.groups, 2)) is not False:
            with k.when(is_single):  # The loops would take a quarter of its time.
                for number in range(parts):
                    add_part(number, [self._tile(run, sums, 0, 1)])
        if is_single is not True:
            with k.when(less(1, self.groups)), k.loop(0, parts) as part:
                add_part(part, self._tiles(run, sums, _FLOAT_ROWS))

    def multiply_pair(self, panels: Sequence[Pointer], sums: Sequence[Pointer]) -> None:
        """Set the `sums` of two panels that are one vector wide, from a widened copy.

        Each number of a row then serves two products, so a tall band no longer waits for its loads.
        """
        k, layout, lanes = self.k, self.layout, self.lanes
        runs, size = _WORDS_WIDENED // layout.run, k.target.vector_bytes
        copy = k.scratch_tensor(F32, runs, layout.run, 2 * lanes)
        with k.loop(0, self.rows.runs, runs) as first:
            count = smaller(self.rows.runs - first, runs)
            with k.loops([2, count]) as (side, run):
                block, within = divide(first + run, layout.block // layout.run)
                start = k.select(less(side, 1), *(panel.address for panel in panels))
                record = Pointer.to(k.variable(start)) + block * layout.record_bytes
                codes, factors = (
                    record + within * (layout.run * layout.bits // 8 * lanes),
                    self._factors(record, 0),
                )
                self._prefetch(record, within)
                for part in range(layout.run // _FLOATS_HELD):
                    for i, vector in enumerate(self._widen(codes, part * layout.bits, 0, factors)):
                        copy.store([run, part * _FLOATS_HELD + i, side * lanes], vector)

            def keep(tile: Tile, results: list[Vector]) -> None:
                halves = [x.shuffle(range(start, start + lanes)) for x in results for start in (0, lanes)]
                places = [own + (tile.row + i) * size for i in range(tile.height) for own in sums]
                with k.when(less(0, first), halves):
                    halves[:] = [x + place.load(F32, lanes) for x, place in zip(halves, places, strict=True)]
                for half, place in zip(halves, places, strict=True):
                    place.store(half)

            walk = [(count, self.band.strides[0]), (layout.run, F32.itemsize)]
            rows = Rows(self.groups, lambda _, row: self.band.at(first, row), walk)
            columns = Columns(2 * lanes, copy.at(), 2 * lanes, 2 * size)
            MatMulKernel(Arithmetic.plain(k.target, F32), rows, columns, keep).emit(k)

    def _widen(self, codes: Pointer, first: Size, vector: int, factors: _Factors) -> list[Vector]:
        """Return the weights from byte `first` of each column on. A code keeps its place within its byte."""
        layout, (scale, offset), weights = self.layout, factors, []
        offset = scale.fma(-layout.middle, offset) if offset else scale * -layout.middle
        scales = {shift: scale * 0.5**shift if shift else scale for shift in range(0, 8, layout.bits)}
        for start in range(0, layout.bits, 4):
            word, within = divide(first + start, layout.word)
            place = codes + (word * layout.panel + vector * self.lanes) * layout.word + within
            four = place.load(I32, self.lanes, layout.word)
            for byte in range(min(layout.bits, 4)):
                lowest = four.binary("shr", 8 * byte) if byte else four
                for shift, factor in scales.items():
                    weights.append(
                        lowest.binary("and", 2**layout.bits - 1 << shift).cast(F32).fma(factor, offset)
                    )
        return weights

    def _add_products(self, tile: _Tile, weights: Sequence[Sequence[Vector]]) -> None:
        """The products start a sum of their own, so that a single row does not wait for its last ones."""
        totals: dict[Pointer, Vector] = {}
        if len(tile) > 1:
            totals = {place: place.load(F32, self.lanes) for _, places in tile for place in places}
        for number in range(_FLOATS_HELD):
            for left, places in tile:
                x = (left + 4 * number).load(F32, 1).splat(self.lanes)
                for place, w in zip(places, weights, strict=True):
                    totals[place] = x.fma(w[number], totals[place]) if place in totals else x * w[number]
        for place, total in totals.items():
            place.store(total if len(tile) > 1 else total + place.load(F32, self.lanes))
