"""Convolutions and pools. Channels are last: [batch, *space, channels], with any number of spatial axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from nnjit import limits
from nnjit.compiler.graph import Array, Dim, Op, Shape, TensorType, Value, ceil_div, equal, product
from nnjit.compiler.ops import functions
from nnjit.compiler.ops.elementwise import cast, clip
from nnjit.compiler.ops.matmuls import exact_operand, matmul_dtype
from nnjit.compiler.ops.movement import Iota, concat, full, narrow, pad, reshape, transpose
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

Pads = tuple[tuple[Dim, Dim], ...]

WIDE_DILATION = 7
"""From here on, a feature map of dynamic size may well be no larger than a few steps of the window."""


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. It stops where it would leave the padded input."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @staticmethod
    def of(
        kernel: Sequence[Dim],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[tuple[Dim, Dim]] | None = None,
    ) -> Window:
        ones = [1] * len(kernel)
        steps = [tuple(map(int, part)) for part in (kernel, strides or ones, dilations or ones)]
        padding = tuple((before, after) for before, after in pads or [(0, 0)] * len(kernel))
        fits = all(len(part) == len(kernel) for part in (*steps, padding))
        shown = "a kernel of {} with strides {} and dilations {}".format(*map(list, steps))
        require(fits and all(n >= 1 for part in steps for n in part), f"{shown} is not a valid window")
        return Window(steps[0], steps[1], steps[2], padding)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.pads)

    def along(self, axes: slice) -> Window:
        return Window(self.kernel[axes], self.strides[axes], self.dilations[axes], self.pads[axes])

    def same(self, space: Shape, *, odd_first: bool = False) -> Window:
        """With the padding that makes each output size `ceil(size / stride)`."""
        pads = []
        for size, span, stride in zip(space, self.spans, self.strides, strict=True):
            total = (ceil_div(size, stride) - 1) * stride + span - size
            total = total if span >= stride else max(total, 0)
            less, more = total // 2, total - total // 2
            pads.append((more, less) if odd_first else (less, more))
        return replace(self, pads=tuple(pads))

    def output_space(self, x: TensorType) -> Shape:
        require(
            x.rank == len(self.kernel) + 2, f"a {len(self.kernel)}-D window cannot slide over rank {x.rank}"
        )
        require(all(n >= 0 for pair in self.pads for n in pair), f"pads {list(self.pads)} are negative")
        room = [
            n + sum(pair) - span for n, pair, span in zip(x.shape[1:-1], self.pads, self.spans, strict=True)
        ]
        require(
            all(n >= 0 for n in room),
            f"a window of {list(self.spans)} does not fit a space of {list(x.shape[1:-1])}",
        )
        return tuple(n // stride + 1 for n, stride in zip(room, self.strides, strict=True))

    def taps(self, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each kernel position, the elements that it meets."""
        space = self.output_space(TensorType(x.dtype, x.shape))
        pads = [(0, 0), *self.pads, (0, 0)]
        shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
        limits.check_tensor(shape, x.itemsize, "a padded input")
        padded = np.pad(x, np.array(pads), constant_values=fill)
        for tap in np.ndindex(self.kernel):
            axes = zip(tap, self.dilations, self.strides, space, strict=True)
            yield (
                tap,
                padded[:, *(slice(i * gap, i * gap + n * stride, stride) for i, gap, stride, n in axes)],
            )


