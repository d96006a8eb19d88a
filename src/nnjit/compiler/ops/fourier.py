"""The discrete Fourier transform."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Dim, DType, Op, TensorType, Value, dims, is_float
from nnjit.compiler.ops.elementwise import apply, cast, where, widened
from nnjit.compiler.ops.movement import Iota, move_axis, narrow, select, stack, unsqueeze
from nnjit.errors import require

LARGEST_RADIX = 23


@dataclass(frozen=True)
class Fourier(Op):
    """Over `length` points of `axis`. The last axis holds the real part, then any imaginary one.

    With `onesided`, the signal is real and the spectrum has only its first `length // 2 + 1` points.
    """

    axis: int
    length: Dim
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: TensorType) -> TensorType:
        fits = is_float(x.dtype) and 0 <= self.axis < x.rank - 1 and 1 <= x.shape[-1] <= 2
        require(fits and self.length > 0, f"cannot transform {self.length} points on axis {self.axis} of {x}")
        parts = 1 if self.onesided and self.inverse else 2
        return x.with_shape((*x.shape[: self.axis], self.points, *x.shape[self.axis + 1 : -1], parts))

    @property
    def points(self) -> Dim:
        """The result's size on the axis."""
        return self.length // 2 + 1 if self.onesided and not self.inverse else self.length

    def reference(self, x: Array) -> Array:
        parts, length = x if x.dtype == np.float64 else x.astype(np.float32), int(self.length)
        signal = parts[..., 0] + 1j * (parts[..., 1] if x.shape[-1] == 2 else 0)
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, length, self.axis)[..., None]
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, length, self.axis)
        result = result.take(np.arange(length // 2 + 1), self.axis) if self.onesided else result
        return np.stack([result.real, result.imag], -1)

    def decompose(self, x: Value) -> Value:
        signal = widened(move_axis(x, self.axis, -2))
        signal = narrow(signal, -1, 0, 2 if signal.shape[-1] > 1 else 1)
        if isinstance(self.length, int) and radices(self.length) is not None:
            result = _fast(signal, self.length, self.inverse, self.onesided)
        else:
            result = self._by_convolution(signal)
        return move_axis(cast(result, x.dtype), -2, self.axis)

    def _by_convolution(self, x: Value) -> Value:
        """Bluestein's algorithm. As 2jk = j² + k² - (k - j)², a transform is a convolution with a chirp."""
        length, points, is_real = self.length, self.points, self.inverse and self.onesided
        count = dims.minimum(x.shape[-2], length // 2 + 1 if is_real else length)
        size = _fast_length(count + points - 1)

        def chirp(steps: Value, sign: int) -> Value:
            return _roots(steps * steps * (-sign if self.inverse else sign), 2 * length, x.dtype)

        given, steps = Iota.of(length=count), Iota.of(length=size)
        before = chirp(given, 1)
        if is_real:  # The missing half of the spectrum adds as much to the real part as this one.
            is_paired = unsqueeze((given > 0) & (given * 2 < length), 1)
            before = where(is_paired, before * 2, before)
        # Its last lags are the negative ones, since the convolution is circular.
        response = _fast(chirp(where(steps < points, steps, steps - size), -1), size)
        spectrum = _times(_fast(_times(narrow(x, -2, 0, count), before), size), response)
        after = chirp(Iota.of(length=points), 1)
        convolved = narrow(_fast(spectrum, size, inverse=True), -2, 0, points)
        result = _times(convolved, after / length if self.inverse else after)
        if is_real:
            return narrow(result, -1, 0, 1)
        if x.shape[-1] == 2:
            return result
        # Rounding must not give a real signal's real points a phase of either sign.
        bins = unsqueeze(Iota.of(length=points), 1)
        is_real_point = apply("eq", bins, 0) | apply("eq", bins * 2, length)
        return where(is_real_point & (Iota.of(length=2) > 0), 0, result)


@dataclass(frozen=True)
class FastFourier(Op):
    """A `Fourier` of the last axis but one, given the roots of unity [length, 2].

    Their number is a product of small primes, and a power of two if it is dynamic.
    """

    inverse: bool = False
    onesided: bool = False

    def infer(self, x: TensorType, roots: TensorType) -> TensorType:
        return Fourier(x.rank - 2, roots.shape[0], self.inverse, self.onesided).infer(x)

    def reference(self, x: Array, roots: Array) -> Array:
        return Fourier(x.ndim - 2, len(roots), self.inverse, self.onesided).reference(x)


def radices(length: int) -> list[int] | None:
    """Return the prime factors, smallest first, unless one is too large for a butterfly."""
    factors = []
    for prime in range(2, LARGEST_RADIX + 1):
        while length % prime == 0:
            factors.append(prime)
            length //= prime
    return factors if length == 1 else None


def _fast(x: Value, length: Dim, inverse: bool = False, onesided: bool = False) -> Value:
    roots = _roots(Iota.of(length=length), length, x.dtype)
    return FastFourier.of(x, roots, inverse=inverse, onesided=onesided)


def _fast_length(least: Dim) -> Dim:
    """Return a length for `FastFourier` that is at least this. A dynamic one adds no guard."""
    if isinstance(least, int):
        return min(odd * dims.power_of_two(dims.ceil_div(least, odd)) for odd in (1, 3, 5, 9, 15))
    return dims.power_of_two(least)


def _roots(powers: Value, order: Dim, dtype: DType) -> Value:
    """Return exp(-2πi * powers / order) as pairs of floats."""
    fractions = cast(powers, np.float64) / order
    turns = fractions - apply("round", fractions)
    angles = cast(turns * (-2 * math.pi), np.float64 if powers.is_constant else dtype)
    return cast(stack([apply("cos", angles), apply("sin", angles)], -1), dtype)


def _times(x: Value, factors: Value) -> Value:
    if x.shape[-1] == 1:
        return x * factors
    (a, b), (c, d) = ([select(z, -1, part) for part in range(2)] for z in (x, factors))
    return stack([a * c - b * d, a * d + b * c], -1)
