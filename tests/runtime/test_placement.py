import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from nnjit.runtime.steps import FallbackWatch
from tests.runtime.support import (
    WEIGHTS,
    Device,
    X,
    affine,
    affine_of,
    mock_backend,
    model,
)

FAN = model(
    """fan (float[1, 4] x) => (float[1, 4] y) {
    [source] shared = Mul(x, x)
    [left] a = Neg(shared)
    [middle] b = MatMul(a, w)
    [right] c = Max(shared, b)
    [join] y = MatMul(c, w)
}""",
    w=WEIGHTS,
)
FAN_OF_X = np.maximum(X * X, -(X * X) @ WEIGHTS) @ WEIGHTS


def placed(net):
    return {entry.node: (entry.backend, entry.reason) for entry in net.placement}


def edges(net):
    return {(e.tensor, e.consumer): (e.source, e.target, e.strategy) for e in net.edges}


def test_the_default_list(rt):
    net = rt.load(affine())
    assert [(p.node, p.op, p.backend, p.reason) for p in net.placement] == [
        ("scale", "Mul", "cpu", ""),
        ("clip", "Relu", "cpu", ""),
        ("shift", "Add", "cpu", ""),
    ]
    assert net.edges == ()


def test_unknown_and_unavailable_backends(rt):
    with pytest.raises(nnjit.InputError, match=r"'gpu'.*'cpu'"):
        rt.load(affine(), ["gpu"])
    with pytest.warns(nnjit.Warning, match="'cuda:99' is unavailable") as caught:
        assert rt.load(affine(), ["cuda:99", "reference"]).placement[0].backend == "reference"
    assert caught[0].filename == __file__
    with pytest.raises(
        nnjit.BackendError, match=r"(?s)'cuda:99' is unavailable: \w.*'opencl:99' is unavailable: \w"
    ):
        rt.load(affine(), ["cuda:99", "opencl:99"])


def test_each_node_goes_to_the_first_backend_that_accepts_it(make_runtime):
    rt = make_runtime(mock_backend("a", ["mul"]), mock_backend("b", ["mul", "add"]))
    net = rt.load(affine(), ["a", "b", "cpu"])
    assert placed(net) == {
        "scale": ("a", ""),
        "clip": ("cpu", "a: no max here; b: no max here"),
        "shift": ("b", "a: no add here"),
    }
    assert_array_equal(net.run(X)["y"], affine_of(X))


def test_an_explicit_list_has_no_fallback_and_one_error_lists_all(make_runtime):
    rt = make_runtime(mock_backend("a", ["mul"]), mock_backend("b", ()))
    with pytest.raises(
        nnjit.UnsupportedError, match=r"(?s)'clip' \(a: no max here; b: no max here\).*'shift' \(a: no add"
    ):
        rt.load(affine("n, m"), ["a", "b"])


def test_a_backend_sees_a_read_only_view(make_runtime):
    seen = []
    rt = make_runtime(mock_backend("a", supports=lambda self, node: seen.append(node)))
    rt.load(
        model("g (float[n, 4] x) => (float[n, 4] y) { [dense] h = MatMul(x, w) y = Softmax(h) }", w=WEIGHTS),
        ["a", "reference"],
    )
    product, softmax = seen
    assert (product.name, product.op, product.origins) == ("dense", "MatMul", (("dense", "MatMul"),))
    assert [(x.shape, x.dtype, x.constant is None) for x in product.inputs] == [
        ((None, 4), np.float32, True),
        ((4, 4), np.float32, False),
    ]
    assert product.outputs == softmax.inputs and softmax.attributes == {"axes": (1,), "log": False}
    assert not product.inputs[1].constant.flags.writeable


def test_hints(make_runtime):
    rt = make_runtime(mock_backend("a", ["mul"]))
    hints = {"Mul": "reference", "scale": "a", "Relu": "reference", "shift": "a"}
    net = rt.load(affine(), ["cpu", "a", "reference"], hints=hints)
    assert placed(net) == {
        "scale": ("a", "hint for 'scale'"),
        "clip": ("reference", "hint for 'Relu'"),
        "shift": ("cpu", "a: no add here"),
    }
    assert_array_equal(net.run(X)["y"], affine_of(X))
    with pytest.warns(nnjit.Warning, match="'Conv'"):
        rt.load(affine(), hints={"Conv": "cpu"})
    with pytest.raises(nnjit.InputError, match="not among"):
        rt.load(affine(), hints={"Mul": "a"})


@pytest.mark.parametrize("key", ["Neg", "flip"])
def test_a_loop_is_listed_with_the_node_in_its_body_that_runs_elsewhere(rt, key):
    looping = model("""g (float[1, 4] x, int64 n) => (float[1, 4] y) {
        [repeat] y = Loop(n, , x) <body = b (int64 i, bool on, float[1, 4] a) => (bool more, float[1, 4] c) {
            more = Identity(on)  [flip] b = Neg(a)  c = Add(b, x) }> }""")
    assert placed(rt.load(looping)) == {"repeat": ("cpu", "")}
    with warnings.catch_warnings(action="error"):
        net = rt.load(looping, hints={key: "reference"})
    assert placed(net) == {"repeat": ("reference", f"for 'flip' in its body: hint for {key!r}")}
    assert_array_equal(net.run([X, np.array(2)])["y"], X)


