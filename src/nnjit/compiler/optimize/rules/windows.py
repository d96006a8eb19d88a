"""Fewer taps and copies for the windows of convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import replace

from nnjit.compiler.graph import Graph, Node, dims
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.movement import Pad, narrow
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import producer, uniform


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


RULES = (fold_pad_into_window, pool_one_axis_at_a_time)
