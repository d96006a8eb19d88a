"""The right operand of a dense kernel: read where it lies, packed into panels, or packed and kept narrow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.matmul import Columns, Decode
from nnjit.compiler.cpu.narrow_groups import JoinedGroups
from nnjit.compiler.graph import Array, Dim, TensorType, dims
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.views import View

_MANY_ROWS = 1 << 10


class Weights(ABC):
    """`groups` matrices of `words` by `width`."""

    joined_taps = 1
    """The taps that make one run of words. If there are several, a word may span two pixels."""
    block: int | None = None
    """The words that share a scale, where the kernel must walk the depth in such blocks."""
    varies_by_image = False
    has_parts = False
    """Whether any part of the depth can be multiplied by itself."""
    bits = 32

    def __init__(self, arithmetic: Arithmetic, groups: int, words: Dim, width: Dim, rows: Dim) -> None:
        self.arithmetic, self.groups, self.words, self.width = arithmetic, groups, words, width
        self.rows = rows
        self.panel = arithmetic.panel(
            dims.example(width), max(1, rows) if isinstance(rows, int) else _MANY_ROWS
        )

    @property
    def vectors(self) -> int:
        """Those that the kernel reads for one pixel."""
        across = dims.ceil_div(self.width, self.arithmetic.lanes)
        return dims.example(self.groups * self.words * across)

    @property
    def nbytes(self) -> int:
        return self.vectors * self.arithmetic.lanes * self.arithmetic.word.itemsize * self.bits // 32

    @abstractmethod
    def columns(
        self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim
    ) -> Columns: ...

    def _columns(self, k: KernelBuilder, start: Pointer, count: Dim, stride: Size | None = None) -> Columns:
        leftover = self.width % self.panel if isinstance(self.width, int) else None
        return Columns(k.size(count), start, self.panel, stride, leftover)


class Strided(Weights):
    """A view [*batch, depth, columns] with dense rows."""

    def __init__(self, arithmetic: Arithmetic, view: View, groups: int, rows: Dim) -> None:
        super().__init__(arithmetic, groups, view.shape[-2], view.shape[-1] // groups, rows)
        self.view, self.varies_by_image = view, view.rank > 2

    def columns(self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        matrix = self.view
        for index in image[len(image) + 2 - matrix.rank :]:
            matrix = matrix.item(index)
        tensor = Tensor(k, matrix.narrow(1, group * self.width + first, count))
        return self._columns(k, tensor.at(), count, tensor.strides[0])


class Panels(Weights):
    """Matrices in the form of `Arithmetic.pack`."""

    view: View
    """[groups, elements]."""

    def columns(self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        skipped = k.size(first * (self.words * self.arithmetic.word.itemsize * self.bits // 32))
        return self._columns(k, k.pointer(self.view.item(group)) + skipped, count)


class PackedInRun(Panels):
    """Matrices that come at run time. Each run must copy them to `places` first."""

    has_parts = True

    def __init__(self, arithmetic: Arithmetic, groups: int, words: int, width: int, rows: Dim) -> None:
        super().__init__(arithmetic, groups, words, width, rows)
        elements = words * dims.round_up(width, arithmetic.lanes)
        self.view = View.temporary(TensorType(arithmetic.right, (groups, elements)))

    def places(self) -> Iterator[tuple[Dim, View]]:
        """Yield a first column and [words, groups, panels, columns], for whole panels and for the rest."""
        whole, rest = self.width // self.panel, self.width % self.panel
        for first, count, columns in (0, whole, self.panel), (whole * self.panel, 1, rest):
            if count and columns:
                pitch = dims.round_up(columns, self.arithmetic.lanes)
                shape = self.words, self.groups, count, columns
                strides = pitch, self.view.shape[1], self.words * pitch, 1
                yield first, replace(self.view, shape=shape, strides=strides, offset=first * self.words)


class Packed(Panels):
    """A constant [height, width, depth, columns]."""

    def __init__(
        self, arithmetic: Arithmetic, array: Array, groups: int, rows: Dim, *, dilated: bool = False
    ) -> None:
        self._joined = joined = JoinedGroups.choose(
            arithmetic, groups, array.shape[2], array.shape[3] // groups
        )
        arithmetic, array, groups = joined.arithmetic, joined.block_diagonal(array), groups // joined.count
        if groups == 1 and should_join_columns(arithmetic, array.shape[2], dilated):
            self.joined_taps = array.shape[1]
        runs = array.reshape(-1, array.shape[2] * self.joined_taps, array.shape[3])
        if spare := -runs.shape[1] % arithmetic.group:
            runs = np.pad(runs, [(0, 0), (0, spare), (0, 0)])
        matrices = runs.reshape(-1, groups, array.shape[3] // groups).swapaxes(0, 1)
        super().__init__(arithmetic, groups, matrices.shape[1] // arithmetic.group, matrices.shape[2], rows)
        self.view = View.of_array(self._pack(matrices))
        self.has_parts = joined.count == 1 and not self.block and arithmetic.keeps_all(array)

    def columns(self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        columns = super().columns(k, image, group, first, count)
        amend = self._joined.keep_apart(k, columns.start, k.size(self.words), k.size(first))
        return replace(columns, amend=amend)

    def _pack(self, matrices: Array) -> Array:
        return self.arithmetic.pack(matrices, self.panel)


class Narrow(Packed):
    """Float weights that stay float16 or int8 in memory, and widen in registers.

    Several groups must each have whole vectors.
    """

    def __init__(self, arithmetic: Arithmetic, array: Array, rows: Dim, groups: int = 1) -> None:
        self.stored, self.bits = array.dtype, array.itemsize * 8
        super().__init__(replace(arithmetic, widens=True), array, groups, rows)

    def columns(self, k: KernelBuilder, image: Sequence[Dim], group: Dim, first: Dim, count: Dim) -> Columns:
        columns = super().columns(k, image, group, first, count)
        return replace(columns, bits=self.bits, decode=self._decoder(k, group * self.width + first))

    def _pack(self, matrices: Array) -> Array:
        return replace(self.arithmetic, right=matrices.dtype).pack(matrices, self.panel)

    def _decoder(self, k: KernelBuilder, first: Dim) -> Decode:
        return lambda pointer, position, column: pointer.load(self.stored, self.arithmetic.lanes).cast(F32)


class Blockwise(Narrow):
    """weight = code * scale + offset, with those two for each block of the depth and each column.

    Codes below 16 take four bits: two neighbours in the depth share a byte.
    """

    def __init__(
        self, arithmetic: Arithmetic, codes: Array, scales: Array, offsets: Array, rows: Dim, groups: int = 1
    ) -> None:
        """`codes` are uint8 [depth, columns]; the others are [blocks, columns]."""
        self.block, self._has_nibbles = len(codes) // len(scales), codes.max() < 16
        super().__init__(arithmetic, codes[None, None], rows, groups)
        self.bits, lanes = 4 if self._has_nibbles else 8, arithmetic.lanes
        table = np.pad(
            np.stack([scales, offsets]).astype(F32), [(0, 0), (0, 0), (0, -codes.shape[1] % lanes)]
        )
        self.table = View.of_array(table.reshape(2, len(scales), -1, lanes).transpose(2, 1, 0, 3).copy())

    def _pack(self, matrices: Array) -> Array:
        return super()._pack(matrices[:, 0::2] | matrices[:, 1::2] << 4 if self._has_nibbles else matrices)

    def _decoder(self, k: KernelBuilder, first: Dim) -> Decode:
        table, lanes = Tensor(k, self.table), self.arithmetic.lanes

        def decode(pointer: Pointer, position: tuple[Sequence[Size], int], column: Size) -> Vector:
            (block,), phase = position
            codes = pointer.load(self.stored, lanes).cast(I32)
            if self._has_nibbles:
                codes = codes.binary("shr", 4) if phase % 2 else codes.binary("and", 15)
            vector = divide(k.size(first) + column, lanes)[0]
            return codes.cast(F32).fma(*(table.load([vector, block, part, 0], lanes) for part in (0, 1)))

        return decode


def should_join_columns(arithmetic: Arithmetic, depth: int, is_dilated: bool) -> bool:
    """Each run is padded to whole words. The longer the runs, the less that wastes."""
    return depth % arithmetic.group != 0 and not is_dilated
