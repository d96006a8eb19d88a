"""The ways to cut a convolution into Winograd's tiles, and the choice among them.

Along each axis, a tile of m results of a filter of r taps takes m + r - 1 multiplications. A longer or a
strided filter is a sum of such *pieces*, which lie side by side in the depth, as channels do.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu import toom_cook
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.graph import Array, Dim, Shape, dims
from nnjit.compiler.llvm.index import Size, divide, larger, smaller
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.windows import WIDE_DILATION, Window

_MOST_TAPS = 5
_WIDEST_SPAN_OF_TWO = 6  # Where both axes are transformed, their rounding errors multiply.
_LEAST_DEPTH = 5  # With fewer channels, the transforms cost more than they save.
_BYTES_PER_CYCLE = 5  # at which weights arrive from memory
_PASSING_A_BYTE, _EVICTING_A_BYTE = 0.07, 0.4  # cycles, for a tile on its way through the second cache
_DOUBT = 0.92  # The more involved way must promise at most this share of the cycles.
_USABLE = 0.85  # of that cache


@dataclass(frozen=True)
class Axis:
    """`tile` results of pieces of `taps`, along one axis of a window. With 1 and 1 it is not transformed."""

    kernel: int
    stride: int
    dilation: int
    tile: int = 1
    taps: int = 1

    def options(self, spans: Sequence[int]) -> Iterator[Axis]:
        yield self
        most = min(self.kernel // self.stride, _MOST_TAPS) if 1 in (self.stride, self.dilation) else 0
        for span, taps in itertools.product(spans, range(2, most + 1)):
            if taps < span:
                yield Axis(self.kernel, self.stride, self.dilation, span - taps + 1, taps)

    @property
    def span(self) -> int:
        """The positions of a transformed tile."""
        return self.tile + self.taps - 1

    @property
    def gap(self) -> int:
        """Between a tile's results. So many tiles interleave, and make a block."""
        return self.dilation if self.tile > 1 else 1

    @property
    def block(self) -> int:
        return self.tile * self.gap

    @property
    def step(self) -> int:
        """The pixels between a tile's inputs."""
        return self.stride * self.dilation

    @property
    def starts(self) -> list[int]:
        """The first tap of each piece. Rather than end beyond the window, a piece overlaps the one before."""
        phases = (range(first, self.kernel, self.stride) for first in range(min(self.stride, self.kernel)))
        return [
            taps[min(n, len(taps) - self.taps)] for taps in phases for n in range(0, len(taps), self.taps)
        ]

    @property
    def owners(self) -> list[tuple[int, int]]:
        """For each of the window's taps, the piece that has its weight, and its place in that piece."""
        places = itertools.product(enumerate(self.starts), range(self.taps))
        found = {start + tap * self.stride: (piece, tap) for (piece, start), tap in places}
        return [found[tap] for tap in range(self.kernel)]

    def tiles(self, results: Dim) -> Dim:
        return dims.ceil_div(results, self.block) * self.gap

    def inside(self, results: Size, first: Size) -> Size:
        """Return how many results a tile has, if they begin at `first` and the axis has so many."""
        if isinstance(results, int) and results % self.block == 0:
            return self.tile
        return smaller(self.tile, divide(larger(results - first, 0) + self.gap - 1, self.gap)[0])


