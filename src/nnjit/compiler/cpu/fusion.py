"""The driver of kernels: it runs a group of them band by band, so that what passes between stays in cache.

Between two kernels lies a buffer of rows in the thread's scratch, with the next kernel's padding written out.
So no kernel knows of edges. Rows that two bands share slide to the top, and are not computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnjit.compiler.cpu.choices import UNTUNED, Choices
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.layer_kernel import Copy, LayerKernel, Region
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Dim, Origin, Shape, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, larger, less, smaller
from nnjit.compiler.ops.terms import Term, input_term, literal
from nnjit.compiler.views import View

_NO_ROW = -(1 << 40)
_OVERREAD = 4  # A matmul's last word may reach this many bytes past a row, with weights of zero.


@dataclass(frozen=True)
class FusedLayer:
    """A kernel with its epilogue. `shape` is the result's: [*batch, rows, columns, channels]."""

    kernel: LayerKernel
    shape: Shape
    term: Term
    operands: tuple[View, ...] = ()
    label: str = ""
    origins: tuple[Origin, ...] = ()
    flops: Dim = 0
    choices: Choices = UNTUNED


@dataclass(frozen=True)
class Tiling:
    """A task is one feature map's `task_rows` rows of `block` channels; `None` means all of them."""

    band: int | None
    task_rows: Dim | None
    block: Dim | None
    widest_block: int = 0
    blocks_outermost: bool = False


@dataclass(frozen=True)
class FusionGroup:
    source: View
    layers: tuple[FusedLayer, ...]
    target: View

    @property
    def shapes(self) -> list[Shape]:
        """Those of the source and of each layer's result. A *level* is an index into this list."""
        return [self.source.shape, *(layer.shape for layer in self.layers)]


def emit_group(k: KernelBuilder, group: FusionGroup, tiling: Tiling) -> Dim:
    """Emit one task, and return the number of tasks."""
    *batch, height, _, channels = group.target.shape
    parts = 1 if tiling.task_rows is None else dims.ceil_div(height, dims.maximum(tiling.task_rows, 1))
    blocks = dims.ceil_div(channels, tiling.block) if tiling.block is not None else 1
    if tiling.blocks_outermost:
        block, *image, part = k.task_indices([blocks, *batch, parts])
    else:
        *image, part, block = k.task_indices([*batch, parts, blocks])
    rows = _share(k.dim(part), tiling.task_rows, height)
    _Task(k, group, tiling, image, _share(k.dim(block), tiling.block, channels)).emit(*rows)
    return product([*batch, parts, blocks])


def _share(index: Dim, length: Dim | None, total: Dim) -> tuple[Dim, Dim]:
    """The start and the size of part `index`, where all but the last have `length` items."""
    if length is None:
        return 0, total
    return index * length, length if total % length == 0 else dims.minimum(length, total - index * length)


