"""TFLite models with several subgraphs."""

import numpy as np

from tests.tflite_cases import ints, one
from tests.tflite_writer import Writer, options


def branches():
    """x * x if the sum of x is positive, else -x."""
    writer = Writer()
    x = writer.input("x", (40,))
    total = writer.op("SUM", x, ints(0), options=options("Reducer"))
    is_positive = writer.op("GREATER", total, one(0, "f"), dtype="bool")
    for op in ("SQUARE", "NEG"):
        branch = writer.subgraph()
        branch.output(branch.op(op, branch.input("x", (40,)), shape=(40,)))
    o = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    writer.output(writer.op("IF", is_positive, x, options=o, name="y", shape=(40,)))
    return writer


def loop(trips, *, grows=False):
    """y = tanh(y + x) for `trips` trips, which are an input if `None`. A growing y keeps its old rows."""

    def states(subgraph):
        kinds = [("i", (), "int32"), ("n", (), "int32"), ("x", (2, 3)), ("y", (2, 3))]
        return [subgraph.input(*kind) for kind in kinds]

    writer = Writer()
    condition, body = writer.subgraph(), writer.subgraph()
    condition.output(condition.op("LESS", *states(condition)[:2], dtype="bool"))
    i, n, x, y = states(body)
    if grows:
        following = body.op("CONCATENATION", body.op("TANH", y), x, options=options("Concatenation"))
    else:
        following = body.op("TANH", body.op("ADD", y, x), shape=(2, 3))
    body.output(body.op("ADD", i, one(1), dtype="int32"), n, x, following)

    x = writer.input("x", (2, 3))
    n = writer.input("n", (), "int32") if trips is None else one(trips)
    last = [writer.tensor(dtype="int32"), writer.tensor(dtype="int32"), writer.tensor(), writer.tensor("y")]
    o = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    writer.output(writer.op("WHILE", one(0), n, x, x, options=o, outputs=last)[3])
    return writer


def accumulator():
    """Adds each x to a resource variable that starts at (1, 2, 3), and gives the sum."""

    def handle(subgraph):
        return subgraph.op("VAR_HANDLE", options=options("VarHandle", sharedName="total"), dtype="resource")

    writer = Writer()
    start = writer.subgraph()
    start.op("ASSIGN_VARIABLE", handle(start), np.float32([1, 2, 3]), outputs=[])
    writer.op("CALL_ONCE", options=options("CallOnce", initSubgraphIndex=1), outputs=[])
    total = handle(writer)
    y = writer.op("ADD", writer.op("READ_VARIABLE", total, shape=(3,)), writer.input("x", (3,)), name="y")
    writer.op("ASSIGN_VARIABLE", total, y, outputs=[])
    writer.output(y)
    return writer
