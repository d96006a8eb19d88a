"""Convolutions and pools. The file has channels first and the graph has them last, so each transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus, sizes
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.graph import Dim, Shape, Value, product, same_shape
from nnjit.compiler.ops import windows
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import Iota, broadcast, full, move_axis, pad, reshape, transpose
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import gather_elements, scatter
from nnjit.compiler.ops.selection import arg_extreme
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.errors import require

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def channels_last(x: Value) -> Value:
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)


def window_over(
    space: Shape,
    kernel: Sequence[Dim],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: AutoPad = "NOTSET",
) -> Window:
    rank = len(kernel)
    require(len(space) == rank > 0, f"a {rank}-D window cannot slide over a space of {list(space)}")
    require(len(pads) in (0, 2 * rank), f"pads {list(pads)} do not fit a {rank}-D window")
    pairs = [] if auto_pad == "VALID" else list(zip(pads[:rank], pads[rank:], strict=True))
    window = Window.of(kernel, strides, dilations, pairs)
    return window.same(space, odd_first=auto_pad == "SAME_LOWER") if auto_pad.startswith("SAME") else window


@onnx_op("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    if 0 in x.shape[2:] and (empty := _empty_result(window, x, w.shape[0])):
        return empty
    y = Conv.of(channels_last(x), transpose(w, (*range(2, w.rank), 1, 0)), window=window, groups=group)
    return channels_first(_with_bias(y, bias))


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    require(w.rank == x.rank > 2 and group > 0, f"weights {w.type} in {group} groups do not fit {x.type}")
    space, (inputs, width, *kernel) = x.shape[2:], w.shape
    window = window_over(space, kernel, strides, dilations, () if auto_pad == "VALID" else pads)
    wanted: Sequence[Dim] = output_shape[-len(space) :]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(space, window.strides, strict=True)]
    crops = []
    for axis, (before, after) in enumerate(window.pads):
        extra = output_padding[axis] if output_padding else 0
        if wanted:
            total = (space[axis] - 1) * window.strides[axis] + window.spans[axis] + extra - wanted[axis]
            before = (max(total, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = total - before
        crops.append((before, after - extra))
    grouped = transpose(
        reshape(w, (group, inputs // group, width, *kernel)), (*range(3, w.rank + 1), 1, 0, 2)
    )
    weights = reshape(grouped, (*kernel, inputs // group, group * width))
    y = windows.conv_transpose(channels_last(x), weights, replace(window, pads=tuple(crops)), group)
    return channels_first(_with_bias(y, bias))


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> tuple[Value, ...]:
    window = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _pooling(window, x, auto_pad, ceil_mode)
    if empty := _empty_result(window, x, x.shape[1]):
        return empty, cast(empty, np.int64)
    y = channels_first(Pool.of(channels_last(x), window=window, function="maximum"))
    return (y,) if outputs == 1 else (y, _maximum_indices(x, y.shape[2:], window, bool(storage_order)))


@onnx_op("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    declared = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _pooling(declared, x, auto_pad, ceil_mode)
    if empty := _empty_result(window, x, x.shape[1]):
        return empty
    # PyTorch never counts the cells that `ceil_mode` adds. ONNX's tests do, for dilations, which it lacks.
    is_dilated = window.spans != window.kernel
    counted = (window if is_dilated else declared).pads if count_include_pad else None
    return channels_first(windows.average_pool(channels_last(x), window, counted))


@onnx_op("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _pooling(window, x, auto_pad, ceil_mode)
    if empty := _empty_result(window, x, x.shape[1]):
        return empty
    totals = Pool.of(channels_last(apply("pow", apply("abs", x), p)), window=window, function="sum")
    return apply("pow", channels_first(totals), 1 / p)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduce("mean", x, range(2, x.rank))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce("maximum", x, range(2, x.rank))


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return apply("pow", reduce("sum", apply("pow", apply("abs", x), p), range(2, x.rank)), 1 / p)


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x.shape[2:], kernel_shape, strides, (), pads)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = sizes(output_shape) or (*x.shape[:2], *((n - 1) * s + k - sum(pair) for n, s, k, pair in axes))
    return reshape(scatter(full([product(shape)], 0, x.dtype), indices, x), shape)


@onnx_op("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    space = sizes(image_shape)
    window = window_over(space, sizes(block_shape), strides, dilations, pads)
    require(x.rank == 3, f"needs [batch, channels * block, blocks], got {x.type}")
    batch, channels = x.shape[0], x.shape[1] // math.prod(window.kernel)
    blocks = window.output_space(x.type.with_shape((batch, *space, channels)))
    padded = [size + sum(pair) for size, pair in zip(space, window.pads, strict=True)]
    cells = move_axis(_cells(window, padded, blocks), -1, 0)
    updates = move_axis(reshape(x, (batch * channels, *cells.shape)), 0, -1)
    image = scatter(full((product(padded), batch * channels), 0, x.dtype), cells, updates, "add")
    image = reshape(transpose(image, (1, 0)), (batch, channels, *padded))
    return pad(image, [(0, 0), (0, 0), *((-before, -after) for before, after in window.pads)])


def _with_bias(y: Value, bias: Value | None) -> Value:
    require(not bias or same_shape(bias.shape, y.shape[-1:]), f"the bias {bias} does not fit the channels")
    return plus(y, bias)


def _pooling(window: Window, x: Value, auto_pad: AutoPad, ceil_mode: int) -> Window:
    """Return `window` with the padding for a last, partial window, unless that would start beyond the input.

    An axis gets one with `ceil_mode`, or if it is shorter than the window: ONNX's shape inference and
    ONNX Runtime both round a negative quotient up.
    """
    if auto_pad.startswith("SAME"):
        return window
    pads = []
    for size, span, stride, (before, after) in zip(
        x.shape[2:], window.spans, window.strides, window.pads, strict=True
    ):
        if ceil_mode or size + before + after < span:
            most = max(min(after + stride, span) - 1, after)
            unused = (size + before + most - span) % stride
            after = max(most - unused, after) if isinstance(unused, int) else most
        pads.append((before, after))
    return replace(window, pads=tuple(pads))


def _empty_result(window: Window, x: Value, channels: Dim) -> Value | None:
    """Return the result if the size formula gives it an axis of 0."""
    axes = zip(x.shape[2:], window.pads, window.spans, window.strides, strict=True)
    space = [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes]
    is_empty = any(size < 1 for size in space) and all(size >= 0 for size in space)
    return full((x.shape[0], channels, *space), 0, x.dtype) if is_empty else None


def _coordinates(window: Window, space: Shape) -> list[Value]:
    """On each axis of the padded input, where each tap of each window lies: [*space, *kernel]."""
    shape, rank = (*space, *window.kernel), len(space)
    return [
        positions(shape, axis) * window.strides[axis] + positions(shape, rank + axis) * window.dilations[axis]
        for axis in range(rank)
    ]


def _flat(coordinates: Sequence[Value], extent: Sequence[Dim], shape: Shape) -> Value:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], extent[1:], strict=True):
        flat = flat * size + coordinate
    return reshape(broadcast(flat, shape), (*shape[: len(extent)], product(shape[len(extent) :])))


def _cells(window: Window, padded: Sequence[Dim], space: Shape) -> Value:
    """The flat index in the padded input of each window's taps: [*space, taps]."""
    return _flat(_coordinates(window, space), padded, (*space, *window.kernel))


def _maximum_indices(x: Value, space: Shape, window: Window, column_major: bool) -> Value:
    """The flat index in `x` of each window's first maximum."""
    extent, shape = x.shape[2:], (*space, *window.kernel)
    # A tap in the padding moves to the nearest one inside, so it changes neither the maximum nor its place.
    coordinates = []
    for axis, padded in enumerate(_coordinates(window, space)):
        gap, place = window.dilations[axis], padded - window.pads[axis][0]
        last = extent[axis] - 1
        inside = apply("max", place, apply("mod", place, gap))
        coordinates.append(apply("min", inside, last - apply("mod", last - place, gap)))
    met = gather(reshape(x, (*x.shape[:2], product(extent))), _flat(coordinates, extent, shape), 2)
    cells = (
        _flat(coordinates[::-1], extent[::-1], shape) if column_major else _flat(coordinates, extent, shape)
    )
    best = gather_elements(broadcast(cells, met.shape), arg_extreme("maximum", met, -1, keep=True), -1)
    planes = reshape(Iota.of(length=product(x.shape[:2])), (*x.shape[:2], *[1] * len(space)))
    return reshape(best, (*x.shape[:2], *space)) + planes * product(extent)
