"""Fourier and Hadamard transforms, and the features of speech models."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.tflite.operators.arguments import settings, sizes
from nnjit.compiler.formats.tflite.registry import builtin, custom
from nnjit.compiler.graph import Array, Value, constant, dims
from nnjit.compiler.ops.complex import AsComplex
from nnjit.compiler.ops.elementwise import apply, cast, clip
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.matmuls import MatMul, matmul
from nnjit.compiler.ops.movement import Iota, frames, move_axis, narrow, reshape, select, transpose, unsqueeze
from nnjit.errors import require

_LARGEST_HADAMARD_FACTOR = 64
_LEAST_MEL_ENERGY = 1e-12


@builtin("RFFT2D")
def rfft_2d(x: Value, lengths: Value) -> Value:
    """The last two axes are cropped or padded with zeros to `lengths`."""
    require(x.rank >= 2, f"needs an input of rank 2 or more, got {x}")
    height, width = sizes(lengths, 2)
    x = narrow(x, -2, 0, dims.minimum(x.shape[-2], height))
    spectrum = Fourier.of(unsqueeze(x, -1), axis=x.rank - 1, length=width, onesided=True)
    if (x.shape[-2], height) != (1, 1):  # A transform of one axis is written with a height of 1.
        spectrum = Fourier.of(spectrum, axis=x.rank - 2, length=height)
    return AsComplex.of(spectrum)


@custom("AudioSpectrogram")
def audio_spectrogram(x: Value, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Value:
    """[samples, channels] -> [channels, frames, bins], under a periodic Hann window."""
    require(x.rank == 2 and window_size > 1 and stride > 0, f"cannot cut {x} into frames of {window_size}")
    parts = frames(transpose(x, (1, 0)), 1, window_size, stride)
    steps = cast(Iota.of(length=window_size), np.float64)
    window = 0.5 - 0.5 * apply("cos", steps * (2 * math.pi / window_size))
    length = 1 << (window_size - 1).bit_length()
    spectrum = Fourier.of(unsqueeze(parts * cast(window, x.dtype), -1), axis=2, length=length, onesided=True)
    real, imaginary = select(spectrum, -1, 0), select(spectrum, -1, 1)
    power = real * real + imaginary * imaginary
    return power if magnitude_squared else apply("sqrt", power)


@custom("Mfcc")
def mfcc(
    power: Value, sample_rate: Value,
    *, lower_frequency_limit: int, upper_frequency_limit: int, filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:  # fmt: skip
    """The cosine transform of the logarithms of mel bands. LiteRT truncates the limits to integers."""
    (rate,), bands, count = settings(sample_rate, 1), filterbank_channel_count, dct_coefficient_count
    low, high = lower_frequency_limit, upper_frequency_limit
    require(power.rank == 3 and power.shape[2] > 1, f"needs a spectrogram of rank 3, got {power}")
    require(rate > 0 and 0 <= low < high, f"a rate of {rate} has no band from {low} to {high} Hz")
    require(0 < count <= bands, f"cannot take {count} coefficients from {bands} bands")
    bins = int(power.shape[2])
    limits.FOLDED_BYTES.check(8 * bands * max(bins, count), "the filter bank")
    filters = constant(_mel_filters(bins, rate, bands, low, high), power.dtype)
    energies = clip(matmul(apply("sqrt", power), filters), _LEAST_MEL_ENERGY, None)
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * (math.pi / bands))
    return matmul(apply("log", energies), constant(cosines * math.sqrt(2 / bands), power.dtype))


def _mel_filters(bins: int, rate: int, bands: int, low: int, high: int) -> Array:
    """Return [bins, bands] triangles, evenly spaced in mels. As in HTK, the first bin takes no part."""
    spacing, indices = rate / 2 / (bins - 1), np.arange(bins)[:, None]
    mels, least, most = (np.log1p(hertz / 700) for hertz in (indices * spacing, low, high))
    distances = (mels - least) / (most - least) * (bands + 1) - np.arange(1, bands + 1)
    is_inside = (int(low / spacing + 1.5) <= indices) & (indices <= int(high / spacing))
    return np.asarray(np.maximum(1 - abs(distances), 0) * is_inside)


@custom("aeq.hadamard_rotation")
def hadamard_rotation(x: Value, *, hadamard_size: int, random_binary_vector: Sequence[int] = ()) -> Value:
    """The orthonormal Walsh-Hadamard transform of each run of `hadamard_size` elements."""
    require(hadamard_size > 0 and hadamard_size.bit_count() == 1, f"{hadamard_size} is not a power of 2")
    y, left = reshape(x, (-1, hadamard_size)), hadamard_size
    # The matrix is the Kronecker product of small ones. Each pass takes the last digit and moves it first.
    while left > 1:
        size = min(left, _LARGEST_HADAMARD_FACTOR)
        matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
        rows = reshape(y, (y.shape[0], hadamard_size // size, size))
        y, left = move_axis(MatMul.of(rows, constant(matrix / math.sqrt(size), x.dtype)), 2, 1), left // size
    return reshape(y, x.shape)
