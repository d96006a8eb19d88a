"""The ways to multiply tiles in shared memory: with plain arithmetic, or on tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Index
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.gpu.tensors import Lanes, load
from nnjit.compiler.gpu.tiles import Tile
from nnjit.compiler.gpu.tiling import Tiling
from nnjit.compiler.graph import DType
from nnjit.devices.device import WARP

LANE = THREAD % WARP


class Sums(NamedTuple):
    """Neighbouring results in a thread's registers, and where in the tile the first of them lies."""

    row: Index
    column: Index
    values: Lanes


class Cores:
    """The matmul's loop calls `receive`, `start` and `multiply` in each step. A kind uses those it needs."""

    slice: Index
    """The part of each tile's depth that this thread sums."""
    lanes = 1
    """How many neighbouring results a thread has."""

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile) -> None:
        self.k, self.tiling, self.left, self.right = k, tiling, left, right

    def column_at(self, row: Index) -> Index:
        """The column of the result that a row of the right tile must be loaded for."""
        return row

    def receive(self) -> None:
        """Between the arrival of a thread's copies and the barrier."""

    def start(self, slot: Index) -> None:
        """Before the next loads are issued."""

    def multiply(self, slot: Index) -> None:
        """After the next loads are issued."""

    def stop(self) -> None:
        """After the last step."""

    def results(self) -> Iterator[Sums]:
        raise NotImplementedError


