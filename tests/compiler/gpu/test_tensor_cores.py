"""The kernels that only CUDA has. They run on an emulator, and on the device if there is one."""

import numpy as np
import pytest

from nnjit.compiler.gpu import layers, tiling
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast, clip, relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import concat, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.windows import Conv, Pool, Window
from tests.compiler.gpu.emulator import EmulatedCompiler, emulated_if, slow_on_the_emulator
from tests.compilers import gpu_compiler
from tests.guarded import Guarded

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


@slow_on_the_emulator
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


@slow_on_the_emulator
def test_open_rows_have_a_kernel_for_each_range(check, compiler, whole, monkeypatch):
    ranges = []
    monkeypatch.setattr(
        layers, "tilings_by_rows", lambda *x: ranges.extend(tiling.tilings_by_rows(*x)) or ranges
    )
    w = constant(whole(64, 256))
    guarded = check(
        lambda x: MatMul.of(x, w), whole(96, 64), dynamic_axes=(0,), precision="float16", tolerance=0
    )
    assert kinds(guarded).count("product") == len({x for _, x in ranges}) > 1
    for least, _ in ranges[: 2 if isinstance(compiler, EmulatedCompiler) else None]:
        for rows in max(least - 1, 2), least + 1:
            guarded.check(whole(rows, 64), tolerance=0)


@pytest.mark.parametrize(
    ("compiler", "dtype", "channels", "groups", "weights"),
    [
        *emulated_if(True, "uint8", 24, 2, (-200, 56)),
        *emulated_if(True, "int8", 32, 32, (-255, 256)),
        *emulated_if(False, "uint8", 32, 32, (-128, 128)),
        *emulated_if(False, "int8", 3, 1, (-128, 128)),
        *emulated_if(False, "int8", 80, 1, (-128, 128)),
        *emulated_if(False, "uint8", 16, 1, (-255, 256)),
    ],
    indirect=["compiler"],
)
def test_quantised_layers_are_exact(check, rng, dtype, channels, groups, weights):
    """Weights that need a ninth bit are shifted into int8, or else do without tensor cores."""
    w = rng.integers(*weights, (3, 3, channels // groups, 32)).astype("i1" if weights[0] == -128 else "i2")
    x, residual = (rng.integers(0, 256, (2, 5, 7, n)).astype(dtype) for n in (channels, 32))

    def layer(x, residual):
        total = Conv.of(x, constant(w), window=Window.of((3, 3), None, None, SAME), groups=groups, fill=101)
        steps = apply("round", cast(total, "f") * 2.0**-10 + cast(residual, "f") * 0.5)
        return cast(clip(steps + groups, 0, 127), dtype)

    products = kinds(check(layer, x, residual)).count("product")
    assert products == (groups < channels) + (weights == (-200, 56))


@pytest.mark.parametrize(
    ("compiler", "rows", "columns"),
    [*emulated_if(True, 70, 64), *emulated_if(False, 1, 21), *emulated_if(False, 300, 96)],
    indirect=["compiler"],
)
def test_a_gate_joins_its_matmul(check, whole, rows, columns):
    gate, up, bias, scale = (constant(whole(*shape) / 8) for shape in [(136, columns)] * 2 + [(columns,)] * 2)

    def gated(x, residual):
        return cast(relu(MatMul.of(x, gate) + bias) * (MatMul.of(x, up) * scale + bias) + residual, "e")

    guarded = check(gated, whole(rows, 136), whole(rows, columns), precision="float16", tolerance=0)
    assert kinds(guarded).count("product") == 1


def test_quick_activations_are_within_the_rounding(compiler):
    x = (
        np.concatenate([np.linspace(-12, 12, 252), [1e-3, -6e4, 6e4, np.nan]])
        .astype("e")
        .astype("f")[:, None]
    )

    def activations(x):
        names = "gelu", "sigmoid", "tanh"
        return [
            cast(apply(name, MatMul.of(x, constant([[2.0**i]], "f"))), "e") for i, name in enumerate(names)
        ]

    guarded = Guarded(compiler, activations, x, precision="float16")
    assert kinds(guarded).count("product") == 3 and "nest" not in kinds(guarded)
    for result, wanted in zip(guarded.run(x), guarded.reference.graph.evaluate([x], {}), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=2.0**-10, atol=1.2e-5)


def test_a_float16_model_is_not_copied_around_its_matmuls(check, whole):
    w = constant(whole(16, 16))

    def residual(x):
        return cast(MatMul.of(cast(x, "f"), w), "e") + x

    assert kinds(check(residual, whole(5, 16).astype("e"), precision="float16", tolerance=0)) == ["product"]


@pytest.mark.parametrize("shape", [(3, 384), (2, 5000), (70, 6), (49, 512)])
def test_reductions_by_shuffles(check, normal, shape):
    def reduced(x):
        return [normalize(x, [1], 1e-5), softmax(x, 1), reduce("mean", x, [0]), reduce("maximum", x, [0, 1])]

    check(reduced, normal(*shape))


def test_float32_is_not_narrowed_unasked(check, conv, normal):
    layer = conv(64, 200, (3, 3), None, None, SAME)
    check(lambda x: apply("gelu", layer(x)), normal(1, 9, 9, 64), tolerance=2e-6)
