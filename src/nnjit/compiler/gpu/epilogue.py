"""How a matmul's sums reach its epilogue: straight from the registers, or through shared memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.cores import LANE, Cores, Sums, WarpCores
from nnjit.compiler.gpu.index import Code, Index, all_of, common_width
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.gpu.tensors import Lanes, Tensor, Writer, lanes_for, load, store
from nnjit.compiler.gpu.tiles import Matrix
from nnjit.compiler.gpu.tiling import RESULT_PADDING, Tiling
from nnjit.compiler.graph import Dim, dims, product
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES

_FETCHED_AT_ONCE = 8

Place: TypeAlias = "tuple[Index, Index]"


@dataclass(frozen=True)
class Corner:
    """Where a group's tile begins in a result of `rows` by `columns`."""

    batch: Index
    row: Index
    column: Index
    rows: Dim
    columns: Dim


class RowSums(NamedTuple):
    """Sums of `powers` of the results. `parts` is [*rows, parts, powers]: each warp across has a part."""

    powers: Sequence[int]
    parts: View

    @staticmethod
    def part_count(tiling: Tiling, columns: Dim) -> Dim:
        return dims.ceil_div(columns, tiling.columns * tiling.cluster) * tiling.cluster * tiling.across


def sums_per_result(left: Matrix, right: Matrix, epilogue: Epilogue) -> int:
    """Return 2 where neighbouring columns make pairs, and otherwise 1."""
    return 2 if right.rows == 2 * product(epilogue.target.shape[-_column_rank(left, epilogue) :]) else 1


def writer_for(
    k: Kernel, epilogue: Epilogue, left: Matrix, right: Matrix, tiling: Tiling, most_lanes: int
) -> Writer:
    """Return a writer that takes a batch, a row and a column. Its lanes divide `most_lanes`."""
    target, sums = epilogue.target, sums_per_result(left, right, epilogue)
    lanes = VECTOR_BYTES // target.dtype.itemsize if tiling.ends_in_registers else lanes_for(target.dtype)
    ranks = [len(left.row_shape), _column_rank(left, epilogue)]
    lanes = common_width(lanes * sums, target.shape[-1] * sums, most_lanes)
    return Writer(k, epilogue, lanes, [target.rank - sum(ranks), *ranks], sums)


def _column_rank(left: Matrix, epilogue: Epilogue) -> int:
    """A `RotatedMatMul`, which has a twin, gives its columns two axes."""
    return epilogue.target.rank - left.batch_rank - len(left.row_shape) if epilogue.twin else 1


class TileEpilogue(ABC):
    """Make it before the multiplication: the epilogue's operands then arrive meanwhile, if they are few."""

    def __init__(self, cores: Cores, writer: Writer, corner: Corner) -> None:
        self.k, self.tiling = cores.k, cores.tiling
        self.cores, self.writer, self.corner = cores, writer, corner
        self._has_spare_rows = corner.rows % self.tiling.rows != 0
        self._has_spare_columns = corner.columns % (self.tiling.columns * self.tiling.cluster) != 0

    @abstractmethod
    def emit(self) -> None: ...

    def _clamped(self, row: Index, column: Index) -> list[Index]:
        """Return a place's indices. Beyond the result they repeat its last, so loads need no condition."""
        k, corner = self.k, self.corner
        row, column = corner.row + row, corner.column + column
        if self._has_spare_rows or not self.tiling.ends_in_registers:
            row = Code(f"min({row}, {k.size(corner.rows - 1)})")
        if self._has_spare_columns:
            column = Code(f"min({column}, {k.size(corner.columns - self.writer.lanes)})")
        return [corner.batch, row, column]

    def _finish(self, row: Index, column: Index, values: Lanes, fetched: Sequence[Lanes]) -> None:
        k, corner, place = self.k, self.corner, row
        row, column = corner.row + row, corner.column + column
        is_wanted = all_of(
            f"{row} < {k.size(corner.rows)}" * self._has_spare_rows,
            f"{column} < {k.size(corner.columns)}" * self._has_spare_columns,
        )
        with k.when(is_wanted):
            self._note(place, self.writer.finish([corner.batch, row, column], values, fetched))

    def _note(self, row: Index, results: Lanes) -> None:  # noqa: B027 - most epilogues have no use for them
        """Take the results that have been stored in a row of the tile."""


