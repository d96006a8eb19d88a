"""StableHLO's gathers, scatters and windows, which conversions from JAX and PyTorch leave in a model.

In a gather or a scatter, each index vector gives the start of a window along the operand's `indexed_axes`.
The gathered or scattered tensor has a window on its `window_axes`, less the operand's `collapsed_axes`, and
has the index vectors' own axes elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import settings
from nnjit.compiler.formats.tflite.records import File, Operator
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.graph import Dim, Shape, Value, constant, dims, equal, product, same_shape
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import (
    broadcast,
    move_axis,
    narrow,
    pad,
    reshape,
    select,
    transpose,
    unsqueeze,
)
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import Combination, scatter
from nnjit.compiler.ops.windows import Window
from nnjit.errors import require

Axes: TypeAlias = "tuple[int, ...] | None"

_COMBINATIONS: dict[str, Combination] = {
    "STABLEHLO_ADD": "add", "STABLEHLO_MULTIPLY": "mul", "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min", "STABLEHLO_AND": "min",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "mul": "product", "max": "maximum", "min": "minimum"}


def _combination(operator: Operator, file: File) -> Combination | None:
    """Return what the operator's subgraph does with two elements, if it is one of the usual things."""
    body = file.subgraphs[operator.options["combining_subgraph"]]
    if not body.operators:
        return "none" if operator.op == "STABLEHLO_SCATTER" else None
    only, *others = body.operators
    is_bitwise = only.op == "STABLEHLO_AND" and any(tensor.type_name != "bool" for tensor in only.outputs)
    return None if others or is_bitwise else _COMBINATIONS.get(only.op)


def _combines_otherwise(operator: Operator, file: File) -> str | None:
    return None if _combination(operator, file) else "a body other than a sum, a product or an extreme"


def _function_for(x: Value, combination: Combination | None) -> Combination:
    """Return the combination that does the work: booleans add up and multiply as their extremes."""
    assert combination is not None
    if x.dtype == np.bool_ and combination in ("add", "mul"):
        return "max" if combination == "add" else "min"
    return combination


@builtin("STABLEHLO_GATHER", Domain.STORED)
def gather_windows(
    x: Value, indices: Value,
    *, window_axes: Axes, collapsed_axes: Axes, indexed_axes: Axes, vector_axis: int, slice_sizes: Axes,
) -> Value:  # fmt: skip
    """A start is moved as far as it takes for the window to fit."""
    windows = _Windows(x, indices, slice_sizes or (), indexed_axes or (), vector_axis)
    starts = [clip(start, 0, x.shape[axis] - windows.shape[axis]) for axis, start in windows.starts.items()]
    picked = gather(windows.rows, windows.row_indices(starts)[0], 0)
    order, shape = windows.layout(window_axes or (), collapsed_axes or ())
    return transpose(reshape(picked, shape), map(order.index, range(len(order))))


@builtin("STABLEHLO_SCATTER", Domain.STORED, lacks=_combines_otherwise)
def scatter_windows(
    x: Value, indices: Value, updates: Value,
    *, window_axes: Axes, collapsed_axes: Axes, indexed_axes: Axes, vector_axis: int, combining_subgraph: int,
    node: Call,
) -> Value:  # fmt: skip
    """Elements that fall outside the operand are dropped, into a spare row."""
    window_axes, collapsed_axes = window_axes or (), collapsed_axes or ()
    kept = [axis for axis in range(x.rank) if axis not in collapsed_axes]
    require(len(kept) == len(window_axes), f"the windows do not have the rank of {x}")
    window = [updates.shape[window_axes[kept.index(axis)]] if axis in kept else 1 for axis in range(x.rank)]
    windows = _Windows(x, indices, window, indexed_axes or (), vector_axis)
    order, shape = windows.layout(window_axes, collapsed_axes)
    updates = transpose(updates, order)
    require(same_shape(updates.shape, shape), f"the updates do not fit {x} at {indices}")
    rows, (places, is_inside) = windows.rows, windows.row_indices([*windows.starts.values()])
    written = scatter(
        pad(rows, [(0, 1), *[(0, 0)] * (rows.rank - 1)]),
        where(is_inside, places, rows.shape[0]),
        reshape(updates, (*places.shape, *rows.shape[1:])),
        _function_for(x, _combination(node.operator, node.emitter.file)),
    )
    result = reshape(narrow(written, 0, 0, rows.shape[0]), [x.shape[axis] for axis in windows.order])
    return transpose(result, map(windows.order.index, range(x.rank)))


