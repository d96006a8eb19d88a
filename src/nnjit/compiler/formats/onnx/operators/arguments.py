"""Reading the small inputs that configure an operator, and other habits that operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit import limits
from nnjit.compiler.graph import Dim, Value, equal, is_float, normalize_axis, read_constant, read_sizes
from nnjit.compiler.ops.elementwise import Map, cast
from nnjit.compiler.ops.movement import Concat, Reshape, reshape, select
from nnjit.errors import require


def sizes(given: Value | None, otherwise: Sequence[int] = (), *, saturate: bool = False) -> tuple[Dim, ...]:
    """A list with at most two items for each axis, which may stay symbolic."""
    if given is None:
        return tuple(otherwise)
    limits.RANK.check(int(given.size) // 2, "a list of sizes")
    return read_sizes(given, saturate=saturate) if given.size else ()


def size(given: Value) -> Dim:
    return read_sizes(scalar(given))[0]


def integers(given: Value | None, otherwise: Sequence[int] = ()) -> tuple[int, ...]:
    """A list that the build must know, such as axes."""
    if given is None:
        return tuple(otherwise)
    require(given.dtype.kind in "biu", f"needs integers, got {given}")
    limits.RANK.check(int(given.size), "a list of axes")
    return tuple(map(int, read_constant(given).flat)) if given.size else ()


def number(given: Value) -> Any:
    """A Python number that the build must know."""
    content = read_constant(scalar(given))
    return float(content) if is_float(content.dtype) else content.item()


def scalar(x: Value) -> Value:
    """Exporters write scalars with rank 1 too."""
    require(equal(x.size, 1), f"needs a scalar, got {x}")
    return reshape(x, ())


def scalars(x: Value) -> list[Value]:
    """The items of a short list. Those that the model joined in as constants are constants again."""
    if x.producer and not x.is_constant:
        if isinstance(x.op, Reshape) or x.op == Concat(0):
            return [item for part in x.producer.inputs for item in scalars(part)]
        if isinstance(x.op, Map) and x.op.function == "cast":
            return [cast(item, x.dtype) for item in scalars(*x.producer.inputs)]
    return [select(reshape(x, [x.size]), 0, index) for index in range(int(x.size))]


def along(vector: Value, axis: int, rank: int) -> Value:
    """A value for each index of `axis`, shaped to broadcast against a tensor of `rank`."""
    return reshape(vector, (vector.size, *[1] * (rank - 1 - normalize_axis(axis, rank))))


def plus(x: Value, bias: Value | None) -> Value:
    return x + cast(bias, x.dtype) if bias else x
