import numpy as np
import pytest

from nnjit.compiler.graph import Assumptions, Graph, TensorType, Value, constant
from nnjit.compiler.ops.looping import scan
from nnjit.compiler.ops.movement import concat


@pytest.fixture(autouse=True)
def build():
    with Assumptions().active():
        yield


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


def test_a_state_may_double_in_each_trip():
    x = Value(TensorType(np.dtype("f"), (2,)))
    (last,), _ = scan(lambda states, items, shared: ([concat(states * 2, 0)], []), [x], [constant([1, 2, 3])])
    graph = Graph([x], [last], Assumptions.current().scope.checks)
    assert graph.evaluate([np.float32([1, 2])], {})[0].tolist() == [1, 2] * 8


def test_what_is_the_same_in_every_trip_stays_outside():
    x, y = (Value(TensorType(np.dtype("f"), (5,))) for _ in range(2))
    (last,), _ = scan(lambda states, items, shared: ([states[0] + items[0] * -y], []), [x], [x])
    assert [node.op.name for node in Graph([x, y], [last]).nodes] == ["neg", "Loop"]
