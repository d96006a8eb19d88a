import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.matmuls import Attention, MatMul, matmul
from nnjit.compiler.ops.terms import call, input_term
from nnjit.errors import ModelError


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((5, 1, 2, 3), (4, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul_follows_numpy(rng, a, b):
    a, b = rng.standard_normal(a), rng.standard_normal(b)
    np.testing.assert_allclose(matmul(constant(a), constant(b)).array, a @ b, strict=True)


@pytest.mark.parametrize(("weight", "dtype"), [(-127, np.int8), (255, np.uint8), (-255, np.int16)])
def test_narrow_integers_sum_exactly_in_int32(weight, dtype):
    result = matmul(constant(np.full(9999, 255), np.uint8), constant(np.full(9999, weight), dtype))
    assert result.dtype == np.int32 and result.array == 9999 * 255 * weight


def test_operands_must_share_a_type_and_a_depth():
    for b in (np.ones((3, 2), np.float32), np.ones((4, 2))):
        with pytest.raises(ModelError, match="cannot multiply"):
            matmul(constant(np.ones((2, 3))), constant(b))


@pytest.mark.parametrize("zero_nan", [False, True])
def test_attention_agrees_with_its_decomposition(rng, zero_nan):
    mask = np.triu(np.full((3, 5), -np.inf))
    inputs = [*(constant(rng.standard_normal(s)) for s in [(2, 3, 4), (1, 5, 4), (2, 5, 6)]), constant(mask)]
    op = Attention(0.3, zero_nan)
    result = op.apply(*inputs)[0].array
    np.testing.assert_allclose(result, op.decompose(*inputs).array)
    np.testing.assert_array_equal(result[:, 0], 0 if zero_nan else np.nan)
    np.testing.assert_allclose(result[:, 1], inputs[2].array[:, 0])


def test_bounds_and_sinks_agree_with_their_decomposition(rng):
    q, k, v, mask = (constant(rng.standard_normal(s)) for s in [(2, 3, 4), (5, 4), (5, 6), (3, 5)])
    visible, sinks = constant(rng.random((2, 1, 5)) < 0.7), constant([[[-np.inf]], [[0.5]]])
    inputs = q, k, v, mask, visible, sinks, constant([[2], [-1], [4]]), constant([[2], [3], [9]])
    (result,) = Attention(0.3, softcap=0.7, has_sinks=True, is_bounded=True).apply(*inputs)
    np.testing.assert_array_equal(result.array[:, 0], 0)
    np.testing.assert_allclose(result.array[0, 2], v.array[4])
    simpler = result
    while isinstance(simpler.op, Attention):
        simpler = simpler.op.decompose(*simpler.producer.inputs)
        np.testing.assert_allclose(simpler.array, result.array)
    assert isinstance(simpler.op, MatMul)


def test_an_epilogue_follows_its_core_and_cannot_widen_it(rng):
    op = Fused(MatMul(), 2, call("max", input_term(0, float) + input_term(1, float), 0))
    a, b, bias = inputs = [constant(rng.standard_normal(shape)) for shape in [(2, 3), (3, 4), (4,)]]
    for result in (*op.apply(*inputs), op.decompose(*inputs)):
        np.testing.assert_allclose(result.array, np.maximum(a.array @ b.array + bias.array, 0))
    with pytest.raises(ModelError, match="cannot widen"):
        op.apply(a, b, constant(np.ones((5, 1, 4))))
