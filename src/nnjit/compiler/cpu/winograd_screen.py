"""Finds the float tiles that Winograd's transforms would get wrong, and mends their results.

The transforms mix all of a tile's pixels, so each result has rounding noise in proportion to the tile's
largest input, even if that lies outside its own window. A NaN or an infinity spreads likewise. So each tile
gets *marks*: a bit for each result whose window is all zeros, or `DIRECT` if it must be convolved directly.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.toom_cook import recovery
from nnjit.compiler.cpu.winograd_scheme import Scheme
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.index import Size, differs, divide, larger, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, join, sum_each
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.views import View

DIRECT = -1

Locate = Callable[[Size, Size], Pointer]
"""Takes a position in a tile and a place in the group's depth."""
Load = Callable[[Size, Size], Vector]
"""Takes a row and a column of a tile's inputs."""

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
    scheme: Scheme
    results: tuple[Size, Size]
    """The rows and columns of results, which are fewer than a tile's at the feature map's edges."""
    channels: Size
    piece: Callable[[Size], Callable[[Size, int, Size, Size], Vector]]
    """Takes a piece, and returns what loads a channel, a number of lanes, a row and a column of it."""

    def vectors(self, lanes: int, carried: list[Vector] | None = None) -> Iterator[tuple[Size, int, Load]]:
        """Go through the depth, and yield each vector's place, its lanes, and what loads it."""
        with self.k.loop(0, self.scheme.pieces, 1, carried) as number:
            load = self.piece(number)
            for at, used in self.k.pieces(self.channels, [lanes], carried=carried):
                yield number * self.channels + at, used, functools.partial(load, at, used)


class Screen:
    """Clears nearly all tiles from sums of squares, which are gathered while the tile is transformed.

    Each window holds one of the tile's central pixels. If none of those is faint beside the whole tile, then
    no window is. A NaN or an overflow fails that comparison too. Only then are the windows examined.
    """

    def __init__(self, patch: Patch) -> None:
        self._patch, self._zero = patch, patch.k.full(0, F32, patch.k.target.lanes)
        middles = (
            [
                smaller(start + axis.taps - 1, larger(count - 1, 0) + (axis.taps - 1) // 2)
                for start in range(0, axis.tile, axis.taps)
            ]
            for axis, count in zip(patch.scheme.axes, patch.results, strict=True)
        )
        self._centres = [*itertools.product(*middles)]
        self.squares = [self._zero] * (1 + len(self._centres))
        """The sums for the whole tile, and for each central pixel. The transform's loops carry them."""

    def add_inputs(self, values: Sequence[Vector]) -> None:
        first, *others = map(self._whole, values)
        self.squares[0] += functools.reduce(lambda total, x: x.fma(x, total), others, first * first)

    def add_centres(self, load: Load) -> None:
        for n, (row, column) in enumerate(self._centres, 1):
            value = self._whole(load(row, column))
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
        # A stride may leave pixels that only the windows beyond the edge meet, and those spoil a tile too.
        with k.loops([axis.tile for axis in patch.scheme.axes], found) as (row, column):
            (zeros, faintest, strongest), size = found, self._largest_in_window(row, column)
            is_zero = size.bitcast(F32).binary("eq", 0)
            beyond = larger(row - patch.results[0], column - patch.results[1])
            is_needed = k.splat(beyond, I32, 1).binary("lt", 0).binary("and", is_zero.binary("xor", 1))
            bit = Vector.counting(k, row * patch.scheme.across.tile + column, 0, 1).cast(I32)
            found[:] = (
                zeros + is_zero.cast(I32).binary("shl", bit),
                is_needed.where(faintest.extreme("min", size), faintest),
                strongest.extreme("max", size),
            )
        zeros, faintest, strongest = found[0], found[1].bitcast(F32), found[2].bitcast(F32)
        is_even = strongest.binary("le", (faintest * _WIDEST_RANGE).extreme("min", _LARGEST_INPUT))
        has_no_numbers = faintest.binary("ne", faintest)  # Then a NaN has nothing to spoil.
        return is_even.binary("or", has_no_numbers).where(zeros, DIRECT)

    def _largest_in_window(self, row: Size, column: Size) -> Vector:
        """Return the bits of the largest magnitude. In their order, NaN is larger than any number."""
        k, largest = self._patch.k, [self._zero.bitcast(I32)]
        down, across = self._patch.scheme.axes
        with k.loop(0, down.taps * across.taps, 1, largest) as tap:
            i, j = divide(tap, across.taps)
            for _, _, load in self._patch.vectors(self._zero.lanes, largest):
                value = self._whole(load(row + i, column + j))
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

    def __init__(self, scheme: Scheme, channels: int) -> None:
        self.scheme, self.channels, (down, across) = scheme, channels, scheme.axes
        taps = [*itertools.product(down.owners, across.owners)]
        by_column, by_row = (recovery(axis.tile, axis.taps) for axis in scheme.axes)
        factors = np.array([np.kron(by_column[i], by_row[j]) for (_, i), (_, j) in taps])
        positions = np.argsort(factors == 0, 1, kind="stable")[:, : np.count_nonzero(factors, 1).max()]
        starts = [(i * across.span + j, (a * len(across.starts) + b) * channels) for (a, i), (b, j) in taps]
        self._places = View.of_array(np.hstack([starts, positions]).astype(I32))
        """For each tap: its first input's position, its place in the depth, and its weight's positions."""
        self._factors = View.of_array(np.take_along_axis(factors, positions, 1).astype(F32))

    def mend(
        self, k: KernelBuilder, values: list[Vector], row: Size, inputs: Locate, weights: Locate
    ) -> None:
        """Clear the marked `values` in a row of results. `DIRECT` marks all, which are then summed afresh."""
        across, lanes, (taps, terms) = self.scheme.across, values[0].lanes, map(int, self._factors.shape)
        marks = inputs(self.scheme.positions, 0).load(I32, 1)
        with k.rarely(marks.binary("ne", 0).any(), values):
            bits = marks.binary("shr", k.splat(row * across.tile, I32, 1)).splat(lanes)
            values[:] = [bits.binary("and", 1 << n).binary("eq", 0).where(x, 0) for n, x in enumerate(values)]
            with k.loop(0, k.select(differs(marks.lane(0), DIRECT), 0, taps), 1, values) as tap:
                first, depth, *positions = (
                    Tensor(k, self._places).load([tap, n], 1).lane(0) for n in range(2 + terms)
                )
                factors = [Tensor(k, self._factors).at(tap, n).load(F32, lanes, 0) for n in range(terms)]
                with k.loop(depth, depth + self.channels, 1, values) as c:
                    weight = _total(
                        [weights(p, c).load(F32, lanes) * f for p, f in zip(positions, factors, strict=True)]
                    )
                    for n in range(across.tile):
                        value = inputs(first + row * across.span + n, c).load(F32, lanes, 0)
                        values[n] = value.fma(weight, values[n])


def _total(terms: Sequence[Vector]) -> Vector:
    """Return the sum, or 0 where that is only rounding: a zero weight times infinity must be NaN."""
    total, size = (
        functools.reduce(Vector.__add__, parts) for parts in (terms, [x.real("abs") for x in terms])
    )
    return (size * _ROUNDING).binary("lt", total.real("abs")).where(total, 0)
