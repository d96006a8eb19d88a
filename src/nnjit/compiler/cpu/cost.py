"""Estimates the cycles of a group under one tiling, from example sizes and the cache sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer_kernel import LayerKernel
from nnjit.compiler.graph import Array, Shape, dims
from nnjit.compiler.program import THREAD_COUNTS

_BEYOND_L2, _BEYOND_L1, _SLIDING = 1 / 8, 1 / 128, 1 / 16  # cycles for a byte
_PER_BAND, _PER_TASK, _PER_SHARED_STEP = 60, 150, 1500  # cycles
_LONGEST_TASK = 50e6  # cycles, so that a run can pause often enough
_THREADS = np.array(THREAD_COUNTS)
_USABLE = 0.75  # of a cache
_LAST_CACHE, _BEYOND_CACHES = 16, 3  # A core's share, in L2 sizes; how many times dearer memory is than that.


class _Level(NamedTuple):
    """A layer's figures for example sizes."""

    kernel: LayerKernel
    rows: int
    width: int
    source_rows: int
    source_row_bytes: int
    rows_per_row: float
    overlap: int

    @staticmethod
    def of(layer: FusedLayer, source: Shape, itemsize: int) -> _Level:
        granule = layer.kernel.row_granule
        spans = [layer.kernel.source_rows(0, n * granule) for n in (1, 2)]
        one, two = (dims.example(high - low) for low, high in spans)
        source_rows, source_width, depth = map(dims.example, source[-3:])
        rows, width = map(dims.example, layer.shape[-3:-1])
        row_bytes = source_width * depth * itemsize
        return _Level(layer.kernel, rows, width, source_rows, row_bytes, (two - one) / granule, 2 * one - two)


class _Part(NamedTuple):
    """What one level does for some rows of a block at the group's end."""

    level: _Level
    share: Any
    """Of its channels."""
    rows: Any
    source_share: Any
    source_bytes: Any


class Cost:
    """Takes arrays of choices, which broadcast: the channels in a task, its rows, and the rows in a band."""

    def __init__(self, machine: Machine, group: FusionGroup) -> None:
        self._caches, last = machine.caches, group.layers[-1]
        itemsizes = [
            group.source.dtype.itemsize,
            *(layer.kernel.reads.itemsize for layer in group.layers[1:]),
        ]
        self._levels = list(map(_Level.of, group.layers, group.shapes, itemsizes))
        self.images = max(1, dims.example(dims.product(last.shape[:-3])))
        self.height, self.width, self.channels = (max(1, dims.example(size)) for size in last.shape[-3:])
        self.source_bytes = self._levels[0].source_rows * self._levels[0].source_row_bytes
        streamed = sum(view.dtype.itemsize for view in last.operands if view.varies_along(view.rank - 3))
        self._result_row_bytes = self.width * self.channels * (last.term.dtype.itemsize + streamed)

    def cycles(self, block: Array, rows: Array, band: Array) -> Any:
        """Return the cycles of each choice, with a last axis for `THREAD_COUNTS`."""
        rows, band = np.minimum(rows, self.height), np.minimum(band, self.height)
        parts = self._parts(block, rows)
        each = self._task_cycles(parts, block, rows, band)
        each = np.where(each > _LONGEST_TASK, each * 1.2, each)
        tasks = self.images * -(-self.channels // block) * -(-self.height // rows)
        alone = (each + self._end_cycles(parts[-1], block, rows, False)) * tasks
        each = each + self._end_cycles(parts[-1], block, rows, block < self.channels)
        # Threads never run quite level, and smaller tasks let the others make up for it.
        shared = each[..., None] * (-(-tasks[..., None] // _THREADS) + 0.1) + _PER_SHARED_STEP
        return np.where((tasks[..., None] == 1) | (_THREADS == 1), alone[..., None], shared)

    def rows_within(self, cycles: float, block: int) -> int:
        """Return about how many rows of a block take so many cycles to compute."""
        rows = self._levels[-1].kernel.row_granule * 64
        parts = self._parts(block, rows)
        each = sum(x.rows * x.level.width * x.level.kernel.cycles_per_pixel * x.share for x in parts) / rows
        return int(cycles / max(each, 1))

    def working_set(self, block: Any, band: Any) -> Any:
        total = 0.0
        for part in self._parts(block, band):
            own = part.level.kernel.working_set(part.rows * part.level.width, part.source_bytes, part.share)
            total = total + (own if part.level is self._levels[0] else np.maximum(own, part.source_bytes))
        return total

    def _task_cycles(self, parts: list[_Part], block: Array, rows: Array, band: Array) -> Any:
        """Return the cycles of computing, and of the traffic of buffers and weights."""
        caches, bands = self._caches, -(-rows // band)
        cycles, weights, buffered = _PER_TASK, 0.0, 0.0
        for part in parts:
            level, pixels = part.level, part.rows * part.level.width
            # Short bands leave register tiles half empty.
            shortfall = level.kernel.tile_pixels / np.maximum(1.0, pixels / bands)
            slowdown = np.maximum(1.0, 0.7 * shortfall) + 0.1 * shortfall
            cycles = (
                cycles + pixels * level.kernel.cycles_per_pixel * part.share * slowdown + bands * _PER_BAND
            )
            weights = weights + level.kernel.weight_bytes * part.share
            if level is not self._levels[0]:
                buffered = buffered + 2 * part.source_bytes
                slid = (bands - 1) * max(0, level.overlap) * level.source_row_bytes * part.source_share
                cycles = cycles + slid * _SLIDING
        working_set, room = self.working_set(block, band), _USABLE * caches.l2
        cycles = cycles + (working_set > _USABLE * caches.l1) * buffered * _BEYOND_L1
        spilled = np.clip(working_set / room - 1, 0, 1) * self._distance(working_set)
        cycles = cycles + spilled * (buffered * _BEYOND_L2 + 0.2 * cycles)
        return cycles + weights * _BEYOND_L2 * np.where(working_set + weights > room, bands, 1)

    def _end_cycles(self, first: _Part, block: Array, rows: Array, is_scattered: Any) -> Any:
        """Return the cycles of reading the source and writing the result, which may be on other cores."""
        penalty = 1 + 32 / block  # A narrow block defeats the processor's prefetcher.
        source = first.source_bytes * np.where(first.source_share < 1, penalty, 1)
        result = (
            rows
            * self._result_row_bytes
            * block
            / self.channels
            * np.where(block < self.channels, penalty, 1)
        )

        def price(whole: int) -> Any:
            is_near = np.logical_not(is_scattered) & (whole * self.images < self._caches.l2 / 3)
            return np.where(is_near, _BEYOND_L1, _BEYOND_L2 * self._distance(whole))

        return source * price(self.source_bytes) + result * price(self.height * self._result_row_bytes)

    def _distance(self, nbytes: Any) -> Any:
        return np.where(nbytes > _LAST_CACHE * self._caches.l2, _BEYOND_CACHES, 1)

    def _parts(self, block: Any, rows: Any) -> list[_Part]:
        """Return each level's part, from the last back."""
        share, parts = block / self.channels, []
        for level in reversed(self._levels):
            source_share = share if level.kernel.is_channelwise else 1.0
            source_rows = rows * level.rows_per_row + level.overlap
            source_bytes = source_rows * level.source_row_bytes * source_share
            parts.append(_Part(level, share, rows, source_share, source_bytes))
            share, rows = source_share, np.minimum(source_rows, level.source_rows)
        return parts
