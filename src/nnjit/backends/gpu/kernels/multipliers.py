"""The two ways to multiply tiles in shared memory: on tensor cores, and with plain arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from nnjit.backends.gpu.device import WARP
from nnjit.backends.gpu.kernels import scalars
from nnjit.backends.gpu.kernels.index import Index
from nnjit.backends.gpu.kernels.source import THREAD, Kernel
from nnjit.backends.gpu.kernels.tensors import Lanes, load
from nnjit.backends.gpu.kernels.tiles import Tile
from nnjit.backends.gpu.tiling import Tiling

Sink: TypeAlias = Callable[[Index, Index, Index, Lanes], None]
"""Takes the sums of one slice of the depth, for a row and from a column on."""

LANE = THREAD % WARP


class TensorCores:
    """A warp owns a block of the result, as fragments of 16 rows and 8 columns.

    In a fragment, lane `i` has the columns `2 * (i % 4)` and the next, in the rows `i // 4` and 8 below.
    """

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile) -> None:
        self.k, self.tiling, self.left, self.right = k, tiling, left, right
        self.slice, down, across = k.digits(THREAD // WARP, [tiling.slices, tiling.down, tiling.across])
        self.height, self.width = tiling.rows // tiling.down, tiling.columns // tiling.across
        self.row, self.column = k.index(down * self.height), k.index(across * self.width)
        k.line(f"f32 sums[{self.height // 16}][{self.width // 8}][4] = {{}};")

    def multiply(self, slot: Index) -> None:
        k, tall, wide = self.k, self.height // 16, self.width // 8
        with k.loop(self.tiling.depth // 16 // self.tiling.slices) as step:
            chunk = k.index((step * self.tiling.slices + self.slice) * 2)
            k.line(f"u32 a[{tall}][4], b[{wide * 2}];")
            for i in range(tall):
                load_left(k, f"a[{i}]", self.left, slot, self.row, chunk, 16 * i)
            for j in range(0, wide, 2):
                load_right(k, f"b + {2 * j}", self.right, slot, self.column, chunk, 8 * j)
            with k.loop(tall) as down, k.loop(wide) as across:
                k.line(f"mma_{self.left.dtype.name}(sums[{down}][{across}], a[{down}], b + 2 * {across});")

    def drain(self, sink: Sink) -> None:
        k = self.k
        with k.loop(self.height // 16) as i, k.loop(self.width // 8) as j, k.loop(2) as half:
            row, column = self.row + LANE // 4 + i * 16 + half * 8, self.column + LANE % 4 * 2 + j * 8
            sink(self.slice, row, column, [f"sums[{i}][{j}][{half * 2 + n}]" for n in range(2)])


def load_left(k: Kernel, to: str, tile: Tile, slot: Index, row: Index, chunk: Index, below: int = 0) -> None:
    """The four registers of a left operand: 16 rows of two chunks."""
    k.line(f"load_matrices({to}, {tile.at(slot, row + LANE % 16, chunk + LANE // 16, below)});")


def load_right(k: Kernel, to: str, tile: Tile, slot: Index, row: Index, chunk: Index, below: int = 0) -> None:
    """Two registers each for two right operands, whose columns are 16 rows of the tile."""
    place = tile.at(slot, row + LANE % 8 + LANE // 16 * 8, chunk + LANE // 8 % 2, below)
    k.line(f"load_matrices({to}, {place});")


class PlainCores:
    """A thread owns rows and columns that interleave with its neighbours', and reads a chunk of each."""

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile) -> None:
        self.k, self.tiling, self.left, self.right = k, tiling, left, right
        self.slice, self.row, self.column = k.digits(THREAD, [tiling.slices, tiling.down, tiling.across])
        type = scalars.computed_type(left.dtype)
        self.sums = {
            (row, column): k.variable(type, 0, "sum")
            for row in range(0, tiling.rows, tiling.down)
            for column in range(0, tiling.columns, tiling.across)
        }

    def multiply(self, slot: Index) -> None:
        k, dtype, width = self.k, self.left.dtype, self.left.chunk
        with k.loop(self.tiling.depth // width // self.tiling.slices, unroll=k.device.has_warps) as step:
            chunk = k.index(step * self.tiling.slices + self.slice)
            rows, columns = (dict.fromkeys(side) for side in zip(*self.sums, strict=True))
            a = {i: load(k, dtype, self.left.at(slot, self.row, chunk, i), width) for i in rows}
            for j in columns:
                b = load(k, dtype, self.right.at(slot, self.column, chunk, j), width)
                for lane in range(width):
                    for i in rows:
                        total = self.sums[i, j]
                        k.line(f"{total} = {scalars.apply('fma', dtype, a[i][lane], b[lane], total)};")

    def drain(self, sink: Sink) -> None:
        for (row, column), total in self.sums.items():
            sink(self.slice, self.row + row, self.column + column, [total])