class _Task:
    def __init__(
        self,
        k: KernelBuilder,
        group: FusionGroup,
        tiling: Tiling,
        image: Sequence[Size],
        channels: tuple[Dim, Dim],
    ) -> None:
        self.k, self.group, self.tiling, self.image = k, group, tiling, tuple(map(k.dim, image))
        self.height = group.target.shape[-3]
        self.task_rows = self.height if tiling.task_rows is None else tiling.task_rows
        # For each level: this task's channels, and the most rows at a time.
        self.channels, self.capacities = [channels], [self._tallest_band()]
        for layer, source in zip(reversed(group.layers), reversed(group.shapes[:-1]), strict=True):
            self.channels.insert(0, self.channels[0] if layer.kernel.is_channelwise else (0, source[-1]))
            low, high = layer.kernel.source_rows(0, self.capacities[0])
            self.capacities.insert(0, high - low)
        self.buffers = {level: self._buffer(level) for level in range(1, len(group.layers))}
        self.sliding = [level for level in self.buffers if tiling.band and self._slides(level)]
        self.held: list[Any] = [k.variable(_NO_ROW)] * (2 * len(self.sliding))
        """The first row and the end of what each sliding buffer holds."""

    def emit(self, first_row: Dim, rows: Dim) -> None:
        k, band, last = self.k, self.tiling.band, len(self.group.layers)
        first = k.size(first_row)
        end = first + k.size(rows)
        if band is None:
            self._produce(last, first, end)
            return
        is_even = self.height % band == 0 and self.task_rows % band == 0
        with k.loop(first, end, band, self.held) as row:
            self._produce(last, row, row + band if is_even else smaller(row + band, end))

    def _tallest_band(self) -> Dim:
        """Rows of open length may far outgrow the example's, so buffers hold no more than a task has."""
        band = self.tiling.band or self.task_rows
        has_fixed_rows = all(isinstance(size, int) for shape in self.group.shapes for size in shape[-2:])
        return band if has_fixed_rows else dims.minimum(dims.minimum(band, self.height), self.task_rows)

    def _produce(self, level: int, first: Size, end: Size, buffer: View | None = None) -> None:
        """Compute these rows of a level, after those that they need of the level before."""
        k, layers = self.k, self.group.layers
        layer, row, rows = layers[level - 1], k.dim(first), k.dim(end - first)
        low, high = layer.kernel.source_rows(row, row + rows)
        if level == 1:
            source = self._part(self.group.source, 0, low, high - low)
        else:
            self._refill(level - 1, k.size(low), k.size(high))
            source = self.buffers[level - 1].narrow(0, 0, high - low)
        operands = tuple(self._part(operand, level, row, rows) for operand in layer.operands)
        if buffer is None:
            epilogue = Epilogue(layer.term, operands, self._part(self.group.target, level, row, rows))
        else:
            epilogue = Epilogue(layers[level].kernel.prepare(layer.term), operands, buffer.narrow(0, 0, rows))
        is_split = self.tiling.block is not None and self.channels[level] is self.channels[-1]
        block = self.tiling.widest_block if is_split else None
        place = self.image, row, self.channels[level][0], block
        capacities = self.capacities[level - 1], self.capacities[level]
        layer.kernel.emit(k, Region(source, epilogue, *place, *capacities, self._rows_form(level)))

    def _refill(self, level: int, low: Size, high: Size) -> None:
        """Make a level's buffer hold the rows from `low` to `high`."""
        k, buffer, reader = self.k, self.buffers[level], self.group.layers[level].kernel
        height, width = self.group.shapes[level][-3:-1]
        fresh = self._slide(level, low, high) if level in self.sliding else low
        (top, bottom), (left, right) = reader.window.pads
        first = fresh if top == 0 else smaller(larger(fresh, 0), high)
        end = high if bottom == 0 else larger(smaller(high, k.size(height)), first)
        above, inside, below = (
            buffer.narrow(0, k.dim(start - low), k.dim(stop - start))
            for start, stop in ((fresh, first), (first, end), (end, high))
        )
        for border in (above, inside.narrow(1, 0, left), inside.narrow(1, left + width, right), below):
            self._map(literal(reader.fill, buffer.dtype), [], border)
        with k.when(less(first, end), self.held):
            self._produce(level, first, end, inside.narrow(1, left, width))

    def _slide(self, level: int, low: Size, high: Size) -> Size:
        """Keep the rows that the last band left, and return the first that is missing."""
        k, buffer, slot = self.k, self.buffers[level], 2 * self.sliding.index(level)
        old_low, old_high = self.held[slot : slot + 2]
        fresh = larger(low, old_high)
        with k.loop(0, fresh - low) as row:
            kept = buffer.item(k.dim(row + low - old_low))
            self._map(input_term(0, buffer.dtype), [kept], buffer.item(k.dim(row)))
        self.held[slot : slot + 2] = k.variable(low), k.variable(high)
        return fresh

    def _map(self, term: Term, sources: list[View], target: View) -> None:
        if 0 not in target.shape:
            LoopNest.plan(term, (), sources, target, self.k.target.lanes).emit(self.k)

    def _slides(self, level: int) -> bool:
        """Copying rows from the source again costs no more than sliding them."""
        writer, reader = (layer.kernel for layer in self.group.layers[level - 1 : level + 1])
        return reader.window.spans[0] > reader.window.strides[0] and not isinstance(writer, Copy)

    def _rows_form(self, level: int) -> tuple[int, int] | None:
        """(m, r) if every band of this level has a multiple of m rows, or r more than one."""
        keeps_rows = all(
            layer.kernel.source_rows(0, 2) == (0, 2) and layer.kernel.window.pads[0] == (0, 0)
            for layer in self.group.layers[level:]
        )
        band = self.tiling.band
        has_whole_bands = band and (self.tiling.task_rows is None or self.task_rows % band == 0)
        return (
            (band, self.height % band)
            if keeps_rows and band and has_whole_bands and isinstance(self.height, int)
            else None
        )

    def _buffer(self, level: int) -> View:
        reader, channels = self.group.layers[level].kernel, self.channels[level][1]
        width = self.group.shapes[level][-2] + sum(reader.window.pads[1])
        room = TensorType(reader.reads, (self.capacities[level], width, channels))
        storage = self.k.scratch(room.nbytes + _OVERREAD)
        if reader.needs_planes or (level == 1 and reader.keeps_planes(self.group.source)):
            planes = room.with_shape((self.capacities[level], channels, width))
            return View.dense(storage, planes).transpose((0, 2, 1))
        return View.dense(storage, room)

    def _part(self, view: View, level: int, row: Dim, rows: Dim) -> View:
        for position in self.image:
            view = view.item(position)
        return view.narrow(0, row, rows).narrow(2, *self.channels[level])
