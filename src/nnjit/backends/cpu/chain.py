"""The driver of stages: it runs a chain of them band by band, so that what passes between stays in cache.

Between two stages lies a buffer of rows in the thread's scratch, with the next stage's padding written out.
So no kernel knows of edges. Rows that two bands share slide to the top, and are not computed again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nnjit.backends.cpu.kernels.frame import Frame
from nnjit.backends.cpu.kernels.nest import Nest
from nnjit.backends.cpu.kernels.scalars import Epilogue
from nnjit.backends.cpu.kernels.stage import Copy, Region, Stage
from nnjit.codegen.index import Size, larger, less, smaller
from nnjit.graph import Dim, Origin, Shape, TensorType, dims, product
from nnjit.ops.terms import Term, input_term, literal
from nnjit.plan.views import View


@dataclass(frozen=True)
class Link:
    """A stage with its epilogue. `shape` is the result's: [*batch, rows, columns, channels]."""

    stage: Stage
    shape: Shape
    term: Term
    operands: tuple[View, ...] = ()
    label: str = ""
    origins: tuple[Origin, ...] = ()
    flops: Dim = 0


@dataclass(frozen=True)
class Tiling:
    """A task is one picture's `task_rows` rows of `block` channels; `None` means all of them."""

    band: int | None
    task_rows: Dim | None
    block: int | None
    blocks_outermost: bool = False


@dataclass(frozen=True)
class Chain:
    source: View
    links: tuple[Link, ...]
    target: View

    def emit(self, k: Frame, tiling: Tiling) -> Dim:
        """Emit one task, and return the number of tasks."""
        *batch, height, _, channels = self.target.shape
        parts = (
            dims.ceil_div(height, dims.maximum(tiling.task_rows, 1)) if tiling.task_rows is not None else 1
        )
        blocks = dims.ceil_div(channels, tiling.block) if tiling.block else 1
        if tiling.blocks_outermost:
            block, *image, part = k.task_indices([blocks, *batch, parts])
        else:
            *image, part, block = k.task_indices([*batch, parts, blocks])
        first_channel, count = k.dim(block * (tiling.block or 0)), channels
        if tiling.block:
            count = (
                tiling.block
                if channels % tiling.block == 0
                else dims.minimum(tiling.block, channels - first_channel)
            )
        task_rows = height if tiling.task_rows is None else tiling.task_rows
        first_row = part * k.size(task_rows)
        end = first_row + k.size(task_rows)
        end = end if height % task_rows == 0 or parts == 1 else smaller(end, k.size(height))
        _Task(
            k, self, tuple(map(k.dim, image)), (first_channel, count), tiling.band or task_rows, task_rows
        ).emit(first_row, k.size(height) if parts == 1 else end, is_banded=tiling.band is not None)
        return product([*batch, parts, blocks])


