"""Branches, loops, composites and resource variables, against LiteRT."""

import numpy as np
import pytest

import nnjit
from nnjit import limits
from nnjit.compiler.formats.detect import open_model
from nnjit.compiler.formats.tracing import Example, trace
from tests.litert import litert
from tests.tflite_cases import ints, one, reals
from tests.tflite_programs import accumulator, branches, loop
from tests.tflite_writer import Writer, options


def assert_agrees(net, writer, runs):
    judge = litert(writer.to_bytes())
    with net.execution() as execution:
        for inputs in runs:
            for index, array in enumerate(inputs):
                execution.set_input(index, array)
            for actual, expected in zip(execution.run().values(), judge(inputs), strict=True):
                assert actual.shape == expected.shape
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)
    assert len(net.variants) == 1


def test_data_picks_a_branch(load):
    writer = branches()
    assert_agrees(load(writer), writer, [[reals(40, low=low, high=low + 1)] for low in (0, -1, 2)])


@pytest.mark.parametrize("grows", [False, True], ids=["steady", "growing"])
@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_loop_of_known_length(load, trips, grows):
    writer = loop(trips, grows=grows)
    assert_agrees(load(writer), writer, [[reals(2, 3)]])


@pytest.mark.parametrize("grows", [False, True], ids=["steady", "growing"])
def test_a_loop_that_data_ends(load, grows):
    writer = loop(None, grows=grows)
    assert_agrees(load(writer), writer, [[reals(2, 3), one(trips)] for trips in (3, 0, 4)])


def test_a_counted_loop_needs_no_condition():
    model = open_model(loop(9).to_bytes())
    graph = trace(model.emit, {"x": Example(np.dtype("f"), (2, 3))}, ["y"]).graph
    assert [node.op.name for node in graph.nodes] == ["Loop"] and not graph.checks


@pytest.mark.parametrize("grows", [False, True], ids=["steady", "growing"])
def test_a_loop_that_data_ends_is_compiled_and_heeds_the_timeout(grows):
    net = nnjit.load(loop(None, grows=grows).to_bytes())
    assert {entry.backend for entry in net.placement} == {"cpu"}
    with pytest.raises(TimeoutError):
        net.run([reals(2, 3), one(2**30)], timeout=0.01)
    net.run([reals(2, 3), one(2)])
    assert len(net.variants) == 1


def test_resource_variables_last_from_run_to_run(load):
    writer = accumulator()
    assert_agrees(load(writer), writer, [[reals(3)] for _ in range(3)])


def chain(depth, last):
    """Each subgraph calls the next, and the deepest calls subgraph `last`, if any."""
    writer = Writer()
    for subgraph in [writer, *(writer.subgraph() for _ in range(depth))]:
        callee, x = subgraph.index + 1 if subgraph.index < depth else last, subgraph.input("x", (2,), "int32")
        o = options(
            "StableHLOComposite", name="test.next", decompositionSubgraphIndex=callee, compositeAttributes=[0]
        )
        called = x if callee is None else subgraph.op("STABLEHLO_COMPOSITE", x, options=o, dtype="int32")
        subgraph.output(subgraph.op("ADD", called, ints(1), name="y", dtype="int32"))
    return writer


def test_composites_are_inlined(load):
    assert load(chain(3, None)).run(ints(0, 10))["y"].tolist() == [4, 14]


@pytest.mark.parametrize(
    ("depth", "last", "problem"),
    [(2, 1, "calls itself"), (1, 5, "refers to subgraph 5"), (limits.NESTING.most + 1, None, "nested")],
)
def test_bad_calls_are_refused(depth, last, problem):
    with pytest.raises(nnjit.Error, match=problem):
        nnjit.load(chain(depth, last).to_bytes())


def test_an_index_picks_a_case(load):
    writer = Writer()
    for op in ("NEG", "SQUARE", "ABS"):
        branch = writer.subgraph()
        branch.output(branch.op(op, branch.input("x", (4,)), shape=(4,)))
    operands = writer.input("index", (), "int32"), writer.input("x", (4,))
    o = options("StablehloCase", branchSubgraphIndices=[1, 2, 3])
    writer.output(writer.op("STABLEHLO_CASE", *operands, options=o, shape=(4,)))
    assert_agrees(load(writer), writer, [[one(index), reals(4)] for index in (1, 0, -1, 7)])
