"""The kernels that sort, search, scatter and accumulate against the reference, on every target."""

import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.cpu import sort
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.detection import NonMaxSuppression
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import broadcast, concat, narrow, reshape, transpose
from nnjit.compiler.ops.scatter import gather_elements, gather_nd, scatter, scatter_elements, scatter_nd
from nnjit.compiler.ops.selection import CountNonZero, NonZero, SortRows, argsort, top_k
from tests.compilers import CPU_TARGETS
from tests.guarded import Guarded

SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 1, -1]
on_one_target = pytest.mark.parametrize("compiler", CPU_TARGETS[:1], indirect=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def samples(rng, dtype, shape):
    """Yield arrays with few ties, with many, and in order."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        spread, special = rng.integers(low, high, shape, dtype, True), np.array([low, high, 0, 1], dtype)
    else:
        spread, special = rng.standard_normal(shape).astype(dtype), np.array(SPECIAL).astype(dtype)
    yield np.where(rng.random(shape) < 0.1, rng.choice(special, shape), spread)
    yield rng.choice(special, shape)
    yield np.sort(spread)
    yield np.full(shape, special[2])


def counted(count):
    """Return an input whose length stands for a count."""
    return np.zeros(count, "b")


def assert_same_bits(guarded, *inputs):
    wanted = guarded.reference.graph.evaluate(inputs, guarded._sizes(inputs))
    for result, expected in zip(guarded.run(*inputs), wanted, strict=True):
        assert (result.shape, result.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", ["f4", "i8", slow("f2"), slow("u1"), slow("u4")])
def test_rows_sort_by_their_first_difference(compiler, rng, dtype):
    guarded = Guarded(compiler, SortRows.of, np.zeros((2, 9), dtype), dynamic_axes=[(0, 1)])
    for count, width in [(1, 1), (2, 3), (7, 16), (64, 2), (101, 37)]:
        for x in samples(rng, dtype, (count, width)):
            alike = np.where(rng.random(x.shape) < 1 / width, x, x[0])
            assert_same_bits(guarded, x)
            assert_same_bits(guarded, alike)


@pytest.mark.parametrize(("dtype", "largest"), [("f4", True), slow("f8", False), slow("i8", True)])
def test_top_k_of_any_count_and_length(compiler, rng, monkeypatch, dtype, largest):
    monkeypatch.setattr(sort, "_SHORTEST_PART", 1500)
    guarded = Guarded(
        compiler,
        lambda x, count: [*top_k(x, count.size, largest=largest)],
        np.zeros((2, 9), dtype),
        counted(3),
        dynamic_axes=[(0, 1), (0,)],
        threads=2,
    )
    for length, count in [(1, 1), (7, 7), (65, 2), (333, 333), (700, 40), (2999, 301), (4801, 5)]:
        for x in samples(rng, dtype, (3, length)):
            assert_same_bits(guarded, x, counted(count))


@on_one_target
@pytest.mark.parametrize(
    "dtype", ["u8", "f2", *map(slow, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "f8", ml_dtypes.bfloat16])]
)
def test_each_type_sorts_along_each_axis(compiler, rng, dtype):
    arrays = [*samples(rng, dtype, (5, 301))]
    guarded = Guarded(compiler, lambda x: [*top_k(x, 2, 0), argsort(x), *top_k(x, 1)], arrays[0])
    for x in arrays:
        assert_same_bits(guarded, x)


@on_one_target
@pytest.mark.parametrize("dtype", ["f4", "i1", *map(slow, ["f2", "f8", "u8"])])
def test_the_best_element_is_the_first_of_a_sort(compiler, rng, dtype):
    def firsts(x):
        pairs = [[top_k(x, k, axis, largest=bool(axis)) for k in (1, 2)] for axis in (0, 1)]
        return [
            y for axis, (one, two) in enumerate(pairs) for y in (*one, *(narrow(z, axis, 0, 1) for z in two))
        ]

    arrays = [*samples(rng, dtype, (3, 37))]
    guarded = Guarded(compiler, firsts, arrays[0])
    for x in arrays:
        results = [y.tobytes() for y in guarded.run(x)]
        assert (results[0:2], results[4:6]) == (results[2:4], results[6:8])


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


def random_boxes(rng, images, count):
    corners = rng.integers(0, 12, (images, count, 4)).astype("f4")  # Some are empty, and some overlaps tie.
    corners[rng.random(corners.shape) < 0.003] = np.nan
    return corners


@pytest.mark.parametrize("decay", [None, slow(-2.0)])
def test_suppression_of_any_number_of_boxes(compiler, rng, decay):
    def suppress(boxes, scores, limit, least, most):
        decays = [constant(decay, "f4")] if decay else []
        return [*NonMaxSuppression(most.size, bool(decay)).apply(boxes, scores, limit, least, *decays)]

    def feed(count, most, limit, least):
        scores = rng.standard_normal((2, 3, count), "f4")
        scores[0, 0], scores[0, 1, ::7] = np.rint(scores[0, 0] * 2 * (not decay)), np.nan
        return random_boxes(rng, 2, count), scores, np.float32(limit), np.float32(least), counted(most)

    guarded = Guarded(
        compiler, suppress, *feed(9, 4, 0.5, 0), dynamic_axes=[(0, 1), (0, 1, 2), (), (), (0,)], threads=2
    )
    for settings in [
        (1, 3, 0.5, -9),
        (19, 5, 0.5, 0),
        (900, 3, 0.5, -np.inf),
        (900, 25, 0.01, -1),
        (150, 150, 0.7, 0),
    ]:
        guarded.check(*feed(*settings))
    assert (guarded.check(*feed(40, 2, 0.5, np.nan))[0] == -1).all()


@pytest.mark.parametrize(
    ("dtype", "combination"),
    [("f4", "add"), slow("i1", "none"), slow("f8", "max"), slow("i8", "mul"), slow("?", "add")],
)
def test_scatters_of_rows_and_of_elements(compiler, rng, dtype, combination):
    def scatters(x, rows, anywhere, updates):
        repeated = broadcast(rows, updates.shape)
        return [scatter_elements(x, indices, updates, 0, combination) for indices in (repeated, anywhere)]

    def feed(height, count, width):
        x, updates = (rng.integers(-1, 3, (n, width)).astype(dtype) for n in (height, count))
        rows, anywhere = (rng.integers(-height, height, (count, n)) for n in (1, width))
        return x, rows.astype("i4"), anywhere, updates

    guarded = Guarded(
        compiler, scatters, *feed(4, 3, 2), dynamic_axes=[(0, 1), (0,), (0, 1), (0, 1)], threads=3
    )
    for sizes in [(1, 1, 1), (5, 9, 23), (11, 400, 133)]:
        guarded.check(*feed(*sizes), tolerance=0)


@on_one_target
def test_coordinates_through_views(compiler, rng):
    def function(x, pairs, order, along):
        x = transpose(x, (2, 1, 0))
        slices = gather_nd(x, pairs)
        return [
            scatter_nd(x, pairs, gather(slices, order, 0), "min"),
            scatter_elements(x, along, -gather_elements(x, along, 2), 2),
            gather_nd(x, broadcast(pairs, (6, 7, 2)), 1),
        ]

    x, pairs = rng.standard_normal((19, 5, 6), "f4"), rng.integers(-5, 5, (7, 2))
    inputs = x, pairs, rng.permutation(7), rng.integers(-19, 19, (4, 5, 30))
    Guarded(compiler, function, *inputs).check(*inputs, tolerance=0)


@on_one_target
def test_a_scatter_overwrites_only_what_nothing_else_reads(compiler, rng):
    def function(x, rows):
        def added(y, updates=x):
            return scatter(y, rows, updates, "add")

        private, shared, behind, own = (x * float(n) for n in range(2, 6))
        joined = added(concat([behind, x], 0))
        return [
            added(added(private)),
            added(shared) + shared,
            narrow(joined, 0, 0, 7) - behind,
            added(own, own),
        ]

    inputs = rng.standard_normal((7, 19), "f4"), rng.integers(0, 7, 7)
    Guarded(compiler, function, *inputs).check(*inputs)


@on_one_target
def test_gathers_of_gathers(compiler, rng):
    def function(x, first, second):
        rows, both = gather(x, first, 0), gather(gather(x, first, 0), first, 1)
        items = gather(reshape(x, [-1]), broadcast(first, (5, 9)) * 3, 0)
        return [
            gather(rows, second, 0),
            gather(both, second, 1),
            gather(items, second, 1),
            gather(gather(x, second, 0), first * 0, 1),
        ]

    inputs = rng.standard_normal((13, 19), "f4"), rng.integers(-13, 13, 9), rng.integers(-9, 9, (2, 3))
    Guarded(compiler, function, *inputs).check(*inputs, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "function", "exclusive", "reverse"),
    [
        ("f4", "add", True, True),
        slow("i4", "mul", True, False),
        slow("f8", "add", False, True),
        slow("u1", "add", False, False),
    ],
)
def test_running_totals_of_any_shape(compiler, rng, dtype, function, exclusive, reverse):
    def totals(x):
        return accumulate(function, x, 1, exclusive=exclusive, reverse=reverse)

    guarded = Guarded(compiler, totals, np.zeros((2, 3, 4), dtype), dynamic_axes=(0, 1, 2), threads=2)
    for shape in [(1, 1, 1), (3, 37, 1), (2, 5, 19), (2, 11, 1100), (1, 50_001, 1)]:
        guarded.check(
            rng.integers(-99, 99, shape).astype(dtype) * np.array(0.7 if "f" in dtype else 1, dtype),
            tolerance=1e-7,
        )


@on_one_target
def test_running_totals_of_fixed_shapes_keep_special_values(compiler, rng):
    x = rng.choice([*SPECIAL[:2] * 20, *SPECIAL], (3, 21, 11)).astype("f4")
    x[0] = -0.0
    guarded = Guarded(
        compiler, lambda x: [accumulate("add", x, 1), accumulate("mul", x, 2), accumulate("add", x, 2)], x
    )
    assert np.signbit(guarded.check(x, tolerance=0)[2][0]).all()
