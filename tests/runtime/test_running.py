import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    NONZERO,
    PATIENCE,
    WEIGHTS,
    X,
    affine,
    affine_of,
    layers,
    layers_of,
    model,
)

PAIR = model(
    """g (float[n] a, float[n] b) => (float[n] sum, float[n] difference) {
    sum = Add(a, b)  difference = Sub(a, b) }"""
)


def identity(type, shape="2"):
    return model(f"g ({type}[{shape}] x) => ({type}[{shape}] y) {{ y = Identity(x) }}")


def test_inputs_by_name_or_in_order(rt, backends):
    net, a, b = rt.load(PAIR, backends), np.float32([3, 4]), np.float32([1, 1])
    for inputs in 2 * [{"b": b, "a": a}, [a, b], (a, b)]:
        outputs = net.run(inputs)
        assert [(name, y.tolist()) for name, y in outputs.items()] == [
            ("sum", [4, 5]),
            ("difference", [2, 3]),
        ]


def test_a_list_is_always_the_sequence_of_inputs(rt):
    net = rt.load(identity("float"))
    assert net.run([[1, 2]])["y"].tolist() == [1, 2]
    with pytest.raises(nnjit.InputError, match="sequence of inputs"):
        net.run([1, 2])


@pytest.mark.parametrize("size", [4, 100_000])
def test_no_later_run_changes_an_output(rt, backends, size):
    net = rt.load(affine("n"), backends)
    kept = [net.run(np.full(size, n, np.float32))["y"][1:] for n in range(3)]
    exported = memoryview(net.run(np.full(size, 3, np.float32))["y"])
    for _ in range(4):
        net.run(np.zeros(size, np.float32))
    assert [set(np.asarray(y).tolist()) for y in [*kept, exported]] == [{1}, {3}, {5}, {7}]


def test_a_large_output_that_was_dropped_is_used_again(rt):
    net, x = rt.load(affine("n")), np.ones(100_000, np.float32)
    store = weakref.ref(net.run(x)["y"].base)
    assert net.run(x)["y"].base is store()


FILLED = """g (float[1] x, int64[1] n) => (float[?] y, float[?] z) { y = Expand(x, n)  z = Identity(y) }"""


def test_large_outputs_of_sizes_from_data_last_as_long_as_any_view_of_them(rt):
    net, sizes = rt.load(model(FILLED)), [100_000, 100_000, 300_000, 7, 90_000, 100_000, 100_000]
    kept = [[y[1:] for y in net.run([np.float32([i]), np.array([n])]).values()] for i, n in enumerate(sizes)]
    for _ in range(4):
        net.run([np.float32([-1]), np.array([100_000])])
    net.close()
    for i, (n, (y, z)) in enumerate(zip(sizes, kept, strict=True)):
        y += 1
        assert_array_equal([y, z], np.full((2, n - 1), [[i + 1], [i]]))


def test_a_large_output_of_a_size_from_data_takes_its_buffer_and_returns_it(rt):
    net, feed = rt.load(model(FILLED)), [np.float32([1]), np.array([100_000])]
    store = weakref.ref(net.run(feed)["y"].base)
    assert all(net.run(feed)["y"].base is store() for _ in range(3))
    assert net.memory["host"].arena_bytes < 400_000


def test_outputs_never_share_memory(rt, backends):
    text = """g (float[1, 4] x) => (float[1, 4] a, float[1, 4] b, float[1, 4] c, float[4, 4] d) {
        a = Identity(x)  b = Neg(x)  c = Identity(b)  d = Identity(w) }"""
    net, x = rt.load(model(text, w=WEIGHTS), backends), X.copy()
    for value, output in enumerate(outputs := list(net.run(x).values())):
        output[...] = value
    assert [set(output.flat) for output in outputs] == [{0}, {1}, {2}, {3}]
    assert_array_equal(x, X)
    assert_array_equal(net.run(x)["d"], WEIGHTS)


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.mark.parametrize(
    "given",
    [
        np.repeat(X, 2, 1)[:, ::2],
        X[:, ::-1].copy()[:, ::-1],
        X.astype(">f4"),
        np.broadcast_to(X, (1, 4)),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(1, 4),
        X.tolist(),
        [[-2, -1, 1, 2]],
        X.astype(np.float64),
        X.astype(np.float16),
        WithArray(),
        WithDLPack(),
    ],
    ids=[
        "strided",
        "reversed",
        "big-endian",
        "read-only",
        "misaligned",
        "floats",
        "integers",
        "float64",
        "float16",
        "__array__",
        "__dlpack__",
    ],
)
def test_inputs_as_people_have_them(rt, given):
    net = rt.load(affine())
    net.run(X)
    assert_array_equal(net.run({"x": given})["y"], affine_of(X), strict=True)


