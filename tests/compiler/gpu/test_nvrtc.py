"""The CUDA kernels compile, which needs no GPU."""

from dataclasses import replace

import numpy as np
import pytest

from nnjit.compiler.gpu import layers, norms, tiling
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.functions import FUNCTIONS
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import reshape, transpose
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.compiler.ops.rotary import rotate_pairs
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.devices.backend import GpuBackend
from nnjit.devices.cuda.nvrtc import Nvrtc
from nnjit.errors import BackendError
from tests.compiler.gpu.emulator import H100
from tests.guarded import Guarded

pytest.importorskip("cuda.bindings")


class OfflineCompiler(GpuBackend):
    dialect = "cuda"

    def __init__(self, capability):
        super().__init__(
            "offline",
            H100 if capability == 90 else replace(H100, shared_bytes=99 << 10, has_warp_groups=False),
            "NVRTC",
        )
        self.nvrtc = Nvrtc(capability)

    def translate(self, sources):
        return self.nvrtc.translate(sources)


def assert_compiled(guarded, kinds):
    ((_, launch),) = guarded.manifest["host_steps"]
    (module,) = (guarded.image.blobs[number].tobytes() for number in launch["modules"])
    names = [name for name, *_ in launch["kernels"]]
    assert {name.partition("_")[0] for name in names} == kinds
    assert module.startswith(b"\x7fELF") and all(name.encode() in module for name in names)


@pytest.mark.parametrize(("capability", "precision"), [(80, "bfloat16"), (90, "float16"), (86, None)])
def test_each_kind_of_kernel(conv, normal, capability, precision):
    pads = [(1, 1), (1, 1)]
    first, depthwise = (
        conv(3, 32, (3, 3), None, None, pads),
        conv(32, 32, (3, 3), None, None, pads, groups=32),
    )

    def model(x, indices, steps, *mask):
        x = Pool.of(depthwise(first(x)), window=Window.of((2, 2)), function="maximum")
        x = normalize(gather(reshape(x, (x.shape[0], -1, 32)), indices, 1), [2], 1e-5)
        return [
            Attention.of(x, x, x, *mask, scale=0.5),
            Conv.of(steps, constant(np.ones((2, 1, 12), "int8")), window=Window.of([2]), groups=12),
            MatMul.of(steps, constant(np.ones((12, 5), "int8"))),
        ]

    inputs = normal(2, 9, 9, 3), np.arange(20), np.zeros((4, 3, 12), "uint8"), np.zeros(20, "f")
    compiled = Guarded(
        OfflineCompiler(capability), model, *inputs, dynamic_axes=[(0,), (0,), (), (0,)], precision=precision
    )
    narrow_kinds = ["pad", "attention", "survey", "magnitudes"] if precision else []
    assert_compiled(compiled, {"nest", "product", "sliding", *narrow_kinds})


@pytest.mark.parametrize(("capability", "precision"), [(80, "float16"), (86, "bfloat16"), (90, "float16")])
def test_layers_with_their_neighbours(monkeypatch, conv, normal, capability, precision):
    """A norm, a rotation and a residual in matmuls; thin groups; and a transpose in tiles."""
    monkeypatch.setattr(norms, "_FEWEST_ELEMENTS", 1)
    weights, angles = constant(normal(64, 64)), constant(normal(1, 1, 2, 16))
    grouped = conv(32, 32, (3, 3), groups=8)

    def model(x, image, matrix):
        x = x + MatMul.of(x, weights)
        heads = reshape(MatMul.of(normalize(x, [1], 1e-5), weights), (-1, 2, 2, 16))
        turned = reshape(rotate_pairs(heads, angles, angles, -2), x.shape)
        x = normalize(x + MatMul.of(turned, weights), [1], 1e-5)
        return [x, grouped(image), transpose(matrix, (1, 0)) * 2]

    inputs = normal(300, 64), normal(1, 9, 9, 32), normal(512, 512)
    compiled = Guarded(OfflineCompiler(capability), model, *inputs, precision=precision)
    assert_compiled(compiled, {"nest", "product", "sliding"})
    assert {"Moments", "RotatedMatMul"} <= {step.label.partition("+")[0] for step in compiled.program.steps}


def test_the_persistent_matmul(monkeypatch, conv, normal):
    """Each of its loaders, with and without a cluster, for floats and for bytes."""

    def chosen(device, problem):
        cluster = 1 + (problem.dtype.itemsize == 2)
        return min(
            (x for x in tiling.candidates(device, problem) if x.teams and x.cluster == cluster),
            key=lambda x: x.slot_bytes,
        )

    monkeypatch.setattr(layers, "choose_tiling", chosen)
    layer, w = conv(64, 40, (3, 3)), constant(np.ones((144, 40), "int8"))
    inputs = normal(1, 9, 9, 64), np.zeros((4, 144), "int8")
    compiled = Guarded(
        OfflineCompiler(90), lambda x, steps: [layer(x), MatMul.of(steps, w)], *inputs, precision="bfloat16"
    )
    assert_compiled(compiled, {"nest", "product"})
    assert sum(len(maps) for *_, maps in compiled.program.kernels if not isinstance(maps, bool)) == 4


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint64"])
def test_every_function(dtype):
    def functions(x):
        names = [name for name, spec in FUNCTIONS.items() if spec.accepts(x.dtype) and name != "where"]
        names = [name for name in names if name != "pow" or x.dtype.kind == "f"]
        results = [cast(apply(name, *[x] * FUNCTIONS[name].arity), dtype) for name in names]
        return reduce("maximum", sum(results[1:], results[0]), [1])

    assert_compiled(Guarded(OfflineCompiler(90), functions, np.ones((3, 33), dtype)), {"nest"})


def test_errors_say_what_to_do():
    with pytest.raises(BackendError, match=r"(?s)backends=\['cpu'\].*nonsense"):
        Nvrtc(90).compile("nonsense")
    with pytest.raises(BackendError, match="Upgrade"):
        Nvrtc(9990)
