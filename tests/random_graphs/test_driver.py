"""The driver must see a wrong answer, forgive a rounding, and shrink a fault to its node."""

import numpy as np
import pytest

from tests.random_graphs.formats import FORMATS
from tests.random_graphs.graph import Graph
from tests.random_graphs.growing import Case, Grower, grow
from tests.random_graphs.judging import Fault, compare, find_fault
from tests.random_graphs.shrinking import shrink

ONNX = FORMATS["onnx"]


def chain(content, *ops):
    g = Grower(ONNX, 0)
    y = g.tensor([np.float32(content)] * g.run_count)
    for op in ops:
        y = g.op(op, y)
    return Case(ONNX, Graph(tuple(g.nodes), (y,)), (0, 1))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_seed_stands_for_one_model_which_nnjit_gets_right(format):
    for seed in range(3):
        case, again = grow(format, seed), grow(format, seed)
        assert format.serialize(case.graph) == format.serialize(again.graph)
        assert find_fault(case) is None


@pytest.mark.parametrize(
    ("result", "kind"),
    [([1, 2.001], "wrong answer"), ([1, np.nan], "wrong answer"), ([[1, 2]], "wrong type")],
)
def test_a_wrong_result_is_a_fault(result, kind):
    assert compare(chain([1, 4], "Sqrt"), 0, [np.float32(result)]).kind == kind


def test_a_near_tie_may_fall_either_way():
    assert compare(chain([4, 7], "Sqrt", "Floor"), 0, [np.float32([1, 2])]) is None
    assert compare(chain([5, 7], "Sqrt", "Floor"), 0, [np.float32([1, 2])])


def test_a_fault_shrinks_to_its_node():
    def find(case):
        return Fault("planted", "") if any(node.op == "Exp" for node in case.graph.nodes) else None

    case = chain([1, 2], "Neg", "Abs", "Exp", "Relu", "Sqrt")
    small, _ = shrink(case, find(case), find)
    assert ([node.op for node in small.graph.nodes], small.runs) == (["Exp"], (0,))