def test_scalars(rt, backends):
    net = rt.load(model("g (float x) => (float y) { y = Neg(x) }"), backends)
    for given in (2, 2.0, np.float64(2), np.array(2, np.float32)):
        assert_array_equal(net.run(given)["y"], np.array(-2, np.float32), strict=True)


def test_integers_convert_when_they_fit(rt):
    net = rt.load(identity("int8"))
    for given in (np.int64([-128, 127]), [-128, 127], [-128.0, 127.0]):
        assert_array_equal(net.run({"x": given})["y"], np.int8([-128, 127]), strict=True)
    for given in (
        np.uint8([0, 128]),
        np.int64([-129, 0]),
        [0, 128],
        [0.5, 1],
        [2**70, 1],
        np.float32([0, 1]),
        np.array([True, False]),
    ):
        with pytest.raises(nnjit.InputError, match="'x' must be int8"):
            net.run({"x": given})


def test_sequences_optionals_and_strings(rt):
    text = """g (seq(float[n]) items, optional(float[2]) maybe, string[2] words)
        => (seq(float[n]) same, bool has, string[2] twice) {
        same = Identity(items) has = OptionalHasElement(maybe) twice = StringConcat(words, words) }"""
    net = rt.load(model(text))
    same, has, twice = net.run([[[1], [2, 3]], None, ["a", "bc"]]).values()
    assert ([x.tolist() for x in same], has, twice.tolist(), twice.dtype) == (
        [[1], [2, 3]],
        False,
        ["aa", "bcbc"],
        object,
    )
    same, has, twice = net.run([[], [1, 2], np.array(["x", "y"])]).values()
    assert (same, has, twice.tolist()) == ([], True, ["xx", "yy"])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, r"missing: \['x'\]"),
        ({"x": X, "z": X}, r"unknown: \['z'\]"),
        ({"z": X}, "missing"),
        ([X, X], "got 2"),
        (X[:, :3], r"must be float32\[1, 4\], got float32\[1, 3\]"),
        (X[0], "batch axis"),
        (X.astype(np.uint8), "got uint8"),
        (None, "not optional"),
        ({"x": [[1, 2], [3]]}, "cannot be read"),
        ({"x": "text"}, "must be float32"),
    ],
)
def test_a_bad_input_is_refused_before_anything_runs(rt, hold, inputs, words):
    net = hold.load(rt)
    with pytest.raises(nnjit.InputError, match=words):
        net.run(inputs)
    assert not hold.seen


def test_channels_in_the_wrong_place_get_advice(rt):
    with pytest.raises(nnjit.InputError, match=r"(?s)\[batch, 3, 8, 8\].*transpose\(0, 3, 1, 2\)"):
        rt.load(affine("batch, 3, 8, 8"), ["reference"]).run(np.zeros((1, 8, 8, 3), np.float32))


def test_sizes_that_disagree_are_the_callers_fault(rt, backends):
    net = rt.load(PAIR, backends)
    with pytest.raises(nnjit.InputError, match=r"cannot broadcast \[2\] with \[3\]"):
        net.run([np.ones(2), np.ones(3)])
    assert net.run([np.ones(3), np.ones(3)])["sum"].tolist() == [2, 2, 2]


def test_a_new_shape_builds_nothing(rt, cache_dir, monkeypatch):
    net = rt.load(layers())
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")
    for rows in [*range(1, 100), 1]:
        x = np.repeat(X, rows, 0)
        assert_array_equal(net.run(x)["y"], layers_of(x))


def test_sizes_that_depend_on_data(rt, cache_dir, backends):
    net = rt.load(NONZERO, backends)
    foreseen = net.placement
    for x in 2 * [[1, -1, 3], [0, 0, 0], [5, 6, 7], [-1, 4], [0]]:
        where, doubled = net.run([x]).values()
        assert where.tolist() == [[i for i, n in enumerate(x) if n > 0]]
        assert doubled.tolist() == [[2 * n for n in x if n > 0]]
    assert len(net._runner.variants.linked) == 1
    assert {entry.node: entry.backend for entry in net.placement}["find"] == backends[0]
    assert net.placement == foreseen


