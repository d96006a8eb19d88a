"""How large a model may be. Each limit is far above real models, and past it a load stops at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.errors import UnsupportedError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, amount: int, subject: str) -> None:
        if amount > self.most:
            raise UnsupportedError(f"{subject} needs {amount:,} {self.unit}; nnjit's limit is {self.most:,}")


NESTING = Limit(64, "levels of nested subgraphs and functions")
NODES = Limit(1_000_000, "nodes")
"""Counted after subgraphs and functions are inlined."""
RANK = Limit(32, "axes")
FACTORS = Limit(4 * RANK.most, "dynamic sizes in one product")
TENSOR_BYTES = Limit(2**35, "bytes in one tensor")
FOLDED_BYTES = Limit(2**31, "bytes in one computed constant")
"""For a constant that is far larger than the data that it comes from, such as a fill or sparse weights."""
PADDING_BYTES = Limit(2**30, "bytes of padding around one feature map")
UNPACKED_BYTES = Limit(2**32, "bytes of unpacked package entries")
MANIFEST_BYTES = Limit(2**20, "bytes in a package's manifest or configuration")
TRIPS = Limit(100_000, "trips of an unrolled loop")


def check_tensor(shape: Sequence[object], itemsize: int, subject: str) -> int:
    """Return its bytes. A dynamic dimension counts as 1, as does 0: the other axes still make strides."""
    RANK.check(len(shape), subject)
    nbytes = math.prod(size for size in shape if isinstance(size, int) and size > 0) * itemsize
    TENSOR_BYTES.check(nbytes, subject)
    return nbytes
