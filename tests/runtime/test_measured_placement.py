"""Placement by measured cost. Mock backends advance a mock clock, so no result rests on real times."""

import pickle
import re
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.compilers import gpu_compiler
from tests.runtime.support import WEIGHTS, Device, X, layers, layers_of, mock_backend, model

SECOND = 10**9
CHAIN = model(
    """chain (float[1, 4] x) => (float[1, 4] y) {
    [first] a = MatMul(x, w)  [flip] b = Neg(a)  [square] c = Mul(b, b)  [second] y = MatMul(c, w)
}""",
    w=WEIGHTS,
)
CHAIN_OF_X = (X @ WEIGHTS) ** 2 @ WEIGHTS

pytestmark = pytest.mark.usefixtures("cache_dir")


class Clock:
    """Adds the made-up costs to the real clock, whose own few microseconds they dwarf."""

    def __init__(self):
        self.seconds, self.real = 0, time.perf_counter_ns

    def __call__(self):
        return self.real() + self.seconds * SECOND

    def backend(self, name, copy=None, version="", **costs):
        """A backend that takes these seconds for each operator, and for a copy to a memory of its own."""
        clock = self

        def compile(self, partition):
            kernel, cost = self.plain_compile(partition), sum(costs[node.op] for node in partition.nodes)

            def timed(*tensors):
                clock.seconds += cost
                kernel(*tensors)

            return timed

        class Slow(Device):
            def upload(self, *ends):
                clock.seconds += copy
                super().upload(*ends)

            def download(self, *ends):
                clock.seconds += copy
                super().download(*ends)

        return mock_backend(name, costs, [Slow(name)] if copy else None, compile=compile, version=version)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter_ns", clock := Clock())
    return clock


def backends_of(net):
    return "".join(entry.backend[0] for entry in net.placement)


def seconds_in(reason):
    return {name: round(float(ms) / 1000) for name, ms in re.findall(r"(\w+) ([\d.]+) ms", reason)}


def test_each_node_goes_where_it_is_quickest(make_runtime, clock):
    rt = make_runtime(
        clock.backend("a", MatMul=90, neg=10, mul=10), clock.backend("b", MatMul=20, neg=50, mul=60)
    )
    net = rt.load(CHAIN, ["a", "b"], placement="measured")
    assert backends_of(net) == "baab"
    node, _, run = net.placement[0].reason.partition("; whole run: ")
    assert (seconds_in(node), seconds_in(run)) == ({"a": 90, "b": 20}, {"a": 200, "b": 150, "mixed": 60})
    assert_array_equal(net.run(X)["y"], CHAIN_OF_X)
    assert rt.counters["inferences"] == 1
    assert backends_of(rt.load(CHAIN, ["a", "b"])) == "aaaa"


@pytest.mark.parametrize(("copy", "expected"), [(1, "abba"), (25, "abba"), (200, "aaaa")])
def test_copies_count(make_runtime, clock, copy, expected):
    """At 25, moving either node alone loses, and moving both gains."""
    near, far = (
        clock.backend("a", MatMul=10, neg=40, mul=40),
        clock.backend("b", copy, MatMul=200, neg=1, mul=1),
    )
    net = make_runtime(near, far).load(CHAIN, ["b", "a"], placement="measured")
    assert backends_of(net) == expected
    assert_array_equal(net.run(X)["y"], CHAIN_OF_X)


def test_a_plan_that_is_slower_than_its_parts_promise_loses(make_runtime, clock):
    def compile(self, partition):
        kernel, ops = self.plain_compile(partition), {node.op for node in partition.nodes}
        cost = 1000 if ops == {"neg", "mul"} else sum(90 if x.op == "MatMul" else 1 for x in partition.nodes)
        return lambda *tensors: (setattr(clock, "seconds", clock.seconds + cost), kernel(*tensors))

    rt = make_runtime(mock_backend("a", compile=compile), clock.backend("b", MatMul=20, neg=50, mul=50))
    net = rt.load(CHAIN, ["a", "b"], placement="measured")
    assert backends_of(net) == "bbbb" and seconds_in(net.placement[0].reason)["mixed"] == 1040


