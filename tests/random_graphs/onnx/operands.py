"""Second operands and small idioms, which all kinds of pieces use."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.writing import element_type


def cast(g, x, dtype):
    return g.op("Cast", x, to=element_type(dtype))


def either_way(g, op, a, b):
    return g.op(op, *g.shuffled([a, b]))


def written(g, x, axis):
    """Return the axis as a model may write it: from the front or from the back."""
    return axis - x.rank if g.chance(0.3) else axis


def some_axes(g, x):
    return sorted({g.axis(x) for _ in range(g.integer(1, 2))})


def size_of(g, x, axis):
    """Return a tensor that holds one size of `x`, with the shape [1]."""
    if g.chance():
        return g.op("Shape", x, start=axis, end=axis + 1)
    return g.op("Unsqueeze", g.op("Gather", g.op("Shape", x), axis), [0])


def static_size(x, axis):
    require(-x.rank <= axis < x.rank and x.shape[axis])
    return x.shape[axis]


def is_never_empty(x):
    return all(array.size for array in x.arrays)


def swap_last_axes(g, x):
    require(x.rank > 1)
    return g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def constant_for(g, x):
    """Return an array that broadcasts with `x`. Now and then it widens `x`, or is a neutral element."""
    (shape,) = g.broadcast_shapes([[size or 1 for size in x.shape]], keep=0.4)
    if g.chance(0.08):
        shape = [g.pick(1, 3) if size == 1 else size for size in shape]
    if g.chance(0.05):
        shape = [1] * (x.rank + 1 - len(shape)) + list(shape)
    return np.full(shape, g.pick(0, 1, -1, 0.5, 2), np.float32) if g.chance(0.25) else g.normal(shape)


def partner(g, x):
    """Return an earlier tensor, or a new input, that broadcasts with `x`."""

    def fits(y):
        axes = range(-min(x.rank, y.rank), 0)
        return all(1 in (x.shape[a], y.shape[a]) or x.sizes(a) == y.sizes(a) for a in axes)

    if g.chance(0.25):
        return g.input(g.broadcast_shapes(x.shapes, keep=0.8))
    return g.choice(filter(fits, g.pool))
