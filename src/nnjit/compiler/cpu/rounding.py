"""Float layers in 8 bits: two kernels, of which the first rounds each window as one row of a matmul.

A row's codes span its own range, and zero is one of them. Its step and its zero point follow the codes in
memory, where the second kernel's epilogue finds them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.block_rows import BIAS
from nnjit.compiler.cpu.conv import DenseConv
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.layer_kernel import LayerKernel, Region
from nnjit.compiler.graph import Array, Shape
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.index import Size
from nnjit.compiler.llvm.shuffles import fold, join, padded
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View
from nnjit.host import Target

_STEPS = 254
"""Between a row's least and greatest number. One more lets zero fall on a code."""
_LARGEST_WEIGHT = 127
_MEAN_CAPPED_CODE = 16
_LEAST_RANGE = 1e-35  # Its step is still a normal float.
_DEEPEST = 2**31 // (255 * _LARGEST_WEIGHT)  # for which no sum overflows
_SHORTEST_RUN = 32
_PER_ROW, _PER_VECTOR, _PER_RESULT = 60, 4, 3  # cycles
_WORTHWHILE = 0.7  # of the cycles in float


def rounding_cycles(depth: int, lanes: int) -> float:
    return _PER_ROW + _PER_VECTOR * depth / lanes


def pays(arithmetic: Arithmetic, shape: Shape, float_cycles: float) -> bool:
    """Return whether 8 bits beat a pixel's cycles in float. `shape` is [height, width, depth, columns]."""
    *window, channels, columns = map(int, shape)
    depth, vectors = math.prod(window) * channels, -(-columns // arithmetic.lanes)
    multiplying = vectors * (depth / arithmetic.group * arithmetic.cycles + _PER_RESULT)
    is_quick = rounding_cycles(depth, arithmetic.lanes) + multiplying < _WORTHWHILE * float_cycles
    return is_quick and channels >= _SHORTEST_RUN and depth <= _DEEPEST


def round_weights(weights: Array, target: Target) -> tuple[Array, Array]:
    """Return finite weights [..., columns] as int8 [depth, columns], and each column's step."""
    matrix = weights.reshape(-1, weights.shape[-1])
    steps = np.maximum(np.maximum(matrix.max(0), -matrix.min(0)), _LEAST_RANGE) / F32.type(_LARGEST_WEIGHT)
    if not dots.byte_operands(target):  # Large codes would be outliers of `integers.Capped`, which are slow.
        steps *= np.maximum(np.abs(matrix / steps).mean(0) / _MEAN_CAPPED_CODE, 1)
    scaled = matrix / steps
    return np.rint(scaled, out=scaled).astype(np.int8), steps


def round_rows(rows: Array) -> Array:
    """Return what `RoundRows` makes of float rows, as floats."""
    low, high = rows.min(-1, keepdims=True, initial=0), rows.max(-1, keepdims=True, initial=0)
    steps = np.maximum(high / _STEPS - low / _STEPS, _LEAST_RANGE / _STEPS)
    return np.asarray(np.rint(rows / steps) * steps)


def real_sums(totals: Term, weight_steps: Term, first: int) -> Term:
    """Return what the integer sums stand for. `totals` are those of the columns' codes.

    A row's step and its negated zero point are the inputs from `first` on.
    """
    step, offset = input_term(first, F32), input_term(first + 1, F32)
    return call("fma", offset, totals, input_term(0, I32).cast(F32)) * (step * weight_steps)


class RoundRows(LayerKernel):
    channel_granule = 0

    def __init__(self, arithmetic: Arithmetic, window: Window, depth: int) -> None:
        self.window, self.reads, self.codes = window, F32, arithmetic.left
        self.depth = depth
        self.pitch = _padded_depth(self.depth) + 2 * F32.itemsize
        self.pitch += -self.pitch % LINE
        self.cycles_per_pixel = rounding_cycles(self.depth, arithmetic.lanes)

    def emit(self, k: KernelBuilder, region: Region) -> None:
        source, target = Tensor(k, region.source), Tensor(k, region.epilogue.target)
        with k.loops([*map(k.size, target.view.shape[:2])]) as pixel:
            low, high = self._range(k, source, pixel)
            step = (high * (1 / _STEPS) - low * (1 / _STEPS)).extreme("max", _LEAST_RANGE / _STEPS)
            inverse = step.like(1) / step
            zero = (-low * inverse).real("ceil") + int(np.iinfo(self.codes).min)
            for position, x in self._vectors(k, source, pixel):
                codes = x.fma(inverse.splat(x.lanes), (zero + BIAS).splat(x.lanes))
                target.store([*pixel, position], codes.bitcast(I32).cast(self.codes))
            target.at(*pixel, _padded_depth(self.depth)).store(join([step, -zero]))

    def _range(self, k: KernelBuilder, source: Tensor, pixel: list[Size]) -> tuple[Vector, Vector]:
        """Return the least and the greatest of a row and 0. One is NaN if the row is not finite.

        As integers, positive floats are in the order of their magnitudes, and so are negative ones unsigned.
        """
        lanes, unsigned = 4 * k.target.lanes, np.dtype(np.uint32)
        ends = [k.full(-0.0, F32, lanes).bitcast(unsigned), k.full(0, I32, lanes)]
        for _, x in self._vectors(k, source, pixel, ends):
            ends[:] = [end.extreme("max", padded(x, lanes).bitcast(end.dtype)) for end in ends]
        low, high = (fold(end, lambda a, b: a.extreme("max", b)).bitcast(F32) for end in ends)
        return low + (low - low), high + (high - high)

    def _vectors(
        self, k: KernelBuilder, source: Tensor, pixel: list[Size], carried: list[Vector] | None = None
    ) -> Iterator[tuple[Size, Vector]]:
        """Yield the numbers of a pixel's window, with their position in the row."""
        window, channels = self.window, self.depth // math.prod(self.window.kernel)
        with k.loops(window.kernel, carried) as tap:
            place = [
                a * b + c * d for a, b, c, d in zip(pixel, window.strides, tap, window.dilations, strict=True)
            ]
            for channel, lanes in k.pieces(channels, [4 * k.target.lanes], carried=carried):
                position = (tap[0] * window.kernel[1] + tap[1]) * channels + channel
                yield position, source.load([*place, channel], lanes)


class MultiplyRows(DenseConv):
    """Its epilogue has two more inputs than operands: see `real_sums`."""

    def emit(self, k: KernelBuilder, region: Region) -> None:
        rows, epilogue = region.source, region.epilogue
        depth = int(self.weights.words) * self.arithmetic.group
        strides, shape = (*(stride // F32.itemsize for stride in rows.strides[:2]), 0), epilogue.target.shape
        start = (rows.offset + _padded_depth(depth)) // F32.itemsize
        details = (View(rows.storage, F32, shape, strides, start + n) for n in (0, 1))
        epilogue = replace(epilogue, operands=(*epilogue.operands, *details))
        super().emit(k, replace(region, source=rows.narrow(2, 0, depth), epilogue=epilogue))


def _padded_depth(depth: int) -> int:
    return depth + -depth % 8
