"""Inputs that hold an operator's settings."""

from __future__ import annotations

from nnjit.compiler.graph import Dim, Value, dims, read_constant, read_sizes
from nnjit.errors import require

_LONGEST = 2**16


def sizes(x: Value, count: int | None = None) -> list[Dim]:
    """Sizes and positions, which may change from run to run without a new build."""
    _check(x, count)
    return list(read_sizes(x))


def settings(x: Value, count: int | None = None) -> list[int]:
    """Axes, strides and their kind, which a build is specialised for."""
    _check(x, count)
    return list(read_constant(x).ravel().tolist())


def pairs(x: Value, count: int) -> list[tuple[Dim, Dim]]:
    """The amounts before and after each of `count` axes."""
    amounts = sizes(x, 2 * count)
    require(all(amount >= 0 for amount in amounts), f"amounts {amounts} are negative")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _check(x: Value, count: int | None) -> None:
    fits = dims.example(x.size) <= _LONGEST if count is None else dims.equal(x.size, count)
    require(fits and x.dtype.kind in "iu", f"needs {'a few' if count is None else count} integers, got {x}")
