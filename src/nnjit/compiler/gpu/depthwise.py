"""Windows that keep channels, or small groups of them, apart: depthwise convolutions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.tensors import (
    WORD,
    Lanes,
    Tensor,
    Writer,
    constant_of,
    finished_at_once,
    four_times,
    widest_access,
)
from nnjit.compiler.graph import dims
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_THREADS_PER_UNIT = 64
_MOST_UNROLLED_TAPS = 9
_LONGEST_UNROLLED_ROW = 11


def emit_sliding(
    k: Kernel, window: Window, x: View, weights: View | None, function: str, fill: float, epilogue: Epilogue
) -> None:
    """Combine each window of `x` by "add" or "max", or by "fma" with `weights` of [*kernel, depth, channels].

    A thread computes a *run* of neighbouring pixels along the last spatial axis, which share their loads.
    """
    batch, *space, length, channels = epilogue.target.shape
    depth, dtype = int(weights.shape[-2]) if weights else 1, scalars.summed_as(x.dtype)
    lanes = max(finished_at_once(epilogue), depth)
    is_short = window.kernel[-1] <= _LONGEST_UNROLLED_ROW
    run = _run_length(k, window, epilogue) if is_short else 1
    image, *place, part, piece = k.spread([batch, *space, dims.ceil_div(length, run), channels // lanes])
    first, channel = k.index(part * run), k.index(piece * lanes)
    paired = _in_pairs(k, x, weights) if weights and lanes % 4 == 0 else None
    per_word = 4 if paired else 1
    source, factors = Tensor(k, _as_words(x) if paired else x), weights and Tensor(k, paired or weights)
    identity = scalars.literal(fill if function == "max" else 0, dtype)
    totals = [[k.variable(scalars.computed_type(dtype), identity) for _ in range(lanes)] for _ in range(run)]

    def meet(axis: int, output: Index, tap: Index, is_ragged: bool = False) -> tuple[Index, str]:
        """The input's index, and the condition that it is inside."""
        start = output * window.strides[axis] + k.size(-window.pads[axis][0])
        index = k.index(start + tap * window.dilations[axis])
        may_leave = window.pads[axis] != (0, 0) or is_ragged
        return index, f"(u32){index} < (u32){k.size(x.shape[axis + 1])}" * may_leave

    with ExitStack() as loops:
        unroll = math.prod(window.kernel) * depth <= _MOST_UNROLLED_TAPS
        taps = [loops.enter_context(k.loop(size, unroll=unroll)) for size in window.kernel[:-1]]
        outer = [meet(axis, place[axis], tap) for axis, tap in enumerate(taps)]
        row: Sequence[Index] = (
            range(window.kernel[-1])
            if is_short
            else [loops.enter_context(k.loop(window.kernel[-1], unroll=False))]
        )
        loaded: dict[Index, Lanes] = {}
        for tap, member in itertools.product(row, range(depth)):
            factor = [factors.load([*taps, tap, member, channel], lanes)] if factors else []
            for pixel, sums in enumerate(totals):
                distance = tap * window.dilations[-1] + pixel * window.strides[-1]
                if distance not in loaded:
                    indices, conditions = zip(
                        *outer, meet(len(taps), first + pixel, tap, length % run != 0), strict=True
                    )
                    at, blank = [image, *indices, channel // per_word], four_times(fill) if paired else fill
                    found = source.load(at, lanes // per_word, all_of(*conditions), blank)
                    loaded[distance] = [word for word in found for _ in range(per_word)]
                met = [loaded[distance][lane - lane % depth + member] for lane in range(lanes)]
                for lane, (total, *values) in enumerate(zip(sums, met, *factor, strict=True)):
                    dot = f"dot_{x.dtype.name}<{lane // 2 % 2}>({', '.join(values)}, {total})"
                    k.line(f"{total} = {dot if paired else scalars.apply(function, dtype, *values, total)};")

    writer = Writer(k, epilogue, lanes)
    clamped = [Code(f"min({first + pixel}, {k.size(length - 1)})") for pixel in range(run)]
    fetched = [writer.fetch([image, *place, index, channel]) for index in clamped]
    for pixel, sums in enumerate(totals):
        with k.when(f"{first + pixel} < {k.size(length)}" * (length % run != 0)):
            writer.finish([image, *place, first + pixel, channel], sums, fetched[pixel])


def _in_pairs(k: Kernel, x: View, weights: View) -> View | None:
    """Return each weight as a pair of int16 whose other half is 0, which picks its byte from a word of `x`.

    That spares unpacking the bytes, which takes longer than their products.
    """
    is_packed = k.device.has_warps and x.dtype.itemsize == 1 and widest_access(x, -1, 4) == 4
    if not is_packed or weights.storage.content is None:
        return None
    shifts = np.arange(int(weights.shape[-1]), dtype=WORD) % 2 * 16
    return View.of_array(constant_of(weights).astype(np.int16).view(np.uint16) << shifts)


def _as_words(x: View) -> View:
    shape, strides = (*x.shape[:-1], x.shape[-1] // 4), (*(stride // 4 for stride in x.strides[:-1]), 1)
    return View(x.storage, WORD, shape, strides, x.offset // 4)


def _run_length(k: Kernel, window: Window, epilogue: Epilogue) -> int:
    """As long as leaves enough threads to fill the device, if neighbouring windows overlap."""
    threads = dims.example(epilogue.target.type.size) // finished_at_once(epilogue)
    overlaps = window.dilations[-1] == 1 and window.kernel[-1] > window.strides[-1]
    return next((n for n in (4, 2) if overlaps and threads // n >= k.device.units * _THREADS_PER_UNIT), 1)
