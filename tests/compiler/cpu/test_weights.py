import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import cast, relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import reshape, transpose
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.host import Caches
from tests.guarded import Guarded

DEPTH, WIDTH = 192, 203


def weight_bytes(guarded):
    return sum(blob.nbytes for blob in guarded.program.weights)


def dequantized(rng, dtype, low, high, blocks):
    codes = rng.integers(low, high + 1, (WIDTH, blocks, DEPTH // blocks)).astype(dtype)
    scales = rng.uniform(0.5, 2, (WIDTH, blocks, 1)).astype("f")
    zeros = rng.integers(0, high * (low == 0) + 1, scales.shape).astype(dtype)
    return transpose(reshape(Dequantize.of(*map(constant, (codes, scales, zeros))), (WIDTH, DEPTH)), (1, 0))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "blocks", "bytes_each"),
    [
        ("int8", -127, 127, 1, 1.1),
        ("uint8", 0, 255, 1, 1.1),
        ("uint8", 0, 255, 3, 1.2),
        ("uint8", 0, 15, 6, 0.8),
    ],
    ids=["symmetric", "with zero points", "8-bit blocks", "4-bit blocks"],
)
def test_quantised_weights_stay_narrow(check, rng, normal, dtype, low, high, blocks, bytes_each):
    w = dequantized(rng, dtype, low, high, blocks)
    guarded = check(lambda x: MatMul.of(x, w) + 1, normal(1, DEPTH), dynamic_axes=(0,), threads=2)
    guarded.check(normal(29, DEPTH))
    assert weight_bytes(guarded) < bytes_each * DEPTH * WIDTH
    check(lambda x: MatMul.of(x, w), normal(1, DEPTH))


@pytest.mark.parametrize(("dtype", "low", "high", "blocks"), [("int8", -127, 127, 1), ("uint8", 0, 15, 6)])
def test_many_rows_share_a_widened_panel(check, rng, normal, monkeypatch, dtype, low, high, blocks):
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: Caches(8 << 10, 16 << 10))
    w = dequantized(rng, dtype, low, high, blocks)
    guarded = check(lambda x: MatMul.of(x, w), normal(131, DEPTH), dynamic_axes=(0,), threads=2)
    x = normal(131, DEPTH)
    for rows in (7, 39, 40):
        np.testing.assert_array_equal(guarded.run(x[:rows])[0], guarded.run(x)[0][:rows])


def test_float16_weights_stay_narrow_where_memory_is_the_limit(check, compiler, normal):
    w = cast(constant(normal(DEPTH, WIDTH).astype(np.float16)), "f")
    few, many = (check(lambda x: MatMul.of(x, w), normal(rows, DEPTH)) for rows in (2, 100))
    assert (weight_bytes(few) < 0.6 * weight_bytes(many)) == compiler.target.converts_float16


@pytest.mark.parametrize("depth", [64, 34, 33])
def test_bfloat16_is_used_only_where_the_target_has_it(compiler, normal, depth):
    x, w = normal(45, depth), normal(depth, 50)
    guarded = Guarded(compiler, lambda x: MatMul.of(x, constant(w)), x, precision="bfloat16")
    if "avx512bf16" in compiler.target.features and depth % 2 == 0:
        wanted = x.astype(ml_dtypes.bfloat16).astype("d") @ w.astype(ml_dtypes.bfloat16).astype("d")
    else:
        wanted = x.astype("d") @ w
    np.testing.assert_allclose(guarded.run(x)[0], wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_results_between_bfloat16_products_are_stored_narrow(check, compiler, conv, normal, monkeypatch):
    monkeypatch.setattr("nnjit.compiler.cpu.winograd_scheme.ranked", lambda *_: [None])
    first, second, third = (
        conv(6, 38, (1, 1)),
        conv(38, 38, (2, 3), None, None, [(1, 0), (1, 1)]),
        conv(38, 5, (1, 1)),
    )

    def residual_block(x):
        y = relu(first(x))
        return third(second(y) + y)

    guarded = check(residual_block, normal(1, 9, 13, 6), precision="bfloat16", tolerance=2**-6)
    itemsize = 2 if "avx512bf16" in compiler.target.features else 4
    assert {temporary.nbytes for temporary in guarded.program.temporaries} == {9 * 13 * 38 * itemsize}
