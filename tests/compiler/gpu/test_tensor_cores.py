"""The kernels that only CUDA has. They run on an emulator, and on the device if there is one."""

import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.gpu import layers, tiling
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, relu
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import concat, slice_axis, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.windows import Conv, Pool, Window
from tests.compiler.gpu.emulator import EmulatedCompiler
from tests.compilers import gpu_compiler

SAME = [(1, 1), (1, 1)]
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@pytest.fixture(scope="module", params=["emulator", "cuda"])
def compiler(request):
    return EmulatedCompiler() if request.param == "emulator" else gpu_compiler("cuda")


@pytest.fixture
def whole(rng):
    """Small integers, with which narrow floats are exact: so any misplaced element shows."""
    return lambda *shape: rng.integers(-4, 5, shape).astype("f")


def kinds(guarded):
    return [guarded.program.kernels[step.sizes[3]][0].partition("_")[0] for step in guarded.program.steps]


@pytest.mark.parametrize("number", range(len(tiling.WARP_SHAPES + tiling.WARP_GROUP_SHAPES)))
def test_every_tile_shape(check, compiler, whole, monkeypatch, number):
    """The other choices take turns."""
    shape, in_groups = (
        (tiling.WARP_SHAPES + tiling.WARP_GROUP_SHAPES)[number],
        number >= len(tiling.WARP_SHAPES),
    )
    if in_groups and not compiler.limits.has_warp_groups:
        pytest.skip("the device has no warp groups")
    depth = (
        64 if shape[-1] == 4 or shape[1] % 48 == 0 else 32 << number % 2 if in_groups else 16 << number % 3
    )
    chosen = tiling.Tiling(
        np.dtype("f2"), *shape, depth, 3 + number // 2 % 2, 1 + (number % 5 == 1), in_groups
    )
    monkeypatch.setattr(layers, "choose_tiling", lambda *problem: chosen)
    w, bias = constant(whole(3, 3, 40, 136)), constant(whole(136))

    def layer(x, residual):
        return relu(Conv.of(x, w, window=Window.of((3, 3), None, None, SAME)) + bias + residual)

    check(layer, whole(2, 5, 7, 40), whole(2, 5, 7, 136), precision="float16", tolerance=0)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (1, 1000, 21), (70, 33, 17), (200, 16, 96)])
