"""Padding by amounts that data may decide."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.graph import Dim, Expr, Operand, Value, dims, named
from nnjit.compiler.ops.elementwise import apply, as_value, clip
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, Pad, PadMode, full, narrow, pad, reshape
from nnjit.errors import require


def pad_or_crop(
    x: Value, pads: Sequence[tuple[Dim, Dim]], mode: PadMode = "constant", fill: Operand = 0
) -> Value:
    """As `pad`, but a constant fills what is left even if one side crops the whole axis.

    An axis whose amounts depend on data needs no guard, and its size stays one symbol.
    """
    fed = [axis for axis, pair in enumerate(pads) if any(map(dims.is_data, pair))]
    known = [(0, 0) if axis in fed else pair for axis, pair in enumerate(pads)]
    if mode == "constant" and any(min(pair) < -size for pair, size in zip(known, x.shape, strict=True)):
        x = full([size + sum(pair) for pair, size in zip(known, x.shape, strict=True)], fill, x.dtype)
    else:
        x = pad(x, known, mode, fill)
    if fed and mode == "constant":
        added: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
        for axis in fed:
            first, kept, added[axis] = _clamped(x.shape[axis], *pads[axis])
            x = narrow(x, axis, first, kept)
        return Pad.of(x, reshape(as_value(fill, x.dtype), ()), pads=tuple(added))
    for axis in fed:
        size, (before, after) = x.shape[axis], pads[axis]
        steps = Iota.of(length=_padded_size(size, before, after))
        x = gather(x, _repeating(steps, size, before, after, mode), axis)
    return x


def _clamped(size: Dim, before: Dim, after: Dim) -> tuple[Dim, Dim, tuple[Dim, Dim]]:
    """Return the start and the length of what is left of an axis, and how much is added on each side."""
    total = _padded_size(size, before, after)
    first, lead = (
        named(dims.minimum(dims.maximum(amount, 0), most), [0], [most], guess=0)
        for amount, most in ((-before, size), (before, total))
    )
    rest, room = size - first, total - lead
    kept = named(dims.minimum(rest, room), [0], [rest, room])
    return first, kept, (lead, room - kept)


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