@dataclass(frozen=True)
class Conv(Op):
    """Weights are [*kernel, input channels / groups, output channels]. Padding reads as `fill`."""

    window: Window
    groups: int = 1
    fill: int = 0

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        space = self.window.output_space(x)
        fits = w.rank == x.rank and all(map(equal, w.shape, self.window.kernel))
        require(fits, f"its weights do not have the kernel {list(self.window.kernel)}")
        _check_groups(w.shape[-1], self.groups)
        needed = w.shape[-2] * self.groups
        require(equal(x.shape[-1], needed), f"its weights need {needed} input channels, got {x.shape[-1]}")
        return TensorType(matmul_dtype(x, w), (x.shape[0], *space, w.shape[-1]))

    def reference(self, x: Array, w: Array) -> Array:
        depth, width = w.shape[-2], w.shape[-1] // self.groups
        weights = exact_operand(w).reshape(*w.shape[:-1], self.groups, width).swapaxes(-2, -3)
        total = np.zeros((), weights.dtype)
        for tap, met in self.window.taps(exact_operand(x), self.fill):
            grouped = met.reshape(int(product(met.shape[:-1])), self.groups, depth).swapaxes(0, 1)
            total = total + (grouped @ weights[tap]).swapaxes(0, 1).reshape(*met.shape[:-1], w.shape[-1])
        return total


