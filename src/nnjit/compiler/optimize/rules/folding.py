"""The work beside a convolution or a matmul folds into its weights and its bias."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import Graph, Node, Value, is_float
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import (
    Concat,
    Reshape,
    Transpose,
    broadcast,
    concat,
    reshape,
    split,
    transpose,
)
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    aligned,
    is_per_channel,
    is_private,
    producer,
    unbroadcast,
    with_constant,
)
from nnjit.compiler.optimize.reshaping import axis_groups, inverse, reshaped
from nnjit.compiler.optimize.weights import is_dequantized, is_stored_narrow

_LARGEST_FOLDED_SCALE = 2.0**32
"""Far above what a normalisation gives. A mask's factor, such as -3e38, would overflow the weights."""


def _biased_product(graph: Graph, value: Value) -> tuple[Node, Value | None] | None:
    """The float matmul and the constant bias that make up `value`, if nothing else needs them."""
    bias = None
    if is_private(graph, value) and (found := with_constant(value, "add")):
        value, bias = found
    core = producer(value, Conv, MatMul)
    return (core, bias) if core and is_float(value.dtype) and is_private(graph, value) else None


@rule("mul")
def fold_scale_into_weights(graph: Graph, node: Node, op: Map) -> Outcome:
    """Scale the weights once at load instead of the result on every call."""
    if not (scaled := with_constant(node.output, "mul")) or not (found := _biased_product(graph, scaled[0])):
        return None
    scale, (core, bias) = scaled[1], found
    x, w = core.inputs
    if not w.is_constant or is_stored_narrow(w):
        return Declined("the weights are narrow, or not constant")
    if not is_per_channel(scale) or not (np.abs(scale.array.astype(float)) <= _LARGEST_FOLDED_SCALE).all():
        return Declined(f"{scale.type} is not one moderate factor for each output channel")
    (result,) = core.op.apply(x, w * reshape(scale, [-1]))
    return result if bias is None else result + bias * scale


@rule(Conv, MatMul)
def merge_linear_maps(graph: Graph, node: Node, op: Conv | MatMul) -> Outcome:
    """A matmul straight after another layer multiplies that one's weights, if the product is the smaller."""
    x, second = node.inputs
    is_pointwise = op == Conv(Window.of([1] * (x.rank - 2))) if isinstance(op, Conv) else second.rank == 2
    if not is_pointwise or not (found := _biased_product(graph, x)):
        return None
    (core, bias), first = found, found[0].inputs[1]
    is_dense = core.op.groups == 1 if isinstance(core.op, Conv) else first.rank == 2
    if not is_dense or not all(w.is_constant and w.size and not is_stored_narrow(w) for w in (first, second)):
        return None
    matrix = reshape(second, second.shape[-2:])
    if first.size // first.shape[-1] * matrix.shape[1] >= first.size + matrix.size:
        return Declined("the two are a factorisation, which is less work than their product")
    if x.dtype.itemsize < 4 or (bias and not is_per_channel(bias)):
        return Declined("the tensor between them is rounded, or has a bias for each position")
    weights = MatMul.of(first, matrix)
    shift = bias and MatMul.of(broadcast(reshape(bias, [1, -1]), [1, matrix.shape[0]]), matrix)
    is_moderate = 1 / _LARGEST_FOLDED_SCALE < np.abs(weights.array).max() < _LARGEST_FOLDED_SCALE
    if not is_moderate or (shift and not np.isfinite(shift.array).all()):
        return Declined("their product is near the ends of the range")
    (result,) = core.op.apply(core.inputs[0], weights)
    return result + reshape(shift, [-1]) if shift else result


@rule("add")
def merge_biases(graph: Graph, node: Node, op: Map) -> Outcome:
    shifted = with_constant(node.output, "add")
    if not shifted or not (found := _biased_product(graph, shifted[0])):
        return None
    second, (core, first) = shifted[1], found
    if first is None or not (is_per_channel(first) and is_per_channel(second)):
        return None
    return core.output + (first + second)


@rule(MatMul)
def fold_transpose_into_weights(graph: Graph, node: Node, op: MatMul) -> Outcome:
    """A classifier on a flattened channels-first map reads it channels-last, with its rows reordered."""
    x, w = node.inputs
    if not w.is_constant or w.rank != 2 or not (flatten := producer(x, Reshape)):
        return None
    (turned,) = flatten.inputs
    groups = axis_groups(turned.shape, x.shape)
    if not isinstance(turned.op, Transpose) or not (inner := producer(turned, Transpose)) or not groups:
        return None
    first, order = groups[-1].before[0], turned.op.order
    if groups[-1].after != [x.rank - 1] or order[:first] != tuple(range(first)):
        return None
    if is_stored_narrow(w) or not turned.type.with_shape(turned.shape[first:]).is_static:
        return Declined("the weights are narrow, or the flattened sizes open")
    rows = reshape(w, (*turned.shape[first:], w.shape[1]))
    rows = transpose(rows, (*inverse(order[first:]), -1))
    return MatMul.of(reshaped(inner.inputs[0], x.shape), reshape(rows, w.shape))


@rule(Conv)
def convolve_repeated_part_once(graph: Graph, node: Node, op: Conv) -> Outcome:
    """Channels that are the same at every position, such as a pooled context, only add a bias."""
    x, w = node.inputs
    if x.op != Concat(x.rank - 1) or not (joined := producer(x, Concat)) or not is_private(graph, x):
        return None
    sources = [unbroadcast(part) for part in joined.inputs]
    repeats = [all(size == 1 for size in aligned(source.shape, x.rank)[1:-1]) for source in sources]
    if all(repeats) or not any(repeats):
        return None
    pointwise = Window.of([1] * (x.rank - 2))
    if op != Conv(pointwise) or not w.is_constant or is_dequantized(w) or x.dtype != node.output.dtype:
        return Declined("it is not a dense 1x1 convolution with plain constant weights")
    rows = split(w, -2, [part.shape[-1] for part in joined.inputs])

    def convolve(repeated: bool) -> Value:
        space = [1] * (x.rank - 2) if repeated else x.shape[1:-1]
        chosen = [i for i, flag in enumerate(repeats) if flag == repeated]
        parts = [broadcast(sources[i], (x.shape[0], *space, rows[i].shape[-2])) for i in chosen]
        return op.apply(concat(parts, -1), concat([rows[i] for i in chosen], -2))[0]

    return convolve(repeated=False) + convolve(repeated=True)


RULES = (
    fold_scale_into_weights,
    merge_linear_maps,
    merge_biases,
    fold_transpose_into_weights,
    convolve_repeated_part_once,
)
