"""The matmul of compute capability 9.0: persistent groups, in which the copy engine feeds warp groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu.bulk import bulk_loader
from nnjit.compiler.gpu.cores import WarpGroupCores
from nnjit.compiler.gpu.epilogue import Corner, InRegisters, RowSums, writer_for
from nnjit.compiler.gpu.index import Code, Index, common_width
from nnjit.compiler.gpu.kernel import GROUP, Kernel
from nnjit.compiler.gpu.pipeline import WARP_GROUP, Ring, Turns, in_bands, specialize
from nnjit.compiler.gpu.tiles import Matrix, Tile
from nnjit.compiler.gpu.tiling import Tiling
from nnjit.compiler.graph import dims, product

_BAND_ROWS = 2048


def emit_persistent(
    k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue, row_sums: RowSums | None
) -> None:
    """Both matrices must be fit to load in bulk. The epilogue's views are [*batch, *rows, columns]."""
    _Persistent(k, left, right, tiling, epilogue).emit(row_sums)


class _Persistent:
    """A cluster takes an item of tiles side by side. Each group loads a part of their left operand for all.

    Two teams of consumers take a group's tiles in turn, so that one's epilogue overlaps the other's products.
    A single team has larger tiles instead, and only the next tile's loads overlap its epilogue.
    """

    def __init__(self, k: Kernel, left: Matrix, right: Matrix, tiling: Tiling, epilogue: Epilogue) -> None:
        self.k, self.tiling, self.left, self.right = k, tiling, left, right
        k.cluster = tiling.cluster
        self.grid = (
            dims.ceil_div(left.rows, tiling.rows),
            dims.ceil_div(right.rows, tiling.columns * k.cluster),
        )
        self.batches = product(left.view.shape[: left.batch_rank])
        self.items = self.batches * product(self.grid)
        self.clusters = dims.minimum(self.items, k.device.units // k.cluster)
        self.steps = int(tiling.steps(left.depth))
        k.groups = self.clusters * k.cluster

        # The copy engine orders only whole blocks of columns, with the axes that a batch would need.
        is_batched = any(map(right.view.varies_along, range(right.batch_rank)))
        block = 8 if is_batched else max(8, common_width(64, tiling.columns, right.rows))
        self.writer = writer_for(k, epilogue, left, right, tiling, block // 4)
        self.left_tile = Tile(k, tiling.dtype, tiling.rows, tiling.depth, tiling.stages)
        self.right_tile = Tile(k, tiling.right_dtype, tiling.columns, tiling.depth, tiling.stages)
        self.left_loader = bulk_loader(k, left, tiling.rows // k.cluster)
        self.right_loader = bulk_loader(k, right, tiling.columns, self.writer.lanes)
        self.ring, self.turns = Ring(k, tiling.stages, tiling.down), Turns(k, tiling.teams, tiling.down)

    def emit(self, row_sums: RowSums | None) -> None:
        consumers = self.tiling.teams * self.tiling.threads // WARP_GROUP
        specialize(self.k, consumers, self._produce, partial(self._consume, row_sums))

    def _corner(self, number: Index) -> Corner:
        """Return where the group's tile of that number lies."""
        k, tiling = self.k, self.tiling
        item = GROUP // k.cluster + number * k.size(self.clusters)
        batch, within = k.digits(item, [self.batches, product(self.grid)])
        down, across = in_bands(k, within, *self.grid, _BAND_ROWS // tiling.rows)
        row, column = down * tiling.rows, (across * k.cluster + GROUP % k.cluster) * tiling.columns
        return Corner(batch, k.index(row), k.index(column), self.left.rows, self.right.rows)

    @contextmanager
    def _each_tile(self, first: Index, step: int) -> Iterator[Index]:
        k = self.k
        clusters = k.size(self.clusters)
        count = Code(f"({k.size(self.items - 1)} - {GROUP // k.cluster})") // clusters + 1
        with k.loop(k.index(count), first, step, unroll=False) as number:
            yield number

    def _produce(self) -> None:
        """The first weights load while the kernel before this one ends."""
        k, tiling, ring = self.k, self.tiling, self.ring
        early = min(self.steps, tiling.stages) if self.right.view.storage.space == "blob" else 0
        part = GROUP % k.cluster * (tiling.rows // k.cluster)

        def load_right(corner: Corner, step: Index, count: Index) -> None:
            ring.expect(count, tiling.slot_bytes)
            box = self.right_loader.locate(corner.batch, corner.column)
            to = self.right_tile.start_of(ring.slot(count), 0)
            self.right_loader.load(to, ring.barrier(count), box, step * tiling.depth)

        with k.when("is_elected()"):
            corner = self._corner(0)
            with k.loop(early, unroll=False) as step:
                load_right(corner, step, step)
            k.line("await_inputs();")
            with self._each_tile(0, 1) as number:
                corner = self._corner(number)
                box = self.left_loader.locate(corner.batch, corner.row + part)
                with k.loop(self.steps, unroll=False) as step:
                    count = k.index(number * self.steps + step)
                    with k.when(f"{count} >= {early}"):
                        ring.await_room(count)
                        load_right(corner, step, count)
                    to = self.left_tile.start_of(ring.slot(count), part)
                    self.left_loader.load(to, ring.barrier(count), box, step * tiling.depth, k.cluster)

    def _consume(self, row_sums: RowSums | None, consumer: Index) -> None:
        k, tiling, ring = self.k, self.tiling, self.ring
        team, member = (consumer, 0) if tiling.teams > 1 else (0, consumer)
        with self._each_tile(team, tiling.teams) as number:
            cores = WarpGroupCores(k, tiling, self.left_tile, self.right_tile, self.writer.lanes, member)
            finishing = InRegisters(cores, self.writer, self._corner(number), row_sums)
            first = number * self.steps
            self.turns.take(team, number // tiling.teams)
            with k.loop(self.steps, unroll=False) as step:
                count = k.index(first + step)
                ring.receive(count)
                cores.start(ring.slot(count))
                k.line("await_products<1>();")
                with k.when(f"{step} > 0"):
                    ring.release(count - 1)
            self.turns.hand_over(team)
            cores.stop()
            ring.release(first + self.steps - 1)
            finishing.emit()
