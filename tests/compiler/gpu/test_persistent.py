"""The warp-specialised kernels of compute capability 9.0, on a device of so few units that groups loop."""

from dataclasses import replace

import pytest

from nnjit.compiler.gpu import layers, tiling
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import cast, relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import transpose
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.devices.tensor_map import TensorMap
from tests.compiler.gpu.emulator import EmulatedCompiler, emulated_if, slow_on_the_emulator
from tests.compilers import gpu_compiler


@pytest.fixture(scope="module", params=["emulator", "cuda"])
def compiler(request):
    compiler = EmulatedCompiler() if request.param == "emulator" else gpu_compiler("cuda")
    if not compiler.limits.has_warp_groups:
        pytest.skip("the device has no warp groups")
    compiler.limits = replace(compiler.limits, units=2)
    return compiler


@pytest.fixture
def whole(rng):
    return lambda *shape: rng.integers(-4, 5, shape).astype("f")


@pytest.fixture
def tiled(monkeypatch):
    """Makes every matmul persistent, with the given shape and cluster."""

    def choose(shape, cluster):
        def chosen(device, problem):
            (found,) = (
                x
                for x in tiling.candidates(device, problem)
                if ((x.rows, x.columns, x.down, x.teams), x.cluster) == (shape, cluster)
            )
            return replace(found, stages=3)

        monkeypatch.setattr(layers, "choose_tiling", chosen)
        monkeypatch.setattr(layers, "tilings_by_rows", lambda *problem: [(1, chosen(*problem))])

    return choose


@pytest.mark.parametrize(
    ("compiler", "number"),
    [
        case
        for i, shape in enumerate(tiling.PERSISTENT_SHAPES)
        for case in emulated_if(shape[:2] == (64, 64), i)
    ],
    indirect=["compiler"],
)
def test_every_tile_shape(check, tiled, whole, number):
    """The clusters take turns."""
    tiled(shape := tiling.PERSISTENT_SHAPES[number], 1 + number % 2)
    rows, columns = 2 * shape[0] + 5, shape[1] + (32, 8, 3, 16, 64)[number % 5]
    w, bias = constant(whole(72, columns)), constant(whole(columns))

    def layer(x, residual):
        return relu(MatMul.of(x, w) + bias + residual)

    check(layer, whole(rows, 72), whole(rows, columns), precision="float16", tolerance=0)


@slow_on_the_emulator
@pytest.mark.parametrize("cluster", [1, 2])
def test_batches_of_two_activations_with_open_rows(check, tiled, whole, cluster):
    tiled((64, 64, 4, 2), cluster)

    def product(x, y):
        return MatMul.of(x, transpose(y, (0, 1, 3, 2)))

    y = whole(2, 1, 40, 264)
    guarded = check(
        product, whole(2, 2, 70, 264), y, dynamic_axes=[(2,), ()], precision="bfloat16", tolerance=0
    )
    guarded.check(whole(2, 2, 1, 264), y, tolerance=0)


@slow_on_the_emulator
@pytest.mark.parametrize(("shape", "columns"), [((64, 128, 4, 2), 96), ((128, 176, 4, 2), 22)])
def test_a_gate(check, tiled, whole, shape, columns):
    tiled(shape, 2)
    gate, up, bias = (constant(whole(*sizes)) for sizes in [(72, columns), (72, columns), (columns,)])

    def gated(x):
        return cast(relu(MatMul.of(x, gate) + bias) * MatMul.of(x, up), "e")

    check(gated, whole(70, 72), precision="float16", tolerance=0)


@slow_on_the_emulator
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("uint8", "int8")])
def test_bytes(check, tiled, rng, dtype, result):
    tiled((64, 128, 4, 2), 2)
    x, w = (
        rng.integers(0, 256, shape).astype(type)
        for shape, type in [((150, 144), dtype), ((144, 192), "int8")]
    )
    check(lambda x: cast(MatMul.of(x, constant(w)), result), x)


@slow_on_the_emulator
@pytest.mark.parametrize(
    ("shape", "cluster", "window"),
    [
        ((3, 7, 9, 64), 1, [(3, 2), None, (1, 2), [(1, 0), (2, 3)]]),
        ((5, 10, 13, 128), 2, [(2, 3), (3, 2), None, [(0, 1), (1, 1)]]),
        ((1, 9, 9, 128), 1, [(1, 1), (2, 2)]),
        ((2, 150, 64), 2, [(3,), (2,), (5,), [(7, 0)]]),
    ],
)
def test_convolutions(check, tiled, whole, shape, cluster, window):
    tiled((64, 32, 4, 2), cluster)
    window = Window.of(*window)
    w = constant(whole(*window.kernel, shape[-1], 48))
    guarded = check(lambda x: Conv.of(x, w, window=window), whole(*shape), precision="float16", tolerance=0)
    assert TensorMap(*guarded.program.kernels[-1][4][0]).sliding, (
        "the copy engine does not gather the windows"
    )