def test_branches_are_spread_over_backends_that_overlap(make_runtime, clock, monkeypatch):
    from nnjit.runtime.trials import Trials

    plans, planned = [], Trials._planned
    monkeypatch.setattr(Trials, "_planned", lambda *given: (plans.append(given[2]), planned(*given))[1])
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        [left] a = Neg(x)  [right] b = Mul(x, x)  [join] y = Max(a, b)
    }"""
    rt = make_runtime(clock.backend("a", neg=50, mul=50, max=1), clock.backend("b", neg=60, mul=70, max=2))
    rt.load(model(text), ["a", "b"], placement="measured")
    assert {"left": "b", "right": "a", "join": "a"} in plans


def test_hints_and_refusals_hold(make_runtime, clock):
    rt = make_runtime(clock.backend("a", MatMul=90, neg=10, mul=10), clock.backend("b", MatMul=20, neg=50))
    net = rt.load(CHAIN, ["a", "b"], placement="measured", hints={"second": "a"})
    assert backends_of(net) == "baaa"
    assert "b: no mul here" in net.placement[2].reason and "hint for 'second'" in net.placement[3].reason


def test_the_cache_keeps_the_measurements(make_runtime, clock):
    def load(version):
        rt = make_runtime(
            clock.backend("a", MatMul=9, neg=1, mul=1), clock.backend("b", None, version, MatMul=2)
        )
        before, net = clock.seconds, rt.load(CHAIN, ["a", "b"], placement="measured")
        return net.placement, clock.seconds > before

    placement, has_run = load("1")
    assert has_run and load("1") == (placement, False) and load("2")[1]


def test_numpy_is_given_up_when_it_is_far_behind(rt, monkeypatch):
    from nnjit.compiler.ops import stored

    def run_node(*given):
        raise TimeoutError

    monkeypatch.setattr(stored, "run_node", run_node)
    net = rt.load(CHAIN, placement="measured")
    assert backends_of(net) == "cccc" and "reference over " in net.placement[0].reason


def test_what_cannot_be_timed_gives_a_warning(make_runtime):
    rt = make_runtime(mock_backend("a", compile=lambda self, partition: lambda *tensors: 1 / 0))
    with pytest.warns(nnjit.Warning, match="without one of its timings.*'a' gave.*ZeroDivisionError"):
        assert backends_of(rt.load(CHAIN, ["a", "cpu"], placement="measured")) == "cccc"
    text = "g (float[1] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }"
    with pytest.warns(nnjit.Warning, match="in the backends' order.*out of range"):
        net = rt.load(model(text), placement="measured")
    assert net.run([np.float32([5]), np.int64([0])])["y"] == 5
    with pytest.raises(nnjit.InputError, match="placement must be one of"):
        rt.load(CHAIN, placement="fastest")


def test_branches_and_loops_are_placed_whole(make_runtime, clock):
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        [flip] z = Neg(x)
        [loop] y = Loop(three, , z) <body = s (int64 i, bool go, float[1,4] a) => (bool more, float[1,4] b) {
            more = Identity(go)  b = MatMul(a, w)
        }>
    }"""
    rt = make_runtime(clock.backend("a", MatMul=90, neg=10), clock.backend("b", MatMul=20, neg=50))
    net = rt.load(model(text, w=WEIGHTS, three=np.int64(3)), ["a", "b"], placement="measured")
    assert backends_of(net) == "ab"
    assert_array_equal(net.run(X)["y"], -X @ WEIGHTS @ WEIGHTS @ WEIGHTS)


def test_real_backends(rt, tmp_path):
    gpu_compiler("opencl").close()
    options = {"backends": ["opencl", "cpu", "reference"], "placement": "measured"}
    net = rt.load(layers(), **options)
    assert all({"opencl", "cpu"} <= seconds_in(entry.reason).keys() for entry in net.placement)
    again = rt.load(layers(), **options)
    assert again.cached and again.placement == net.placement
    saved = nnjit.compile(layers(), tmp_path / "m.nnjit", **options).path
    with pickle.loads(pickle.dumps(net)) as copy:
        for one in (net, copy, rt.load(saved)):
            assert_array_equal(one.run(np.tile(X, (3, 1)))["y"], layers_of(np.tile(X, (3, 1))))
    with pytest.raises(nnjit.InputError, match="times this machine"):
        nnjit.compile(layers(), targets=["neon"], **options)
    with pytest.raises(nnjit.InputError, match="placed already"):
        rt.load(saved, placement="measured")
