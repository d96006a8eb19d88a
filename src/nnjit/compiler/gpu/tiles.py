"""Matrices as a matmul reads them, and their way into shared memory, tile by tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.gpu.tensors import Tensor, store, widest_access
from nnjit.compiler.graph import Dim, DType, Shape, TensorType, dims, product
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES

_BANK_BYTES = 128
_LARGEST_CACHED = 32 << 10
"""All groups read the same weights. If those are few, they would queue for a few lines of the L2 cache."""


@dataclass(frozen=True)
class Matrix:
    """A view of [*batch, *rows, depth]. Both operands of a matmul have the summed axis last.

    With a window, the view is [*batch, image, *space, channels], and a row is all that one window meets.
    """

    view: View
    batch_rank: int
    window: Window | None = None
    fill: int = 0

    @property
    def row_shape(self) -> Shape:
        shape = self.view.shape[self.batch_rank :]
        if self.window is None:
            return shape[:-1]
        return (shape[0], *self.window.output_space(TensorType(self.view.dtype, shape)))

    @property
    def rows(self) -> Dim:
        return product(self.row_shape)

    @property
    def depth(self) -> Dim:
        return self.view.shape[-1] * (math.prod(self.window.kernel) if self.window else 1)

    def piece(self, dtype: DType) -> int:
        """How many elements one thread moves at once into a tile of `dtype`."""
        return widest_access(self.view, -1, VECTOR_BYTES // dtype.itemsize)


class Tile:
    """`slots` buffers of [rows, depth] in shared memory.

    The 16-byte chunks of a row are permuted, so that the same chunk of eight rows lies in all the banks.
    For rows of 32, 64 or 128 bytes this is also the layout that warp groups read.
    """

    def __init__(self, k: Kernel, dtype: DType, rows: int, depth: int, slots: int = 1) -> None:
        self.dtype, self.rows, self.depth = dtype, rows, depth
        self.chunk = VECTOR_BYTES // dtype.itemsize
        self._start = k.shared(scalars.stored_type(dtype), slots * rows * depth * dtype.itemsize)

    def start_of(self, slot: Index, row: Index) -> str:
        return f"{self._start} + {(slot * self.rows + row) * self.depth}"

    def at(self, slot: Index, row: Index, chunk: Index, below: int = 0, within: Index = 0) -> str:
        """The address of a chunk, or of an element `within` it, in the row that is `below` the given one."""
        row, below = row + below % 8, below - below % 8  # The permutation repeats after eight rows.
        row_bytes = self.depth * self.dtype.itemsize
        turn = row // max(_BANK_BYTES // row_bytes, 1) % (min(row_bytes, _BANK_BYTES) // VECTOR_BYTES)
        inner = row * self.depth + (chunk ^ turn) * self.chunk + within
        return f"{self._start} + {slot * (self.rows * self.depth) + inner + below * self.depth}"


class Loader:
    """Fills a tile from a matrix. A thread keeps to one piece of the depth, in several rows.

    Row `i` of the tile is row `first_row + order(i)` of the matrix. What lies beyond it is the fill.
    """

    def __init__(
        self,
        k: Kernel,
        matrix: Matrix,
        tile: Tile,
        batch: Index,
        first_row: Index,
        order: Callable[[Index], Index] = lambda row: row,
    ) -> None:
        view, window, leading = matrix.view, matrix.window, matrix.batch_rank
        self.k, self.matrix, self.tile, self.piece = k, matrix, tile, matrix.piece(tile.dtype)
        self.is_async = (
            k.device.has_warps and view.dtype == tile.dtype and self.piece * view.dtype.itemsize >= 4
        )
        across = tile.depth // self.piece
        self._rows_at_once = k.threads // across
        self._row, self._column = k.index(THREAD // across), k.index(THREAD % across * self.piece)
        rest = view.rank - leading
        self._tensor = Tensor(k, view, [leading, *[1] * rest] if window else [leading, rest - 1, 1])
        self._origins = [
            self._locate(batch, first_row + order(self._row + below))
            for below in range(0, tile.rows, self._rows_at_once)
        ]

    def load(self, slot: Index, start: Index, is_ragged: bool) -> None:
        """The part of the depth from `start` on. It `is_ragged` if that may reach past the matrix."""
        k, matrix, tile, window = self.k, self.matrix, self.tile, self.matrix.window
        position = k.index(start + self._column)
        in_depth = f"{position} < {k.size(matrix.depth)}" * is_ragged
        *taps, channel = k.digits(position, [*(window.kernel if window else ()), matrix.view.shape[-1]])
        moves = [tap * gap for tap, gap in zip(taps, window.dilations, strict=True)] if window else []
        shift = k.index(self._tensor.offset([0, 0, *moves, channel]))
        space = matrix.view.shape[matrix.batch_rank + 1 : -1]
        with k.when(f"{self._row} < {tile.rows}" * (self._rows_at_once > tile.rows)):
            for number, (offset, corner, is_there) in enumerate(self._origins):
                inside = [
                    f"(u32){corner[axis] + move} < (u32){k.size(space[axis])}"
                    for axis, move in enumerate(moves)
                    if window and window.pads[axis] != (0, 0)
                ]
                within = self._column % tile.chunk if self.piece < tile.chunk else 0
                place = tile.at(
                    slot, self._row, self._column // tile.chunk, number * self._rows_at_once, within
                )
                self._copy(place, offset + shift, all_of(is_there, in_depth, *inside))

    def _locate(self, batch: Index, row: Index) -> tuple[Index, list[Index], str]:
        """The offset of a row's start, the corner of its window, and the condition that it exists."""
        k, matrix, window = self.k, self.matrix, self.matrix.window
        is_there = ""
        if matrix.rows % self.tile.rows != 0 or self._rows_at_once > self.tile.rows:
            is_there = k.variable("const bool", f"{row} < {k.size(matrix.rows)}")
            row = k.index(Code(f"min({row}, {k.size(matrix.rows - 1)})"))
        if window is None:
            return k.index(self._tensor.offset([batch, row, 0])), [], is_there
        image, *place = k.digits(row, matrix.row_shape)
        axes = zip(place, window.strides, window.pads, strict=True)
        corner = [k.index(index * stride + k.size(-before)) for index, stride, (before, _) in axes]
        return k.index(self._tensor.offset([batch, image, *corner, 0])), corner, is_there

    def _copy(self, place: str, offset: Index, valid: str) -> None:
        k, view = self.k, self.matrix.view
        if self.is_async:
            nbytes = self.piece * view.dtype.itemsize
            is_cached = view.storage.space == "blob" and dims.example(view.nbytes) <= _LARGEST_CACHED
            copy = f"copy_async<{nbytes}, {is_cached:d}>({place}, {k.pointer(view)} + {offset}"
            if not (valid and self.matrix.fill):
                k.line(f"{copy}, {valid or 'true'});")
                return
            k.line(f"if ({valid}) {copy}, true);")
            with k.block("else"):
                store(k, view.dtype, place, [scalars.literal(self.matrix.fill, view.dtype)] * self.piece)
        else:
            store(
                k, self.tile.dtype, place, self._tensor.load_at(offset, self.piece, valid, self.matrix.fill)
            )
