"""Fourier transforms and mel filters. A complex number is a last axis of two floats."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import along, number, scalar, size
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Value, normalize_axis
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.movement import Iota, frames, full, narrow, unsqueeze
from nnjit.errors import require


@onnx_op("DFT", since=20)
def dft(
    x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft_along_attribute(
        x, length, axis=number(axis) if axis else -2, inverse=inverse, onesided=onesided
    )


@onnx_op("DFT")
def dft_along_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = normalize_axis(axis, x.rank)
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    points = size(length) if length else natural
    if not length and points < 1:
        return full((*x.shape[:-1], 1 if inverse and onesided else 2), 0, x.dtype)
    return Fourier.of(x, axis=axis, length=points, inverse=bool(inverse), onesided=bool(onesided))


@onnx_op("STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    signal = unsqueeze(signal, 2) if signal.rank == 2 else signal
    require(signal.rank == 3, f"needs a signal of [batch, samples, 1 or 2], got {signal.type}")
    width, hop = size(length) if length else window.size if window else signal.shape[1], size(step)
    parts = frames(signal, 1, width, hop)
    parts = parts * along(window, 2, 4) if window else parts
    return Fourier.of(parts, axis=2, length=width, onesided=bool(onesided))


@onnx_op("MelWeightMatrix", typed_by=None)
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    """Triangles between whole bins. As in ONNX's reference, the last edge stops a step short of `highest`."""
    count, points = size(bands), size(length)
    low, high = (apply("log", 1 + cast(scalar(edge), np.float64) / 700) for edge in (lowest, highest))
    hertz = 700 * (
        apply("exp", low + cast(Iota.of(length=count + 2), np.float64) * ((high - low) / (count + 2))) - 1
    )
    edges = apply("floor", hertz * (points + 1) / cast(scalar(rate), np.float64))
    left, centre, right = (narrow(edges, 0, start, count) for start in range(3))
    bins = unsqueeze(cast(Iota.of(length=points // 2 + 1), np.float64), 1)
    sides = where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = where(apply("eq", bins, centre), 1, clip(sides, 0, None))
    return cast(weights, element_type(output_datatype))