@dataclass(frozen=True)
class Pool(Op):
    """The sum or the maximum of each window. Padding takes no part."""

    window: Window
    function: Literal["sum", "maximum"]

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind not in "Oc", "cannot pool strings or complex numbers")
        return x.with_shape((x.shape[0], *self.window.output_space(x), x.shape[-1]))

    def reference(self, x: Array) -> Array:
        """One axis after another. A window may be far longer than the input, so padding costs no time."""
        fill = 0 if self.function == "sum" else functions.extremes(x.dtype)[0]
        window, result = self.window, functions.widen(x)
        for axis, count in enumerate(window.output_space(TensorType(x.dtype, x.shape))):
            size, gap, taps = x.shape[axis + 1], window.dilations[axis], window.kernel[axis]
            starts = np.arange(int(count)) * window.strides[axis] - int(window.pads[axis][0])
            first, source = np.maximum(-(starts // gap), 0), np.moveaxis(result, axis + 1, -1)
            result = np.full((*source.shape[:-1], len(starts)), fill, source.dtype)
            for tap in (first + i for i in range(min(taps, -(-size // gap)))):
                places = starts + tap * gap
                met = source.take(places, -1, mode="clip")
                met[..., (tap >= taps) | (places >= size)] = fill
                result = functions.reduce(self.function, np.stack([result, met]), (0,))[0]
            result = np.moveaxis(result, -1, axis + 1)
        return result


def average_pool(x: Value, window: Window, counted: Pads | None = None) -> Value:
    """Each window's sum over its number of cells; of the padding, only the part `counted` has cells."""
    space, spatial = window.output_space(x.type), range(1, x.rank - 1)
    if not window.is_padded and window.kernel == window.spans == x.shape[1:-1]:
        return reduce("mean", x, spatial)
    cells: Value | int = 1
    for axis, (before, after) in enumerate(counted or [(0, 0)] * len(space)):
        taps, gap = window.kernel[axis], window.dilations[axis]
        if (before, after) == window.pads[axis]:
            cells = cells * taps
            continue
        start = Iota.of(length=space[axis]) * window.strides[axis] - window.pads[axis][0]
        first = clip((-before - start + (gap - 1)) / gap, 0, taps)
        end = clip((x.shape[axis + 1] + after - start + (gap - 1)) / gap, 0, taps)
        cells = reshape(end - first, (space[axis], *[1] * (len(space) - axis))) * cells
    total = Pool.of(x, window=window, function="sum")
    # A dilated window may miss the input altogether. ONNX Runtime then gives 0.
    return total / (cast(clip(cells, 1, None), x.dtype) if isinstance(cells, Value) else cells)


def conv_transpose(x: Value, w: Value, window: Window, groups: int = 1) -> Value:
    """The transposed convolution, for weights [*kernel, input channels / groups, output channels].

    `window.pads` crop the full result; a negative amount extends it with zeros. The outputs at one phase
    of the stride are an ordinary convolution, and a shuffle interleaves the phases.
    """
    rank = len(window.kernel)
    require(x.rank == w.rank == rank + 2, f"a {rank}-D window needs an input and weights of rank {rank + 2}")
    _check_groups(w.shape[-1], groups)
    depth, width = w.shape[-2], w.shape[-1] // groups
    taps = [-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    for axis, (size, gap, stride) in enumerate(
        zip(window.kernel, window.dilations, window.strides, strict=True)
    ):
        before, after = w.shape[:axis], w.shape[axis + 1 :]
        w = _pad_axis(reshape(w, (*before, size, 1, *after)), axis + 1, gap - 1)
        w = _pad_axis(reshape(w, (*before, size * gap, *after)), axis, taps[axis] * stride - size * gap)
    w = reshape(w, (*_interleave(taps, window.strides), depth, groups, width))
    batch, space = x.shape[0], [size + n - 1 for size, n in zip(x.shape[1:-1], taps, strict=True)]

    def join_phases(*chosen: _Phases) -> Value:
        """[batch, *space, groups, *phases, width], for the `chosen` phases and all those of later axes."""
        if (axis := len(chosen)) < rank:
            runs = _phase_runs(window.spans[axis], window.strides[axis], window.dilations[axis])
            return concat([join_phases(*chosen, run) for run in runs], rank + 2 + axis)
        shape = (batch, *space, groups, *(len(run.phases) for run in chosen), width)
        if not all(run.lags for run in chosen):
            return full(shape, 0, matmul_dtype(x.type, w.type))
        return reshape(_convolve_phases(x, w, chosen), shape)

    y = join_phases()
    y = transpose(y, (0, *_interleave(range(1, rank + 1), range(rank + 2, 2 * rank + 2)), rank + 1, -1))
    y = reshape(y, (batch, *(n * s for n, s in zip(space, window.strides, strict=True)), groups * width))
    for axis, (start, end) in enumerate(window.pads, 1):
        whole = (x.shape[axis] - 1) * window.strides[axis - 1] + window.spans[axis - 1]
        y = _pad_axis(narrow(y, axis, 0, whole), axis, -end, -start)
    return y


def _check_groups(channels: Dim, groups: int) -> None:
    fits = groups >= 1 and equal(channels % groups, 0)
    require(fits, f"{channels} output channels do not split into {groups} groups")


class _Phases(NamedTuple):
    """Neighbouring phases along one axis, whose outputs have taps on the same inputs."""

    phases: list[int]
    lags: list[int]
    """How far each of those inputs lies behind, farthest first. They are evenly spaced."""


def _phase_runs(span: int, stride: int, gap: int) -> list[_Phases]:
    """Split the phases where their taps differ. A zero in place of a missing tap would spread a NaN."""

    def lags(phase: int) -> list[int]:
        return [place // stride for place in reversed(range(phase, span, stride)) if place % gap == 0]

    return [_Phases(list(phases), shared) for shared, phases in itertools.groupby(range(stride), lags)]


def _convolve_phases(x: Value, w: Value, chosen: Sequence[_Phases]) -> Value:
    """One `Conv` for the chosen phases of weights [lags, phases, lags, phases, ..., depth, groups, width]."""
    rank, (depth, groups, _) = len(chosen), w.shape[-3:]
    gaps, pads = [], []
    for axis, (phases, lags) in enumerate(chosen):
        gaps.append(lags[0] - lags[1] if lags[1:] else 1)
        pads.append((lags[0], w.shape[2 * axis] - 1 - lags[-1]))
        w = narrow(narrow(w, 2 * axis, lags[0], len(lags), -gaps[-1]), 2 * axis + 1, phases[0], len(phases))
    w = transpose(w, (*range(0, 2 * rank + 1, 2), 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank + 2))
    w = reshape(w, (*w.shape[:rank], depth, product(w.shape[rank + 1 :])))
    return Conv.of(x, w, window=Window.of(w.shape[:rank], None, gaps, pads), groups=int(groups))


def _pad_axis(x: Value, axis: int, after: Dim, before: Dim = 0) -> Value:
    return pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.rank)])


def _interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
