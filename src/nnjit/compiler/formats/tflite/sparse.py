"""Sparse constants: a tree with one dense or compressed level for each axis and each block axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array
from nnjit.errors import require


@dataclass(frozen=True, eq=False)
class Level:
    dense_size: int
    segments: Array | None
    """If compressed: where the children of each parent begin in `indices`."""
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    order: tuple[int, ...]
    """The axis of each level. Axes past the tensor's rank run within a block."""
    blocked_axes: tuple[int, ...]
    levels: tuple[Level, ...]

    def positions(self, shape: tuple[int, ...], most: int) -> Array:
        """The flat position in the dense tensor of each stored element, of which there are at `most`."""
        positions = np.zeros(1, np.int64)
        # Each position ends as an element or as a segment, so the file's own size bounds them.
        bound = max(most, *(len(level.segments) for level in self.levels if level.segments is not None), 0)
        for level, (size, stride) in zip(self.levels, self._extents(shape), strict=True):
            if level.segments is None or level.indices is None:
                require(level.dense_size == size, f"a sparse level has {level.dense_size} items, not {size}")
                require(len(positions) * size <= bound, "a sparse tensor has more indices than elements")
                positions = (positions[:, None] + np.arange(size) * stride).reshape(-1)
                continue
            counts: Array = np.diff(level.segments.astype(np.int64))
            fits = (
                len(counts) == len(positions) and (counts >= 0).all() and counts.sum() == len(level.indices)
            )
            require(fits and ((level.indices >= 0) & (level.indices < size)).all(), "bad sparse indices")
            positions = np.repeat(positions, counts) + level.indices.astype(np.int64) * stride
            require(len(positions) <= np.prod(shape), "sparse indices repeat")
        require(len(positions) <= most, f"a sparse tensor has {len(positions)} indices but {most} elements")
        return positions

    def _extents(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Each level's size, and its stride in the dense tensor."""
        rank, count = len(shape), len(self.levels)
        fits = sorted(self.order) == list(range(count)) and count == rank + len(self.blocked_axes)
        require(fits and all(0 <= axis < rank for axis in self.blocked_axes), "bad sparse traversal order")
        extents = [(size, int(np.prod(shape[axis + 1 :]))) for axis, size in enumerate(shape)]
        for inner, axis in enumerate(self.blocked_axes, rank):
            block, (size, stride) = self.levels[self.order.index(inner)].dense_size, extents[axis]
            require(block > 0 and size % block == 0, f"sparse blocks of {block} do not divide {size}")
            extents[axis] = (size // block, stride * block)
            extents.append((block, stride))
        return [extents[axis] for axis in self.order]
