"""Cutting a failing case down to the few nodes that show its fault."""

import time

from tests.random_graphs.graph import Graph


def shrink(case, fault, find_fault, seconds=60):
    """Return a small case with the same kind of fault, and its fault."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in _smaller(case):
            if time.monotonic() > deadline:
                return case, fault
            if (found := find_fault(candidate)) and found.kind == fault.kind:
                case, fault = candidate, found
                break
        else:
            return case, fault


def _smaller(case):
    """Yield simpler cases, the boldest first. The recorded results hold for all of them."""
    nodes, outputs = case.graph.nodes, case.graph.outputs

    def having(nodes, outputs):
        return case._replace(graph=Graph(tuple(nodes), tuple(outputs)).pruned())

    if len(case.runs) > 1:
        yield from (case._replace(runs=(run,)) for run in case.runs)
    if len(outputs) > 1:
        yield from (having(nodes, [y]) for y in outputs)
    yield from (having(nodes, node.outputs[:1]) for node in nodes[:-1])
    for graph in (graph for node in nodes for graph in node.subgraphs.values()):
        yield having([*nodes, *graph.nodes], graph.outputs)
    for cut in reversed(nodes):
        if set(cut.outputs).isdisjoint(outputs):
            yield having([node for node in nodes if node is not cut], outputs)
    if len(outputs) > 2:
        yield from (having(nodes, [y for y in outputs if y is not dropped]) for dropped in outputs)
    if (case.threads, case.target) != (1, ""):
        yield case._replace(threads=1, target="")
