"""The matrix product, which is also every dense convolution: its windows are gathered as tiles load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.backends.gpu.kernels import scalars
from nnjit.backends.gpu.kernels.index import Code, Index, all_of
from nnjit.backends.gpu.kernels.multipliers import PlainCores, TensorCores
from nnjit.backends.gpu.kernels.source import GROUP, THREAD, Kernel
from nnjit.backends.gpu.kernels.tensors import Epilogue, Lanes, Writer, lanes_for, load, store
from nnjit.backends.gpu.kernels.tiles import Loader, Matrix, Tile
from nnjit.backends.gpu.tiling import RESULT_PADDING, Tiling
from nnjit.graph import dims, product

_FETCHED_AT_ONCE = 4


class _Piece(NamedTuple):
    """Neighbouring results that one thread finishes: their place in the tile, and their other operands."""

    row: Index
    column: Index
    fetched: list[Lanes]


def emit_product(k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue) -> None:
    """The epilogue's views are [*batch, *rows, columns], after an axis of splits if there are several."""
    _Product(k, left, right, tiling, epilogue).emit()


class _Product:
    """A group computes one tile of the result, over one split of the depth.

    While it multiplies one pair of tiles, the next `stages - 1` pairs are on their way. At the end the sums
    pass through shared memory, so that the epilogue reads and writes whole rows.
    """

    def __init__(self, k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue) -> None:
        self.k, self.tiling, self.rows, self.columns = k, tiling, left.rows, right.rows
        k.threads, k.resident = tiling.threads, tiling.resident
        batches = product(left.view.shape[: left.batch_rank])
        counts = [dims.ceil_div(self.rows, tiling.rows), dims.ceil_div(self.columns, tiling.columns)]
        k.groups = product([tiling.splits, batches, *counts])
        split, batch, down, across = k.digits(GROUP, [tiling.splits, batches, *counts])
        self.first_row, self.first_column = k.index(down * tiling.rows), k.index(across * tiling.columns)
        self.steps = tiling.steps(left.depth)
        self.first_step = k.index(split * k.size(self.steps))
        self.slots = tiling.slots(left.depth)
        tiles = [Tile(k, tiling.dtype, n, tiling.depth, self.slots) for n in (tiling.rows, tiling.columns)]
        self.loaders = [
            Loader(k, left, tiles[0], batch, self.first_row),
            Loader(k, right, tiles[1], batch, self.first_column),
        ]
        self.cores = (TensorCores if tiling.on_tensor_cores else PlainCores)(k, tiling, *tiles)
        row_rank = len(left.row_shape)
        self.writer = Writer(k, epilogue, [epilogue.target.rank - row_rank - 1, row_rank, 1])
        self.batch = split * k.size(batches) + batch
        self.pieces = tiling.rows * tiling.columns // self.writer.lanes

    def emit(self) -> None:
        k, trips = self.k, -(-self.pieces // self.k.threads)
        constant = [x for x in self.loaders if x.matrix.view.storage.space == "blob"]
        self._fill_pipeline(constant, commit=False)
        k.line("await_inputs();")
        self._fill_pipeline([x for x in self.loaders if x not in constant], commit=True)
        is_fetched_early = trips <= _FETCHED_AT_ONCE and k.device.has_warps
        early = [self._fetch(trip) for trip in range(trips)] if is_fetched_early else []
        self._multiply()
        results = self._drain()
        for piece in early:
            self._finish(results, piece)
        if not early:
            at_once = _FETCHED_AT_ONCE if k.device.has_warps else 1
            with k.loop(trips, step=at_once, unroll=False) as trip:
                for piece in [self._fetch(trip + more) for more in range(at_once)]:
                    self._finish(results, piece)

    def _load(self, loaders: Sequence[Loader], step: Index, slot: Index) -> None:
        k, tiling = self.k, self.tiling
        with k.when(f"{step} < {k.size(self.steps)}"):
            for loader in loaders:
                is_ragged = loader.matrix.depth != self.steps * tiling.splits * tiling.depth
                loader.load(slot, (self.first_step + step) * tiling.depth, is_ragged)

    def _fill_pipeline(self, loaders: Sequence[Loader], *, commit: bool) -> None:
        with self.k.loop(min(self.tiling.stages - 1, self.slots)) as step:
            self._load(loaders, step, step)
            if commit and self.k.device.has_warps:
                self.k.line("commit_copies();")

    def _multiply(self) -> None:
        k, ahead = self.k, min(self.tiling.stages - 1, self.slots)
        with k.loop(k.size(self.steps), unroll=False) as step:
            if k.device.has_warps:
                k.line(f"await_copies<{ahead - 1}>();")
            k.line("sync_group();")
            if ahead < self.slots:  # The slot that is filled here was last read before the barrier.
                self._load(self.loaders, step + ahead, k.index((step + ahead) % self.slots))
            if k.device.has_warps:
                k.line("commit_copies();")
            self.cores.multiply(k.index(step % self.slots))

    def _drain(self) -> str:
        """Put the sums where the tiles were."""
        k, tiling, dtype = self.k, self.tiling, scalars.summed_as(self.tiling.dtype)
        results = k.shared(scalars.stored_type(dtype), tiling.result_bytes, start=0)
        k.line("sync_group();")
        self.cores.drain(lambda *sums: store(k, dtype, f"{results} + {self._place(*sums[:3])}", sums[3]))
        k.line("sync_group();")
        return results

    def _place(self, slice: Index, row: Index, column: Index) -> Index:
        return (slice * self.tiling.rows + row) * (self.tiling.columns + RESULT_PADDING) + column

    def _fetch(self, trip: Index) -> _Piece:
        k, lanes = self.k, self.writer.lanes
        across = self.tiling.columns // lanes
        if k.threads % across == 0:  # Plain to the compiler: a thread keeps to its columns.
            row, column = trip * (k.threads // across) + THREAD // across, THREAD % across * lanes
        else:
            row, column = (trip * k.threads + THREAD) // across, (trip * k.threads + THREAD) % across * lanes
        row, column = k.index(row), k.index(column)
        last_row, last_column = k.size(self.rows - 1), k.size(self.columns - lanes)
        inside = [
            Code(f"min({self.first_row + row}, {last_row})"),
            Code(f"min({self.first_column + column}, {last_column})"),
        ]
        return _Piece(row, column, self.writer.fetch([self.batch, *inside]))

    def _finish(self, results: str, piece: _Piece) -> None:
        k, tiling, dtype = self.k, self.tiling, scalars.summed_as(self.tiling.dtype)
        row, column = self.first_row + piece.row, self.first_column + piece.column
        is_wanted = all_of(
            f"{piece.row} < {tiling.rows}" * (self.pieces % (k.threads * _FETCHED_AT_ONCE) != 0),
            f"{row} < {k.size(self.rows)}" * (self.rows % tiling.rows != 0),
            f"{column} < {k.size(self.columns)}" * (self.columns % tiling.columns != 0),
        )
        width, type = min(self.writer.lanes, lanes_for(dtype)), scalars.computed_type(dtype)

        def read(slice: Index) -> Lanes:
            places = (
                self._place(slice, piece.row, piece.column + i) for i in range(0, self.writer.lanes, width)
            )
            return [lane for place in places for lane in load(k, dtype, f"{results} + {place}", width)]

        with k.when(is_wanted):
            totals = [k.variable(type, lane) for lane in read(0)]
            if tiling.slices > 1:
                with k.loop(tiling.slices, 1) as slice:
                    for total, lane in zip(totals, read(slice), strict=True):
                        k.line(f"{total} = {scalars.apply('add', dtype, total, lane)};")
            self.writer.finish([self.batch, row, column], totals, piece.fetched)
