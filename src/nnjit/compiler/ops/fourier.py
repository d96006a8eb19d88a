"""The discrete Fourier transform."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Dim, Op, TensorType, is_float
from nnjit.errors import require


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
        points = self.length // 2 + 1 if self.onesided and not self.inverse else self.length
        parts = 1 if self.onesided and self.inverse else 2
        return x.with_shape((*x.shape[: self.axis], points, *x.shape[self.axis + 1 : -1], parts))

    def reference(self, x: Array) -> Array:
        parts, length = x if x.dtype == np.float64 else x.astype(np.float32), int(self.length)
        signal = parts[..., 0] + 1j * (parts[..., 1] if x.shape[-1] == 2 else 0)
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, length, self.axis)[..., None]
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, length, self.axis)
        result = result.take(np.arange(length // 2 + 1), self.axis) if self.onesided else result
        return np.stack([result.real, result.imag], -1)
