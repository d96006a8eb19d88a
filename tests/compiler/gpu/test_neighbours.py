"""Norms and rotary embeddings inside the matmuls beside them, on an emulator and on the device."""

from dataclasses import replace

import numpy as np
import pytest

from nnjit.compiler.gpu import layers, norms, tiling
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import narrow, reshape
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.compiler.ops.rotary import rotate_pairs
from tests.compiler.gpu.emulator import EmulatedCompiler, emulated_if, slow_on_the_emulator
from tests.compiler.gpu.test_tensor_cores import ROUNDING
from tests.compilers import gpu_compiler

WIDTH = 72
KINDS = {
    "warps across": lambda x: (x.rows, x.columns, x.across, x.in_warp_groups) == (64, 32, 2, False),
    "warp groups": lambda x: (x.rows, x.columns, x.teams, x.in_warp_groups) == (128, 64, 0, True),
    "clusters": lambda x: (x.rows, x.columns, x.teams, x.cluster) == (64, 32, 2, 2),
    "one team": lambda x: (x.rows, x.columns, x.teams, x.cluster) == (256, 64, 1, 1),
    "slices": lambda x: (x.rows, x.columns, x.slices, x.splits) == (16, 32, 4, 1),
}


@pytest.fixture(scope="module", params=["emulator", "cuda"])
def compiler(request):
    compiler = EmulatedCompiler() if request.param == "emulator" else gpu_compiler("cuda")
    compiler.limits = replace(compiler.limits, units=2)
    return compiler


@pytest.fixture(autouse=True)
def small_norms(monkeypatch):
    monkeypatch.setattr(norms, "_FEWEST_ELEMENTS", 1)


@pytest.fixture
def tiled(compiler, monkeypatch):
    def choose(kind):
        if not compiler.limits.has_warp_groups and kind not in ("warps across", "slices"):
            pytest.skip("the device has no warp groups")

        def chosen(*problem):
            return next(filter(KINDS[kind], tiling.candidates(*problem)))

        monkeypatch.setattr(layers, "choose_tiling", chosen)
        monkeypatch.setattr(layers, "tilings_by_rows", lambda *problem: [(1, chosen(*problem))])

    return choose


@pytest.fixture
def linear(normal):
    def linear(depth, columns):
        w, bias = constant(normal(depth, columns) / depth**0.5), constant(normal(columns))
        return lambda x: MatMul.of(x, w) + bias

    return linear


@pytest.fixture
def norm(normal):
    gain, bias = constant(normal(WIDTH) / 4 + 1), constant(normal(WIDTH))
    return lambda x, centered=True: normalize(x, [-1], 1e-3, centered=centered) * gain + bias


def labels(guarded):
    return [step.label.partition("+")[0] for step in guarded.program.steps if step.label != "copy"]


def cases(*quick_and_slow):
    found = [case for i, values in enumerate(quick_and_slow) for case in emulated_if(i == 0, *values)]
    return {"argvalues": found, "indirect": ["compiler"]}


@pytest.mark.parametrize(
    ("compiler", "kind", "centered", "precision"),
    **cases(
        ("clusters", True, "float16"),
        ("warps across", True, "bfloat16"),
        ("warp groups", False, "float16"),
        ("one team", False, "bfloat16"),
    ),
)
def test_a_norm_before_its_layer(check, tiled, normal, linear, norm, kind, centered, precision):
    tiled(kind)
    first, gate, up, down = (linear(*sizes) for sizes in [(WIDTH, WIDTH), *[(WIDTH, 88)] * 2, (88, WIDTH)])

    def block(x):
        x = x + first(x)
        y = norm(x, centered)
        return x + down(apply("sigmoid", gate(y)) * up(y))

    x = normal(3, 47, WIDTH) * np.abs(normal(3, 47, 1)) + normal(3, 47, 1)
    guarded = check(block, x, precision=precision, tolerance=2 * ROUNDING[precision])
    assert labels(guarded) == ["MatMul", "Moments", "PairedMatMul", "MatMul"]
    x[1, 5, 9] = np.inf
    guarded.check(x, tolerance=2 * ROUNDING[precision])


@slow_on_the_emulator
@pytest.mark.parametrize("kind", ["clusters", "warps across"])
def test_a_norm_after_its_layer(check, tiled, normal, linear, norm, kind):
    tiled(kind)
    first, second = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)

    def block(x):
        x = norm(x + first(x))
        return x + second(x)

    guarded = check(block, normal(70, WIDTH) + 1, precision="float16", tolerance=2 * ROUNDING["float16"])
    assert labels(guarded) == ["MatMul", "Moments", "MatMul"]