def test_products(check, whole, precision, m, k, n):
    w = whole(k, n)

    def products(x, fed):
        return [MatMul.of(x, constant(w)), MatMul.of(x, fed)]

    check(products, whole(2, m, k), whole(2, k, n), precision=precision, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "columns", "groups", "window"),
    [
        ((1, 3, 21, 18), 16, 1, [(7, 7), (2, 2), None, [(3, 3), (3, 3)]]),
        ((2, 58, 6, 5), 58, 1, [(3, 2), None, (2, 1), [(0, 2), (1, 0)]]),
        ((1, 18, 6, 7), 12, 3, [(3, 3), None, None, SAME]),
        ((1, 32, 9, 9), 40, 1, [(1, 1), (2, 2)]),
    ],
)
def test_convolutions_of_planar_pictures(check, whole, shape, columns, groups, window):
    window = Window.of(*window)
    w = whole(*window.kernel, shape[1] // groups, columns)

    def layers(x, fed):
        x = transpose(x, (0, 2, 3, 1))
        return [Conv.of(x, weights, window=window, groups=groups) for weights in (constant(w), fed)]

    check(layers, whole(*shape), w, precision="float16", tolerance=0)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_network_keeps_its_activations_narrow(check, conv, normal, precision):
    first, depthwise = conv(8, 58, (1, 1)), conv(58, 58, (3, 3), None, None, SAME, groups=58)
    second, last = conv(58, 24, (3, 3), None, None, SAME), conv(48, 16, (1, 1))

    def model(x):
        x = second(relu(depthwise(relu(first(x)))))
        pooled = Pool.of(x, window=Window.of((3, 3), None, None, SAME), function="maximum")
        return last(concat([normalize(x, [3], 1e-5), pooled], 3))

    x = normal(1, 6, 9, 8)
    narrow = check(model, x, precision=precision, tolerance=4 * ROUNDING[precision])
    assert max(temporary.nbytes for temporary in narrow.program.temporaries) == 6 * 9 * 58 * 2


def test_open_rows_have_a_kernel_for_few_and_for_many(check, whole):
    w = constant(whole(256, 256))
    guarded = check(
        lambda x: MatMul.of(x, w), whole(96, 256), dynamic_axes=(0,), precision="float16", tolerance=0
    )
    assert kinds(guarded).count("product") == 2
    for rows in (1, 575, 576):
        guarded.check(whole(rows, 256), tolerance=0)


@pytest.mark.parametrize(
    ("precision", "depth", "width", "mask_shape"),
    [("float16", 32, 32, (2, 1, 1, 150)), ("bfloat16", 64, 64, None), ("float16", 8, 72, (70, 150))],
)
def test_attention(check, normal, precision, depth, width, mask_shape):
    def attend(q, k, v, *mask):
        return Attention.of(*(transpose(x, (0, 2, 1, 3)) for x in (q, k, v)), *mask, scale=0.3)

    narrow = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}[precision]
    shapes = (2, 70, 2, depth), (2, 150, 2, depth), (2, 150, 2, width)
    inputs = [normal(*shape).astype(narrow).astype("f") for shape in shapes]
    masks = [normal(*mask_shape)] if mask_shape else []
    guarded = check(attend, *inputs, *masks, precision=precision, tolerance=ROUNDING[precision])
    assert kinds(guarded)[-1] == "attention"


def test_hidden_scores_may_be_nan(check, rng, whole):
    keys, visible = whole(90, 16), rng.random((20, 90)) < 0.7
    keys[[3, 70], 5], visible[1:, [3, 70]] = (np.nan, np.inf), False
    inputs = whole(20, 16), keys, whole(90, 16), np.where(visible, 0, -2).astype("f"), visible
    guarded = check(
        lambda *values: Attention.of(*values, scale=0.1),
        *inputs,
        precision="float16",
        tolerance=ROUNDING["float16"],
    )
    assert kinds(guarded)[-1] == "attention"


@pytest.mark.parametrize("zero_nan", [False, True])
def test_attention_with_open_lengths_and_masked_rows(check, whole, zero_nan):
    def inputs(queries, keys):
        mask = np.where(np.tri(queries, keys, -1)[:, ::-1], np.float32(0), np.float32(-np.inf))
        mask[-1] = np.finfo("f").min
        return whole(queries, 32), whole(keys, 32), mask

    def attend(q, kv, mask):
        halves = slice_axis(kv, 1, 0, 16, 1), slice_axis(kv, 1, 16, 32, 1)
        return Attention.of(slice_axis(q, 1, 8, 24, 1), *halves, mask, scale=0.1, zero_nan=zero_nan)

    tolerance = ROUNDING["float16"]
    guarded = check(
        attend, *inputs(5, 7), dynamic_axes=[(0,), (0,), (0, 1)], precision="float16", tolerance=tolerance
    )
    for lengths in [(1, 1), (1, 64), (70, 200)]:
        guarded.check(*inputs(*lengths), tolerance=tolerance)


@pytest.mark.parametrize("shape", [(3, 384), (2, 5000), (70, 6), (49, 512)])
def test_reductions_by_shuffles(check, normal, shape):
    def reduced(x):
        return [normalize(x, [1], 1e-5), softmax(x, 1), reduce("mean", x, [0]), reduce("maximum", x, [0, 1])]

    check(reduced, normal(*shape))


def test_float32_is_not_narrowed_unasked(check, conv, normal):
    layer = conv(64, 200, (3, 3), None, None, SAME)
    check(lambda x: apply("gelu", layer(x)), normal(1, 9, 9, 64), tolerance=2e-6)
