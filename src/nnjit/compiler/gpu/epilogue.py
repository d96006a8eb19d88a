"""How a matmul's sums reach its epilogue: straight from the registers, or through shared memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.cores import Cores
from nnjit.compiler.gpu.index import Code, Index, all_of
from nnjit.compiler.gpu.kernel import THREAD
from nnjit.compiler.gpu.tensors import Lanes, Writer, lanes_for, load, store
from nnjit.compiler.gpu.tiling import RESULT_PADDING
from nnjit.compiler.graph import Dim

_FETCHED_AT_ONCE = 8


@dataclass(frozen=True)
class Corner:
    """Where a group's tile begins in a result of `rows` by `columns`."""

    batch: Index
    row: Index
    column: Index
    rows: Dim
    columns: Dim


class TileEpilogue(ABC):
    """Make it before the multiplication: the epilogue's operands then arrive meanwhile, if they are few."""

    def __init__(self, cores: Cores, writer: Writer, corner: Corner) -> None:
        self.k, self.tiling = cores.k, cores.tiling
        self.cores, self.writer, self.corner = cores, writer, corner

    @abstractmethod
    def emit(self) -> None: ...

    def _fetch(self, row: Index, column: Index) -> list[Lanes]:
        """Places beyond the result repeat its last, so that these loads need no condition."""
        k, corner = self.k, self.corner
        row, column = corner.row + row, corner.column + column
        if corner.rows % self.tiling.rows != 0 or not self.tiling.ends_in_registers:
            row = Code(f"min({row}, {k.size(corner.rows - 1)})")
        if corner.columns % self.tiling.columns != 0:
            column = Code(f"min({column}, {k.size(corner.columns - self.writer.lanes)})")
        return self.writer.fetch([corner.batch, row, column])

    def _finish(self, row: Index, column: Index, values: Lanes, fetched: Sequence[Lanes]) -> None:
        k, corner = self.k, self.corner
        row, column = corner.row + row, corner.column + column
        is_wanted = all_of(
            f"{row} < {k.size(corner.rows)}" * (corner.rows % self.tiling.rows != 0),
            f"{column} < {k.size(corner.columns)}" * (corner.columns % self.tiling.columns != 0),
        )
        with k.when(is_wanted):
            self.writer.finish([corner.batch, row, column], values, fetched)


class InRegisters(TileEpilogue):
    def __init__(self, cores: Cores, writer: Writer, corner: Corner) -> None:
        super().__init__(cores, writer, corner)
        self._pieces = list(cores.results())
        is_small = len(self._pieces) * writer.lanes <= 32
        self._early = [self._fetch(row, column) for row, column, _ in self._pieces] if is_small else []

    def emit(self) -> None:
        for start in range(0, len(self._pieces), _FETCHED_AT_ONCE):
            part = slice(start, start + _FETCHED_AT_ONCE)
            fetched = self._early[part] or [self._fetch(row, column) for row, column, _ in self._pieces[part]]
            for piece, operands in zip(self._pieces[part], fetched, strict=True):
                self._finish(*piece, operands)


class ThroughShared(TileEpilogue):
    """The sums take the place of the tiles. Then each thread adds the slices of some pieces of rows."""

    def __init__(self, cores: Cores, writer: Writer, corner: Corner) -> None:
        super().__init__(cores, writer, corner)
        self._dtype = scalars.summed_as(self.tiling.dtype)
        self._pieces = self.tiling.rows * self.tiling.columns // writer.lanes
        self._trips = -(-self._pieces // self.k.threads)
        is_small = self._trips <= 4 and self.k.device.has_warps
        self._early = [self._fetch(*self._piece(trip)) for trip in range(self._trips * is_small)]

    def emit(self) -> None:
        k = self.k
        board = k.shared(scalars.stored_type(self._dtype), self.tiling.result_bytes, start=0)
        k.line("sync_group();")
        for row, column, values in self.cores.results():
            store(k, self._dtype, f"{board} + {self._place(self.cores.slice, row, column)}", values)
        k.line("sync_group();")
        for number, fetched in enumerate(self._early):
            self._gather(board, number, fetched)
        if not self._early:
            with k.loop(self._trips, unroll=False) as trip:
                self._gather(board, trip, self._fetch(*self._piece(trip)))

    def _piece(self, trip: Index) -> tuple[Index, Index]:
        across, number = self.tiling.columns // self.writer.lanes, trip * self.k.threads + THREAD
        return number // across, number % across * self.writer.lanes

    def _place(self, slice: Index, row: Index, column: Index) -> Index:
        return (slice * self.tiling.rows + row) * (self.tiling.columns + RESULT_PADDING) + column

    def _gather(self, board: str, trip: Index, fetched: Sequence[Lanes]) -> None:
        k, dtype, (row, column) = self.k, self._dtype, self._piece(trip)
        width = min(self.writer.lanes, lanes_for(dtype))

        def read(slice: Index) -> Lanes:
            places = (self._place(slice, row, column + i) for i in range(0, self.writer.lanes, width))
            return [lane for place in places for lane in load(k, dtype, f"{board} + {place}", width)]

        with k.when(f"{row} < {self.tiling.rows}" * (self._pieces % k.threads != 0)):
            totals = [k.variable(scalars.computed_type(dtype), lane) for lane in read(0)]
            if self.tiling.slices > 1:
                with k.loop(self.tiling.slices, 1) as slice:
                    for total, lane in zip(totals, read(slice), strict=True):
                        k.line(f"{total} = {scalars.apply('add', dtype, total, lane)};")
            self._finish(row, column, totals, fetched)
