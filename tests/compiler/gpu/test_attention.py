"""Both kernels for attention on tensor cores. They run on an emulator, and on the device if there is one."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.gpu import attention_lowering, visibility
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.movement import slice_axis, transpose
from tests.compiler.gpu.emulator import EmulatedCompiler, emulated_if, slow_on_the_emulator
from tests.compiler.gpu.test_tensor_cores import ROUNDING, kinds
from tests.compilers import gpu_compiler

HALF = {"precision": "float16", "tolerance": ROUNDING["float16"]}
LOWEST = np.finfo("f").min
on_both_kernels = pytest.mark.usefixtures("kernel")


@pytest.fixture(scope="module", params=["emulator", "cuda"])
def compiler(request):
    """It has so few units that persistent groups take several items each."""
    compiler = EmulatedCompiler() if request.param == "emulator" else gpu_compiler("cuda")
    compiler.limits = replace(compiler.limits, units=2)
    return compiler


@pytest.fixture(params=["warps", "persistent"])
def kernel(request, compiler, monkeypatch):
    if request.param == "persistent" and not compiler.limits.has_warp_groups:
        pytest.skip("the device has no warp groups")
    monkeypatch.setattr(
        attention_lowering, "prefers_persistent", lambda heads: int(request.param == "persistent")
    )


@pytest.fixture
def whole(rng):
    return lambda *shape: rng.integers(-4, 5, shape).astype("f")


@slow_on_the_emulator
@pytest.mark.parametrize(
    ("precision", "depth", "width", "mask_shape"),
    [
        ("float16", 32, 32, (2, 1, 1, 150)),
        ("bfloat16", 64, 64, None),
        ("float16", 8, 72, (70, 150)),
        ("float16", 256, 256, None),
        ("float16", 136, 96, None),
        ("float16", 26, 35, (70, 150)),
    ],
)
@on_both_kernels
def test_attention(check, normal, precision, depth, width, mask_shape):
    def attend(q, k, v, *mask):
        return Attention.of(*(transpose(x, (0, 2, 1, 3)) for x in (q, k, v)), *mask, scale=0.3)

    narrow = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}[precision]
    shapes = (2, 70, 2, depth), (2, 150, 2, depth), (2, 150, 2, width)
    inputs = [normal(*shape).astype(narrow).astype("f") for shape in shapes]
    masks = [normal(*mask_shape)] if mask_shape else []
    guarded = check(attend, *inputs, *masks, precision=precision, tolerance=ROUNDING[precision])
    assert "attention" in kinds(guarded)


@slow_on_the_emulator
@on_both_kernels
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


@slow_on_the_emulator
@pytest.mark.parametrize("zero_nan", [False, True])
@on_both_kernels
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


@on_both_kernels
def test_grouped_heads_within_bounds(check, whole):
    """The NaN lies in a block that is skipped, and some queries see nothing."""

    def inputs(queries, keys):
        end = np.arange(queries)[:, None] * 2 + np.array([-3, 130])[:, None, None, None]
        k = whole(2, 1, keys, 16)
        k[0, :, 256:] = np.nan
        return whole(2, 3, queries, 16), k, k[..., ::-1].copy(), end - 40, end

    def attend(*values):
        return Attention.of(*values, scale=0.1, is_bounded=True)

    guarded = check(attend, *inputs(70, 300), dynamic_axes=(2,), **HALF)
    assert kinds(guarded)[-1] == "attention"
    guarded.check(*inputs(3, 5), tolerance=HALF["tolerance"])


@slow_on_the_emulator
@on_both_kernels
def test_a_mask_within_bounds(check, whole):
    end = np.arange(1, 71)[:, None] * 2
    inputs = whole(70, 16), whole(150, 16), whole(150, 16), whole(70, 150), end // 3, end
    check(lambda *values: Attention.of(*values, scale=0.1, is_bounded=True), *inputs, **HALF)


@on_both_kernels
@slow_on_the_emulator
def test_long_masks_are_surveyed_once(check, rng, whole):
    def attend(q, k, v, mask):
        first = Attention.of(q, k, v, mask, scale=0.1)
        return [first, Attention.of(q, v, k, mask, scale=0.2)]

    places, ends = np.arange(290), 150 + np.arange(70)[:, None]
    window = np.where((places < ends) & (places >= ends - 140), 0, LOWEST).astype("f")
    inputs = whole(70, 16), whole(290, 16), whole(290, 16)
    guarded = check(attend, *inputs, window, **HALF)
    assert kinds(guarded).count("survey") == 1

    with_a_void_row, with_holes = window.copy(), window.copy()
    with_a_void_row[5], with_holes[::3, 140] = LOWEST, -np.inf
    for mask in with_a_void_row, with_holes, np.maximum(window, -3), whole(70, 290), window * 0:
        guarded.check(*inputs, mask, tolerance=HALF["tolerance"])


@on_both_kernels
@pytest.mark.parametrize(
    ("compiler", "precision"),
    [*emulated_if(True, "float16"), *emulated_if(False, "bfloat16")],
    indirect=["compiler"],
)
def test_a_mask_hides_a_key_only_if_its_score_and_its_value_are_tame(check, whole, precision):
    def attend(*values):
        return Attention.of(*values, scale=0.1)

    q, k, v = np.abs(whole(9, 16)) + 1, whole(290, 16), whole(290, 16)
    mask, tolerance = np.where(np.arange(290) < 20, 0, -65504).astype("f"), ROUNDING[precision]
    guarded = check(attend, q, k, v, mask, precision=precision, tolerance=tolerance)
    for value in (np.nan, np.inf, 32768):
        spoilt = np.where(np.arange(290)[:, None] == 287, value, k)
        guarded.check(q, spoilt, v, mask, tolerance=tolerance)
        guarded.check(q, k, spoilt, mask, tolerance=tolerance)
    guarded.check(q * 8192, np.where(np.arange(290)[:, None] == 287, 16, k), v, mask, tolerance=tolerance)


@on_both_kernels
@slow_on_the_emulator
def test_hidden_blocks_are_skipped(check, whole, monkeypatch):
    """With a false bound on the scores, a key that the mask lowers too little shows whether it was read."""
    monkeypatch.setattr(visibility, "_VANISHING", -1e6)
    q, k, v = whole(9, 16), whole(290, 16), whole(290, 16)
    mask = np.where(np.arange(290) < 20, 0, LOWEST).astype("f")
    guarded = check(lambda *values: Attention.of(*values, scale=0.1), q, k, v, mask, **HALF)
    np.testing.assert_array_equal(guarded.run(q, k, v, np.maximum(mask, -1)), guarded.run(q, k, v, mask))


@slow_on_the_emulator
def test_three_consumers(check, compiler, whole):
    inputs = (whole(2, 180, 64) for _ in range(3))
    guarded = check(lambda *values: Attention.of(*values, scale=0.05), *inputs, **HALF)
    assert guarded.program.kernels[-1][1] == (512 if compiler.limits.has_warp_groups else 128)


@slow_on_the_emulator
def test_open_lengths_choose_their_kernel(check, whole):
    def inputs(queries, keys):
        mask = np.where(np.tri(queries, keys, keys - queries), 0, LOWEST).astype("f")
        return whole(queries, 32), whole(keys, 32), whole(keys, 32), mask

    def attend(*values):
        return Attention.of(*values, scale=0.1)

    guarded = check(attend, *inputs(65, 129), dynamic_axes=[(0,), (0,), (0,), (0, 1)], **HALF)
    for lengths in (64, 129), (65, 128), (140, 300):
        guarded.check(*inputs(*lengths), tolerance=HALF["tolerance"])