class _Windows:
    """An operand as rows: the axes that windows span whole lie within a row, and the others number rows."""

    def __init__(
        self, x: Value, indices: Value, shape: Sequence[Dim], indexed_axes: Sequence[int], vector_axis: int
    ) -> None:
        vectors = (
            unsqueeze(indices, -1) if vector_axis == indices.rank else move_axis(indices, vector_axis, -1)
        )
        fits = len(shape) == x.rank and equal(vectors.shape[-1], len(indexed_axes))
        fits = fits and indices.dtype.kind in "iu" and set(indexed_axes) <= set(range(x.rank))
        require(fits, f"windows of {list(shape)} at {indices} do not fit {x}")
        self.shape, self._space, self._batch = shape, x.shape, vectors.shape[:-1]
        given = {axis: cast(select(vectors, -1, i), np.int64) for i, axis in enumerate(indexed_axes)}
        self.starts = {
            axis: given.get(axis, constant(0, np.int64))
            for axis in range(x.rank)
            if axis in given or not equal(shape[axis], x.shape[axis])
        }
        whole = [axis for axis in range(x.rank) if axis not in self.starts]
        self.order = [*self.starts, *whole]
        count = product(x.shape[axis] for axis in self.starts)
        self.rows = reshape(transpose(x, self.order), (count, *(x.shape[axis] for axis in whole)))

    def row_indices(self, starts: Sequence[Value]) -> tuple[Value, Value]:
        """Return the row of each position in each window, and whether it lies inside the operand."""
        shape = (*self._batch, *(self.shape[axis] for axis in self.starts))
        total, is_inside = constant(0, np.int64), constant(True)
        for i, (axis, start) in enumerate(zip(self.starts, starts, strict=True), len(self._batch)):
            index = reshape(start, (*start.shape, *[1] * len(starts))) + positions(shape, i)
            total = total * self._space[axis] + index
            is_inside = is_inside & (index >= 0) & (index < self._space[axis])
        return broadcast(total, shape), is_inside

    def layout(self, window_axes: Sequence[int], collapsed_axes: Sequence[int]) -> tuple[list[int], Shape]:
        """Return the axes of the gathered or scattered tensor in the order of the rows, and their sizes."""
        kept = [axis for axis in range(len(self.shape)) if axis not in collapsed_axes]
        require(
            len(kept) == len(window_axes), f"windows of {len(kept)} axes cannot lie on {list(window_axes)}"
        )
        batch = [axis for axis in range(len(self._batch) + len(kept)) if axis not in window_axes]
        inner = [axis for axis in self.order if axis in kept]
        order = [*batch, *(window_axes[kept.index(axis)] for axis in inner)]
        return order, (*self._batch, *(self.shape[axis] for axis in inner))


@builtin("STABLEHLO_PAD", Domain.STORED)
def pad_edges_and_gaps(x: Value, fill: Value, *, before: Axes, after: Axes, between: Axes) -> Value:
    """A negative amount at an edge crops."""
    x = _dilated(x, [gap + 1 for gap in between or ()], fill)
    return _padded(x, before or (), after or (), fill)


@builtin("DILATE", Domain.STORED)
def dilate(x: Value, dilations: Value, fill: Value) -> Value:
    return _dilated(x, settings(dilations, x.rank), fill)


@builtin("REDUCE_WINDOW", Domain.STORED)
def reduce_window(
    x: Value, initial: Value, kernel: Value, strides: Value, dilations: Value, *, reduction: Combination
) -> Value:
    require(reduction in _REDUCTIONS, "names no reduction")
    return _reduced(x, initial, reduction, *(settings(each, x.rank) for each in (kernel, strides, dilations)))


@builtin("STABLEHLO_REDUCE_WINDOW", Domain.STORED, lacks=_combines_otherwise)
def reduce_padded_window(
    x: Value, initial: Value,
    *, kernel: Axes, strides: Axes, base_dilations: Axes, dilations: Axes, amounts: Axes,
    combining_subgraph: int, node: Call,
) -> Value:  # fmt: skip
    ones, amounts = [1] * x.rank, amounts or (0, 0) * x.rank
    x = _padded(_dilated(x, base_dilations or ones, initial), amounts[::2], amounts[1::2], initial)
    combination = _combination(node.operator, node.emitter.file)
    return _reduced(x, initial, combination, kernel or (), strides or ones, dilations or ones)


def _reduced(
    x: Value, initial: Value, combination: Combination | None,
    kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int],
) -> Value:  # fmt: skip
    """Reduce the windows along one axis at a time, and combine each result with `initial`."""
    function, window = _function_for(x, combination), Window.of(kernel, strides, dilations)
    require(len(kernel) == x.rank, f"a window of {list(kernel)} cannot slide over {x}")
    for axis, (taps, span, stride, gap) in enumerate(
        zip(kernel, window.spans, strides, dilations, strict=True)
    ):
        shape = (dims.maximum((x.shape[axis] - span) // stride + 1, 0), taps)
        if taps == 1:
            x = narrow(x, axis, 0, shape[0], stride)
        else:
            met = gather(x, positions(shape, 0) * stride + positions(shape, 1) * gap, axis)
            x = reduce(_REDUCTIONS[function], met, [axis + 1], keep=False)
    return apply(function, x, reshape(initial, ()))


def _dilated(x: Value, dilations: Sequence[int], fill: Value) -> Value:
    """Put `dilation - 1` copies of `fill` between each two elements."""
    require(len(dilations) == x.rank and min(dilations, default=1) > 0, f"cannot dilate {x} by {dilations}")
    for axis, step in enumerate(dilations):
        if step > 1 and x.shape[axis]:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            pads = [(0, step - 1 if i == axis + 1 else 0) for i in range(x.rank + 1)]
            spread = reshape(pad(unsqueeze(x, axis + 1), pads, fill=fill), (*before, size * step, *after))
            x = narrow(spread, axis, 0, (size - 1) * step + 1)
    return x


def _padded(x: Value, before: Sequence[int], after: Sequence[int], fill: Value) -> Value:
    """Pad before cropping, since a crop may reach into the padding of the other side."""
    require(len(before) == len(after) == x.rank, f"cannot pad {x} by {list(before)} and {list(after)}")
    x = pad(x, [(max(a, 0), max(b, 0)) for a, b in zip(before, after, strict=True)], fill=fill)
    return pad(x, [(min(a, 0), min(b, 0)) for a, b in zip(before, after, strict=True)])
