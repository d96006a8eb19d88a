import numpy as np
import pytest

from nnjit.compiler.graph import Graph, TensorType, Value, constant
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import concat
from nnjit.errors import ModelError


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_a_scan_carries_states_and_stacks_items(rng, length):
    def step(states, items, shared):
        total = states[0] + items[0] * shared[0]
        return [total], [total]

    arrays = start, xs, factor = [rng.standard_normal(shape) for shape in [(3,), (length, 3), (3,)]]
    inputs = [Value(TensorType(x.dtype, x.shape)) for x in arrays]
    states, sequences = scan(step, inputs[:1], inputs[1:2], inputs[2:])
    last, totals = Graph(inputs, [*states, *sequences]).evaluate(arrays, {})
    np.testing.assert_allclose(totals, start + np.cumsum(xs * factor, 0), strict=True)
    np.testing.assert_allclose(last, start + np.sum(xs * factor, 0))


def test_a_state_must_keep_its_shape():
    with pytest.raises(ModelError, match="turns a state"):
        scan(
            lambda states, items, shared: ([concat(states * 2, 0)], []),
            [constant([1])],
            [constant([1, 2, 3])],
        )


@pytest.mark.parametrize(("length", "is_folded"), [(5, True), (10_000, False)])
def test_a_long_scan_of_constants_is_left_to_a_backend(length, is_folded):
    def step(states, items, shared):
        return [states[0] + items[0]], []

    (total,), _ = scan(step, [constant(0)], [constant(np.arange(length))])
    assert total.is_constant == is_folded
