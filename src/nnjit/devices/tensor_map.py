"""How a kernel's tensor map follows from its other arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

ROW_BYTES = 128
"""The innermost side of every box. It arrives in shared memory with its chunks permuted, as in a `Tile`."""


class TensorMap(NamedTuple):
    """Describes a tensor to the copy engine (TMA), which then moves boxes of it. Axes go from the inside out.

    `pointer`, `shape` and `strides` are positions among the kernel's pointers and sizes. Strides count bytes,
    and the innermost axis has none.
    """

    pointer: int
    itemsize: int
    box: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    sliding: Sequence[int] = ()
    """For windows over pictures (im2col): where their corners begin and end, and their strides, in pairs.

    The ends count from the picture's last pixel. A box is then some channels of a number of windows.
    """
