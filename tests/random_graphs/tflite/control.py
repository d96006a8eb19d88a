"""Branches and loops. A TFLite subgraph reads nothing but its parameters and constants."""

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.operands import (
    as_float,
    cast,
    indices_below,
    is_float,
    is_never_empty,
    moved,
    size_of,
    typed,
)
from tests.random_graphs.tflite.writing import Kind


def _subgraph(g, build, *arguments):
    """Return the graph of `build`, whose pieces see only the last parameter."""

    def alone(*parameters):
        g.pool = [parameters[-1]]
        return build(*parameters)

    require(g.depth < 2)
    graph = g.subgraph(alone, *(g.tensor(x.arrays) for x in arguments))
    require(not graph.inputs and not any(x.declared and x.declared.is_variable for x in graph.constants))
    return graph


def _same_shape(g, x):
    """Return some pieces' result that has the shape of `x`, and is bounded."""
    y = g.extend(x, accept=lambda y: is_float(y) and y.shapes == x.shapes)
    return moved(g, x, "TANH", y)


def _total(g, x):
    return moved(g, x, "MEAN", x, list(range(x.rank)), table="Reducer")


def branch(g, x):
    require(x.rank and is_never_empty(x))
    x = as_float(g, x)
    tested = g.pick(_total(g, x), cast(g, size_of(g, x, g.axis(x)), "float32"), g.input([()] * g.run_count))
    condition = typed(g, "bool", "GREATER", tested, g.pick(0.0, 0.1, 4.5))
    first, second = (_subgraph(g, lambda y: [_same_shape(g, y)], x) for _ in range(2))
    return moved(g, x, "IF", condition, x, table="If", thenSubgraphIndex=first, elseSubgraphIndex=second)


def loop(g, x):
    require(x.rank and is_never_empty(x))
    x, start = as_float(g, x), g.constant(0)
    limit = (
        indices_below(g, 5, [()] * g.run_count)
        if g.chance(0.7)
        else typed(g, "int32", "FLOOR_MOD", size_of(g, x, g.axis(x)), 4)
    )
    condition = _subgraph(g, lambda i, n, y: [typed(g, "bool", "LESS", i, n)], start, limit, x)
    body = _subgraph(
        g, lambda i, n, y: [typed(g, "int32", "ADD", i, 1), n, _same_shape(g, y)], start, limit, x
    )
    fields = {"table": "While", "condSubgraphIndex": condition, "bodySubgraphIndex": body}
    return g.op("WHILE", start, limit, x, results=[Kind("int32"), Kind("int32"), Kind("float32")], **fields)[
        2
    ]


PIECES = [branch, loop]
