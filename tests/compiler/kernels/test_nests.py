import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.graph import constant, size_tensor
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.maths import EXPANSIONS
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Iota, concat, flip, narrow, pad, reshape, slice_axis, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.errors import InputError

SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.5, -88.5, 100, -120, 1e-30, 3e7], "f")


@pytest.mark.parametrize("function", sorted(set(EXPANSIONS) - {"pow", "atan2"}))
def test_functions_are_accurate(check, function):
    x = np.concatenate(
        [np.linspace(-20, 20, 4001, dtype="f"), np.geomspace(1e-6, 80, 1000, dtype="f"), SPECIAL]
    )
    x = x[~np.isneginf(x)] if function == "gelu" else x  # whose limit, 0, the formula misses
    guarded = check(lambda x: apply(function, x), x)
    (wanted,), (result,) = guarded.reference.graph.evaluate([x], {}), guarded.run(x)
    np.testing.assert_allclose(
        result, wanted, rtol=1e-6, atol=4e-7 if function in ("gelu", "sin", "cos") else 1e-37
    )


def test_atan2(check):
    x = np.concatenate([np.linspace(-3, 3, 41, dtype="f"), SPECIAL])
    (result,) = check(lambda y, x: apply("atan2", y, x), x[:, None], x).run(x[:, None], x)
    np.testing.assert_allclose(result, np.arctan2(x[:, None], x), rtol=1e-6, atol=1e-37)


def test_power(check):
    x = np.array([0, 1, -1, 2.5, -2.5, 1e-3, np.inf, np.nan, -np.inf, -0.0, -1.01], "f")[:, None]
    y = np.array([0, 1, 2, 3, -1, -2, 0.5, -1.5, 7, 63, 64, -65, np.inf, -np.inf, np.nan], "f")
    guarded = check(lambda x, y: apply("pow", x, y), x, y)
    np.testing.assert_allclose(
        guarded.run(x, y)[0], guarded.reference.graph.evaluate([x, y], {})[0], rtol=1e-5
    )


def test_nan_and_infinity_survive(check):
    def functions(x, y):
        binary = [apply(name, x, y) for name in ("max", "min", "lt", "le", "eq", "ne", "mul")]
        unary = [apply(name, x) for name in ("sign", "abs", "floor", "ceil", "round")]
        return [*binary, *unary, apply("max", x, 0), where(x < y, x, y), reduce("maximum", x + y, [1])]

    check(functions, SPECIAL[:, None], SPECIAL, tolerance=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_never_trap(check, dtype):
    limits = np.iinfo(dtype)
    x = np.array([0, 1, 2, 7, 64, 100, limits.max, limits.min, *[-1, -7] * (limits.min < 0)], dtype)
    names = ["div", "rem", "mod", "shl", "shr", "max", "lt", "xor", "mul"]
    check(lambda x, y: [*(apply(name, x, y) for name in names), apply("abs", x), ~x], x[:, None], x)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float64, np.float16, ml_dtypes.bfloat16])
