import numpy as np
import pytest

from nnjit.compiler.formats.model import Emitted
from nnjit.compiler.formats.tracing import Example, trace
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.ops.movement import full

USES = {
    "nothing": (lambda x, found: x + 1, 0),
    "its result": (lambda x, found: found + 1, 1),
    "its size": (lambda x, found: full(found.shape, 1, "f"), 1),
    "a fact about its size": (lambda x, found: x * int(found.shape[0]), 1),
}


@pytest.mark.parametrize("use", USES)
def test_a_data_dependent_node_stays_only_if_something_rests_on_it(use):
    result, checks = USES[use]

    def emit(inputs):
        (found,) = Custom("positive", lambda arrays, _: [arrays[0][arrays[0] > 0]], count=1).apply(
            inputs["x"]
        )
        return Emitted({"y": result(inputs["x"], found)})

    x = np.array([1, -1, 2], "f")
    traced = trace(emit, {"x": Example(x.dtype, x.shape, content=x)}, ["y"])
    assert len(traced.graph.checks) == checks


def test_a_node_that_only_an_unused_one_reads_goes_with_it():
    positive = Custom("positive", lambda arrays, _: [arrays[0][arrays[0] > 0]], count=1)

    def emit(inputs):
        positive.apply(*positive.apply(inputs["x"]))
        return Emitted({"y": positive.apply(*positive.apply(-inputs["x"]))[0]})

    x = np.array([1, -1, 2], "f")
    traced = trace(emit, {"x": Example(x.dtype, x.shape, content=x)}, ["y"])
    assert len(traced.graph.checks) == 2
