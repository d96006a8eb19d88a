"""The proof that rows are independent. Where it holds, a request gets the answer that it gets alone."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import nnjit
from tests.random_graphs.format import Theme
from tests.random_graphs.formats import FORMATS
from tests.random_graphs.graph import Graph
from tests.random_graphs.growing import Grower, grow
from tests.random_graphs.onnx import Onnx
from tests.runtime.support import model

EXPORTS = Path(__file__).parents[1] / "tools/exports"
_CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "four": np.int64([4]),
    "first": np.int64(0),
    "step": np.int64(1),
    "flat": np.int64([-1]),
    "pairs": np.int64([-1, 2]),
    "columns": np.int64([4, -1]),
    "table": np.arange(400, dtype=np.float32).reshape(100, 4),
    "corner": np.int64([[0]]),
    "nine": np.float32([[9]]),
}
_COUNTED = "n = Shape<end = 1>(x) count = Squeeze(n) [it] rows = Range(first, count, step) "
_BEST = "best = ArgMax<axis = 1, keepdims = 0>(x) all = Reshape(x, flat) "

INDEPENDENT = {
    "reshapes": "p = Reshape(x, pairs) s = Softmax(p) h = Shape(x) y = Reshape(s, h)",
    "batch second": "t = Transpose(x) y = Softmax<axis = 0>(t)",
    "interleaved": "t = Transpose(x) f = Reshape(t, flat) c = Reshape(f, columns) y = Transpose(c)",
    "longer rows": "y = Reshape(x, flat)",
    "repeated constant": "h = Shape(x) c = Expand(nine, h) y = Concat<axis = 1>(c, x)",
    "own row by offset": _COUNTED + _BEST + "o = Mul(rows, four) i = Add(o, best) y = Gather(all, i)",
    "own row by coordinates": _COUNTED
    + _BEST
    + "r = Unsqueeze(rows, one) b = Unsqueeze(best, one) i = Concat<axis = 1>(r, b) y = GatherND(x, i)",
}
DEPENDENT = {
    "reduction": "[it] m = ReduceMean(x, zero) y = Sub(x, m)",
    "dynamic quantisation": "[it] y, s, z = DynamicQuantizeLinear(x)",
    "product of rows": "t = Transpose(x) [it] y = MatMul(x, t)",
    "reshape across rows": "[it] c = Reshape(x, columns) y = Transpose(c)",
    "first row": "[it] y = Slice(x, zero, one)",
    "first rows": "[it] y = Slice(x, zero, four)",
    "running sum": "[it] y = CumSum(x, first)",
    "joined rows": "[it] y = Concat<axis = 0>(x, x)",
    "size as a number": "[it] n = Shape<end = 1>(x) f = Cast<to = 1>(n) y = Div(x, f)",
    "a table's first rows": "n = Shape<end = 1>(x) [it] t = Slice(table, zero, n) y = Add(x, t)",
    "a table by row number": _COUNTED + "t = Gather(table, rows) y = Add(x, t)",
    "a table by position": "i = ArgMax<axis = 1>(x) [it] y = GatherElements<axis = 1>(table, i)",
    "a neighbour's element": _COUNTED.replace("[it]", "")
    + _BEST
    + "o = Mul(rows, two) i = Add(o, best) [it] y = Gather(all, i)",
    "an offset from data": _COUNTED.replace("[it]", "")
    + "all = Reshape(x, flat) m = ReduceMax<keepdims = 0>(x, one) c = Cast<to = 7>(m) o = Mul(rows, four) "
    + "i = Add(o, c) [it] y = Gather(all, i)",
    "scatter into the first row": "[it] y = ScatterElements<axis = 1>(x, corner, nine)",
    "size from data": "[it] y = NonZero(x)",
    "squeeze of any axis": "[it] y = Squeeze(x)",
    "random": "[it] r = RandomUniformLike<seed = 1.0>(x) y = Add(x, r)",
}


@pytest.fixture(scope="module")
def rt():
    with nnjit.Runtime() as runtime:
        yield runtime


def load(rt, nodes):
    return rt.load(model(f"g (float[n, 4] x) => (float[] y) {{ {nodes} }}", **_CONSTANTS), ["reference"])


def assert_joined_as_alone(rt, net, batcher, requests):
    before = rt.counters["inferences"]
    with batcher:
        futures = [*map(batcher.submit, requests)]
    assert rt.counters["inferences"] == before + 1
    for request, future in zip(requests, futures, strict=True):
        for name, expected in net.run(request).items():
            scale = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).max(initial=0)
            np.testing.assert_allclose(
                future.result()[name], expected, 0, 1e-5 * min(scale, 1e3), strict=True
            )


@pytest.mark.parametrize("nodes", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows(rt, rng, nodes):
    net = load(rt, nodes)
    requests = [rng.random((rows, 4), np.float32) for rows in (1, 3, 1, 2)]
    assert_joined_as_alone(rt, net, net.batcher(max_wait=600), requests)


@pytest.mark.parametrize("nodes", DEPENDENT.values(), ids=DEPENDENT)
def test_a_refusal_names_the_node(rt, nodes):
    with pytest.raises(nnjit.UnsupportedError, match="cannot be batched: node 'it'"):
        load(rt, nodes).batcher()


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(("name", "size"), [("cnn", 32), ("audio", 200), ("transformer", 7)])
def test_exports_of_pytorch(rt, rng, exporter, name, size):
    net = rt.load(EXPORTS / f"{name}-{exporter}.onnx", ["reference"])
    shapes = [(1, *(n or size for n in info.shape[1:])) for info in net.inputs]
    requests = [
        [(1 + 2 * rng.random(n)).astype(x.dtype) for x, n in zip(net.inputs, shapes, strict=True)]
        for _ in range(3)
    ]
    assert_joined_as_alone(rt, net, net.batcher(max_wait=600), requests)


def along(op, *constants, **attributes):
    """Return a piece that applies an operator along any axis."""
    return lambda g, x: g.op(op, x, *constants, axis=g.axis(x), **attributes)


def regrouped(g, x):
    sizes = [g.pick(1, 2, 3, 4, *filter(None, x.shape)) for _ in range(g.integer(0, 2))]
    return g.op("Reshape", x, g.shuffled([-1, *sizes]))


def picked(g, x):
    axis = g.axis(x)
    best = g.op("ArgMax", x, axis=axis)
    if g.chance():
        return g.op("ScatterElements", x, best, g.op("Cast", best, to=1), axis=g.pick(axis, g.axis(x)))
    return g.op(g.pick("GatherElements", "Gather"), x, best, axis=g.pick(axis, g.axis(x)))


def rolled(g, x):
    axis = [g.axis(x)]
    parts = g.op("Slice", x, [1], [2**31], axis), g.op("Slice", x, [0], [1], axis)
    return g.op("Concat", *parts, axis=axis[0])


def attended(g, x):
    scores = g.op("MatMul", x, g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    return g.op("MatMul", g.op("Softmax", scores), x)


def swapped(g, x):
    return g.op("Transpose", x, perm=g.shuffled(range(x.rank)))


_ACROSS_ANY_AXIS = [
    *[regrouped, swapped] * 3,
    *[
        picked,
        rolled,
        attended,
        along("Softmax"),
        along("Hardmax"),
        along("Flatten"),
        along("LpNormalization"),
    ],
    lambda g, x: g.op("TopK", x, [g.pick(1, 2)], axis=g.axis(x), results=2)[0],
    lambda g, x: g.op("CumSum", x, g.axis(x), reverse=g.pick(0, 1)),
    lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, [g.axis(x)], keepdims=g.pick(0, 1, 1))),
    lambda g, x: g.op("Slice", x, [-1], [-(2**31)], [g.axis(x)], [-1]),
    lambda g, x: g.op("Pad", x, [1, g.pick(-1, 0)], None, [g.axis(x)], mode=g.pick("constant", "edge")),
    lambda g, x: g.op("Tile", x, [g.pick(1, 1, 2) for _ in range(x.rank)]),
    lambda g, x: g.op("Add", x, g.op("Reshape", swapped(g, x), g.op("Shape", x))),
    lambda g, x: g.op("Mul", x, g.choice(g.pool)),
    lambda g, x: g.op("Trilu", x),
    lambda g, x: g.op("MaxPool", x, kernel_shape=[3] * (x.rank - 2), auto_pad="SAME_UPPER"),
]


class AcrossAnyAxis(Onnx):
    """Small graphs whose nodes take the batch axis as readily as any other. Most mix the rows."""

    themes = (Theme(_ACROSS_ANY_AXIS, ranks=(2, 3, 4), channel_axis=-1),)

    def first_tensor(self, grower, shapes):
        sizes = [grower.pick(2, 3, 4) for _ in shapes[0][1:]]
        return grower.input([(shape[0], *sizes) for shape in shapes])


def grow_with_a_batch(format, seed, monkeypatch):
    plain = Grower.first_shapes

    def first_shapes(g):
        return [(rows, *shape[1:]) for rows, shape in zip((5, 2, 3, 1), plain(g), strict=False)]

    with monkeypatch.context() as patch:
        patch.setattr(Grower, "first_shapes", first_shapes)
        return grow(format, seed).graph


def is_batched_rightly(rt, format, graph):
    """Return false if the graph is refused, and fail if it is accepted and a row's answer changes."""
    with warnings.catch_warnings(action="ignore"), rt.load(format.serialize(graph), ["reference"]) as net:
        try:
            batcher = net.batcher(max_batch=6, max_wait=600)
        except nnjit.UnsupportedError:
            return False
        pairs = [*zip(graph.feeds(0), batcher._axes, strict=True)]
        shapes = batcher._form_of(tuple(x.shape for x, _ in pairs)).row_shapes
        if not shapes or not batcher._proof_for(shapes):
            return False
        rows = next(x.shape[axis] for x, axis in pairs if axis is not None)
        requests = [[x if axis is None else x.take([row], axis) for x, axis in pairs] for row in range(rows)]
        assert_joined_as_alone(rt, net, batcher, requests)
        return True


def proven_nodes(rt, format, seed, monkeypatch):
    """Try each node with all that it needs, and return how many are accepted."""
    whole, refused, count = grow_with_a_batch(format, seed, monkeypatch), set(), 0
    for node in whole.nodes:
        graph = Graph(whole.nodes, node.outputs).pruned()
        if refused.isdisjoint(node.reads) and is_batched_rightly(rt, format, graph):
            count += 1
        elif node.op != "Shape":  # A batch's size is no answer, but may serve a reshape.
            refused.update(node.outputs)
    return count


@pytest.mark.parametrize(
    ("format", "seeds"),
    [
        pytest.param(AcrossAnyAxis(), range(15), id="a few across any axis"),
        pytest.param(AcrossAnyAxis(), range(15, 150), id="across any axis", marks=pytest.mark.slow),
        *(pytest.param(x, range(20), id=name, marks=pytest.mark.slow) for name, x in FORMATS.items()),
    ],
)
def test_random_graphs(rt, format, seeds, monkeypatch):
    assert sum(proven_nodes(rt, format, seed, monkeypatch) for seed in seeds) > len(seeds)
