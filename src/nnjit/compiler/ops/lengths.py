"""Lengths that a model gives as numbers of any type."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnjit.compiler.graph import Dim, Value, ceil_div, is_float, read_sizes
from nnjit.compiler.graph.reading import LARGEST_SIZE
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.errors import require


def read_length(x: Value) -> Dim:
    """Return a scalar as a size, which data may decide. A float is truncated, and NaN is negative."""
    if is_float(x.dtype):
        wide = cast(x, np.float64)
        x = cast(where(wide >= -LARGEST_SIZE, clip(wide, None, LARGEST_SIZE), -1), np.int64)
    return read_sizes(x)[0]


def range_length(start: Value, limit: Value, delta: Value, quotient: Any) -> Dim:
    """Return the number of steps from `start` to `limit`. It is negative if they lead away.

    Floats are divided in the type `quotient`.
    """
    if is_float(start.dtype):
        require(read_length(cast(apply("ne", delta, 0), np.int64)), "a range's step cannot be 0")
        return read_length(apply("ceil", cast(limit - start, quotient) / cast(delta, quotient)))
    step, span = read_length(delta), read_length(limit) - read_length(start)
    require(step, "a range's step cannot be 0")
    return ceil_div(span, step) if step > 0 else ceil_div(-span, -step)
