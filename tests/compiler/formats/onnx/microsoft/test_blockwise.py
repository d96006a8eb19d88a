import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f32, i8, i32, i64, scales, u8
from tests.onnx_writer import run

ROWS = i64([[5, 0], [-2, 6]])
LOOKUP = {"block_size": 16, "fed": [1]}


def narrow(bits, zeros=None, owners=None, depth=80, **settings):
    inputs = [f(2, 3, depth), u8(5, 3, 4 * bits), scales(5, 3), zeros, owners, f(5)]
    return Case("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=32, tolerance=1e-4, **settings)


CASES = [
    *(narrow(bits, zeros) for bits in (2, 4, 8) for zeros in (None, u8(5, -(-3 * bits // 8)))),
    narrow(4, f(5, 3) + 8),
    narrow(4, None, i32(np.arange(96) * 7 % 3), 96),
    narrow(4, None, i32(u8(80) % 3)),
    narrow(4, f(5, 3) + 8, i32(u8(96) % 3)),
    Case("MatMulNBits", f(3, 32), u8(0, 2, 8), f(0), None, None, f(5), K=32, N=5, block_size=16),
    *(
        Case("MatMulBnb4", f(2, 3, 21), u8(53), f(7), K=21, N=5, block_size=16, quant_type=kind)
        for kind in (0, 1)
    ),

    *(
        Case("GatherBlockQuantized", u8(6, 6 * bits), ROWS, scales(6, 3), zeros, bits=bits, **LOOKUP)
        for bits in (2, 4, 8)
        for zeros in (None, u8(6, -(-3 * bits // 8)))
    ),
    *(
        Case(
            "GatherBlockQuantized", (i8(20, 7, 18) // 8).astype(ml_dtypes.int4), ROWS * 3, scales(*shape),
            (i8(*shape) // 8).astype(ml_dtypes.int4), gather_axis=axis, quantize_axis=blocked, **LOOKUP,
        )
        for blocked, shape in ((0, (2, 7, 18)), (-1, (20, 7, 2)))
        for axis in (0, 1, 2)
    ),
    Case(
        "GatherBlockQuantized", (u8(6, 32) // 16).astype(ml_dtypes.uint4), i32(3), scales(6, 2).astype("f2"),
        **LOOKUP,
    ),
    Case(
        "GatherBlockQuantized", f(6, 20).astype(ml_dtypes.float8_e4m3fn), ROWS, scales(1, 1), block_size=0,
        fed=[1],
    ),
    Case("GatherBlockQuantized", f(6, 32).astype(ml_dtypes.float4_e2m1fn), ROWS, scales(6, 2), **LOOKUP),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)


@pytest.mark.parametrize("kind", [0, 1, 2])
def test_weights_in_blobs(kind, way):
    blobs = np.concatenate([scales(5, 2, 1).view(np.uint8), u8(5, 2, min(kind, 1)) % 16, u8(5, 2, 16)], -1)
    case = Case("MatMulFpQ4", f(2, 3, 50), blobs.ravel(), i64([50, 5]), blk_quant_type=kind)
    try:
        expected = case.expected()
    except Fail as error:
        assert "hardware" in str(error)
        pytest.skip("ONNX Runtime has this operator only with AVX-512")
    case.check(way, expected)


def test_packed_zero_points_count_when_rows_name_their_blocks(way):
    """ONNX Runtime drops them, but not the same ones as floats."""
    zeros = u8(5, 2)
    case = narrow(4, zeros, i32(u8(96) % 3), 96)
    floats = f32(np.stack([zeros & 15, zeros >> 4], -1).reshape(5, 4)[:, :3])
    case.check(way, Case(case.op, *case.inputs[:3], floats, *case.inputs[4:], **case.attributes).expected())


def test_levels_that_are_not_transposed(way):
    """ONNX Runtime multiplies these wrongly, so it only gives the weights."""
    a, weights, settings = f(3, 4), (u8(128), f(4)), {"K": 64, "N": 4, "block_size": 64, "quant_type": 1}
    (transposed,) = Case("MatMulBnb4", f32(np.eye(64)), *weights, **settings).expected()
    Case("MatMulBnb4", a, *weights, transB=0, **settings).check(way, [a @ transposed.T])


@pytest.mark.parametrize("block", [32, 128])
def test_rows_are_rounded_only_by_leave_and_no_worse_than_in_onnx_runtime(block):
    inputs = f(20, 256), u8(40, 256 // block, block // 2), scales(40, 256 // block)
    exact, rounded = (
        Case("MatMulNBits", *inputs, K=256, N=40, block_size=block, accuracy_level=level) for level in (0, 4)
    )

    def error(results):
        return np.linalg.norm(results[0] - exact.expected()[0]) / np.linalg.norm(results[0])

    assert error(run(*exact.model(), backends=["cpu"])) < 1e-6
    assert error(run(*rounded.model(), backends=["reference"])) < 1e-6
    for results in (
        run(*rounded.model(), backends=["cpu"]),
        run(*exact.model(), backends=["cpu"], precision="int8"),
    ):
        assert 1e-4 < error(results) < 1.01 * error(rounded.expected())
