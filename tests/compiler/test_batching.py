"""The proof that rows are independent. Where it holds, a request gets the answer that it gets alone."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import nnjit
from tests.random_graphs.formats import FORMATS
from tests.random_graphs.growing import Grower, grow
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


def grow_with_a_batch(format, seed, monkeypatch):
    plain = Grower.first_shapes

    def first_shapes(g):
        return [(rows, *shape[1:]) for rows, shape in zip((5, 2, 3, 1), plain(g), strict=False)]

    with monkeypatch.context() as patch:
        patch.setattr(Grower, "first_shapes", first_shapes)
        return grow(format, seed).graph


def judge_random_graphs(rt, format, seeds, monkeypatch):
    """Try each graph's longest beginning that is accepted, and return how many nodes those had."""
    proven = 0
    for seed in seeds:
        whole = grow_with_a_batch(format, seed, monkeypatch)
        for count in range(len(whole.nodes), 0, -max(len(whole.nodes) // 6, 1)):
            graph = type(whole)(whole.nodes[:count], whole.nodes[count - 1].outputs).pruned()
            with (
                warnings.catch_warnings(action="ignore"),
                rt.load(format.serialize(graph), ["reference"]) as net,
            ):
                try:
                    batcher = net.batcher(max_batch=6, max_wait=600)
                except nnjit.UnsupportedError:
                    continue
                pairs = [*zip(graph.feeds(0), batcher._axes, strict=True)]
                shapes = batcher._form_of(tuple(x.shape for x, _ in pairs)).row_shapes
                if not shapes or not batcher._proof_for(shapes):
                    continue
                rows = next(x.shape[axis] for x, axis in pairs if axis is not None)
                requests = [
                    [x if axis is None else x.take([row], axis) for x, axis in pairs] for row in range(rows)
                ]
                assert_joined_as_alone(rt, net, batcher, requests)
                proven += len(graph.nodes)
                break
    return proven


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_random_graphs(rt, format, seeds, monkeypatch):
    assert judge_random_graphs(rt, format, seeds, monkeypatch) > 2 * len(seeds)
