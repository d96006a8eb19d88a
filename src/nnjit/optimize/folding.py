"""Less work for convolutions, products and pools: what lies beside them folds in, and repeats go."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nnjit import limits
from nnjit.graph import Graph, Node, Value, dims, is_float
from nnjit.ops.elementwise import Map
from nnjit.ops.functions import extremes
from nnjit.ops.movement import (
    Concat,
    Pad,
    Reshape,
    Transpose,
    broadcast,
    concat,
    narrow,
    reshape,
    split,
    transpose,
)
from nnjit.ops.products import MatMul
from nnjit.ops.windows import Conv, Pool, Window
from nnjit.optimize.driver import Declined, Outcome, rule
from nnjit.optimize.matching import (
    aligned,
    is_per_channel,
    is_private,
    producer,
    unbroadcast,
    uniform,
    with_constant,
)
from nnjit.optimize.views import axis_groups, inverse, reshaped
from nnjit.optimize.weights import is_dequantized, is_stored_narrow


def _biased_product(graph: Graph, value: Value) -> tuple[Node, Value | None] | None:
    """The float product and the constant bias that make up `value`, if nothing else needs them."""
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
    if not is_per_channel(scale) or not np.isfinite(scale.array).all():
        return Declined(f"{scale.type} is not one finite factor for each output channel")
    (result,) = core.op.apply(x, w * reshape(scale, [-1]))
    return result if bias is None else result + bias * scale


@rule("add")
def merge_biases(graph: Graph, node: Node, op: Map) -> Outcome:
    if not (shifted := with_constant(node.output, "add")) or not (
        found := _biased_product(graph, shifted[0])
    ):
        return None
    second, (core, first) = shifted[1], found
    if first is None or not (is_per_channel(first) and is_per_channel(second)):
        return None
    return core.output + (first + second)


@rule(Conv, Pool)
def fold_pad_into_window(graph: Graph, node: Node, op: Conv | Pool) -> Outcome:
    x = node.inputs[0]
    if not isinstance(x.op, Pad) or not (pad := producer(x, Pad)):
        return None
    batch, *space, channels = x.op.pads
    unseen = op.fill if isinstance(op, Conv) else 0 if op.function == "sum" else extremes(x.dtype)[0]
    if uniform(pad.inputs[1]) != unseen:
        return Declined(f"the padding is not {unseen}")
    if batch != (0, 0) or channels != (0, 0):
        return Declined("it pads the batch or the channels")
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(op.window.pads, space, strict=True))
    return replace(op, window=replace(op.window, pads=pads)).apply(pad.inputs[0], *node.inputs[1:])[0]


@rule(Conv, Pool)
def drop_taps_in_padding(graph: Graph, node: Node, op: Conv | Pool) -> Outcome:
    """The outer taps of a window that is larger than its input never meet it, and add nothing."""
    (x, *weights), window = node.inputs, op.window
    kernel, pads = list(window.kernel), list(window.pads)
    for axis, (size, (before, after)) in enumerate(zip(x.shape[1:-1], window.pads, strict=True)):
        gap, stride, count = window.dilations[axis], window.strides[axis], node.output.shape[axis + 1]
        if dims.symbols_in([size, before, after]) or (isinstance(op, Conv) and op.fill):
            continue
        first = max(0, min(dims.ceil_div(before - (count - 1) * stride, gap), before // gap))
        end = min(kernel[axis], max((before + size - 1) // gap + 1, kernel[axis] - after // gap))
        if first < end:
            pads[axis] = before - first * gap, after - (kernel[axis] - end) * gap
            kernel[axis] = int(end - first)
            weights = [narrow(w, axis, first, end - first) for w in weights]
    if tuple(kernel) == window.kernel:
        return None
    gaps = [1 if taps == 1 else gap for taps, gap in zip(kernel, window.dilations, strict=True)]
    return replace(op, window=Window.of(kernel, window.strides, gaps, pads)).apply(x, *weights)[0]


def check_padding(graph: Graph) -> None:
    """Kernels write the padding out, so a tiny model could otherwise ask for all memory."""
    for node in graph.nodes:
        if isinstance(node.op, Conv | Pool):
            x = node.inputs[0]
            padded = (n + sum(pair) for n, pair in zip(x.shape[1:-1], node.op.window.pads, strict=True))
            cells = (dims.product(padded) - dims.product(x.shape[1:-1])) * x.shape[-1]
            limits.PADDING_BYTES.check(dims.example(cells) * x.dtype.itemsize, f"node {node.name!r}")


@rule(Pool)
def pool_one_axis_at_a_time(graph: Graph, node: Node, op: Pool) -> Outcome:
    """Large windows that overlap share their rows: k + k taps do the work of k * k."""
    window = op.window
    if any(stride > 1 for stride in window.strides) or math.prod(window.kernel) <= 2 * sum(window.kernel):
        return None
    if not window.is_padded and window.spans == node.inputs[0].shape[1:-1]:
        return None
    (x,), axes = node.inputs, range(len(window.kernel))
    for axis in axes:
        kernel = tuple(window.kernel[axis] if i == axis else 1 for i in axes)
        pads = tuple(window.pads[axis] if i == axis else (0, 0) for i in axes)
        x = Pool.of(x, window=replace(window, kernel=kernel, pads=pads), function=op.function)
    return x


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
    merge_biases,
    fold_pad_into_window,
    pool_one_axis_at_a_time,
    fold_transpose_into_weights,
    convolve_repeated_part_once,
)
