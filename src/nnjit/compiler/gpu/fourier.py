"""Fast Fourier transforms, by Stockham's algorithm, which needs no reordering.

Each radix is a kernel, in which a thread computes one butterfly. The first reads the signal and the last
writes the spectrum. A dynamic length, which is a power of two, has a kernel for each bit that it may have.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, is_positive
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.tensors import Lanes, Tensor
from nnjit.compiler.graph import Dim, DType, Node, TensorType, dims, product
from nnjit.compiler.ops.fourier import FastFourier, radices
from nnjit.compiler.views import View
from nnjit.devices.device import MOST_ELEMENTS

_LARGEST_JOINED_RADIX = 10

_Load: TypeAlias = Callable[[Kernel, Index, Index], Lanes]
_Store: TypeAlias = Callable[[Kernel, Index, Index, Lanes], None]
"""Both take a signal's number and a point. A complex number is two lanes."""


def lower_fourier(lowering: GpuLowering, op: FastFourier, node: Node) -> None:
    (x, roots), target = map(lowering.view, node.inputs), lowering.destination(node.output)
    signals, length = product(x.shape[:-2]), roots.shape[0]
    stages: list[tuple[int, Dim]]
    if isinstance(length, int):
        stages = [(radix, 1) for radix in _joined(radices(length) or [1])]
    else:
        bits = range(1, MOST_ELEMENTS.bit_length() - 1)
        stages = [(1, 1), *((2, is_positive(length // 2**bit)) for bit in bits), (1, 1)]
    halves = lowering.memory_for(TensorType(roots.dtype, (2, signals, length, 2)))
    for number, (radix, is_on) in enumerate(stages):
        is_last, span = number == len(stages) - 1, product(radix for radix, _ in stages[:number])
        # The last stage of a dynamic length follows as many others as the length has bits.
        turn = sum(is_on for _, is_on in stages[:number]) if is_last else number
        load = (
            partial(_load_point, halves.item((turn + 1) % 2))
            if number
            else partial(_load_signal, op, x, length)
        )
        store = partial(_store_point, halves.item(turn % 2))
        with lowering.only_if(is_on):
            store = partial(_store_spectrum, op, x, length, target) if is_last else store
            done = 1 if radix == 1 else dims.minimum(span, length)
            _emit_stage(k := Kernel(lowering.device), op, signals, roots, radix, done, load, store)
            lowering.add_kernel(k, "butterflies", op.name, 8 * signals * length * radix, [x, target])


def _joined(primes: Sequence[int]) -> list[int]:
    """Return fewer and larger radices."""
    joined: list[int] = []
    for prime in sorted(primes, reverse=True):
        fitting = [i for i, radix in enumerate(joined) if radix * prime <= _LARGEST_JOINED_RADIX]
        if fitting:
            joined[fitting[0]] *= prime
        else:
            joined.append(prime)
    return joined


def _emit_stage(
    k: Kernel, op: FastFourier, signals: Dim, roots: View, radix: int, done: Dim, load: _Load, store: _Store
) -> None:
    """Join each `radix` transforms of `done` points into one."""
    dtype, length, sign = roots.dtype, roots.shape[0], 1 if op.inverse else -1
    type, apart, span = scalars.computed_type(dtype), k.size(length // radix), k.size(done)
    signal, item = k.spread([signals, length // radix])
    within = k.index(item % span)
    points = [load(k, signal, item + apart * way) for way in range(radix)]
    for way in range(1, radix) if done != 1 else ():
        cos, sin = Tensor(k, roots).load([within * (k.size(length // radix // done) * way), 0], 2)
        (a, b), sin = points[way], f"(-{sin})" if op.inverse else sin
        parts = f"fma({a}, {cos}, -{b} * {sin})", f"fma({a}, {sin}, {b} * {cos})"
        points[way] = [k.variable(f"const {type}", part) for part in parts]
    for way in range(radix):
        turns = [cmath.exp(sign * 2j * cmath.pi * (way * i % radix) / radix) for i in range(radix)]
        values = [part for point in points for part in point]
        real = _weighted_sum(values, [n for turn in turns for n in (turn.real, -turn.imag)], dtype)
        imaginary = _weighted_sum(values, [n for turn in turns for n in (turn.imag, turn.real)], dtype)
        result = [k.variable(f"const {type}", part) for part in (real, imaginary)]
        store(k, signal, k.index(item // span * (span * radix) + within + span * way), result)


def _weighted_sum(values: Lanes, weights: Sequence[float], dtype: DType) -> str:
    """The first weight that is not zero must be 1."""
    (total, _), *others = (pair for pair in zip(values, weights, strict=True) if abs(pair[1]) > 1e-9)
    for value, weight in others:
        total = f"fma({value}, {scalars.literal(weight, dtype)}, {total})"
    return total


def _load_point(view: View, k: Kernel, signal: Index, point: Index) -> Lanes:
    return Tensor(k, view).load([signal, point, 0], 2)


def _store_point(view: View, k: Kernel, signal: Index, point: Index, value: Lanes) -> None:
    Tensor(k, view).store([signal, point, 0], value)


def _load_signal(op: FastFourier, x: View, length: Dim, k: Kernel, signal: Index, point: Index) -> Lanes:
    """Missing points are zero, and the second half of a one-sided spectrum mirrors the first."""
    is_mirrored = f"{point} > {k.size(length // 2)}" * (op.inverse and op.onesided)
    point = k.index(Code(f"{is_mirrored} ? {k.size(length)} - {point} : {point}")) if is_mirrored else point
    parts = Tensor(k, x, [x.rank - 2, 1, 1]).load(
        [signal, point, 0], int(x.shape[-1]), f"{point} < {k.size(x.shape[-2])}"
    )
    real, imaginary, *_ = *parts, scalars.literal(0, x.dtype)
    return [real, f"({is_mirrored} ? -{imaginary} : {imaginary})" if is_mirrored else imaginary]


def _store_spectrum(
    op: FastFourier, x: View, length: Dim, target: View, k: Kernel, signal: Index, point: Index, value: Lanes
) -> None:
    if x.shape[-1] == 1:  # Rounding must not give a real signal's real points a phase of either sign.
        value = [value[0], f"({point} == 0 || {point * 2} == {k.size(length)} ? 0 : {value[1]})"]
    value = [f"({part} / {k.size(length)})" for part in value] if op.inverse else value
    with k.when(f"{point} < {k.size(target.shape[-2])}"):
        Tensor(k, target, [target.rank - 2, 1, 1]).store([signal, point, 0], value[: int(target.shape[-1])])
