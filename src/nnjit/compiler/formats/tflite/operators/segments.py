"""Operators that combine rows into segments, or spread them into a dense tensor."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.operators.arguments import sizes
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.graph import Value, is_float
from nnjit.compiler.ops.elementwise import apply, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import broadcast, full, narrow, reshape, select
from nnjit.compiler.ops.scatter import Combination, scatter, scatter_nd
from nnjit.errors import require


@builtin("SEGMENT_SUM", Domain.STORED)
def segment_sum(x: Value, ids: Value) -> Value:
    """The ids are sorted, so the last one gives the number of segments."""
    require(ids.rank == 1, f"needs a vector of ids, got {ids}")
    count = sizes(select(ids, 0, ids.size - 1))[0] + 1 if ids.size else 0
    return scatter(full((count, *x.shape[1:]), 0, x.dtype), ids, x, "add")


def _define_unsorted(name: str, combination: Combination) -> None:
    @builtin(name, Domain.STORED)
    def unsorted_segments(x: Value, ids: Value, segments: Value) -> Value:
        """Rows with a negative id are dropped. The extreme of an empty segment is finite."""
        (count,), bounds = sizes(segments, 1), np.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
        identity = {"add": 0, "mul": 1, "max": bounds.min, "min": bounds.max}[combination]
        # Index -1 is a spare last row. An id of `count` must miss it, and so be an error.
        rows = where(ids < count, clip(ids, -1, None), count + 1)
        totals = full((count + 1, *x.shape[ids.rank :]), np.asarray(identity), x.dtype)
        return narrow(scatter(totals, rows, x, combination), 0, 0, count)


_define_unsorted("UNSORTED_SEGMENT_SUM", "add")
_define_unsorted("UNSORTED_SEGMENT_PROD", "mul")
_define_unsorted("UNSORTED_SEGMENT_MAX", "max")
_define_unsorted("UNSORTED_SEGMENT_MIN", "min")


@builtin("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    ids: Value, indices: Value, dense_shape: Value, weights: Value, table: Value, *, combiner: str
) -> Value:
    """Combines the weighted rows whose `indices` differ only in their last coordinate."""
    fits = ids.rank == weights.rank == 1 and indices.rank == 2 and table.rank >= 2
    require(fits, f"ids {ids.type} at {indices.type} do not fit the table {table.type}")
    bags = sizes(dense_shape, int(indices.shape[1]))[:-1]
    places = narrow(indices, 1, 0, len(bags))

    def totals(x: Value) -> Value:
        return scatter_nd(full((*bags, *x.shape[1:]), 0, x.dtype), places, x, "add")

    weights = reshape(weights, (weights.size, *[1] * (table.rank - 1)))
    sums = totals(gather(table, ids, 0) * weights)
    if combiner == "SUM":
        return sums
    divisors = totals(weights) if combiner == "MEAN" else apply("sqrt", totals(weights * weights))
    return where(totals(full(weights.shape, 1, np.int32)) > 0, sums / divisors, 0)


@builtin("SPARSE_TO_DENSE", Domain.STORED)
def sparse_to_dense(indices: Value, shape: Value, items: Value, default: Value) -> Value:
    places = indices if indices.rank == 2 else reshape(indices, (indices.size, 1))
    dense = broadcast(reshape(default, ()), sizes(shape, int(places.shape[1])))
    return scatter_nd(dense, places, broadcast(items, places.shape[:1]))
