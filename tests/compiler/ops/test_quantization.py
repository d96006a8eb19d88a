import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.errors import ModelError


def both_ways(op, *inputs):
    return [result.array.tolist() for result in (*op.apply(*inputs), op.decompose(*inputs))]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(np.uint8, 0, 255), (np.int8, -128, 127), (np.int16, -32768, 32767), (ml_dtypes.int4, -8, 7)],
)
def test_quantize_rounds_halves_to_even_before_the_zero_point_and_saturates(dtype, low, high):
    x = constant([1, 3, 5, -1, 1e9, -np.inf], np.float32)
    assert (
        both_ways(Quantize(), x, constant(2, np.float32), constant(1, dtype)) == [[1, 3, 3, 1, high, low]] * 2
    )


def test_dequantize_per_channel_does_not_wrap():
    x, zero_points = constant([[0, 255], [0, 255]], np.uint8), constant([[255], [0]], np.uint8)
    assert (
        both_ways(Dequantize(), x, constant([1, 2], np.float32), zero_points) == [[[-255, 0], [0, 510]]] * 2
    )


def test_a_scale_cannot_widen_the_tensor():
    with pytest.raises(ModelError, match="do not fit"):
        Dequantize.of(constant([1], np.int8), constant([1, 2], np.float32), constant(0, np.int8))