class InRegisters(TileEpilogue):
    """Each piece's operands are fetched as long before they are needed as the registers allow."""

    def __init__(self, cores: Cores, writer: Writer, corner: Corner, row_sums: RowSums | None) -> None:
        super().__init__(cores, writer, corner)
        self._pieces, self._row_sums = list(cores.results()), row_sums
        self._totals: dict[Index, dict[int, str]] = {}
        self._fetched: list[dict[Place, Lanes]] = [{} for _ in writer.operands]
        self._finished = self._served = 0
        """How many pieces are stored, and how many have had their operands fetched."""
        self._fetch_ahead(len(self._pieces) if len(self._pieces) * writer.lanes <= 32 else 0)

    def emit(self) -> None:
        batch, powers = 1 if self.tiling.teams else _FETCHED_AT_ONCE, self._row_sums and self._row_sums.powers
        for row in dict.fromkeys(piece.row for piece in self._pieces):
            self._totals[row] = {power: self.k.variable("f32", 0, "total") for power in powers or ()}
        for piece in self._pieces:
            if self._finished % batch == 0:
                self._fetch_ahead(self._finished + batch)
            self._finish(*piece, [known[self._place(x, piece)] for x, known in self._operands()])
            self._finished += 1
        if self._row_sums:
            self._store_totals(self._row_sums.parts)

    def _note(self, row: Index, results: Lanes) -> None:
        for power, total in self._totals[row].items():
            self.k.line(*(f"{total} = fma({x}, {x if power == 2 else '1.0f'}, {total});" for x in results))

    def _store_totals(self, parts: View) -> None:
        """Four neighbouring lanes share their rows."""
        k, corner, tensor = self.k, self.corner, Tensor(self.k, parts, [parts.rank - 2, 1, 1])
        assert isinstance(self.cores, WarpCores)
        part = (corner.column + self.cores.column) // (self.tiling.columns // self.tiling.across)
        for row, totals in self._totals.items():
            k.line(*(f"{x} += exchange({x}, {lane});" for lane in (1, 2) for x in totals.values()))
            with k.when(f"{LANE % 4} == 0 && {corner.row + row} < {k.size(corner.rows)}"):
                tensor.store([corner.row + row, part, 0], [*totals.values()])

    def _operands(self) -> Iterator[tuple[Tensor, dict[Place, Lanes]]]:
        return zip(self.writer.operands, self._fetched, strict=True)

    @staticmethod
    def _place(operand: Tensor, piece: Sums) -> Place:
        """Return what tells an operand's parts apart. A bias is the same in all rows."""
        return piece.row if operand.varies_in(1) else 0, piece.column if operand.varies_in(2) else 0

    def _fetch_ahead(self, least: int) -> None:
        """Fetch for the first `least` pieces, and in a persistent group for all that the registers hold."""
        for piece in self._pieces[self._served :]:
            if self._served >= least and not (self.tiling.teams and self._has_room()):
                return
            for operand, known in self._operands():
                if (place := self._place(operand, piece)) not in known:
                    known[place] = self.writer.fetch_one(operand, self._clamped(piece.row, piece.column))
            self._served += 1

    def _has_room(self) -> bool:
        waiting, lanes = self._pieces[self._finished : self._served + 1], self.writer.lanes
        taken = sum(
            len({self._place(x, piece) for piece in waiting}) * -(-lanes * x.view.dtype.itemsize // 4)
            for x in self.writer.operands
        )
        return taken <= self.tiling.spare_registers + self._finished * lanes


class ThroughShared(TileEpilogue):
    """The sums take the place of the tiles. Then each thread adds the slices of some pieces of rows."""

    def __init__(self, cores: Cores, writer: Writer, corner: Corner) -> None:
        super().__init__(cores, writer, corner)
        self._dtype = scalars.summed_as(self.tiling.dtype)
        self._pieces = self.tiling.rows * self.tiling.columns // writer.lanes
        self._trips = -(-self._pieces // self.k.threads)
        is_small = self._trips <= 4 and self.k.device.has_warps
        self._early = [self._fetch(trip) for trip in range(self._trips * is_small)]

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
                self._gather(board, trip, self._fetch(trip))

    def _fetch(self, trip: Index) -> list[Lanes]:
        return self.writer.fetch(self._clamped(*self._piece(trip)))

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