def test_casts_take_effect(check, compiler, normal, dtype):
    if dtype == np.float16 and hasattr(compiler, "target") and not compiler.target.converts_float16:
        pytest.skip("this target declines float16")
    x = np.abs(normal(67)) * 50
    check(
        lambda x, y: [cast(x, dtype), cast(y, "f") + cast(cast(x, dtype), "f")],
        x,
        x.astype(dtype),
        tolerance=0,
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
def test_movement(check, normal, dtype):
    def moved(x):
        shuffled = reshape(transpose(reshape(x, (5, 37, 2, 3)), (0, 1, 3, 2)), (5, 37, 6))
        strided = [slice_axis(x, 1, 1, None, step) for step in (2, 3, 7)]
        padded = [pad(x, [(1, 0), (2, 3), (0, 1)], mode, 9) for mode in ("constant", "reflect", "edge")]
        return [
            transpose(x, (2, 0, 1)),
            flip(reshape(x, [-1]), 0),
            shuffled,
            concat([x, x + x, x], 2),
            *strided,
            *padded,
        ]

    check(moved, np.abs(normal(5, 37, 6) * 20).astype(dtype), tolerance=0)


@pytest.mark.parametrize("pads", [[(0, 0), (1, 2)], [(2, 1), (0, 1)]])
def test_padding_with_a_computed_fill(check, normal, pads):
    check(lambda x: pad(x + 1, pads, fill=reduce("maximum", x, [0, 1], keep=False)), normal(3, 7))


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_reductions_with_open_sizes(check, normal, axes):
    def reduced(x):
        return [*(reduce(name, x, axes) for name in ("sum", "mean", "minimum")), normalize(x, axes, 1e-3) * x]

    check(reduced, normal(3, 45, 77) + 1, threads=2)
    guarded = check(reduced, normal(3, 45, 77) + 1, dynamic_axes=(0, 1, 2), threads=2)
    for shape in [(2, 2, 2), (70, 9, 130)]:
        guarded.check(normal(*shape) + 1)


@pytest.mark.parametrize("shape", [(1, 1001), (300, 2), (4, 21, 9)])
def test_softmax(check, normal, shape):
    check(lambda x: [softmax(x, 1), softmax(x, -1, log=True)], normal(*shape) * 30)


def test_empty_reductions_give_the_identity(check, normal):
    check(lambda x: [reduce(name, x, [1]) for name in ("sum", "product", "maximum")], normal(3, 0, 2))


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_checks_its_indices(check, normal, axis):
    table, indices = normal(19, 19), np.arange(-19, 19).reshape(2, 19)
    guarded = check(lambda x, i: gather(x, i, axis) * 2, table, indices, tolerance=0)
    for bad in (19, -20, 2**62):
        with pytest.raises(InputError, match="out of range"):
            guarded.run(table, np.where(indices == 5, bad, indices))
    guarded.check(table, indices)


def test_sizes_become_tensors(check, normal):
    def sizes(x):
        return [
            size_tensor([x.shape[0] * 2, 3, x.shape[1]]),
            cast(Iota.of(length=x.shape[1]), "f") * x.shape[0],
        ]

    check(sizes, normal(2, 3), dynamic_axes=(0, 1), tolerance=0).check(normal(4, 50))


def test_scan_repeats_its_steps(check, normal):
    w = constant(normal(9, 9) / 3)

    def step(states, items, shared):
        hidden = apply("tanh", MatMul.of(states[0], w) + items[0] * shared[0])
        return [hidden, states[0] + states[1]], [hidden * 2, states[1]]

    def model(x, h, scale):
        states, sequences = scan(step, [h, h * h], [flip(x, 0)], [scale])
        return [*states, *sequences]

    guarded = check(model, normal(5, 2, 9), normal(2, 9), normal(9), dynamic_axes=[(0,), (), ()])
    for length in (1, 8):
        guarded.check(normal(length, 2, 9), normal(2, 9), normal(9))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
def test_transposes_with_open_sizes(check, normal, dtype):
    def data(*shape):
        return np.abs(normal(*shape) * 40).astype(dtype)

    check(lambda x: transpose(x, (0, 2, 1)), data(2, 35, 51), tolerance=0)
    guarded = check(
        lambda x: transpose(x + x, (1, 0)), data(64, 64), dynamic_axes=(0, 1), tolerance=0, threads=2
    )
    for shape in [(1, 1), (3, 70), (49, 18)]:
        guarded.check(data(*shape), tolerance=0)


def test_whole_powers_are_exact(check):
    x, y = np.arange(-10, 11, dtype="f")[:, None], np.arange(8, dtype="f")
    check(lambda x, y: [cast(apply("pow", x, y), "int32"), apply("pow", 2, y * 8)], x, y, tolerance=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_the_mean_of_integers_does_not_wrap(check, dtype):
    check(lambda x: reduce("mean", x, [1]), np.full((2, 300), np.iinfo(dtype).max - 1, dtype))


@pytest.mark.parametrize("dynamic_axes", [(), (0, 1)])
def test_long_sums_keep_their_small_terms(check, dynamic_axes):
    def means(x):
        return [
            reduce("mean", x, [0, 1]),
            reduce("mean", narrow(x, 1, 0, 2), [0, 1, 2]),
            reduce("sum", x, [0, 1, 2]),
        ]

    check(means, np.full((40_001, 3, 9), 0.7, "f"), dynamic_axes=dynamic_axes, tolerance=1e-4)


def test_reductions_over_one_element_of_a_transposed_tensor(check, normal):
    def model(x):
        x = transpose(x, (1, 0, 2))
        return [softmax(x, 2), normalize(x, [2], 1e-3, centered=False)]

    check(model, normal(40, 50, 1))


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_a_few_rows_of_wide_elements_interleave(check, normal, rows):
    check(lambda x: transpose(x, (1, 0)), normal(rows, 50).astype("float64"), tolerance=0)


def test_an_axis_stretches_whose_size_is_one_by_arithmetic(check, normal):
    inputs = normal(2, 4), normal(5, 4)
    check(lambda x, y: slice_axis(x, 0, None, None, 2) + y, *inputs, dynamic_axes=[(0,), ()])


def test_products_over_nothing(check, normal):
    def product(x):
        return MatMul.of(x, cast(Iota.of(length=x.shape[0] - 1), "f") + np.ones((3, 1), "f"))

    check(lambda q, k, v: Attention.of(q, k, v, scale=1.0), normal(2, 3, 4), normal(2, 0, 4), normal(2, 0, 5))
    check(product, normal(1, 3), dynamic_axes=(0,), threads=2).check(normal(40, 3))


def test_nested_scans_that_span_the_same_steps(check, normal):
    def row(states, items, shared):
        return [], [items[0] * 0.5 + shared[0]]

    def step(states, items, shared):
        return scan(row, [], states, [reshape(narrow(states[0], 0, 2, 1), [4])])[1], []

    guarded = check(lambda h, x: scan(step, [h], [x])[0], normal(3, 4), normal(5), dynamic_axes=[(), (0,)])
    guarded.check(normal(3, 4), normal(20))


@pytest.mark.parametrize("columns", [5, 12])
def test_a_sum_of_tensors_in_two_layouts(check, normal, columns):
    def add(a, b):
        return a + transpose(b, (3, 1, 2, 0))

    check(add, normal(19, 2, 3, columns), normal(columns, 2, 3, 19), tolerance=0)


@pytest.mark.parametrize(("members", "dynamic_axes"), [(5, ()), (2, (0, 1))])
def test_a_group_norm_with_the_channels_last(check, normal, members, dynamic_axes):
    gain = constant(normal(6, members))

    def group_norm(x):
        return normalize(x, [1, 3], 1e-5) * gain

    guarded = check(group_norm, normal(3, 37, 6, members) + 2, dynamic_axes=dynamic_axes)
    if dynamic_axes:
        guarded.check(normal(1, 2, 6, members))