def test_a_small_input_that_picks_a_branch(rt, backends):
    text = """g (bool flag, float[1, 4] x) => (float[a, b] y) {
        y = If(flag) <then_branch = t () => (float[4, 1] r) { r = Transpose(x) },
                      else_branch = e () => (float[1, 4] s) { s = Neg(x) }>
    }"""
    net = rt.load(model(text), backends)
    for flag in (True, False, True, False):
        assert_array_equal(net.run([flag, X])["y"], X.T if flag else -X)


def test_a_run_that_leaves_the_path_built_for_it_still_ends(rt):
    lengths = iter(range(1, 100))
    text = "g (float[1, 4] x) => (float[] y) { grown = test.Grow(x) y = Neg(grown) }"
    net = rt.load(model(text), custom_ops={"Grow": lambda *_: [np.ones((1,) * next(lengths), np.float32)]})
    assert net.run(X)["y"].item() == -1


def test_a_failed_run_leaves_the_network_usable(rt, backends):
    net = rt.load(
        model("g (int64[n] i) => (float[n, 4] y) { [lookup] y = Gather(w, i) }", w=WEIGHTS), backends
    )
    with pytest.raises(nnjit.InputError, match="lookup"):
        net.run([[0, 4]])
    assert_array_equal(net.run([[0, 3]])["y"], WEIGHTS[[0, 3]])


def test_a_timeout_stops_between_steps(rt):
    calls = []
    text = "g (float[1, 4] x) => (float[1, 4] y) <float[1, 4] a> { a = test.Nap(x) y = test.Nap(a) }"

    def nap(inputs, attributes):
        calls.append(time.sleep(0.05))
        return inputs

    net = rt.load(model(text), ["reference"], custom_ops={"Nap": nap})
    net.run(X)
    calls.clear()
    with pytest.raises(TimeoutError):
        net.run(X, timeout=0.02)
    assert len(calls) < 2
    assert_array_equal(net.run(X, timeout=PATIENCE)["y"], X)


def test_a_timeout_on_compiled_code(rt):
    net = rt.load(layers())
    with pytest.raises(TimeoutError):
        net.run(X, timeout=0)
    with pytest.raises(nnjit.InputError, match="timeout"):
        net.run(X, timeout=-1)
    assert_array_equal(net.run(X, timeout=PATIENCE)["y"], layers_of(X))


def test_any_tensor_can_be_an_output(rt, backends):
    net = rt.load(affine(), backends)
    outputs = net.run(X, outputs=["y", "doubled", "x"])
    assert list(outputs) == ["y", "doubled", "x"]
    assert_array_equal(list(outputs.values()), [affine_of(X), 2 * X, X])
    with pytest.raises(nnjit.InputError, match="no tensor named 'absent'"):
        net.run(X, outputs=["absent"])
    assert list(net.run(X)) == ["y"]


def test_some_of_the_outputs_need_no_build(rt, monkeypatch):
    net = rt.load(PAIR, ["reference"])
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")
    assert list(net.run([[1], [2]], outputs=["difference"])) == ["difference"]


def test_an_initializer_may_be_fed(rt, cache_dir, backends):
    net = rt.load(
        model("g (float[1, 4] x, float[4, 4] w) => (float[1, 4] y) { y = MatMul(x, w) }", w=WEIGHTS), backends
    )
    assert [info.name for info in net.inputs] == ["x"]
    assert_array_equal(net.run(X)["y"], X @ WEIGHTS)
    assert len(net._runner.variants.linked) == 1
    assert_array_equal(net.run({"x": X, "w": WEIGHTS.T})["y"], X @ WEIGHTS.T)
    assert_array_equal(net.run({"x": X})["y"], X @ WEIGHTS)


def test_custom_operators_belong_to_one_network(rt):
    text = "g (float[1, 4] x) => (float[1, 4] y) { [own] y = test.Scale<factor = 3.0>(x) }"
    net = rt.load(
        model(text), custom_ops={"Scale": lambda inputs, attributes: [inputs[0] * attributes["factor"]]}
    )
    assert_array_equal(net.run(X)["y"], 3 * X)
    assert net.placement[0].backend == "reference"
    with pytest.raises(nnjit.UnsupportedError, match="Scale"):
        rt.load(model(text))
    with pytest.raises(nnjit.UnsupportedError, match="own"):
        rt.load(model(text), ["cpu"], custom_ops={"Scale": print})
