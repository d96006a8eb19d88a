"""Fewer taps and copies for the windows of convolutions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.graph import Dim, Graph, Node, constant, dims
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Pad, narrow, reshape
from nnjit.compiler.ops.windows import WIDE_DILATION, Conv, Pool, Window
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import producer, uniform

_MOST_TAPS_APART = 9
_DEPTH_OF_A_SUM = 16  # Storing a product and adding it take as long as so many more input channels.
_SHARE_OF_A_SMALL_MAP = 0.75
_SHARE_OF_RIVAL = 0.7  # of a direct convolution's time, that Winograd's takes with such ragged tiles


@rule(Conv, Pool)
def fold_pad_into_window(graph: Graph, node: Node, op: Conv | Pool) -> Outcome:
    x = node.inputs[0]
    if not isinstance(x.op, Pad) or not (padding := producer(x, Pad)):
        return None
    batch, *space, channels = x.op.pads
    unseen = op.fill if isinstance(op, Conv) else 0 if op.function == "sum" else extremes(x.dtype)[0]
    if uniform(padding.inputs[1]) != unseen:
        return Declined(f"the padding is not {unseen}")
    if batch != (0, 0) or channels != (0, 0):
        return Declined("it pads the batch or the channels")
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(op.window.pads, space, strict=True))
    return replace(op, window=replace(op.window, pads=pads)).apply(padding.inputs[0], *node.inputs[1:])[0]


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


@rule(Conv)
def sum_taps_apart(graph: Graph, node: Node, op: Conv) -> Outcome:
    """A widely dilated window lies mostly in the padding. So each tap multiplies only what it meets."""
    (x, w), window, space = node.inputs, op.window, node.output.shape[1:-1]
    is_plain = x.dtype == np.float32 and op.groups == 1 and not op.fill and set(window.strides) == {1}
    if not is_plain or set(window.dilations) == {1} or not 1 < math.prod(window.kernel) <= _MOST_TAPS_APART:
        return None
    if 0 in (*x.shape, *node.output.shape) or not w.is_constant:
        return None
    axes = [*map(_meetings, window.kernel, window.dilations, window.pads, x.shape[1:-1], space)]
    share = math.prod(map(_share_met, axes, window.dilations, space))
    if share + _DEPTH_OF_A_SUM / dims.example(w.shape[-2]) > _SHARE_OF_RIVAL:
        return None
    if not np.isfinite(w.array).all():  # Padding times such a weight is NaN.
        return None
    parts = []
    for taps in itertools.product(*axes):
        source, matrix = x, w
        for axis, tap in enumerate(taps):
            source, matrix = (
                narrow(source, axis + 1, tap.source, tap.length),
                narrow(matrix, axis, tap.number, 1),
            )
        pads = [(tap.result, size - tap.result - tap.length) for tap, size in zip(taps, space, strict=True)]
        part = MatMul.of(source, reshape(matrix, w.shape[-2:]))
        is_whole = part.shape == node.output.shape
        parts.append(part if is_whole else Pad.of(part, constant(0, x.dtype), pads=((0, 0), *pads, (0, 0))))
    return sum(parts[1:], parts[0])


class _Meeting(NamedTuple):
    """Along one axis, a tap takes `length` inputs from `source` on to the outputs from `result` on."""

    number: int
    source: Dim
    result: Dim
    length: Dim


def _share_met(taps: Sequence[_Meeting], gap: int, outputs: Dim) -> float:
    """Return the share of an axis's taps that meet the input. A guessed size is not trusted to be large."""
    share = sum(dims.example(tap.length) for tap in taps) / max(len(taps) * dims.example(outputs), 1)
    return (
        min(share, _SHARE_OF_A_SMALL_MAP) if gap >= WIDE_DILATION and not isinstance(outputs, int) else share
    )


def _meetings(taps: int, gap: int, pads: tuple[Dim, Dim], inputs: Dim, outputs: Dim) -> list[_Meeting]:
    def meeting(number: int) -> _Meeting:
        shift = number * gap - pads[0]
        source, result = (
            dims.minimum(dims.maximum(a, 0), b) for a, b in [(shift, inputs), (-shift, outputs)]
        )
        return _Meeting(number, source, result, dims.minimum(inputs - source, outputs - result))

    return [*map(meeting, range(taps))]


RULES = (fold_pad_into_window, pool_one_axis_at_a_time)
