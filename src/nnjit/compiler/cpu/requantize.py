"""Shorter forms of the end of a requantisation, `cast(min(max(round(x) + zero_point, low), high))`."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import integer_range
from nnjit.compiler.ops.terms import Term, call

_ROUNDER = 1.5 * 2**23


def shorten(term: Term) -> Term:
    return term.rewrite(_skip_narrowing).rewrite(_round_by_adding)


def _skip_narrowing(term: Term) -> Term:
    """A value that is widened again at once need not be narrowed, if it fits."""
    if term.function == "cast" and _parts(term.args[0]):
        narrow = term.args[0]
        if term.dtype.itemsize > narrow.dtype.itemsize and (term.dtype.kind, narrow.dtype.kind) != ("u", "i"):
            return narrow.args[0].cast(term.dtype)
    return term


def _round_by_adding(term: Term) -> Term:
    """Clamp first, and let an addition both round and convert."""
    if not (parts := _parts(term)):
        return term
    x, zero_point, low, high = parts
    rounded = call("min", call("max", x, low - zero_point), high - zero_point) + _ROUNDER
    # The rounder's bits all lie above those that remain.
    integers = rounded.bitcast(np.int32)
    return (integers + zero_point if zero_point else integers).cast(term.dtype)


def _parts(term: Term) -> tuple[Term, int, int, int] | None:
    """x, the zero point and the bounds, if `term` has that form and they are integers that fit its type."""
    if term.function != "cast" or term.dtype.kind not in "iu" or term.dtype.itemsize > 2:
        return None
    inner, numbers = term.args[0], {"add": 0.0}
    for function in ("min", "max", "add"):
        if inner.function == function and inner.args[1].function == "literal":
            inner, numbers[function] = inner.args[0], inner.args[1].value
    if inner.function != "round" or inner.dtype != np.float32 or len(numbers) < 3:
        return None
    least, greatest = integer_range(term.dtype)
    fits = least <= numbers["max"] <= numbers["min"] <= greatest and abs(numbers["add"]) < 1 << 20
    if not fits or not all(number.is_integer() for number in numbers.values()):
        return None
    return inner.args[0], int(numbers["add"]), int(numbers["max"]), int(numbers["min"])