def test_partitions_are_few_and_never_form_a_cycle(make_runtime):
    partitions = []

    def compile(self, partition):
        partitions.append([node.name for node in partition.nodes])
        return self.plain_compile(partition)

    net = make_runtime(mock_backend("a", ["mul", "neg", "max"], compile=compile)).load(FAN, ["a", "cpu"])
    assert partitions == [["source", "left"], ["right"]]
    assert_array_equal(net.run(X)["y"], FAN_OF_X)


def test_nodes_that_a_backend_rejects_while_compiling_move_on(make_runtime):
    def compile(self, partition):
        for node in partition.nodes:
            if node.op == "max":
                return partition.reject(node, "out of registers")
        return self.plain_compile(partition)

    net = make_runtime(mock_backend("a", compile=compile)).load(affine(), ["a", "reference"])
    assert placed(net) == {
        "scale": ("a", ""),
        "clip": ("reference", "a: out of registers"),
        "shift": ("a", ""),
    }
    assert_array_equal(net.run(X)["y"], affine_of(X))


def test_heavy_work_that_falls_back_to_the_reference_warns(make_runtime):
    rt = make_runtime(mock_backend("a", ()))
    with pytest.warns(nnjit.Warning, match=r"'reference'.*'scale' \(a: no mul here\)"):
        rt.load(affine("1000, 1000"), ["a", "reference"])
    with warnings.catch_warnings(action="error"):
        rt.load(affine(), ["a", "reference"])
        rt.load(affine("1000, 1000"), ["reference"])


def test_a_small_fallback_that_takes_most_of_the_runs_warns_once(make_runtime, monkeypatch):
    monkeypatch.setattr(FallbackWatch, "_LEAST_NS", 0)
    net = make_runtime(mock_backend("a", ())).load(affine(), ["a", "reference"])
    with pytest.warns(nnjit.Warning, match=r"% of the time .*'reference'.* \(a: no \w+ here\)") as caught:
        for _ in range(2000):
            net.run(X)
    assert len(caught) == 1


def test_a_fallback_is_judged_by_its_share_of_the_time(monkeypatch):
    monkeypatch.undo()
    warned = []
    watch = FallbackWatch({3: "'cheap'", 5: "'dear'"}, warned.append)
    for durations in [(1, 20, 1000), (1, 200, 1000), (1, 900, 1000)]:
        assert len(warned) == (durations[1] == 900)
        watch.add_step(3, durations[0] * 10**6)
        watch.add_step(5, durations[1] * 10**6)
        watch.add_run(durations[2] * 10**6)
    assert warned == ["11% of the time goes to the slow 'reference' backend, most for node 'dear'"]


@pytest.mark.parametrize("method", ["supports", "compile", "kernel"])
def test_a_backends_exception_is_chained(make_runtime, method):
    def fail(*arguments):
        raise KeyError("broken")

    members = {"compile": lambda *_: fail} if method == "kernel" else {method: fail}
    with pytest.raises(nnjit.BackendError, match="backend 'a'") as caught:
        make_runtime(mock_backend("a", **members)).load(affine(), ["a"]).run(X)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_tensor_is_copied_once_for_each_memory_and_constants_at_load(make_runtime):
    device = Device("device")
    rt = make_runtime(mock_backend("a", ["neg", "max"], [device]), mock_backend("b", ["MatMul"], [device]))
    net = rt.load(FAN, ["a", "b", "cpu"])
    assert device.uploads == 1, "both products share one copy of the weights"
    assert edges(net)["shared", "left"] == edges(net)["shared", "right"] == ("host", "device", "copy")
    assert edges(net)["a", "middle"] == ("device", "device", "direct")
    for runs in (1, 2):
        assert_array_equal(net.run(X)["y"], FAN_OF_X)
        assert (device.uploads, device.downloads) == (1 + runs, runs)
    assert net.memory["device"].weight_bytes == WEIGHTS.nbytes
    net.close()
    assert device.live == 0


@pytest.mark.parametrize(("imports", "strategy"), [(["handle"], "export"), ([], "copy")])
def test_an_edge_between_two_devices(make_runtime, imports, strategy):
    first, second = Device("first", exports=["handle"]), Device("second", imports=imports)
    rt = make_runtime(
        mock_backend("a", ["mul", "neg"], [first]), mock_backend("b", ["MatMul", "max"], [second])
    )
    net = rt.load(FAN, ["a", "b"])
    assert set(edges(net).values()) == {("first", "second", strategy)}
    assert_array_equal(net.run(X)["y"], FAN_OF_X)
    assert first.downloads == (0 if strategy == "export" else 2)


def test_a_producer_picks_the_memory_that_saves_copies(make_runtime):
    fast, shared = Device("fast"), Device("shared")
    rt = make_runtime(mock_backend("a", ["mul"], [fast, shared]), mock_backend("b", ["max", "add"], [shared]))
    net = rt.load(affine(), ["a", "b"])
    assert edges(net) == {("doubled", "clip"): ("shared", "shared", "direct")}
    assert_array_equal(net.run(X)["y"], affine_of(X))


def test_a_build_that_waits_for_inputs_still_fails_at_load(rt):
    text = """g (float[4] x, int64[1] axes) => (string[4] text, float[a, b] y) {
        [spell] text = Cast<to = 8>(x)  y = Unsqueeze(x, axes)
    }"""
    with pytest.raises(nnjit.UnsupportedError, match="Cast 'spell'"):
        rt.load(model(text), ["cpu"])
