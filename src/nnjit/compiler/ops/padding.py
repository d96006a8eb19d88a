"""Padding by amounts that data may decide."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.graph import Dim, Expr, Operand, Value, dims, named
from nnjit.compiler.ops.elementwise import apply, as_value, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, PadMode, full, pad, reshape
from nnjit.errors import require


def pad_or_crop(
    x: Value, pads: Sequence[tuple[Dim, Dim]], mode: PadMode = "constant", fill: Operand = 0
) -> Value:
    """As `pad`, but a constant fills what is left even if one side crops the whole axis.

    An axis whose amounts depend on data is gathered. That needs no guard, and keeps its size one symbol.
    """
    fed = [axis for axis, pair in enumerate(pads) if any(map(dims.is_data, pair))]
    known = [(0, 0) if axis in fed else pair for axis, pair in enumerate(pads)]
    if mode == "constant" and any(min(pair) < -size for pair, size in zip(known, x.shape, strict=True)):
        x = full([size + sum(pair) for pair, size in zip(known, x.shape, strict=True)], fill, x.dtype)
    else:
        x = pad(x, known, mode, fill)
    masks = []
    for axis in fed:
        size, (before, after) = x.shape[axis], pads[axis]
        steps = Iota.of(length=_padded_size(size, before, after))
        if mode != "constant":
            x = gather(x, _repeating(steps, size, before, after, mode), axis)
            continue
        if not dims.is_sure(size - 1):  # There must be something to gather.
            x = pad(x, [(0, int(i == axis)) for i in range(x.rank)], fill=fill)
        index = steps - before
        x = gather(x, clip(index, 0, x.shape[axis] - 1), axis)
        masks.append(reshape((index >= 0) & (index < size), (steps.size, *[1] * (x.rank - axis - 1))))
    for is_inside in masks:
        x = where(is_inside, x, reshape(as_value(fill, x.dtype), ()))
    return x


def _padded_size(size: Dim, before: Dim, after: Dim) -> Dim:
    total = size + before + after
    require(total >= 0, f"cannot pad {size} elements by {before} and {after}")
    is_long = isinstance(total, Expr) and len(total.symbols) > 1
    return named(dims.maximum(total, 0), [0]) if is_long else total


def _repeating(steps: Value, size: Dim, before: Dim, after: Dim, mode: PadMode) -> Value:
    """Return the element that each place copies. The pattern is that of what the cropping leaves."""
    first = dims.maximum(-before, 0)
    kept = size - first - dims.maximum(-after, 0)
    require(kept > 0 or not steps.size, f"cannot {mode}-pad an empty axis")
    index = steps - (before + first)
    if mode == "wrap":
        index = apply("mod", index, kept)
    elif mode != "edge":
        repeats_edge = int(mode == "symmetric")
        period = dims.maximum(2 * (kept - 1 + repeats_edge), 1)
        phase = apply("mod", index, period)
        index = apply("min", phase, period - repeats_edge - phase)
    return clip(index, 0, kept - 1) + first