class PlainCores(Cores):
    """A thread owns rows and columns that interleave with its neighbours', and reads a chunk of each."""

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile) -> None:
        super().__init__(k, tiling, left, right)
        self.slice, self.row, self.column = k.digits(THREAD, [tiling.slices, tiling.down, tiling.across])
        self.rows, self.columns = range(0, tiling.rows, tiling.down), range(0, tiling.columns, tiling.across)
        type = scalars.computed_type(left.dtype)
        self.sums = {(i, j): k.variable(type, 0, "sum") for i in self.rows for j in self.columns}

    def multiply(self, slot: Index) -> None:
        k, dtype, width = self.k, self.left.dtype, self.left.chunk
        with k.loop(self.tiling.depth // width // self.tiling.slices, unroll=k.device.has_warps) as step:
            chunk = k.index(step * self.tiling.slices + self.slice)
            a = {i: load(k, dtype, self.left.at(slot, self.row, chunk, i), width) for i in self.rows}
            for j in self.columns:
                b = load(k, dtype, self.right.at(slot, self.column, chunk, j), width)
                for lane in range(width):
                    for i in self.rows:
                        total = self.sums[i, j]
                        k.line(f"{total} = {scalars.apply('fma', dtype, a[i][lane], b[lane], total)};")

    def results(self) -> Iterator[Sums]:
        return (Sums(self.row + i, self.column + j, [total]) for (i, j), total in self.sums.items())


class WarpCores(Cores):
    """A warp owns a block of the result, as fragments of 16 rows and 8 columns.

    In a fragment, lane `i` has the columns `2 * (i % 4)` and the next, in the rows `i // 4` and 8 below. The
    right tile is loaded in an order that makes those of `lanes / 2` fragments neighbours in the result.
    """

    fragment_spacing = 16

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile, lanes: int) -> None:
        super().__init__(k, tiling, left, right)
        self.slice, across, self.down = k.digits(THREAD // WARP, [tiling.slices, tiling.across, tiling.down])
        self.tall, self.wide = tiling.rows // tiling.down // 16, tiling.columns // tiling.across // 8
        self.row, self.column = self.down * (self.tall * 16), k.index(across * (self.wide * 8))
        self.lanes = lanes
        self.type = scalars.computed_type(scalars.summed_as(left.dtype))
        k.line(f"{self.type} sums[{self.tall}][{self.wide * 4}] = {{}};")

    def column_at(self, row: Index) -> Index:
        if self.lanes <= 2:
            return row
        within = row % (4 * self.lanes)
        return (
            row // (4 * self.lanes) * (4 * self.lanes) + row % 8 // 2 * self.lanes + within // 8 * 2 + row % 2
        )

    def multiply(self, slot: Index) -> None:
        k = self.k
        with k.loop(self.tiling.depth // (2 * self.left.chunk) // self.tiling.slices) as step:
            chunk = k.index((step * self.tiling.slices + self.slice) * 2)
            k.line(f"u32 a[{self.tall}][4], b[{self.wide * 2}];")
            for i in range(self.tall):
                load_left(k, f"a[{i}]", self.left, slot, self.row, chunk, 16 * i)
            for j in range(0, self.wide, 2):
                load_right(k, f"b + {2 * j}", self.right, slot, self.column, chunk, 8 * j)
            with k.loop(self.tall) as down, k.loop(self.wide) as across:
                k.line(
                    f"mma_{self.left.dtype.name}(sums[{down}] + {across * 4}, a[{down}], b + {across * 2});"
                )

    def results(self) -> Iterator[Sums]:
        together = max(self.lanes, 2)
        row, column = self.k.index(self.row + LANE // 4), self.k.index(self.column + LANE % 4 * together)
        for j in range(0, self.wide, together // 2):
            for i, half in ((i, half) for i in range(self.tall) for half in range(2)):
                values = [f"sums[{i}][{(j + n // 2) * 4 + half * 2 + n % 2}]" for n in range(together)]
                for n in range(0, together, self.lanes):
                    below = i * self.fragment_spacing + half * 8
                    yield Sums(row + below, column + (j * 8 + n), values[n : n + self.lanes])


class WarpGroupCores(WarpCores):
    """Four warps multiply 64 rows together, straight from shared memory, while they issue the next loads."""

    fragment_spacing = 64

    def __init__(self, k: Kernel, tiling: Tiling, left: Tile, right: Tile, lanes: int, number: Index) -> None:
        """`number` is that of this warp group, among those that share the tile."""
        super().__init__(k, tiling, left, right, lanes)
        self.first_row = k.index(number * (self.tall * 64))
        self.row = self.first_row + THREAD // WARP % 4 * 16
        self._settle()

    def receive(self) -> None:
        self.k.line("publish_copies();")

    def start(self, slot: Index) -> None:
        k, row_bytes = self.k, self.tiling.depth * self.left.dtype.itemsize
        multiply = wgmma(k, self.wide * 8, self.left.dtype)
        a = k.variable("const u64", f"describe<{row_bytes}>({self.left.start_of(slot, self.first_row)})")
        b = k.variable("const u64", f"describe<{row_bytes}>({self.right.start_of(slot, self.column)})")
        k.line("open_products();")
        with k.loop(self.tiling.depth // self.left.chunk, step=2) as chunk, k.loop(self.tall) as i:
            k.line(f"{multiply}(sums[{i}], {a} + {i * (4 * row_bytes) + chunk}, {b} + {chunk}, 1);")
        k.line("commit_products();")

    def multiply(self, slot: Index) -> None:
        self.k.line(f"await_products<{self.tiling.lag}>();")

    def stop(self) -> None:
        self.k.line("await_products<0>();")
        self._settle()

    def _settle(self) -> None:
        with self.k.loop(self.tall) as i, self.k.loop(self.wide * 4) as j:
            self.k.line(f"settle(sums[{i}][{j}]);")


def load_left(k: Kernel, to: str, tile: Tile, slot: Index, row: Index, chunk: Index, below: int = 0) -> None:
    """The four registers of a left operand: 16 rows of two chunks."""
    k.line(f"load_matrices({to}, {tile.at(slot, row + LANE % 16, chunk + LANE // 16, below)});")


def load_right(k: Kernel, to: str, tile: Tile, slot: Index, row: Index, chunk: Index, below: int = 0) -> None:
    """Two registers each for two right operands, whose columns are 16 rows of the tile."""
    place = tile.at(slot, row + LANE % 8 + LANE // 16 * 8, chunk + LANE // 8 % 2, below)
    k.line(f"load_matrices({to}, {place});")


def wgmma(k: Kernel, columns: int, dtype: DType, *, from_registers: bool = False) -> str:
    """Return a function that starts `c = a b + c * adds`, for 64 rows and a depth of two chunks.

    `b` describes a tile whose rows are the columns of `c`, and `a` a tile too. But `from_registers`, `a` is a
    warp's left operand, and the rows of `b` are the depth. The instruction must name every register.
    """
    count, is_float = columns // 2, scalars.is_narrow(dtype)
    type = scalars.computed_type(scalars.summed_as(dtype))
    names = [f"%{i}" for i in range(count + (6 if from_registers else 3))]
    sums, a, (b, adds) = ", ".join(names[:count]), ", ".join(names[count:-2]), names[-2:]
    modes = "" if not is_float else ", 1, 1, 1" if from_registers else ", 1, 1, 0, 0"
    operands = f"{{{sums}}}, {f'{{{a}}}' if from_registers else a}, {b}, adds{modes}"
    outputs = ", ".join(f'"+{"f" if is_float else "r"}"(c[{i}])' for i in range(count))
    macro, left = ("WGMMA_REGISTERS", "const u32*") if from_registers else ("WGMMA_SHARED", "u64")
    body = f'{macro}({dtype.name}, {columns}, "{adds}", "{operands}", {outputs});'
    return k.function("void", f"({type}* c, {left} a, u64 b, i32 adds) {{\n    {body}\n}}")
