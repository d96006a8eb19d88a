"""Windows that keep channels apart: depthwise convolutions and pools."""

from __future__ import annotations

import math
from contextlib import ExitStack

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.tensors import Lanes, Tensor, Writer, finished_at_once
from nnjit.compiler.graph import dims
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

_THREADS_PER_UNIT = 64
_MOST_UNROLLED_TAPS = 9
_LONGEST_UNROLLED_ROW = 11


def emit_sliding(
    k: Kernel, window: Window, x: View, weights: View | None, function: str, fill: float, epilogue: Epilogue
) -> None:
    """Combine each window of `x` by "add" or "max", or by "fma" with `weights` of [*kernel, channels].

    A thread computes a *run* of neighbouring pixels along the last spatial axis, which share their loads.
    """
    batch, *space, length, channels = epilogue.target.shape
    lanes, dtype = finished_at_once(epilogue), scalars.summed_as(x.dtype)
    is_short = window.kernel[-1] <= _LONGEST_UNROLLED_ROW
    run = _run_length(k, window, epilogue) if is_short else 1
    image, *place, part, piece = k.spread([batch, *space, dims.ceil_div(length, run), channels // lanes])
    first, channel = k.index(part * run), k.index(piece * lanes)
    source, factors = Tensor(k, x), weights and Tensor(k, weights)
    identity = scalars.literal(fill if function == "max" else 0, dtype)
    totals = [[k.variable(scalars.computed_type(dtype), identity) for _ in range(lanes)] for _ in range(run)]

    def meet(axis: int, output: Index, tap: Index, is_ragged: bool = False) -> tuple[Index, str]:
        """The input's index, and the condition that it is inside."""
        start = output * window.strides[axis] + k.size(-window.pads[axis][0])
        index = k.index(start + tap * window.dilations[axis])
        may_leave = window.pads[axis] != (0, 0) or is_ragged
        return index, f"(u32){index} < (u32){k.size(x.shape[axis + 1])}" * may_leave

    with ExitStack() as loops:
        unroll = math.prod(window.kernel) <= _MOST_UNROLLED_TAPS
        taps = [loops.enter_context(k.loop(size, unroll=unroll)) for size in window.kernel[:-1]]
        outer = [meet(axis, place[axis], tap) for axis, tap in enumerate(taps)]
        row = (
            range(window.kernel[-1])
            if is_short
            else [loops.enter_context(k.loop(window.kernel[-1], unroll=False))]
        )
        loaded: dict[Index, Lanes] = {}
        for tap in row:
            factor = [factors.load([*taps, tap, channel], lanes)] if factors else []
            for pixel, sums in enumerate(totals):
                distance = tap * window.dilations[-1] + pixel * window.strides[-1]
                if distance not in loaded:
                    indices, conditions = zip(
                        *outer, meet(len(taps), first + pixel, tap, length % run != 0), strict=True
                    )
                    loaded[distance] = source.load(
                        [image, *indices, channel], lanes, all_of(*conditions), fill
                    )
                for total, *values in zip(sums, loaded[distance], *factor, strict=True):
                    k.line(f"{total} = {scalars.apply(function, dtype, *values, total)};")

    writer = Writer(k, epilogue, lanes)
    clamped = [Code(f"min({first + pixel}, {k.size(length - 1)})") for pixel in range(run)]
    fetched = [writer.fetch([image, *place, index, channel]) for index in clamped]
    for pixel, sums in enumerate(totals):
        with k.when(f"{first + pixel} < {k.size(length)}" * (length % run != 0)):
            writer.finish([image, *place, first + pixel, channel], sums, fetched[pixel])


def _run_length(k: Kernel, window: Window, epilogue: Epilogue) -> int:
    """As long as leaves enough threads to fill the device, if neighbouring windows overlap."""
    threads = dims.example(epilogue.target.type.size) // finished_at_once(epilogue)
    overlaps = window.dilations[-1] == 1 and window.kernel[-1] > window.strides[-1]
    return next((n for n in (4, 2) if overlaps and threads // n >= k.device.units * _THREADS_PER_UNIT), 1)
