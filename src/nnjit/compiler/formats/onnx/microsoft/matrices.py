"""Distances, inverses and paths, each of a whole matrix."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import size
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, equal
from nnjit.compiler.ops.elementwise import apply, cast, relu, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.linalg import Inverse
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import (
    Iota,
    concat,
    flip,
    full,
    move_axis,
    narrow,
    pad,
    reshape,
    stack,
)
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import gather_nd
from nnjit.errors import require

_Results = tuple[list[Value], list[Value]]


@onnx_op("CDist", domain=MICROSOFT)
def distances(a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Value:
    require(a.rank == b.rank == 2, f"needs two lists of points, got {a.type} and {b.type}")
    columns = move_axis(b, 0, 1)
    squares = relu(
        matmul(a, columns) * -2 + reduce("sum", a * a, [1]) + reduce("sum", columns * columns, [0])
    )
    return apply("sqrt", squares) if metric == "euclidean" else squares


@onnx_op("Inverse", domain=MICROSOFT)
def inverse(x: Value) -> Value:
    return Inverse.of(x)


@onnx_op("DynamicTimeWarping", domain=MICROSOFT)
def cheapest_path(costs: Value) -> Value:
    """Give the rows and columns of the cheapest way from the first cell to the last."""
    fits = costs.rank == 2 or (costs.rank == 3 and equal(costs.shape[0], 1))
    require(fits and costs.size, f"needs one matrix of costs, got {costs.type}")
    rows, columns = costs.shape[-2:]
    # The cells of a diagonal depend only on the two diagonals before it.
    shape = (rows + columns - 1, rows)
    row = positions(shape, 1)
    column = positions(shape, 0) - row
    is_inside = (column >= 0) & (column < columns)
    cells = gather(reshape(costs, [costs.size]), where(is_inside, row * columns + column, 0), 0)

    def advance(totals: list[Value], items: list[Value], _: list[Value]) -> _Results:
        """Totals start with a cell above the first row. Ties go left."""
        both, up, left = (
            narrow(totals[0], 0, 0, rows),
            narrow(totals[1], 0, 0, rows),
            narrow(totals[1], 0, 1, rows),
        )
        is_both, is_up = (both < up) & (both < left), (up < both) & (up < left)
        best = where(is_both, both, where(is_up, up, left))
        moves = stack([cast(is_both | is_up, np.int32), cast(~is_up, np.int32)], -1)
        return [totals[1], pad(best + items[0], [(1, 0)], fill=math.inf)], [moves]

    def retreat(states: list[Value], _: list[Value], shared: list[Value]) -> _Results:
        (cell,) = states
        is_left = reduce("minimum", cell, [0]) >= 0
        place = concat([reduce("sum", cell, [0]), narrow(cell, 0, 0, 1)], 0)
        return [cell - gather_nd(shared[0], where(is_left, place, 0))], [where(is_left, cell, -1)]

    nowhere = full([rows + 1], math.inf, costs.dtype)
    origin = where(Iota.of(length=rows + 1) > 0, nowhere, 0)
    _, (moves,) = scan(advance, [origin, nowhere], [where(is_inside, cells, math.inf)])
    last = stack([full((), n - 1, np.int32) for n in (rows, columns)], 0)
    _, (path,) = scan(retreat, [last], [Iota.of(length=shape[0])], [moves])
    length = size(reduce("sum", cast(narrow(path, 1, 0, 1) >= 0, np.int64), [0]))
    return move_axis(flip(narrow(path, 0, 0, length), 0), 0, 1)
