"""The kernels that sort, suppress, scatter, scan, transform and reduce in parts, against the reference."""

import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.gpu import elementwise, sort
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.detection import NonMaxSuppression, Selection, select_detections
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import broadcast, frames, reshape, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.scatter import gather_nd, scatter, scatter_elements, scatter_nd
from nnjit.compiler.ops.selection import CountNonZero, NonZero, argsort, top_k
from nnjit.compiler.ops.windows import Pool, Window
from nnjit.errors import InputError
from tests.compiler.cpu.test_selection import SPECIAL, assert_same_bits, counted, random_boxes, samples, slow
from tests.guarded import Guarded


def kinds(guarded):
    return {name.partition("_")[0] for name, *_ in guarded.program.kernels}


@pytest.mark.parametrize(("dtype", "largest"), [slow("f4", True), slow("i8", False)])
def test_top_k_of_any_count_and_length(compiler, rng, monkeypatch, dtype, largest):
    monkeypatch.setattr(sort, "_LONGEST_TILE", 32)
    guarded = Guarded(
        compiler,
        lambda x, count: [*top_k(x, count.size, largest=largest)],
        np.zeros((2, 9), dtype),
        counted(3),
        dynamic_axes=[(0, 1), (0,)],
    )
    for length, count in [(1, 1), (7, 7), (32, 5), (33, 33), (256, 40), (700, 300), (2100, 5)]:
        for x in samples(rng, dtype, (2, length)):
            assert_same_bits(guarded, x, counted(count))


@pytest.mark.parametrize("dtype", ["f4", *map(slow, ["?", "i1", "u8", "f2", "f8", ml_dtypes.bfloat16])])
def test_each_type_sorts_along_each_axis(compiler, rng, dtype):
    arrays = [*samples(rng, dtype, (3, 1100))][:2]
    guarded = Guarded(compiler, lambda x: [*top_k(x, 2, 0), argsort(x)], arrays[0])
    for x in arrays:
        assert_same_bits(guarded, x)


