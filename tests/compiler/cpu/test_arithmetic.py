import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Window


@pytest.mark.parametrize(("depth", "columns"), [(8, 3), (88, 21)])
def test_integer_products_serve_any_number_of_rows(check, rng, depth, columns):
    """An instruction may take two rows and two words at a time."""
    w = constant(rng.integers(-128, 128, (depth, columns), np.int8))
    x = rng.integers(-128, 128, (23, depth), np.int8)
    guarded = check(lambda x: MatMul.of(x, w), x, dynamic_axes=(0,))
    for rows in (1, 2, 7):
        guarded.check(x[:rows])


def test_integer_windows_with_one_word_in_each_tap(check, rng):
    w, window = constant(rng.integers(-128, 128, (3, 3, 8, 13), np.int8)), Window.of((3, 3), None, (1, 2))
    check(lambda x: Conv.of(x, w, window=window), rng.integers(0, 256, (1, 6, 11, 8), np.uint8))


@pytest.mark.parametrize(
    ("depth", "columns", "window"),
    [(77, 1, [(1, 1)]), (1, 1, [(1, 70), (1, 2)]), (13, 2, [(5, 5)]), (35, 3, [(2, 3), None, (1, 2)])],
    ids=["pointwise", "one channel", "square", "dilated"],
)
def test_few_columns_take_vectors_along_the_depth(check, conv, normal, depth, columns, window):
    layer, x = conv(depth, columns, *window), normal(2, 6, 81, depth)
    guarded = check(lambda x: relu(layer(x)), x, dynamic_axes=(1, 2), threads=2)
    guarded.check(normal(2, 5, 70, depth))
    if columns == 1:  # Panels would be padded to whole vectors.
        assert max(blob.nbytes for blob in guarded.program.weights) == 4 * depth * window[0][1]


def test_float16_halves_the_weights_where_the_target_multiplies_in_it(check, compiler, conv, normal):
    layer, x = conv(35, 43, (3, 3), (2, 2)), normal(1, 9, 21, 35)
    wide = check(lambda x: relu(layer(x)), x)
    narrow = check(lambda x: relu(layer(x)), x, precision="float16", tolerance=1e-2)
    wide_bytes, narrow_bytes = (sum(blob.nbytes for blob in g.program.weights) for g in (wide, narrow))
    assert (narrow_bytes < 0.6 * wide_bytes) == ("fullfp16" in compiler.target.features)


def test_weights_beyond_float16_stay_float32(check, normal):
    w = constant(normal(16, 16) * 1e5)
    check(lambda x: MatMul.of(x, w), normal(20, 16), precision="float16")
