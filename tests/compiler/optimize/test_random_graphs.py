"""The rewrites on random graphs. No code is generated here, which makes room for many seeds."""

import pytest

from nnjit.compiler.formats.detect import open_model
from nnjit.compiler.formats.tracing import Example, trace
from nnjit.compiler.optimize import fuse, optimize
from nnjit.compiler.optimize.driver import UNSETTLED
from tests.random_graphs.growing import grow
from tests.random_graphs.judging import compare
from tests.random_graphs.onnx import Onnx


def imported(case, run):
    def example(x):
        dynamic_axes = frozenset(axis for axis, size in enumerate(x.shape) if size is None)
        return Example(x.dtype, x.shapes[run], dynamic_axes, content=x.arrays[run])

    model = open_model(case.format.serialize(case.graph))
    return trace(
        model.emit, {x.name: example(x) for x in case.graph.inputs}, [y.name for y in case.graph.outputs]
    )


@pytest.mark.parametrize("seed", range(1000, 1100))
def test_rewrites_come_to_rest_and_keep_the_results(seed):
    case = grow(Onnx(), seed)
    traced = imported(case, run := case.runs[0])
    for step in (optimize, fuse):
        with traced.assumptions.active():
            assert UNSETTLED not in [refusal.reason for refusal in step(traced.graph)]
        traced.graph.verify()
        results = traced.graph.evaluate(case.graph.feeds(run), traced.assumptions.examples)
        assert compare(case, run, results) is None
