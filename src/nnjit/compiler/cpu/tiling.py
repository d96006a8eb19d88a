"""Cuts a chain into tasks and bands. It sees only shapes and the machine, and never changes a result."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnjit.compiler.cpu.cost import Choice, Cost
from nnjit.compiler.cpu.fusion import FusionGroup, Tiling
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.graph import dims

_LONGEST_TASK = 50e6  # cycles, so that a run can pause often enough
_BAND_HEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_TALLEST_OPEN_BAND = 1 << 10


class Estimate:
    """The cheapest tiling of one chain, and its cycles."""

    def __init__(self, machine: Machine, chain: FusionGroup) -> None:
        self.machine, self.links, self._cost = machine, chain.links, Cost(machine, chain)
        last, width = self.links[-1].stage, self._cost.width
        self._granule = last.row_granule
        if width < last.tile_pixels and last.row_granule == 1:
            self._granule = last.tile_pixels // math.gcd(width, last.tile_pixels)
        self.cycles, self._choice = min((self._cost.cycles(choice), choice) for choice in self._choices())

    @property
    def tiling(self) -> Tiling:
        cost, (block, rows, band) = self._cost, self._choice
        height, parts = self.links[-1].shape[-3], -(-cost.height // rows)
        split = block if block < cost.channels else None
        blocks_outermost = sum(link.stage.weight_bytes for link in self.links) > cost.source_bytes
        if isinstance(height, int):
            return Tiling(band if band < rows else None, rows if parts > 1 else None, split, blocks_outermost)
        # For other sizes than the example's: bands as tall as the cache allows, and more tasks for more rows.
        room = 0.6 * self.machine.caches.l2
        while rows <= band < _TALLEST_OPEN_BAND and cost.working_set(block, 2 * band) < room:
            band *= 2
        task_rows = dims.minimum(dims.round_up(dims.ceil_div(height, parts), self._granule), 8 * band)
        return Tiling(band, task_rows, split, blocks_outermost)

    def _choices(self) -> Iterator[Choice]:
        cost, threads, granule = self._cost, self.machine.threads, self._granule
        units = -(-cost.height // granule)
        for block in self._blocks():
            others = cost.images * -(-cost.channels // block)
            fewest = math.ceil(cost.arithmetic * block / cost.channels / _LONGEST_TASK) or 1
            wanted = {1} | {-(-threads * n // others) for n in (1, 2, 4) if threads > 1}
            for rows in {-(-units // max(parts, fewest)) for parts in wanted}:
                for bands in {1, *(-(-rows // height) for height in _BAND_HEIGHTS)}:
                    yield Choice(block, rows * granule, -(-rows // bands) * granule)

    def _blocks(self) -> list[int]:
        """Channelwise stages need a block of known width, which must therefore divide the channels."""
        channels, threads, split = self._cost.channels, self.machine.threads, []
        for link in reversed(self.links):
            split.append(link.stage)
            if not link.stage.is_channelwise:
                break
        granule = math.lcm(*(stage.channel_granule for stage in split))
        if not granule:
            return [channels]
        units = -(-channels // granule)
        if not split[0].is_channelwise:
            counts = {1, 2, 4, 8, 16, 64, threads, 2 * threads, 4 * threads}
            return sorted({min(-(-units // count) * granule, channels) for count in counts})
        if not isinstance(self.links[-1].shape[-1], int) or channels % granule:
            return [channels]
        return [n * granule for n in range(1, units + 1) if units % n == 0]
