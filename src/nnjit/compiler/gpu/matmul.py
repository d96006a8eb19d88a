"""The matmul, which is also every dense convolution: its windows are gathered as tiles load."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu.cores import Cores, PlainCores, WarpCores, WarpGroupCores
from nnjit.compiler.gpu.epilogue import Corner, InRegisters, RowSums, ThroughShared, writer_for
from nnjit.compiler.gpu.index import Index
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.pipeline import WARP_GROUP
from nnjit.compiler.gpu.tiles import Loader, Matrix, Tile
from nnjit.compiler.gpu.tiling import Tiling
from nnjit.compiler.graph import dims, product


def emit_product(
    k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue, row_sums: RowSums | None
) -> None:
    """The epilogue's views are [*batch, *rows, columns], after an axis of splits if there are several."""
    _Product(k, left, right, tiling, epilogue).emit(row_sums)


class _Product:
    """A group computes one tile of the result, over one split of the depth.

    While it multiplies one pair of tiles, the next `ahead` pairs are on their way.
    """

    def __init__(self, k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue) -> None:
        self.k, self.tiling = k, tiling
        k.threads, k.resident = tiling.threads, tiling.resident
        batches = product(left.view.shape[: left.batch_rank])
        tiles = dims.ceil_div(left.rows, tiling.rows), dims.ceil_div(right.rows, tiling.columns)
        k.groups = product([tiling.splits, batches, *tiles])
        split, batch, down, across = k.digits(GROUP, [tiling.splits, batches, *tiles])
        row, column = k.index(down * tiling.rows), k.index(across * tiling.columns)
        self.corner = Corner(split * k.size(batches) + batch, row, column, left.rows, right.rows)

        self.steps, self.slots = tiling.steps(left.depth), tiling.slots(left.depth)
        self.first_step = k.index(split * k.size(self.steps))
        self.is_refilled = self.steps not in (0, self.slots)
        self.ahead = self.slots - 1 - tiling.lag if self.is_refilled else self.slots

        a = Tile(k, tiling.dtype, tiling.rows, tiling.depth, self.slots)
        b = Tile(k, tiling.right_dtype, tiling.columns, tiling.depth, self.slots)
        in_registers = tiling.ends_in_registers
        most_lanes = tiling.columns // tiling.across // 4 if in_registers else tiling.columns
        self.writer = writer_for(k, epilogue, left, right, tiling, most_lanes)
        lanes = self.writer.lanes if in_registers else 2
        self.cores: Cores
        if tiling.in_warp_groups:
            self.cores = WarpGroupCores(k, tiling, a, b, lanes, THREAD // WARP_GROUP)
        else:
            self.cores = (
                WarpCores(k, tiling, a, b, lanes) if tiling.on_tensor_cores else PlainCores(k, tiling, a, b)
            )
        self.loaders = [
            Loader(k, left, a, batch, row),
            Loader(k, right, b, batch, column, self.cores.column_at),
        ]

    def emit(self, row_sums: RowSums | None) -> None:
        constant = [x for x in self.loaders if x.matrix.view.storage.space == "blob"]
        self._fill_pipeline(constant, commit=False)
        self.k.line("await_inputs();")
        self._fill_pipeline([x for x in self.loaders if x not in constant], commit=True)
        parts = self.cores, self.writer, self.corner
        finishing = InRegisters(*parts, row_sums) if self.tiling.ends_in_registers else ThroughShared(*parts)
        self._multiply()
        finishing.emit()

    def _load(self, loaders: Sequence[Loader], step: Index, slot: Index) -> None:
        k, tiling = self.k, self.tiling
        with k.when(f"{step} < {k.size(self.steps)}"):
            for loader in loaders:
                is_ragged = loader.matrix.depth != self.steps * tiling.splits * tiling.depth
                loader.load(slot, (self.first_step + step) * tiling.depth, is_ragged)

    def _fill_pipeline(self, loaders: Sequence[Loader], *, commit: bool) -> None:
        with self.k.loop(self.ahead) as step:
            self._load(loaders, step, step)
            if commit and self.k.device.has_warps:
                self.k.line("commit_copies();")

    def _multiply(self) -> None:
        k, cores = self.k, self.cores
        with k.loop(k.size(self.steps), unroll=False) as step:
            slot = k.index(step % self.slots)
            if k.device.has_warps:
                k.line(f"await_copies<{self.ahead - 1}>();")
            cores.receive()
            k.line("sync_group();")
            cores.start(slot)
            if self.is_refilled:  # All had finished with this slot before the barrier.
                self._load(self.loaders, step + self.ahead, k.index((step + self.ahead) % self.slots))
            if k.device.has_warps:
                k.line("commit_copies();")
            cores.multiply(slot)
        cores.stop()
