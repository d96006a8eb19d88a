"""Operators that choose elements by value or by index, some with results whose size depends on data."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.operands import (
    as_float,
    cast,
    indices_below,
    is_float,
    is_never_empty,
    moved,
    packed,
    reshaped,
    shape_of,
    size_of,
    typed,
    written,
)
from tests.random_graphs.tflite.writing import Kind, kind_of


def arg_max(g, x):
    require(x.rank > 1 and is_never_empty(x))
    op, axis = g.pick("Max", "Min"), g.axis(x)
    at = typed(g, "int32", f"ARG_{op.upper()}", x, [written(g, x, axis)], table=f"Arg{op}", outputType=2)
    if g.chance():
        return cast(g, at, "float32")
    return typed(
        g, "float32", "ONE_HOT", at, size_of(g, x, axis), 1.0, 0.0, table="OneHot", axis=g.pick(-1, axis)
    )


def top_k(g, x):
    require(x.rank and is_never_empty(x))
    results = [Kind(*kind_of(x)[:2]), Kind("int32")]
    values, indices = g.op("TOPK_V2", x, g.integer(1, min(x.sizes(-1))), results=results)
    return [cast(g, indices, "float32"), values] if g.chance() else values


def boolean_mask(g, x):
    x = as_float(g, x)
    require(1 <= x.rank <= 4)
    places = typed(g, "int64", "WHERE", typed(g, "bool", "GREATER", x, g.pick(0.0, 0.5, 2.0)))
    picked = moved(g, x, "GATHER_ND", x, places)
    if g.chance():
        return picked
    if g.chance():
        return moved(g, x, "SCATTER_ND", cast(g, places, "int32"), picked, shape_of(g, x))
    return moved(
        g, x, "SPARSE_TO_DENSE", places, cast(g, shape_of(g, x), "int64"), picked, 0.5, table="SparseToDense"
    )


def unique(g, x):
    require(is_never_empty(x) and max(a.size for a in x.arrays) < 2000)
    flat = reshaped(g, x if not is_float(x) else moved(g, x, "ROUND", x), [-1])
    results = [Kind(*kind_of(x)[:2]), Kind("int32")]
    values, indices = g.op("UNIQUE", flat, results=results, table="Unique")
    return [cast(g, indices, "float32"), values]


def segments(g, x):
    require(x.rank and is_never_empty(x))
    x, count, rows = as_float(g, x), g.integer(1, 6), [shape[:1] for shape in x.shapes]
    if g.chance(0.3):
        ids = g.input(rows, lambda shape: np.int32(np.cumsum([0, *g.rng.integers(0, 2, shape[0] - 1)])))
        return moved(g, x, "SEGMENT_SUM", x, ids)
    op = f"UNSORTED_SEGMENT_{g.pick('SUM', 'SUM', 'PROD', 'MAX', 'MIN')}"
    return moved(g, x, op, x, indices_below(g, count, rows, low=-1), count)


def update_slice(g, x):
    require(x.rank and is_never_empty(x))
    x = as_float(g, x)
    shape = [g.integer(1, min(x.sizes(axis))) if g.chance() else min(x.sizes(axis)) for axis in range(x.rank)]
    starts = indices_below(g, 9, [(x.rank,)] * g.run_count, low=-1)
    return moved(g, x, "DYNAMIC_UPDATE_SLICE", x, g.input([shape] * g.run_count), starts)


def reverse_sequence(g, x):
    require(x.rank > 1 and is_never_empty(x))
    x, (time, batch, *_) = as_float(g, x), g.shuffled(range(x.rank))
    lengths = indices_below(g, min(x.sizes(time)) + 1, [(size,) for size in x.sizes(batch)])
    return moved(g, x, "REVERSE_SEQUENCE", x, lengths, table="ReverseSequence", seqDim=time, batchDim=batch)


def diagonal(g, x):
    require(x.rank > 1 and is_never_empty(x))
    x = as_float(g, x)
    if g.chance(0.3):
        return moved(g, x, "MATRIX_DIAG", x)
    return moved(g, x, "MATRIX_SET_DIAG", x, g.input([(*shape[:-2], min(shape[-2:])) for shape in x.shapes]))


def bucketize(g, x):
    boundaries = sorted(g.normal([g.integer(1, 40)]).tolist())
    return cast(
        g, typed(g, "int32", "BUCKETIZE", as_float(g, x), table="Bucketize", boundaries=boundaries), "float32"
    )


def suppress(g, x):
    require(is_never_empty(x) and max(a.size for a in x.arrays) < 2000)
    scores = reshaped(g, as_float(g, x), [-1])
    require(
        all(len(np.unique(array)) == array.size for array in scores.arrays)
    )  # LiteRT breaks ties any way.
    boxes = g.input([(*shape, 4) for shape in scores.shapes])
    operands = boxes, scores, g.integer(1, 20), g.pick(0.1, 0.5), g.pick(0.0, 0.5), g.pick(0.0, 0.5)
    results = [Kind("int32"), Kind("float32"), Kind("int32")]
    indices, kept, count = g.op("NON_MAX_SUPPRESSION_V5", *operands, results=results)
    indices = typed(g, "int32", "SLICE", indices, [0], packed(g, [count])) if g.chance() else indices
    return [kept, moved(g, boxes, "GATHER", boxes, indices, table="Gather")]


def spread(g, x):
    require(x.rank and is_never_empty(x))
    x = as_float(g, x)

    def each(*choices):
        return [g.choice(choices) for _ in x.shape]

    if g.chance(0.3):
        return moved(g, x, "DILATE", x, each(1, 1, 2, 3), 0.5)
    fields = {"edgePaddingLow": each(0, 0, 2, -1), "edgePaddingHigh": each(0, 0, 1, -1)}
    require(
        all(
            min(x.sizes(axis)) > 2 or min(*pair) >= 0
            for axis, pair in enumerate(zip(*fields.values(), strict=True))
        )
    )
    return moved(g, x, "STABLEHLO_PAD", x, 0.5, table="StablehloPad", interiorPadding=each(0, 0, 1), **fields)


def reduce_window(g, x):
    require(x.rank and is_never_empty(x))
    x, kernel = as_float(g, x), [g.integer(1, min(*x.sizes(axis), 3)) for axis in range(x.rank)]
    window = np.int64(kernel), np.int64([g.pick(1, 1, 2) for _ in kernel]), np.ones(x.rank, np.int64)
    return moved(g, x, "REDUCE_WINDOW", x, 0.0, *window, table="ReduceWindow", reduceFunction=g.pick(1, 3, 4))


PIECES = [
    arg_max, top_k, boolean_mask, unique, segments, update_slice, reverse_sequence, diagonal, bucketize,
    suppress, spread, reduce_window,
]  # fmt: skip
