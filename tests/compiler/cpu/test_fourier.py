import numpy as np
import pytest

from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.movement import frames
from tests.compilers import on_the_best_target


def transform(axis, length=None, **options):
    return lambda x: Fourier.of(x, axis=axis, length=length or x.shape[axis], **options)


def is_native(guarded):
    return all(step.backend == "cpu" for step in guarded.program.steps)


def test_overlapping_frames_of_a_real_signal(check, normal):
    def spectrogram(x):
        return transform(2, onesided=True)(frames(x, 1, 120, 7))

    guarded = check(spectrogram, normal(2, 250, 1), optimized=True, dynamic_axes=(1,), threads=2)
    guarded.check(normal(2, 121, 1))


@pytest.mark.parametrize(
    ("shape", "axis", "length", "options"),
    [
        ((1, 1, 1), 1, 1, {}),
        ((3, 2, 1), 1, 2, {}),
        ((19, 50, 1), 1, 64, {}),
        ((2, 45, 3, 1), 1, 21, {"onesided": True}),
        ((22, 3, 5, 2), 0, 22, {"inverse": True}),
        ((6, 1), 0, 6, {"inverse": True}),
        ((5, 9, 2), 1, 16, {"inverse": True, "onesided": True}),
        ((5, 9, 2), 1, 15, {"inverse": True, "onesided": True}),
        ((3, 37, 2), 1, 37, {}),
        ((2, 20, 1), 1, 58, {"onesided": True}),
        ((2, 40, 2), 1, 62, {"inverse": True, "onesided": True}),
    ],
)
@on_the_best_target
def test_any_length(check, normal, shape, axis, length, options):
    assert is_native(check(transform(axis, length, **options), normal(*shape), optimized=True))


@on_the_best_target
def test_float64(check, rng):
    check(transform(1), rng.standard_normal((9, 29, 2)), optimized=True, tolerance=1e-14)


@on_the_best_target
def test_one_build_serves_every_length(check, normal):
    guarded = check(transform(1, inverse=True), normal(3, 10, 2), optimized=True, dynamic_axes=(1,))
    assert is_native(guarded)
    for length in (2, 3, 16, 17, 1000):
        guarded.check(normal(3, length, 2))


@on_the_best_target
def test_a_loud_signal_leaves_its_neighbours_alone(check, normal):
    x = normal(3, 20, 1)
    x[0], x[1] = np.inf, 0
    (spectra,) = check(transform(1), normal(3, 20, 1), optimized=True).run(x)
    assert not spectra[1].any() and np.isfinite(spectra[2]).all()
    assert not spectra[2, [0, 10], 1].any()
