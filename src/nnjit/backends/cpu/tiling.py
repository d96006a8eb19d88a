"""The cost rule that cuts a sequence of stages into chains, and each chain into tasks and bands.

It sees only shapes, cache sizes and the thread count. Its choices never change a result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnjit.backends.cpu.chain import Link, Tiling
from nnjit.backends.cpu.kernels.frame import Machine
from nnjit.graph import Shape, dims

# All in cycles, or cycles per byte.
_BEYOND_L2, _BEYOND_L1 = 1 / 8, 1 / 128
_PER_BAND, _PER_TASK, _PER_SHARED_STEP = 60, 150, 1500
_LONGEST_TASK = 50e6  # so that a run can pause often enough


@dataclass(frozen=True)
class _Layer:
    """A link's figures for example sizes."""

    link: Link
    rows: int
    width: int
    source_rows: int
    source_row_bytes: int
    rows_per_row: float
    overlap: int


class Estimate:
    """Chooses the tiling of one chain."""

    def __init__(self, machine: Machine, source: Shape, itemsize: int, links: Sequence[Link]) -> None:
        self.machine, self.links, self.shape = machine, links, links[-1].shape
        self.layers: list[_Layer] = []
        for link, shape in zip(links, [source, *(link.shape for link in links)], strict=False):
            granule = link.stage.row_granule
            one, two = (
                dims.example(high - low)
                for low, high in (link.stage.source_rows(0, n * granule) for n in (1, 2))
            )
            rows, width, channels = map(dims.example, shape[-3:])
            row_bytes = width * channels * (link.stage.reads.itemsize if self.layers else itemsize)
            size = map(dims.example, link.shape[-3:-1])
            self.layers.append(_Layer(link, *size, rows, row_bytes, (two - one) / granule, 2 * one - two))  # type: ignore[call-arg]
        self.images = max(1, dims.example(dims.product(self.shape[:-3])))
        self.height, width, self.channels = (max(1, dims.example(size)) for size in self.shape[-3:])
        streamed = [view for view in links[-1].operands if view.varies_along(view.rank - 3)]
        self.result_row_bytes = (
            width * self.channels * (links[-1].term.dtype.itemsize + sum(v.dtype.itemsize for v in streamed))
        )
        self.granule = links[-1].stage.row_granule
        if width < links[-1].stage.tile_pixels and self.granule == 1:
            self.granule = links[-1].stage.tile_pixels // math.gcd(width, links[-1].stage.tile_pixels)
        self.cycles, self._choice = min((self._cycles(*option), option) for option in self._options())

    @property
    def tiling(self) -> Tiling:
        block, rows, band = self._choice
        height, parts = self.shape[-3], -(-self.height // rows)
        weights, source = sum(link.stage.weight_bytes for link in self.links), self.layers[0]
        tiling = Tiling(
            band if band < rows else None,
            rows if parts > 1 else None,
            block if block < self.channels else None,
            blocks_outermost=weights > source.source_rows * source.source_row_bytes,
        )
        if isinstance(height, int):
            return tiling
        # Other sizes than the example's: bands as tall as the cache allows, and more tasks for more rows.
        while (
            band >= rows
            and band < 1 << 10
            and self._working_set(block, 2 * band) < self.machine.caches.l2 * 0.6
        ):
            band, rows = 2 * band, 2 * band
        task_rows = dims.minimum(dims.round_up(dims.ceil_div(height, parts), self.granule), 8 * band)
        return replace(tiling, band=band, task_rows=task_rows)

    def _options(self) -> Iterator[tuple[int, int, int]]:
        """Channels in a block, rows in a task and rows in a band."""
        units, threads = -(-self.height // self.granule), self.machine.threads
        work = sum(layer.rows * layer.width * layer.link.stage.cycles_per_pixel for layer in self.layers)
        for block in self._blocks():
            others = self.images * -(-self.channels // block)
            fewest = math.ceil(work * block / self.channels / _LONGEST_TASK) or 1
            wanted = {1} | {-(-threads * n // others) for n in (1, 2, 4) if threads > 1}
            for rows in {-(-units // max(parts, fewest)) for parts in wanted}:
                for band in {
                    -(-rows // -(-rows // n)) for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, rows)
                }:
                    yield block, rows * self.granule, band * self.granule

    def _blocks(self) -> list[int]:
        """Channelwise stages need a block of known width, which must therefore divide the channels."""
        split = []
        for link in reversed(self.links):
            split.append(link.stage)
            if not link.stage.is_channelwise:
                break
        granule = math.lcm(*(stage.channel_granule for stage in split))
        is_static = isinstance(self.shape[-1], int)
        if not granule or (split[0].is_channelwise and (not is_static or self.channels % granule)):
            return [self.channels]
        units, threads = -(-self.channels // granule), self.machine.threads
        if split[0].is_channelwise:
            return [n * granule for n in range(1, units + 1) if units % n == 0]
        counts = {1, 2, 4, 8, 16, 64, threads, 2 * threads, 4 * threads}
        return sorted({min(-(-units // count) * granule, self.channels) for count in counts})

    def _bands(self, block: int, rows: float) -> Iterator[tuple[_Layer, float, float, float, float]]:
        """From the last layer back: its share of the channels and its rows, then its source's."""
        share = block / self.channels
        for layer in reversed(self.layers):
            source_share = share if layer.link.stage.is_channelwise else 1.0
            source_rows = rows * layer.rows_per_row + layer.overlap
            yield layer, share, rows, source_share, source_rows
            share, rows = source_share, min(source_rows, layer.source_rows)

    def _working_set(self, block: int, band: int) -> float:
        total = 0.0
        for layer, share, rows, source_share, source_rows in self._bands(block, band):
            source = source_rows * layer.source_row_bytes * source_share
            own = layer.link.stage.working_set(int(rows * layer.width), source, share)
            total += own if layer is self.layers[0] else max(own, source)
        return total

    def _cycles(self, block: int, rows: int, band: int) -> float:
        caches, threads = self.machine.caches, self.machine.threads
        rows, band = min(rows, self.height), min(band, self.height)
        bands, blocks, parts = -(-rows // band), -(-self.channels // block), -(-self.height // rows)
        working_set = self._working_set(block, band)
        cycles, weights, buffered, source = float(_PER_TASK), 0.0, 0.0, 0.0
        for layer, share, count, source_share, source_rows in self._bands(block, rows):
            stage, row_bytes = layer.link.stage, layer.source_row_bytes * source_share
            pixels = max(1.0, count * layer.width / bands)
            ragged = max(1.0, 0.7 * stage.tile_pixels / pixels) + 0.1 * stage.tile_pixels / pixels
            cycles += count * layer.width * stage.cycles_per_pixel * share * ragged + bands * _PER_BAND
            weights += stage.weight_bytes * share
            source = source_rows * row_bytes * (1 if source_share == 1 else 1 + 128 / (block * 4))
            if layer is not self.layers[0]:
                buffered += 2 * source_rows * row_bytes
                cycles += (bands - 1) * max(0, layer.overlap) * row_bytes / 16
        room = 0.75 * caches.l2
        spilled = min(1.0, max(0.0, working_set / room - 1))
        cycles += buffered * (_BEYOND_L1 if working_set > 0.75 * caches.l1 else 0)
        cycles += spilled * (buffered * _BEYOND_L2 + 0.2 * cycles)
        cycles += weights * _BEYOND_L2 * (bands if working_set + weights > room else 1)
        for nbytes, whole in [
            (source, self.layers[0].source_rows * self.layers[0].source_row_bytes),
            (
                rows
                * self.result_row_bytes
                * block
                / self.channels
                * (1 if blocks == 1 else 1 + 128 / (block * 4)),
                self.height * self.result_row_bytes,
            ),
        ]:
            is_near = whole * self.images < caches.l2 / 3 and (threads == 1 or blocks == 1)
            cycles += nbytes * (_BEYOND_L1 if is_near else _BEYOND_L2)
        tasks = self.images * blocks * parts
        if threads == 1 or tasks == 1:
            return cycles * tasks
        # Threads never run quite level, and smaller tasks let the others make up for it.
        return cycles * (-(-tasks // threads) + 0.1) + _PER_SHARED_STEP