@pytest.mark.parametrize("decay", [None, slow(-2.0)])
def test_suppression_of_any_number_of_boxes(compiler, rng, decay):
    def suppress(boxes, scores, limit, least, most):
        decays = [constant(decay, "f4")] if decay else []
        return [*NonMaxSuppression(most.size, bool(decay)).apply(boxes, scores, limit, least, *decays)]

    def feed(count, most, limit, least):
        scores = rng.standard_normal((2, 2, count), "f4")
        scores[0, 0], scores[0, 1, ::7] = np.rint(scores[0, 0] * 2 * (not decay)), np.nan
        return random_boxes(rng, 2, count), scores, np.float32(limit), np.float32(least), counted(most)

    guarded = Guarded(compiler, suppress, *feed(9, 4, 0.5, 0), dynamic_axes=[(0, 1), (0, 1, 2), (), (), (0,)])
    for settings in [(1, 3, 0.5, -9), (19, 600, 0.5, 0), (1300, 9, 0.5, -np.inf), (900, 25, 0.01, -1)]:
        guarded.check(*feed(*settings))
    assert (guarded.check(*feed(40, 2, 0.5, np.nan))[0] == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("per_class", [None, 3])
def test_a_detector_with_its_post_processing_is_one_launch(check, conv, normal, per_class):
    head = conv(5, 4 + 6, (3, 3))

    def detector(x):
        anchors = reshape(head(x), (-1, 10))
        boxes, scores = (gather(anchors, constant(np.arange(*part)), 1) for part in [(4,), (4, 10)])
        return select_detections(boxes, scores, Selection(7, 1, per_class, 0.4, 0.1))

    ((_, step),) = check(detector, normal(1, 11, 12, 5), optimized=True).manifest["host_steps"]
    assert step["kind"] == "launch"


def test_nonzero_of_any_shape(compiler, rng):
    def coordinates(x, count):
        flags = reshape(x, [x.size])
        return NonZero.of(
            flags, accumulate("add", CountNonZero.of(flags), 0), shape=x.shape, count=count.size
        )

    guarded = Guarded(compiler, coordinates, np.ones((2, 3, 4), bool), counted(24), dynamic_axes=(0, 1, 2))
    for shape, share in [((1, 1, 1), 1), ((3, 1, 49), 0.5), ((2, 128, 128), 0.01), ((7, 2001, 5), 0.9)]:
        x = rng.random(shape) < share
        guarded.check(x, counted(x.sum()))


@pytest.mark.parametrize(
    ("dtype", "combination"), [("f4", "add"), slow("i1", "none"), slow("f8", "max"), slow("?", "add")]
)
def test_scatters_apply_their_updates_in_order(check, rng, dtype, combination):
    def scatters(x, rows, anywhere, updates):
        repeated = broadcast(rows, updates.shape)
        return [scatter_elements(x, indices, updates, 0, combination) for indices in (repeated, anywhere)]

    x, updates = ((rng.standard_normal((n, 12)) * 3).astype(dtype) for n in (11, 100))
    rows, anywhere = (rng.integers(-11, 11, (100, n)) for n in (1, 12))
    check(scatters, x, rows.astype("i4"), anywhere, updates, tolerance=0)


@pytest.mark.slow
def test_scatters_of_any_size_and_through_views(check, normal, rng):
    def function(x, pairs, order):
        x = transpose(x, (2, 1, 0))
        return scatter_nd(x, pairs, gather(gather_nd(x, pairs), order, 0), "min")

    def feed(count, width):
        return normal(width, 5, 6), rng.integers(-5, 5, (count, 2)), rng.permutation(count)

    guarded = check(function, *feed(7, 19), dynamic_axes=(0,), tolerance=0)
    for sizes in [(1, 1), (1500, 2)]:
        guarded.check(*feed(*sizes), tolerance=0)


@pytest.mark.slow
def test_a_scatter_into_sorted_indices_leaves_their_values_alone(check, normal):
    def function(x, places):
        values, indices = top_k(x, 4)
        return [scatter_elements(indices, places, places, 1), values]

    check(function, normal(2, 9), np.int64([[1, 3], [0, 2]]), tolerance=0)


@pytest.mark.slow
def test_a_scatter_out_of_range_is_an_error(check, normal):
    guarded = check(scatter, normal(5, 8), np.int64([4, -5]), normal(2, 8))
    with pytest.raises(InputError, match="out of range"):
        guarded.run(normal(5, 8), np.int64([0, 5]), normal(2, 8))


@pytest.mark.parametrize(
    ("dtype", "function", "exclusive", "reverse"),
    [("f4", "add", True, True), slow("i4", "mul", True, False), slow("u1", "add", False, False)],
)
def test_running_totals_of_any_shape(compiler, rng, dtype, function, exclusive, reverse):
    def totals(x):
        return accumulate(function, x, 1, exclusive=exclusive, reverse=reverse)

    guarded = Guarded(compiler, totals, np.zeros((2, 3, 4), dtype), dynamic_axes=(0, 1, 2))
    for shape in [(1, 1, 1), (3, 37, 1), (2, 5, 19), (2, 2100, 3)]:
        guarded.check((rng.integers(-99, 99, shape) | 1).astype(dtype), tolerance=0)


@pytest.mark.slow
def test_running_totals_of_fixed_shapes_keep_special_values(check, rng):
    x, long = (
        rng.choice([*SPECIAL[:2] * 20, *SPECIAL[:6]], (3, 21, 11)).astype("f4"),
        rng.integers(-9, 9, 20_001),
    )
    x[0] = -0.0

    def totals(x, long):
        return [accumulate("add", x, 1), accumulate("mul", x, 2), accumulate("add", long, 0)]

    assert np.signbit(check(totals, x, long, tolerance=0).run(x, long)[0][0]).all()


def transform(axis, length=None, **options):
    return lambda x: Fourier.of(x, axis=axis, length=length or x.shape[axis], **options)


@pytest.mark.parametrize(
    ("shape", "axis", "length", "options"),
    [
        ((2, 45, 3, 1), 1, 42, {"onesided": True}),
        slow((1, 1, 1), 1, 1, {}),
        slow((19, 50, 1), 1, 256, {}),
        slow((22, 3, 5, 2), 0, 22, {"inverse": True}),
        slow((5, 7, 2), 1, 16, {"inverse": True, "onesided": True}),
        slow((5, 9, 2), 1, 15, {"inverse": True, "onesided": True}),
        slow((2, 20, 1), 1, 58, {"onesided": True}),
    ],
)
def test_transforms_of_fixed_lengths(check, normal, shape, axis, length, options):
    assert "butterflies" in kinds(check(transform(axis, length, **options), normal(*shape), optimized=True))


@pytest.mark.slow
def test_a_spectrogram_in_float64(check, rng):
    def spectrogram(x):
        return transform(2, onesided=True)(frames(x, 1, 20, 7))

    x = rng.standard_normal((2, 50, 1))
    (spectra,) = check(spectrogram, x, optimized=True, dynamic_axes=(1,), tolerance=1e-14).run(x)
    assert not spectra[:, :, [0, -1], 1].any()


@pytest.mark.slow
def test_one_build_transforms_every_length(check, normal):
    guarded = check(transform(1, inverse=True), normal(3, 10, 2), optimized=True, dynamic_axes=(1,))
    for length in (2, 3, 17, 100):
        guarded.check(normal(3, length, 2))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: reduce("sum", x, [0, 1]), (3, 20_001)),
        slow(lambda x: normalize(x, [1], 1e-5), (1, 40_004)),
        slow(lambda x: softmax(x, 0), (9001, 4)),
        slow(lambda x: reduce("mean", x * x, [0, 2]) + 1, (40, 1, 1001)),
    ],
)
def test_long_reductions_of_few_rows_are_split(check, normal, function, shape):
    assert "parts" in kinds(check(function, normal(*shape) + 1))


@pytest.mark.slow
def test_a_dynamic_reduction_is_split_where_it_is_long(check, rng):
    guarded = check(lambda x: reduce("minimum", x, [0]), np.ones(9, "u1"), dynamic_axes=(0,))
    assert kinds(guarded) == {"nest", "parts"}
    for length in (1, 500, 70_001):
        x = rng.integers(9, 255, length, "u1")
        x[-1] = 3
        guarded.check(x)


@pytest.mark.slow
def test_windows_of_three_axes(check, conv, normal):
    window = (3, 2, 3), (1, 2, 1), None, [(1, 1), (0, 1), (1, 0)]
    dense, depthwise = conv(5, 12, *window), conv(12, 12, *window, groups=12)
    check(
        lambda x: Pool.of(depthwise(dense(x)), window=Window.of(*window), function="maximum"),
        normal(2, 5, 11, 7, 5),
    )


@pytest.mark.parametrize(("members", "dynamic_axes"), [(2, ()), (5, (0, 1))])
def test_thin_groups_are_reduced_channel_by_channel(check, normal, monkeypatch, members, dynamic_axes):
    def statistics(x):
        return [normalize(x, [1, 3], 1e-5), reduce("maximum", x, [1, 3]), reduce("mean", x, [1, 3]) * 3]

    monkeypatch.setattr(elementwise, "_FEWEST_THINNED", 1)
    guarded = check(statistics, normal(3, 301, 12, members) + 2, dynamic_axes=dynamic_axes)
    assert "parts" in kinds(guarded)
    if dynamic_axes:
        guarded.check(normal(1, 2, 12, members))