class _Task:
    def __init__(
        self,
        k: Frame,
        chain: Chain,
        image: tuple[Dim, ...],
        channels: tuple[Dim, Dim],
        band: Dim,
        task_rows: Dim,
    ) -> None:
        self.k, self.chain, self.image, self.band, self.task_rows = k, chain, image, band, task_rows
        # For the source and then each link's result: the channels of this task, and the most rows at a time.
        self.channels, self.capacities = [channels], [band]
        for link, shape in zip(reversed(chain.links), reversed(self._shapes[:-1]), strict=True):
            self.channels.insert(0, self.channels[0] if link.stage.is_channelwise else (0, shape[-1]))
            low, high = link.stage.source_rows(0, self.capacities[0])
            self.capacities.insert(0, high - low)
        self.buffers = {index: self._buffer(index) for index in range(1, len(chain.links))}

    @property
    def _shapes(self) -> list[Shape]:
        return [self.chain.source.shape, *(link.shape for link in self.chain.links)]

    def emit(self, first: Size, end: Size, is_banded: bool) -> None:
        k, last = self.k, len(self.chain.links)
        if not is_banded:
            self._produce(last, first, end, {})
            return
        # The rows that each buffer holds; at first, none that any band needs.
        sliding = [index for index in self.buffers if self._slides(index)]
        held: list[Any] = [k.variable(-(1 << 40)) for _ in range(2 * len(sliding))]
        with k.loop(first, end, k.size(self.band), held) as row:
            is_whole = self.task_rows % self.band == 0 and self.chain.target.shape[-3] % self.band == 0
            stop = row + k.size(self.band) if is_whole else smaller(row + k.size(self.band), end)
            state = {index: held[2 * n : 2 * n + 2] for n, index in enumerate(sliding)}
            self._produce(last, row, stop, state)
            held[:] = [k.variable(bound) for index in sliding for bound in state[index]]

    def _produce(
        self, index: int, first: Size, end: Size, held: dict[int, list[Size]], target: View | None = None
    ) -> None:
        """Compute rows of link `index`, counted from 1, after those that it needs of the link before."""
        k, link = self.k, self.chain.links[index - 1]
        row, rows = k.dim(first), k.dim(end - first)
        low, high = link.stage.source_rows(row, row + rows)
        if index == 1:
            source = self._part(self.chain.source, 0, low, high - low)
        else:
            self._refill(index - 1, k.size(low), k.size(high), held)
            source = self.buffers[index - 1].narrow(0, 0, high - low)
        operands = tuple(self._part(operand, index, row, rows) for operand in link.operands)
        if target is None:
            term, target = link.term, self._part(self.chain.target, index, row, rows)
        else:
            term = self.chain.links[index].stage.prepare(link.term)
        height, multiple_of = self.chain.target.shape[-3], None
        is_level = all(later.stage.source_rows(0, 1) == (0, 1) for later in self.chain.links[index:])
        if (
            is_level
            and isinstance(self.band, int)
            and isinstance(height, int)
            and self.task_rows % self.band == 0
        ):
            multiple_of = (self.band, height % self.band)
        epilogue = Epilogue(term, operands, target.narrow(0, 0, rows))
        link.stage.emit(
            k,
            Region(
                source, epilogue, self.image, self.channels[index][0], self.capacities[index - 1], multiple_of
            ),
        )

    def _refill(self, index: int, low: Size, high: Size, held: dict[int, list[Size]]) -> None:
        """Make the buffer after link `index` hold the rows from `low` to `high`."""
        k, buffer, reader = self.k, self.buffers[index], self.chain.links[index].stage
        height, width = self.chain.links[index - 1].shape[-3:-1]
        fresh = low
        if index in held:
            old_low, old_high = held[index]
            fresh = larger(low, old_high)
            with k.loop(0, fresh - low) as kept:
                self._map(None, buffer.item(k.dim(kept + low - old_low)), buffer.item(k.dim(kept)))
            held[index] = [low, high]
        (top, bottom), (left, right) = reader.window.pads
        first = fresh if top == 0 else smaller(larger(fresh, 0), high)
        end = high if bottom == 0 else larger(smaller(high, k.size(height)), first)
        inside = buffer.narrow(0, k.dim(first - low), k.dim(end - first))
        borders = [inside.narrow(1, 0, left), inside.narrow(1, left + width, right)]
        borders += [buffer.narrow(0, k.dim(a - low), k.dim(b - a)) for a, b in ((fresh, first), (end, high))]
        for border in borders:
            self._map(literal(reader.fill, buffer.dtype), None, border)
        earlier = [n for n in held if n < index]
        carried: list[Any] = [k.variable(bound) for n in earlier for bound in held[n]]
        with k.when(less(first, end), carried):
            self._produce(index, first, end, held, inside.narrow(1, left, width))
            carried[:] = [k.variable(bound) for n in earlier for bound in held[n]]
        held.update({n: carried[2 * i : 2 * i + 2] for i, n in enumerate(earlier)})

    def _map(self, term: Term | None, source: View | None, target: View) -> None:
        if 0 not in target.shape:
            sources = [source] if source else []
            Nest.plan(term or input_term(0, target.dtype), (), sources, target, self.k.target.lanes).emit(
                self.k
            )

    def _slides(self, index: int) -> bool:
        """Copying rows from the source again costs no more than sliding them."""
        window = self.chain.links[index].stage.window
        return window.spans[0] > window.strides[0] and not isinstance(self.chain.links[index - 1].stage, Copy)

    def _buffer(self, index: int) -> View:
        reader, channels = self.chain.links[index].stage, self.channels[index][1]
        width = self._shapes[index][-2] + sum(reader.window.pads[1])
        room = TensorType(
            reader.reads, (self.capacities[index], width, dims.round_up(channels, reader.source_granule))
        )
        storage = self.k.scratch(room.nbytes)
        if index == 1 and reader.keeps_planes(self.chain.source):
            planes = room.with_shape([room.shape[axis] for axis in (0, 2, 1)])
            return View.dense(storage, planes).transpose((0, 2, 1))
        return View.dense(storage, room).narrow(2, 0, channels)

    def _part(self, view: View, index: int, row: Dim, rows: Dim) -> View:
        for position in self.image:
            view = view.item(position)
        return view.narrow(0, row, rows).narrow(2, *self.channels[index])
