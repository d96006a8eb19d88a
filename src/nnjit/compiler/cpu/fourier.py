"""Stockham's FFT. Each lane holds a signal of its own, so butterflies need no shuffle.

A task copies a few signals to scratch memory, transposed. Each pass goes from one half of that to the other,
and the last leaves the spectrum in order.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, divide, less
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.fourier import FastFourier, radices
from nnjit.compiler.ops.terms import input_term, literal
from nnjit.compiler.views import View, coalesce

_FEWEST_LANES = 4


def lower_fourier(lowering: CpuLowering, op: FastFourier, node: Node, graph: Graph) -> None:
    x, roots = (lowering.in_memory(lowering.view(value)) for value in node.inputs)
    target, length = lowering.destination(node.output), roots.shape[0]
    flops = 5 * product(x.shape[:-2]) * length * dims.example(length).bit_length()
    lowering.add_kernel("Fourier", flops, [target, x, roots], emit_fourier, op, x, roots, target)


def emit_fourier(k: KernelBuilder, op: FastFourier, x: View, roots: View, target: View) -> Dim:
    x, target = _with_longest_batch_axis_last(x, target)
    *batch, signals = x.shape[:-2]
    lanes = _lanes(k, x, roots.shape[0])
    counts = [*batch, dims.ceil_div(signals, lanes)]
    *indices, block = map(k.dim, k.task_indices(counts))
    for index in indices:
        x, target = x.item(index), target.item(index)
    count = lanes if signals % lanes == 0 else dims.minimum(lanes, signals - block * lanes)
    x, target = (view.narrow(0, block * lanes, count).transpose((1, 2, 0)) for view in (x, target))
    _Transform(k, op, roots, lanes).emit(x, target)
    return product(counts)


def _with_longest_batch_axis_last(*views: View) -> list[View]:
    """Merge the batch axes where their strides allow it. There is at least one afterwards."""
    rank = views[0].rank - 2
    firsts = [view.slice([0] * view.rank, [1] * view.rank, (*view.shape[:rank], 1, 1)) for view in views]
    merged, kinds = coalesce(firsts, [0] * (rank + 2))
    order = sorted(range(len(kinds)), key=lambda axis: dims.example(merged[0].shape[axis]))
    batches = [view.transpose(order) if order else view.broadcast((1,)) for view in merged]
    return [
        View(v.storage, v.dtype, (*b.shape, *v.shape[-2:]), (*b.strides, *v.strides[-2:]), v.offset)
        for v, b in zip(views, batches, strict=True)
    ]


def _lanes(k: KernelBuilder, x: View, length: Dim) -> int:
    """Return how many signals a task takes. Those that may be long go in fewer, to stay in the cache."""
    signals, lanes = x.shape[-3], k.target.vector_bytes // x.dtype.itemsize
    room = k.machine.caches.l2 // (4 * length * x.dtype.itemsize) if isinstance(length, int) else 0
    while lanes > max(room, _FEWEST_LANES):
        lanes //= 2
    return min(lanes, int(dims.power_of_two(signals))) if isinstance(signals, int) else lanes


@dataclass(frozen=True)
class _Complex:
    real: Vector
    imaginary: Vector

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: _Complex | complex) -> _Complex:
        a, b = self.real, self.imaginary
        if isinstance(other, _Complex):
            c, d = other.real, other.imaginary
        elif abs(other + 1j) < 1e-9:
            return _Complex(b, -a)
        elif not other.imag:
            return self if other == 1 else _Complex(a * other.real, b * other.real)
        else:
            c, d = a.like(other.real), a.like(other.imag)
        return _Complex(a.fma(c, -(b * d)), a.fma(d, b * c))

    def plus(self, other: _Complex, factor: float) -> _Complex:
        return _Complex(other.real.fma(factor, self.real), other.imaginary.fma(factor, self.imaginary))

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of a few points, whose number is a power of two or odd."""
    radix = len(x)
    roots = [cmath.exp(-2j * math.pi * power / radix) for power in range(radix)]
    if radix % 2 == 0:
        evens, odds = _butterfly(x[::2]), [z * w for z, w in zip(_butterfly(x[1::2]), roots, strict=False)]
        return [*map(_Complex.__add__, evens, odds), *map(_Complex.__sub__, evens, odds)]
    # Opposite points meet the same cosines and opposite sines.
    pairs = range(1, radix // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in pairs], [x[j] - x[-j] for j in pairs]
    result = [sum(sums, x[0])] * radix
    for i in pairs:
        even, odd = x[0], differences[0] * roots[i].imag
        for j in pairs:
            even = even.plus(sums[j - 1], roots[i * j % radix].real)
            odd = odd.plus(differences[j - 1], roots[i * j % radix].imag) if j > 1 else odd
        result[i], result[-i] = even - odd * -1j, even + odd * -1j
    return result


class _Transform:
    """One task. An inverse transform is a forward one whose points have their two parts exchanged."""

    def __init__(self, k: KernelBuilder, op: FastFourier, roots: View, lanes: int) -> None:
        self.k, self.op, self.lanes = k, op, lanes
        self.roots, self.length = Tensor(k, roots), roots.shape[0]
        self.halves = k.scratch_tensor(roots.dtype, 2, self.length + 1, 2, lanes).view

    def emit(self, x: View, target: View) -> None:
        """Both are [points, parts, signals]."""
        k, op, length = self.k, self.op, self.length
        # A real signal's even and odd points make a complex one of half the length.
        is_packed = x.shape[1] == 1 and not op.inverse and isinstance(length, int) and length % 2 == 0
        is_mirrored, first = op.inverse and op.onesided, self._parts(0)
        given = length // 2 + 1 if is_mirrored else length
        if is_packed:
            first = View.dense(first.storage, TensorType(x.dtype, (length, 1, self.lanes)))
        self._fill(x, first.narrow(0, 0, given))
        if is_mirrored:
            self._mirror(0)
        half = self._passes(length // 2 if is_packed else length, 2 if is_packed else 1)
        if is_packed:
            self._unpack(half)
            if not op.onesided:
                self._mirror(half)
        spectrum = self._parts(half).slice([0] * 3, [1] * 3, target.shape)
        term, sources = input_term(0, x.dtype), [spectrum]
        if op.inverse:
            scale = k.scratch_tensor(x.dtype)
            count = Vector.counting(k, k.size(length), 0, 1).cast(x.dtype)
            scale.store([], count.like(1) / count)
            term, sources = term * input_term(1, x.dtype), [spectrum, scale.view.broadcast(target.shape)]
        LoopNest.plan(term, (), sources, target, k.target.lanes).emit(k)

    def _parts(self, half: Size) -> View:
        """Return one half of the scratch memory, with the real parts first."""
        view = self.halves.item(self.k.dim(half))
        return view.slice((0, 1, 0), (1, -1, 1), view.shape) if self.op.inverse else view

    def _fill(self, x: View, place: View) -> None:
        """Copy the signals, cut or padded with zeros. Spare lanes hold anything."""
        k, (points, parts, _) = self.k, place.shape
        count, zero = dims.minimum(x.shape[0], points), literal(0, x.dtype)
        if (count, x.shape[1]) != (points, parts):
            LoopNest.plan(zero, (), [], place, k.target.lanes).emit(k)
        if count != 0:
            inside = place.slice([0] * 3, [1] * 3, (count, *x.shape[1:]))
            LoopNest.plan(input_term(0, x.dtype), (), [x.narrow(0, 0, count)], inside, k.target.lanes).emit(k)

    def _passes(self, length: Dim, spacing: int) -> Size:
        """Transform the first half, with every `spacing`th root. Return the half that holds the result."""
        k = self.k
        if isinstance(length, int):
            done, plan = 1, _plan(length, 8 if k.target.registers > 16 else 4)
            for number, radix in enumerate(plan):
                self._pass(number % 2, radix, done, length // (done * radix), spacing)
                done *= radix
            return len(plan) % 2
        state: list[Any] = [k.variable(0), k.variable(1), k.variable(k.size(length))]
        for radix in (4, 2):
            with k.when(less(radix - 1, state[2]), state), k.repeat(state) as again:
                half, width, left = state[0], state[1], divide(state[2], radix)[0]
                self._pass(half, radix, width, left, spacing)
                state[:] = 1 - half, width * radix, left
                again.append(less(radix - 1, left))
        return state[0]  # type: ignore[no-any-return]

    def _pass(self, half: Size, radix: int, done: Size, left: Size, spacing: int) -> None:
        """Split each of `done` interleaved transforms into `radix`, of `left` points."""
        k, source, target = self.k, self._half(half), self._half(1 - half)
        with k.loop(0, left) as p:
            factors = [1 if left == 1 or not j else self._root(j * p * done * spacing) for j in range(radix)]
            with k.loop(0, done) as q:
                points = [self._load(source, q + done * (p + j * left)) for j in range(radix)]
                for j, point in enumerate(_butterfly(points)):
                    self._store(target, q + done * (p * radix + j), point * factors[j])

    def _unpack(self, half: Size) -> None:
        """Turn the spectrum of a packed signal into the first half of the real one's, in place."""
        k, points, middle = self.k, self._half(half), int(self.length) // 2
        first = self._load(points, 0)
        with k.loop(1, middle // 2 + 1) as i:
            a, b = self._load(points, i), self._load(points, middle - i).conjugate()
            even, odd = (a + b) * 0.5, (a - b) * 0.5 * -1j * self._root(i)
            self._store(points, i, even + odd)
            self._store(points, middle - i, (even - odd).conjugate())
        zero = first.real.like(0)
        self._store(points, 0, _Complex(first.real + first.imaginary, zero))
        self._store(points, middle, _Complex(first.real - first.imaginary, zero))

    def _mirror(self, half: Size) -> None:
        """Complete the spectrum of a real signal from its first half."""
        k, points, length = self.k, Tensor(self.k, self._parts(half)), int(self.length)
        for real in [0] if length % 2 else [0, length // 2]:
            points.store([real, 1, 0], k.full(0, points.element, self.lanes))
        with k.loop(1, (length + 1) // 2) as i:
            self._store(points, length - i, self._load(points, i).conjugate())

    def _half(self, half: Size) -> Tensor:
        return Tensor(self.k, self.halves.item(self.k.dim(half)))

    def _root(self, power: Size) -> _Complex:
        return _Complex(*(self.roots.load([power, part], 1).splat(self.lanes) for part in range(2)))

    def _load(self, points: Tensor, index: Size) -> _Complex:
        return _Complex(*(points.load([index, part, 0], self.lanes) for part in range(2)))

    def _store(self, points: Tensor, index: Size, point: _Complex) -> None:
        points.store([index, 0, 0], point.real)
        points.store([index, 1, 0], point.imaginary)


def _plan(length: int, widest: int) -> list[int]:
    """Return the radix of each pass. Twos join, up to `widest`."""
    primes = radices(length)
    assert primes is not None
    passes, rest = divmod(primes.count(2), widest.bit_length() - 1)
    return [widest] * passes + [1 << rest] * bool(rest) + [prime for prime in primes if prime > 2]