@dataclass(frozen=True)
class Scheme:
    """A `whole` one is for integers, and is exact."""

    down: Axis
    across: Axis
    whole: bool = False

    @staticmethod
    def options(window: Window, *, whole: bool) -> Iterator[Scheme]:
        spans = [*(toom_cook.WHOLE_POINTS if whole else toom_cook.POINTS)]
        axes = map(Axis, window.kernel, window.strides, window.dilations)
        for down, across in itertools.product(*([*axis.options(spans)] for axis in axes)):
            low, high = sorted([down.span, across.span])
            if high > 1 and (low == 1 or high <= _WIDEST_SPAN_OF_TWO):
                yield Scheme(down, across, whole)

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.down, self.across

    @property
    def transforms(self) -> list[toom_cook.Transforms]:
        return [toom_cook.transforms(axis.tile, axis.taps, self.whole) for axis in self.axes]

    @property
    def positions(self) -> int:
        return self.down.span * self.across.span

    @property
    def results(self) -> int:
        return self.down.tile * self.across.tile

    @property
    def offsets(self) -> list[tuple[int, ...]]:
        """The pixel of the window at which each piece starts."""
        return [*itertools.product(*([tap * axis.dilation for tap in axis.starts] for axis in self.axes))]

    @property
    def pieces(self) -> int:
        return len(self.down.starts) * len(self.across.starts)

    def of_filters(self, weights: Array) -> Array:
        """Return [height, width, depth, columns] as [positions * pieces * depth, columns]."""
        matrices = [np.zeros((axis.span, len(axis.starts), axis.kernel), np.float32) for axis in self.axes]
        for matrix, axis, transforms in zip(matrices, self.axes, self.transforms, strict=True):
            for tap, (piece, place) in enumerate(axis.owners):
                matrix[:, piece, tap] = transforms.filters[:, place]
        along_rows = np.einsum("api,ij...->apj...", matrices[0], weights.astype(np.float32, order="C"))
        result = np.einsum("bqj,apj...->abpq...", matrices[1], along_rows)
        return np.asarray(result.reshape(-1, weights.shape[-1]))

    def is_exact(self, largest_weight: int, largest_sum: int) -> bool:
        """Whether filters fit int16, and results int32. Sums may wrap, as may the gain's odd factor."""
        growth = math.prod(int(np.abs(each.filters).sum(1).max()) for each in self.transforms)
        return growth * largest_weight < 2**15 and largest_sum << self._gain[1] < 2**31

    def without_gain(self, value: Vector) -> Vector:
        odd, bits = self._gain
        value = value if odd == 1 else value * pow(odd, -1, 2**32)
        return value.binary("shr", bits) if bits else value

    @property
    def _gain(self) -> tuple[int, int]:
        """Its odd factor, and the exponent of its power of two."""
        gain = math.prod(each.gain for each in self.transforms)
        bits = (gain & -gain).bit_length() - 1
        return gain >> bits, bits


def ranked(
    machine: Machine,
    arithmetic: Arithmetic,
    direct: Arithmetic,
    shape: Shape,
    depth: int,
    groups: int,
    schemes: Sequence[Scheme],
) -> list[Scheme | None]:
    """Return `schemes`, and `None` for a convolution in `direct`, in the order of their estimated cycles."""
    splits_a_vector = groups > 1 and shape[-1] // groups % arithmetic.lanes != 0
    if not schemes or depth < _LEAST_DEPTH or depth % arithmetic.group or splits_a_vector:
        return [None]
    height, width, columns = map(dims.example, shape[-3:])
    vectors = -(-columns // arithmetic.lanes)

    def cycles(arithmetic: Arithmetic, count: int, positions: int, words: float, exposed: float) -> float:
        multiplying = max(count, 4) * positions * (words + 3) * arithmetic.cycles * vectors
        fetching = positions * words * columns * 4 / _BYTES_PER_CYCLE
        return max(multiplying, fetching) + min(multiplying, fetching) * exposed

    def of_scheme(scheme: Scheme) -> float:
        (down, across), positions = scheme.axes, scheme.positions
        if dims.symbols_in(shape[-3:-1]) and min(down.gap, across.gap) >= WIDE_DILATION:
            return math.inf  # The map may fill a small part of one block.
        count, words = (
            int(down.tiles(height) * across.tiles(width)),
            scheme.pieces * depth // arithmetic.group,
        )
        transformed = vectors + scheme.pieces * -(-depth * groups // arithmetic.group // arithmetic.lanes)
        each = 0.5 + (down.span + across.span) / 4 + _PASSING_A_BYTE * arithmetic.target.vector_bytes
        total, tile_bytes = count * positions * transformed * each, positions * words * groups * 4
        band_bytes = int(down.gap * across.tiles(width)) * tile_bytes
        if positions * words * columns * 4 + band_bytes < _USABLE * machine.caches.l2:
            return total + cycles(arithmetic, count, positions, words, 1 / 6)
        # Weights that do not stay in the cache come again for each band, and evict its tiles.
        if scheme.pieces > 1 and min(down.span, across.span) > 1:
            return math.inf
        return (
            total + cycles(arithmetic, count, positions, words, 0.7) + count * tile_bytes * _EVICTING_A_BYTE
        )

    taps = schemes[0].down.kernel * schemes[0].across.kernel
    estimates: dict[Scheme | None, float] = {
        None: _DOUBT * cycles(direct, height * width, taps, depth / direct.group, 1 / 6),
        **{scheme: of_scheme(scheme) / (_DOUBT if scheme.pieces > 1 else 1) for scheme in schemes},
    }
    return sorted(estimates, key=estimates.__getitem__)
