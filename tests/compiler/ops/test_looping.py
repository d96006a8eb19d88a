import numpy as np
import pytest

from nnjit.compiler.graph import Assumptions, Graph, TensorType, Value, constant, size_tensor
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.looping import Trip, loop, scan
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import concat, select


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


@pytest.mark.parametrize(
    ("item", "order", "is_ahead"),
    [
        (lambda x, trip: select(x, 1, trip), range(6), True),
        (lambda x, trip: Gather.of(x, size_tensor(5 - trip), axis=1), range(5, -1, -1), True),
        (lambda x, trip: select(x, 1, 2 * trip), range(0, 6, 2), False),
        (lambda x, trip: select(x, 2, trip), None, False),
    ],
)
def test_the_items_of_a_sequence_are_projected_ahead_of_the_loop(rng, item, order, is_ahead):
    arrays = start, xs, w = [rng.standard_normal(shape) for shape in [(2, 3), (2, 6, 6), (6, 3)]]
    state, sequence, weights = inputs = [Value(TensorType(x.dtype, x.shape)) for x in arrays]

    def step(trip, states):
        return Trip(1, [states[0] * 2 + MatMul.of(item(sequence, trip), weights)])

    graph = Graph(inputs, loop(step, [state], len(order or range(6)))[0])
    assert [node.op.name for node in graph.nodes] == ["MatMul"] * is_ahead + ["Loop"]
    for row in xs.swapaxes(0, 1)[order] if order else xs.transpose(2, 0, 1):
        start = start * 2 + row @ w
    np.testing.assert_allclose(graph.evaluate(arrays, {})[0], start)