@slow_on_the_emulator
@pytest.mark.parametrize("centered", [False, True])
def test_a_norm_whose_kernels_vary_with_its_rows(check, normal, linear, norm, monkeypatch, centered):
    def ranges(*problem):
        found = [*tiling.candidates(*problem)]
        split = replace(next(filter(KINDS["warps across"], found)), splits=2)
        return [(1, split), (10, next(filter(KINDS["slices"], found))), (20, replace(split, splits=1))]

    monkeypatch.setattr(layers, "tilings_by_rows", ranges)
    first, second, tolerance = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH), 2 * ROUNDING["float16"]

    def block(x):
        x = x + first(x)
        return x + second(norm(x, centered))

    guarded = check(block, normal(9, WIDTH), dynamic_axes=(0,), precision="float16", tolerance=tolerance)
    assert labels(guarded).count("Moments") == 2
    for rows in (19, 70):
        guarded.check(normal(rows, WIDTH) + 1, tolerance=tolerance)


@slow_on_the_emulator
@pytest.mark.parametrize("gain", [1e-5, 3e5])
def test_a_gain_that_the_weights_cannot_hold_stays_with_its_norm(check, normal, linear, gain):
    first, w = linear(WIDTH, WIDTH), constant(normal(WIDTH, 24))
    gains = constant(np.full(WIDTH, gain, "f"))

    def block(x):
        return MatMul.of(normalize(first(x), [-1], 1e12 if gain > 1 else 0) * gains, w)

    guarded = check(block, normal(19, WIDTH), precision="float16", tolerance=5e-3)
    assert "Moments" not in labels(guarded)


@slow_on_the_emulator
@pytest.mark.parametrize("precision", ROUNDING)
def test_a_residual_stream_keeps_three_more_bits(check, rng, precision):
    """The layers add nothing, so all that the stream loses is its rounding: at most half a last place."""
    zeros = constant(np.zeros((WIDTH, WIDTH), "f"))

    def blocks(x):
        for _ in range(3):
            x = x + MatMul.of(normalize(x, [-1], 1e-3), zeros)
        return x

    x, tolerance = rng.uniform(-1, 1, (9, WIDTH)).astype("f"), ROUNDING[precision] / 8
    guarded = check(blocks, x, precision=precision, tolerance=tolerance)
    guarded.check(x * 32768, tolerance=tolerance)
    guarded.check(x / 256, tolerance=tolerance)


def turned(y, first, heads, cos, sin):
    half = cos.shape[-1]
    own = reshape(narrow(y, -1, first * 2 * half, heads * 2 * half), (*y.shape[:-1], heads, 2, half))
    return rotate_pairs(own, cos, sin, -2)


@pytest.mark.parametrize(
    ("compiler", "kind", "half"),
    **cases(("clusters", 8), ("warps across", 12), ("warp groups", 32), ("one team", 16), ("slices", 4)),
)
def test_rotations_of_queries_and_keys(check, tiled, normal, linear, kind, half):
    tiled(kind)
    layer, angles = linear(WIDTH, 10 * half), normal(37, 1, 1, half).repeat(2, 2)
    cos, sin = constant(np.cos(angles)), constant(np.sin(angles))

    def project(x):
        y = layer(x)
        return [turned(y, 0, 3, cos, sin), turned(y, 3, 1, cos, sin), narrow(y, -1, 8 * half, 2 * half)]

    guarded = check(project, normal(2, 37, WIDTH), precision="float16", tolerance=2 * ROUNDING["float16"])
    assert labels(guarded).count("RotatedMatMul") == 1 and "mul" not in labels(guarded)


@slow_on_the_emulator
def test_rotations_by_angles_that_a_run_gives(check, tiled, normal, linear):
    tiled("clusters")
    layer, tolerance = linear(WIDTH, 48), 2 * ROUNDING["float16"]

    def inputs(rows):
        return normal(rows, WIDTH), normal(rows, 1, 1, 8), normal(rows, 1, 2, 8)

    def project(x, cos, sin):
        return turned(layer(x), 0, 3, cos, sin)

    guarded = check(project, *inputs(70), dynamic_axes=(0,), precision="float16", tolerance=tolerance)
    assert "RotatedMatMul" in labels(guarded)
    guarded.check(*inputs(3), tolerance=tolerance)


@slow_on_the_emulator
@pytest.mark.parametrize("obstacle", ["a reader", "other angles", "angles from the values", "a later head"])
def test_rotations_that_must_stay_apart(check, normal, linear, obstacle):
    layer, (cos, sin) = linear(WIDTH, 48), (constant(normal(9, 1, 2, 8)) for _ in range(2))

    def project(x):
        y = layer(x)
        return {
            "a reader": lambda: [turned(y, 0, 2, cos, sin), reduce("sum", narrow(y, -1, 31, 17), [-1])],
            "other angles": lambda: [turned(y, 0, 1, cos, sin), turned(y, 1, 1, sin, cos)],
            "angles from the values": lambda: turned(
                y, 0, 2, reshape(reduce("mean", narrow(y, -1, 32, 16), [-1]), (9, 1, 1, 1)) + cos, sin
            ),
            "a later head": lambda: turned(y, 1, 2, cos, sin),
        }[obstacle]()

    guarded = check(project, normal(9, WIDTH), precision="float16", tolerance=2 * ROUNDING["float16"])
    assert "RotatedMatMul" not in labels(guarded)
