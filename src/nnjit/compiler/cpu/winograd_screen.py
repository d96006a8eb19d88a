"""Finds the float tiles that Winograd's transforms would get wrong, and mends their results.

The transforms mix all of a tile's pixels, so each result has rounding noise in proportion to the tile's
largest input, even if that lies outside its own window. A NaN or an infinity spreads likewise. So each tile
gets *marks*: a bit for each result whose window is all zeros, or `DIRECT` if it must be convolved directly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.toom_cook import transforms
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.index import Size, differs, divide, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, join, sum_each
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.views import View

DIRECT = -1

Locate = Callable[[Size, Size], Pointer]
"""Takes a position in a tile and an input channel of the group."""

_WIDEST_RANGE = 2.0**7  # of a tile's largest input over a window's. The noise is then about 1e-4 of a result.
_LARGEST_INPUT = 2.0**100  # The transforms might overflow beyond it.
_FEW_MAGNITUDES = 8
_ROUNDING = 2.0**-22  # of a transformed weight


def suits_weights(weights: Array) -> bool:
    """Whether float `weights` may be transformed.

    Filters of a few distinct magnitudes, such as a mask's ones or an edge detector, are made by hand. They
    give exact results on whole numbers, which models go on to compare.
    """
    is_trained = any(len(np.unique(np.abs(part))) > _FEW_MAGNITUDES for part in (weights[..., 0], weights))
    return is_trained and bool(np.isfinite(weights).all())


@dataclass(frozen=True)
class Patch:
    """The inputs of one tile, in the channels of one group."""

    k: KernelBuilder
    tile: int
    results: tuple[Size, Size]
    """The rows and columns of results, which are fewer than `tile` at the feature map's edges."""
    depth: Size
    load: Callable[[Size, Size, Size, int], Vector]
    """Takes a row, a column, a channel and the number of lanes."""


class Screen:
    """Clears nearly all tiles from sums of squares, which are gathered while the tile is transformed.

    Each window holds one of the tile's central pixels. If none of those is faint beside the whole tile, then
    no window is. A NaN or an overflow fails that comparison too. Only then are the windows examined.
    """

    def __init__(self, patch: Patch) -> None:
        self._patch, self._zero = patch, patch.k.full(0, F32, patch.k.target.lanes)
        middle = sorted({patch.tile // 2, patch.tile - 1})
        rows, columns = ([smaller(n, count) for n in middle] for count in patch.results)
        self._centres = [(row, column) for row in rows for column in columns]
        self.squares = [self._zero] * (1 + len(self._centres))
        """The sums for the whole tile, and for each central pixel. The transform's loops carry them."""

    def add_inputs(self, values: Sequence[Vector]) -> None:
        first, *others = map(self._whole, values)
        self.squares[0] += functools.reduce(lambda total, x: x.fma(x, total), others, first * first)

    def add_centres(self, channel: Size, lanes: int) -> None:
        for n, (row, column) in enumerate(self._centres, 1):
            value = self._whole(self._patch.load(row, column, channel, lanes))
            self.squares[n] = value.fma(value, self.squares[n])

    def clears(self) -> Vector:
        """Return, for each central pixel, whether it is strong enough."""
        total, *centres = self.squares
        margins = sum_each([total.fma(-(_WIDEST_RANGE**-2), centre) for centre in centres])
        return margins.like(0).binary("lt", margins)

    def marks(self) -> Vector:
        """Examine every window, and return the tile's marks."""
        k, patch = self._patch.k, self._patch
        found = [k.full(0, I32, 1), k.full(np.iinfo(I32).max, I32, 1), k.full(0, I32, 1)]
        with k.loops(patch.results, found) as (row, column):
            (zeros, faintest, strongest), size = found, self._largest_in_window(row, column)
            is_zero = size.bitcast(F32).binary("eq", 0)
            bit = Vector.counting(k, row * patch.tile + column, 0, 1).cast(I32)
            found[:] = (
                zeros + is_zero.cast(I32).binary("shl", bit),
                is_zero.where(faintest, faintest.extreme("min", size)),
                strongest.extreme("max", size),
            )
        zeros, faintest, strongest = found[0], found[1].bitcast(F32), found[2].bitcast(F32)
        is_even = strongest.binary("le", (faintest * _WIDEST_RANGE).extreme("min", _LARGEST_INPUT))
        has_no_numbers = faintest.binary("ne", faintest)  # Then a NaN has nothing to spoil.
        return is_even.binary("or", has_no_numbers).where(zeros, DIRECT)

    def _largest_in_window(self, row: Size, column: Size) -> Vector:
        """Return the bits of the largest magnitude. In their order, NaN is larger than any number."""
        k, largest = self._patch.k, [self._zero.bitcast(I32)]
        with k.loop(0, 9, 1, largest) as tap:
            i, j = divide(tap, 3)
            for channel, lanes in k.pieces(self._patch.depth, [self._zero.lanes], carried=largest):
                value = self._whole(self._patch.load(row + i, column + j, channel, lanes))
                largest[0] = largest[0].extreme("max", value.real("abs").bitcast(I32))
        return fold(largest[0], lambda a, b: a.extreme("max", b))

    def _whole(self, value: Vector) -> Vector:
        spare = self._zero.lanes - value.lanes
        return join([value, self._zero.first(spare)]) if spare else value


class Mender:
    """Corrects the results of marked tiles.

    A second copy of the weights would be large and hardly ever read. So a direct convolution recovers each
    weight from the transformed ones, to within their rounding.
    """

    def __init__(self, tile: int, depth: int) -> None:
        self.tile, self.depth = tile, depth
        positions, factors = transforms(tile, False).recovery()
        self._positions, self._factors = (
            View.of_array(positions.astype(I32)),
            View.of_array(factors.astype(F32)),
        )

    def mend(
        self, k: KernelBuilder, values: list[Vector], row: Size, inputs: Locate, weights: Locate
    ) -> None:
        """Clear the marked `values` in a row of results. `DIRECT` marks all, which are then summed afresh."""
        span, lanes = self.tile + 2, values[0].lanes
        marks = inputs(span**2, 0).load(I32, 1)
        with k.rarely(marks.binary("ne", 0).any(), values):
            bits = marks.binary("shr", Vector.counting(k, row * self.tile, 0, 1).cast(I32)).splat(lanes)
            values[:] = [bits.binary("and", 1 << n).binary("eq", 0).where(x, 0) for n, x in enumerate(values)]
            with k.loop(0, k.select(differs(marks.lane(0), DIRECT), 0, 9), 1, values) as tap:
                i, j = divide(tap, 3)
                positions = [Tensor(k, self._positions).load([tap, n], 1).lane(0) for n in range(4)]
                factors = [Tensor(k, self._factors).at(tap, n).load(F32, lanes, 0) for n in range(4)]
                with k.loop(0, self.depth, 1, values) as c:
                    weight = _total(
                        [weights(p, c).load(F32, lanes) * f for p, f in zip(positions, factors, strict=True)]
                    )
                    for n in range(self.tile):
                        value = inputs((row + i) * span + j + n, c).load(F32, lanes, 0)
                        values[n] = value.fma(weight, values[n])


def _total(terms: Sequence[Vector]) -> Vector:
    """Return the sum, or 0 where that is only rounding: a zero weight times infinity must be NaN."""
    total, size = (
        functools.reduce(Vector.__add__, parts) for parts in (terms, [x.real("abs") for x in terms])
    )
    return (size * _ROUNDING).binary("lt", total.real("abs")).where(total, 0)
