"""If, Loop and Scan. Their bodies grow from the theme's pieces, and so may nest."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.elementwise import unary
from tests.random_graphs.onnx.operands import cast, either_way, is_never_empty, size_of
from tests.random_graphs.onnx.selection import count_from_data

_LONGEST_LOOP = 40


def branch(g, x):
    """An `If` whose arms agree in rank, and often in shape."""
    require(_may_nest(g))
    is_steady, count = g.chance(0.6), g.pick(1, 1, 2)

    def accept(y):
        return y.shapes == x.shapes if is_steady else y.rank == x.rank

    def arm():
        return _as_outputs(g, [_chain(g, x, g.integer(0, 2), accept) for _ in range(count)])

    arms = {"then_branch": g.subgraph(arm), "else_branch": g.subgraph(arm)}
    return g.op("If", _condition(g, x), results=count, **arms)


def counted_loop(g, x):
    """A loop over a trip count, whose state keeps its shape. It may stack a result from each trip."""
    stacks = g.chance()
    trips = _trip_count(g, x, least=int(stacks))

    def body(trip, proceed, state):
        if g.chance():
            state = g.op("Add", state, g.op("Mul", cast(g, trip, np.float32), 0.1))
        following = _next_state(g, state)
        return [proceed, following, *[unary(g, following)] * stacks]

    return _loop(g, body, trips, g.pick(None, True), x)


def while_loop(g, x):
    """A loop that ends when a sum of its states passes a bound, and perhaps never starts."""
    require(is_never_empty(x))
    stacks, bound = g.chance(0.3), g.rng.uniform(0.5, 4)

    def body(trip, proceed, state, total):
        following = _next_state(g, state)
        total = g.op("Add", total, g.op("Add", g.op("ReduceMean", g.op("Abs", following), keepdims=0), 0.3))
        return [g.op("Less", total, bound), following, total, *[following] * stacks]

    starts = True if stacks or g.chance() else _condition(g, x)
    return _loop(g, body, g.pick(None, 3, 2**63 - 1), starts, x, g.constant(0.0))[::-1]


def growing_loop(g, x):
    """A loop whose state gets longer with each trip, as a decoder's cache does."""
    require(is_never_empty(x))
    axis = g.axis(x)

    def body(trip, proceed, state):
        latest = (
            g.op("ReduceMean", state, [axis]) if g.chance() else g.op("Slice", state, [-1], [2**31], [axis])
        )
        return [proceed, g.op("Concat", *g.shuffled([state, _next_state(g, latest)]), axis=axis)]

    return _loop(g, body, _trip_count(g, x, least=0), g.pick(None, True), x)


def loop_over_rows(g, x):
    """A loop that reads one slice of `x` in each trip, as a scripted `for` does."""
    require(x.rank > 1 and is_never_empty(x))
    axis = g.axis(x)
    require(max(x.sizes(axis)) <= _LONGEST_LOOP)

    def body(trip, proceed, state):
        following = _next_state(g, either_way(g, "Add", state, g.op("Gather", x, trip, axis=axis)))
        return [proceed, following, following]

    start = g.op("ReduceMean", x, [axis], keepdims=0)
    return _loop(g, body, g.op("Squeeze", size_of(g, x, axis)), True, start)


def scan(g, x):
    require(_may_nest(g) and x.rank > 1 and is_never_empty(x))
    axis = g.axis(x)
    require(max(x.sizes(axis)) <= _LONGEST_LOOP)

    def body(state, item):
        following = _next_state(g, either_way(g, g.pick("Add", "Mul", "Max"), state, item))
        return _as_outputs(g, [following, g.pick(state, following, unary(g, following))])

    start = g.op("ReduceMean", x, [axis], keepdims=0)
    first_item = g.tensor(array.take(0, axis) for array in x.arrays)
    attributes = {
        "body": g.subgraph(body, g.tensor(start.arrays), first_item),
        "scan_input_axes": [axis],
        "scan_input_directions": [g.integer(0, 1)],
        "scan_output_axes": [g.axis(x)],
        "scan_output_directions": [g.integer(0, 1)],
    }
    return g.op("Scan", start, x, num_scan_inputs=1, results=2, **attributes)


def _loop(g, body, trips, proceed, *states):
    """Add a `Loop`. Its body grows on the values of the first trip."""
    require(_may_nest(g))
    firsts = [[np.int64(0)] * g.run_count, [True] * g.run_count, *(state.arrays for state in states)]
    graph = g.subgraph(lambda *given: _as_outputs(g, body(*given)), *map(g.tensor, firsts))
    return g.op("Loop", trips, proceed, *states, body=graph, results=len(graph.outputs) - 1)


def _may_nest(g):
    return g.depth == 0 or (g.depth == 1 and g.chance(0.25))


def _chain(g, x, length, accept):
    for _ in range(length):
        x = g.extend(x, accept=accept)
    return x


def _next_state(g, state):
    """Return a function of `state` with its shape, bounded so that it cannot blow up over the trips."""
    g.pool.append(state)
    return g.op("Tanh", _chain(g, state, g.integer(1, 2), lambda y: y.shapes == state.shapes))


def _as_outputs(g, tensors):
    """A subgraph must make each of its outputs itself."""
    return [g.op("Identity", y) for y in tensors]


def _condition(g, x):
    """Return a boolean scalar that differs between runs: an input, or a test of data or of a size."""
    if g.chance(0.25) or not is_never_empty(x):
        return g.input([()] * g.run_count, lambda _: g.chance())
    if g.chance(0.3):
        number = g.op("Squeeze", size_of(g, x, g.axis(x)))
    else:
        number = g.op(g.pick("ReduceMean", "ReduceMax"), x, keepdims=0)
    return g.op("Greater", number, np.mean(number.arrays).astype(number.dtype))


def _trip_count(g, x, least):
    return g.integer(least, 5) if g.chance(0.4) else g.op("Squeeze", count_from_data(g, x, least, 5))


PIECES = [branch, branch, branch, counted_loop, while_loop, growing_loop, loop_over_rows, scan]
