"""Cuts a fusion group into tasks and bands. It sees only shapes and caches, and never changes a result.

The code must serve every thread count. So the height of a band is fixed, as a compromise among those counts,
while the bands and the channels in a task are chosen for each and reach the kernel as sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnjit.compiler.cpu.cost import Cost
from nnjit.compiler.cpu.fusion import FusionGroup, Tiling
from nnjit.compiler.cpu.kernel import LONGEST_TASK, Machine
from nnjit.compiler.graph import Array, Dim, dims
from nnjit.compiler.program import THREAD_COUNTS

_IMPORTANCE = np.array([30, 30, 3, 12, 3, 10, 2, 6, 1, 2, 1]) / 100 * np.array(THREAD_COUNTS) ** 0.25
"""Of a cycle at each thread count. More threads are rarer, but each of their cycles is more of a run.

A greater power cuts bands so short that one or two threads read large weights twice.
"""
_PARTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024])
_BAND_HEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_TALLEST_OPEN_BAND = 1 << 10
_PIXELS_PER_FETCH = 96
"""A band needs so many to make up for reading all weights from beyond the cache."""


class Estimate:
    """The cheapest tiling of one group, and its cycles over all thread counts."""

    def __init__(self, machine: Machine, group: FusionGroup) -> None:
        self._machine, self._layers, self._cost = machine, group.layers, Cost(machine, group)
        last, width = self._layers[-1].kernel, self._cost.width
        self._granule = last.row_granule
        if width < last.tile_pixels and last.row_granule == 1:
            self._granule = last.tile_pixels // math.gcd(width, last.tile_pixels)
        units = -(-self._cost.height // self._granule)
        counts = {*_PARTS[:8].tolist(), *(-(-units // height) for height in _BAND_HEIGHTS)}
        heights = np.array(sorted({-(-units // count) for count in counts}, reverse=True))[:, None, None]
        # The axes are the band, the block of channels, the rows in a task, and the thread count.
        bands, blocks = heights * self._granule, np.array(self._blocks())[:, None]
        rows = -(-units // (heights * _PARTS)) * bands
        cycles = self._cost.cycles(blocks, rows, bands)
        if last.is_channelwise:  # Its code is for one block.
            band, block = np.unravel_index(np.argmin(cycles.min(2) @ _IMPORTANCE), cycles.shape[:2])
            blocks, options = blocks[block : block + 1], cycles[band, block : block + 1]
        else:
            options = cycles[band := np.argmin(cycles.min((1, 2)) @ _IMPORTANCE)]
        chosen = np.unravel_index(options.reshape(-1, len(THREAD_COUNTS)).argmin(0), options.shape[:2])
        self.cycles = float(options.min((0, 1)) @ _IMPORTANCE)
        self._band = int(bands[band, 0, 0])
        self._task_blocks: Array = blocks[chosen[0], 0]
        self._task_rows: Array = rows[band, 0, chosen[1]]

    def tiling(self, by_thread_count: Callable[[Sequence[int]], Dim]) -> Tiling:
        cost, band, widest = self._cost, self._band, int(self._task_blocks.max())
        height, unit = self._layers[-1].shape[-3], self._layers[-1].kernel.channel_granule or 1
        block = None
        if self._task_blocks.min() < cost.channels:
            block = by_thread_count((-(-self._task_blocks // unit)).tolist()) * unit
        channels = block, widest, sum(layer.kernel.weight_bytes for layer in self._layers) > cost.source_bytes
        if isinstance(height, int):
            rows = by_thread_count((self._task_rows // band).tolist()) * band
            return Tiling(
                band if band < height else None, rows if self._task_rows.min() < height else None, *channels
            )
        # For other sizes than the example's: bands as tall as the cache allows, and more tasks for more rows.
        room, is_whole = 0.6 * self._machine.caches.l2, band >= self._task_rows[1]
        if is_whole and sum(layer.kernel.weight_bytes for layer in self._layers) > room:
            band = max(band, -(-_PIXELS_PER_FETCH // (cost.width * self._granule)) * self._granule)
        longest = max(cost.rows_within(LONGEST_TASK, widest), band)
        tallest = min(_TALLEST_OPEN_BAND, longest // 2 + 1)
        while is_whole and band < tallest and cost.working_set(self._task_blocks[1], 2 * band) < room:
            band *= 2
        parts = by_thread_count((-(-cost.height // self._task_rows)).tolist())
        return Tiling(
            band,
            dims.minimum(
                dims.round_up(dims.ceil_div(height, parts), self._granule), min(8, longest // band) * band
            ),
            *channels,
        )

    def _blocks(self) -> list[int]:
        """Return the widths to try, widest first.

        A channelwise kernel needs one that divides the channels.
        """
        channels, split = self._cost.channels, []
        for layer in reversed(self._layers):
            split.append(layer.kernel)
            if not layer.kernel.is_channelwise:
                break
        granule = math.lcm(*(kernel.channel_granule for kernel in split))
        if not granule:
            return [channels]
        units = -(-channels // granule)
        if not split[0].is_channelwise:
            return sorted(
                {min(-(-units // count) * granule, channels) for count in _PARTS.tolist()}, reverse=True
            )
        if not isinstance(self._layers[-1].shape[-1], int) or channels % granule:
            return [channels]
        return [n * granule for n in range(units, 0, -1) if units % n == 0]
