import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast, relu
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import narrow, transpose


@pytest.mark.parametrize("packed", [True, False], ids=["constant", "run-time"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (48, 64, 96), (7, 33, 17), (1, 70, 203), (13, 5, 3), (0, 8, 8), (3, 0, 5), (50, 600, 130)],
)
def test_matmul_with_bias_residual_and_activation(check, normal, m, k, n, packed):
    w, bias = normal(k, n), constant(normal(n))

    def layer(x, residual, fed):
        return relu(MatMul.of(x, constant(w) if packed else fed) + bias + residual)

    check(layer, normal(m, k), normal(m, n), w, threads=2)


def test_one_program_serves_any_number_of_rows(check, normal):
    w, bias = constant(normal(200, 260)), constant(normal(260))
    guarded = check(
        lambda x: apply("gelu", MatMul.of(x, w) + bias), normal(1, 9, 200), dynamic_axes=(0, 1), threads=2
    )
    for batch, length in [(1, 1), (1, 5), (3, 7), (2, 700)]:
        guarded.check(normal(batch, length, 200))


def test_batches_broadcast_and_every_size_may_be_open(check, normal):
    def product(a, b):
        return MatMul.of(a, transpose(b, (0, 2, 1)))

    guarded = check(product, normal(2, 3, 5, 7), normal(3, 9, 7), dynamic_axes=[(0, 2, 3), (1, 2)], threads=2)
    for m, k, n in [(1, 1, 1), (14, 3, 75), (6, 41, 16)]:
        guarded.check(normal(1, 3, m, k), normal(3, n, k))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_other_types(check, rng, dtype):
    a, b = (rng.integers(-99, 99, shape).astype(dtype) for shape in [(5, 11), (11, 13)])
    check(lambda x, y: [MatMul.of(x, y), MatMul.of(x, constant(b))], a, b, tolerance=0)


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize(("right", "largest"), [("int8", 127), ("int16", 255)])
@pytest.mark.parametrize(("m", "k", "n"), [(7, 33, 17), (1, 256, 70), (24, 64, 64)])
def test_integer_products_are_exact_on_full_range_data(check, rng, left, right, largest, m, k, n):
    limits = np.iinfo(left)
    x = rng.choice([limits.min, limits.max, limits.max, 3], (m, k)).astype(left)
    w = constant(rng.choice([-largest - 1, largest, largest, 1], (k, n)).astype(right))
    check(lambda x: MatMul.of(x, w), x)


@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, 19), (21, 19)])
def test_attention(check, normal, mask_shape):
    def attend(q, k, v, *mask):
        return Attention.of(*(transpose(x, (0, 2, 1, 3)) for x in (q, k, v)), *mask, scale=0.3)

    masks = [normal(*mask_shape)] if mask_shape else []
    check(attend, normal(2, 21, 3, 10), normal(2, 19, 3, 10), normal(2, 19, 3, 13), *masks, threads=2)


@pytest.mark.parametrize("zero_nan", [False, True])
def test_attention_with_open_lengths_and_masked_rows(check, normal, zero_nan):
    def inputs(queries, keys):
        mask = np.where(np.tri(queries, keys, -1), np.float32(0), np.float32(-np.inf))
        mask[-1] = np.finfo("f").min
        return normal(2, queries, 8), normal(2, keys, 8), normal(2, keys, 8), mask

    def attend(*values):
        return Attention.of(*values, scale=1.0, zero_nan=zero_nan)

    guarded = check(attend, *inputs(5, 7), dynamic_axes=[(1,), (1,), (1,), (0, 1)])
    for lengths in [(1, 1), (1, 40), (3, 531), (70, 33), (9, 1100)]:
        guarded.check(*inputs(*lengths))


@pytest.mark.parametrize(
    ("group", "depth", "width", "cached", "is_masked"),
    [(3, 64, 64, "f4", False), (7, 10, 141, "f2", True), (1, 80, 24, "f2", False)],
)
def test_attention_within_bounds(compiler, check, normal, rng, group, depth, width, cached, is_masked):
    is_cpu = hasattr(compiler, "target")
    cached = "f4" if is_cpu and not compiler.target.converts_float16 else cached
    unused = np.nan if is_cpu else 1e3

    def inputs(queries, keys, window):
        filled = np.array([keys, keys // 2]).reshape(2, 1, 1, 1)
        end = np.arange(1 - queries, 1).reshape(-1, 1) + filled
        caches = [normal(2, 1, keys + 3, n).astype(cached) for n in (depth, width)]
        caches = [np.where(np.arange(keys + 3)[:, None] < filled, x, unused) for x in caches]
        mask = np.where(rng.random((group, queries, keys)) < 0.9, normal(group, queries, keys), -np.inf)
        mask[0, :, :130] = -np.inf
        return normal(2, group, queries, depth), *caches, mask, end - window, end

    def attend(q, k, v, mask, *bounds):
        k, v = (narrow(cast(x, np.float32), 2, 0, mask.shape[2]) for x in (k, v))
        masks = [mask] * is_masked
        return Attention.of(q, k, v, *masks, *bounds, scale=0.2, zero_nan=is_masked, is_bounded=True)

    guarded = check(attend, *inputs(5, 7, 9), dynamic_axes=[(2,), (2,), (2,), (1, 2), (2,), (2,)])
    for sizes in [
        (1, 1, 9),
        (1, 128, 999),
        (1, 515, 999),
        (2, 400, 129),
        (2, 300, 0),
        (70, 70, 999),
        (41, 600, 37),
    ]:
        guarded.check(*inputs(*sizes))


@pytest.mark.parametrize("softcap", [0.0, 1.5])
def test_attention_with_sinks(check, normal, softcap):
    def inputs(queries, keys):
        end = np.arange(keys - queries, keys).reshape(-1, 1)
        sinks = np.float32([-200, 3, 200]).reshape(3, 1, 1)
        return normal(3, queries, 12), normal(keys, 12), normal(keys, 5), sinks, end - 256, end

    def attend(*values):
        return Attention.of(*values, scale=0.5, softcap=softcap, has_sinks=True, is_bounded=True)

    guarded = check(attend, *inputs(5, 7), dynamic_axes=[(1,), (0,), (0,), (), (0,), (0,)])
    for sizes in [(1, 1), (1, 129), (1, 300), (37, 37), (20, 300)]:
        guarded.check(*inputs(*sizes))


@pytest.mark.parametrize("zero_nan", [False, True])
def test_a_nan_in_one_chunk_of_keys_reaches_only_its_head(check, normal, zero_nan):
    def attend(*values):
        return Attention.of(*values, scale=0.3, zero_nan=zero_nan)

    keys, values = normal(3, 300, 8), normal(3, 300, 8)
    keys[0, 200, 1], values[1, 299, 2] = np.nan, np.inf
    guarded = check(attend, normal(3, 1, 8), keys, values, dynamic_axes=[(1,), (), ()], threads=2)
    guarded.check(normal(3, 599, 8), keys, values)


def test_few_queries_do_not_see_hidden_keys(check, normal, rng):
    keys, visible = normal(2, 37, 10), rng.random((2, 37)) > 0.5
    keys[:, 5], visible[:, 5] = np.nan, False
    mask = np.where(visible, normal(2, 37), np.float32(-np.inf))
    given = normal(2, 2, 10), keys, normal(2, 37, 13), mask, visible
    (result,) = check(lambda *values: Attention.of(*values, scale=0.3), *given).run(*given)
    assert np.isfinite(result).all()
