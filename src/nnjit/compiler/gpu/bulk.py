"""Loads by the copy engine (TMA) of compute capability 9.0, which one thread starts for a whole tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.compiler.gpu.index import Index, common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.tensors import even_runs
from nnjit.compiler.gpu.tiles import Matrix
from nnjit.compiler.graph import Dim, dims
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES
from nnjit.devices.tensor_map import ROW_BYTES, TensorMap

_MOST_BATCH_AXES = 3
_LONGEST_REACH, _LONGEST_STRIDE = 127, 8
"""Of a window that the copy engine gathers."""


def can_load_in_bulk(matrix: Matrix) -> bool:
    view, window = matrix.view, matrix.window
    chunk, batch = VECTOR_BYTES // view.dtype.itemsize, even_runs(view, range(matrix.batch_rank))
    is_aligned = view.has_dense_rows and common_width(chunk, view.offset, *view.strides[:-1]) == chunk
    if not (
        is_aligned and all(map(dims.is_sure, view.strides)) and isinstance(matrix.depth, int) and matrix.depth
    ):
        return False
    if window is None:
        rows = even_runs(view, range(matrix.batch_rank, view.rank - 1))
        return len(rows) == 1 and rows[0][1] != 0 and sum(step != 0 for _, step in batch) <= _MOST_BATCH_AXES
    reaches = [*window.spans, *(n for pair in window.pads for n in pair)]
    return (
        len(window.kernel) <= 2
        and all(isinstance(n, int) and n <= _LONGEST_REACH for n in reaches)
        and max(window.strides) <= _LONGEST_STRIDE
        and not (batch or (matrix.fill and window.is_padded))
        and view.shape[-1] * view.dtype.itemsize % ROW_BYTES == 0
    )


def bulk_loader(k: Kernel, matrix: Matrix, rows: int, lanes: int = 2) -> BoxLoader | WindowLoader:
    """Return what copies `rows` rows of the matrix at a time. What lies outside it arrives as zeros."""
    return (
        WindowLoader(k, matrix, matrix.window, rows) if matrix.window else BoxLoader(k, matrix, rows, lanes)
    )


class _Axis(NamedTuple):
    """An axis of a tensor map, and a box's side along it. The stride counts elements."""

    size: Dim
    stride: Dim
    box: int = 1


class BoxLoader:
    """With `lanes` over 2, the rows arrive in the order of `WarpCores.column_at`, which takes three axes."""

    def __init__(self, k: Kernel, matrix: Matrix, rows: int, lanes: int = 2) -> None:
        self.k, view = k, matrix.view
        self._batch = even_runs(view, range(matrix.batch_rank))
        ((count, stride),) = even_runs(view, range(matrix.batch_rank, view.rank - 1))
        within = [_Axis(2, stride, 2), _Axis(4, stride * lanes, 4), _Axis(lanes // 2, stride * 2, lanes // 2)]
        self._within, self._block = (within, 4 * lanes) if lanes > 2 else ([], 1)
        axes = [
            _Axis(matrix.depth, 1, ROW_BYTES // view.dtype.itemsize),
            *self._within,
            _Axis(count // self._block, stride * self._block, rows // self._block),
            *(_Axis(size, step) for size, step in self._batch if step != 0),
        ]
        self._map = _declare(k, view, axes, [axis.box for axis in axes])

    def locate(self, batch: Index, row: Index) -> list[Index]:
        """Return the corner of the boxes that begin with this row, but for their depth."""
        digits = self.k.digits(batch, [size for size, _ in self._batch])
        outer = [digit for digit, (_, step) in zip(digits, self._batch, strict=True) if step != 0]
        return [*[0] * len(self._within), row // self._block, *outer]

    def load(self, to: str, barrier: str, corner: Sequence[Index], start: Index, groups: int = 1) -> None:
        """Start the copy of the depth from `start` on, into the first `groups` groups of the cluster."""
        self.k.line(
            f"copy_box<{groups}>({to}, {barrier}, {self._map}, {', '.join(map(str, [start, *corner]))});"
        )


class WindowLoader:
    """Gathers one tap of neighbouring windows. A window of one axis slides over a picture of one row."""

    def __init__(self, k: Kernel, matrix: Matrix, window: Window, rows: int) -> None:
        self.k, self._matrix, view = k, matrix, matrix.view
        if is_flat := len(window.kernel) == 1:
            window = Window.of(
                (1, *window.kernel), (1, *window.strides), (1, *window.dilations), [(0, 0), *window.pads]
            )
        self._window, self._flat = window, [1] * is_flat
        axes = [*map(_Axis, view.shape[matrix.batch_rank :], view.strides[matrix.batch_rank :])]
        axes[1:1] = [_Axis(1, 0)] * is_flat
        lower = [-int(before) for before, _ in window.pads]
        upper = [int(after) - span + 1 for (_, after), span in zip(window.pads, window.spans, strict=True)]
        sliding = [*lower[::-1], *upper[::-1], *window.strides[::-1]]
        self._map = _declare(k, view, axes[::-1], [ROW_BYTES // view.dtype.itemsize, rows], sliding)

    def locate(self, batch: Index, row: Index) -> list[Index]:
        """Return the column, the row and the image at which this row's window begins."""
        k, window, (images, *space) = self.k, self._window, self._matrix.row_shape
        image, *place = k.digits(row, [images, *self._flat, *space])
        axes = zip(place, window.strides, window.pads, strict=True)
        return [image, *(k.index(i * stride + k.size(-before)) for i, stride, (before, _) in axes)][::-1]

    def load(self, to: str, barrier: str, corner: Sequence[Index], start: Index, groups: int = 1) -> None:
        *taps, channel = self.k.digits(start, [*self._window.kernel, self._matrix.view.shape[-1]])
        moves = [tap * gap for tap, gap in zip(taps, self._window.dilations, strict=True)]
        arguments = ", ".join(map(str, [to, barrier, self._map, channel, *corner, *moves[::-1]]))
        self.k.line(f"copy_windows<{groups}>({arguments});")


def _declare(
    k: Kernel, view: View, axes: Sequence[_Axis], box: Sequence[int], sliding: Sequence[int] = ()
) -> str:
    """Return the name of a new tensor map. Even its fixed sizes are arguments, for the host to read."""

    def argument(size: Dim) -> int:
        k.sizes.setdefault(size, f"n{len(k.sizes)}")
        return [*k.sizes].index(size)

    name, itemsize = k.pointer(view), view.dtype.itemsize
    shape, strides = [argument(x.size) for x in axes], [argument(x.stride * itemsize) for x in axes[1:]]
    k.maps.append(TensorMap([*k.pointers.values()].index(name), itemsize, box, shape, strides, sliding))
    return f"m{len(k.maps) - 1}"
