"""Estimates the cycles of a chain under one tiling, from example sizes and the cache sizes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer_kernel import LayerKernel
from nnjit.compiler.graph import Shape, dims

_BEYOND_L2, _BEYOND_L1, _SLIDING = 1 / 8, 1 / 128, 1 / 16  # cycles for a byte
_PER_BAND, _PER_TASK, _PER_SHARED_STEP = 60, 150, 1500  # cycles
_USABLE = 0.75  # of a cache
_LAST_CACHE, _BEYOND_CACHES = 16, 3  # A core's share, in L2 sizes; how many times dearer memory is than that.


class Choice(NamedTuple):
    block: int
    """The channels in a task."""
    rows: int
    """The rows in a task."""
    band: int


class _Level(NamedTuple):
    """A link's figures for example sizes."""

    stage: LayerKernel
    rows: int
    width: int
    source_rows: int
    source_row_bytes: int
    rows_per_row: float
    overlap: int

    @staticmethod
    def of(link: FusedLayer, source: Shape, itemsize: int) -> _Level:
        granule = link.stage.row_granule
        spans = [link.stage.source_rows(0, n * granule) for n in (1, 2)]
        one, two = (dims.example(high - low) for low, high in spans)
        source_rows, source_width, depth = map(dims.example, source[-3:])
        rows, width = map(dims.example, link.shape[-3:-1])
        row_bytes = source_width * depth * itemsize
        return _Level(link.stage, rows, width, source_rows, row_bytes, (two - one) / granule, 2 * one - two)


class _Part(NamedTuple):
    """What one level does for some rows of a block at the chain's end."""

    level: _Level
    share: float
    """Of its channels."""
    rows: float
    source_share: float
    source_bytes: float


class Cost:
    def __init__(self, machine: Machine, chain: FusionGroup) -> None:
        self.machine, last = machine, chain.links[-1]
        # Many choices share these.
        self._parts, self.working_set = functools.cache(self._find_parts), functools.cache(self._working_set)
        itemsizes = [chain.source.dtype.itemsize, *(link.stage.reads.itemsize for link in chain.links[1:])]
        self._levels = list(map(_Level.of, chain.links, chain.shapes, itemsizes))
        self.images = max(1, dims.example(dims.product(last.shape[:-3])))
        self.height, self.width, self.channels = (max(1, dims.example(size)) for size in last.shape[-3:])
        self.source_bytes = self._levels[0].source_rows * self._levels[0].source_row_bytes
        self.arithmetic = sum(x.rows * x.width * x.stage.cycles_per_pixel for x in self._levels)
        """The cycles of one picture, without any waiting."""
        streamed = sum(view.dtype.itemsize for view in last.operands if view.varies_along(view.rank - 3))
        self._result_row_bytes = self.width * self.channels * (last.term.dtype.itemsize + streamed)

    def cycles(self, choice: Choice) -> float:
        choice = Choice(choice.block, min(choice.rows, self.height), min(choice.band, self.height))
        each, threads = self._task_cycles(choice) + self._end_cycles(choice), self.machine.threads
        tasks = self.images * -(-self.channels // choice.block) * -(-self.height // choice.rows)
        if threads == 1 or tasks == 1:
            return each * tasks
        # Threads never run quite level, and smaller tasks let the others make up for it.
        return each * (-(-tasks // threads) + 0.1) + _PER_SHARED_STEP

    def _working_set(self, block: int, band: int) -> float:
        total = 0.0
        for part in self._parts(block, band):
            pixels = int(part.rows * part.level.width)
            own = part.level.stage.working_set(pixels, part.source_bytes, part.share)
            total += own if part.level is self._levels[0] else max(own, part.source_bytes)
        return total

    def _task_cycles(self, choice: Choice) -> float:
        """Computing, and the traffic of buffers and weights."""
        caches, bands = self.machine.caches, -(-choice.rows // choice.band)
        cycles, weights, buffered = float(_PER_TASK), 0.0, 0.0
        for part in self._parts(choice.block, choice.rows):
            level, pixels = part.level, part.rows * part.level.width
            # Short bands leave register tiles half empty.
            shortfall = level.stage.tile_pixels / max(1.0, pixels / bands)
            slowdown = max(1.0, 0.7 * shortfall) + 0.1 * shortfall
            cycles += pixels * level.stage.cycles_per_pixel * part.share * slowdown + bands * _PER_BAND
            weights += level.stage.weight_bytes * part.share
            if level is not self._levels[0]:
                buffered += 2 * part.source_bytes
                slid = (bands - 1) * max(0, level.overlap) * level.source_row_bytes * part.source_share
                cycles += slid * _SLIDING
        working_set, room = self.working_set(choice.block, choice.band), _USABLE * caches.l2
        if working_set > _USABLE * caches.l1:
            cycles += buffered * _BEYOND_L1
        spilled = min(1.0, max(0.0, working_set / room - 1)) * self._distance(working_set)
        cycles += spilled * (buffered * _BEYOND_L2 + 0.2 * cycles)
        return cycles + weights * _BEYOND_L2 * (bands if working_set + weights > room else 1)

    def _end_cycles(self, choice: Choice) -> float:
        """Reading the chain's source and writing its result."""
        *_, first = self._parts(choice.block, choice.rows)
        is_split = choice.block < self.channels
        scattered = 1 + 32 / choice.block  # A narrow block defeats the processor's prefetcher.
        source = first.source_bytes * (scattered if first.source_share < 1 else 1)
        share = choice.block / self.channels
        result = choice.rows * self._result_row_bytes * share * (scattered if is_split else 1)

        def price(whole: int) -> float:
            fits = whole * self.images < self.machine.caches.l2 / 3
            is_near = fits and (self.machine.threads == 1 or not is_split)
            return _BEYOND_L1 if is_near else _BEYOND_L2 * self._distance(whole)

        return source * price(self.source_bytes) + result * price(self.height * self._result_row_bytes)

    def _distance(self, nbytes: float) -> int:
        return _BEYOND_CACHES if nbytes > _LAST_CACHE * self.machine.caches.l2 else 1

    def _find_parts(self, block: int, rows: float) -> list[_Part]:
        """From the last level back."""
        share, parts = block / self.channels, []
        for level in reversed(self._levels):
            source_share = share if level.stage.is_channelwise else 1.0
            source_rows = rows * level.rows_per_row + level.overlap
            source_bytes = source_rows * level.source_row_bytes * source_share
            parts.append(_Part(level, share, rows, source_share, source_bytes))
            share, rows = source_share, min(source_rows, level.source_rows)
        return parts
