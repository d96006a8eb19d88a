import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    NONZERO,
    PATIENCE,
    X,
    affine,
    affine_of,
    layers,
    layers_of,
    model,
)
from tests.tflite_writer import Writer, options

IMAGE = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4) - 5


def quantised():
    """y = relu(x), from int8 (0.5, 3) to int8 (0.25, -10)."""
    writer = Writer()
    x = writer.input("x", (1, 4), "int8", (0.5, 3))
    writer.output(writer.op("RELU", x, name="y", shape=(1, 4), dtype="int8", quantization=(0.25, -10)))
    return writer.to_bytes()


def accumulator():
    """y = x + the last y."""
    writer, eye = Writer(), np.eye(4, dtype=np.float32)
    operands = writer.input("x", (1, 4)), eye, eye, np.zeros(4, np.float32), writer.variable((1, 4))
    writer.output(writer.op("RNN", *operands, options=options("RNN"), name="y", shape=(1, 4)))
    return writer.to_bytes()


def reasons(execution):
    return [(transfer.key, transfer.strategy, transfer.reason) for transfer in execution.transfers]


def test_bindings_last_and_are_read_each_time(rt, backends):
    x, y = X.copy(), nnjit.empty((1, 4), np.float32)
    with rt.load(affine(), backends).execution() as ex:
        ex.set_input("x", x)
        ex.set_output(0, y)
        for _ in range(3):
            x += 1
            assert np.shares_memory(ex.run()["y"], y) and np.shares_memory(ex.output("y"), y)
            assert_array_equal(y, affine_of(x))
        assert reasons(ex) == [("x", "direct", ""), ("y", "direct", "")]
        ex.set_output("y", None)
        assert not np.shares_memory(ex.run()["y"], y)
        ex.set_input(0, None)
        with pytest.raises(nnjit.InputError, match=r"no array is bound to the inputs \['x'\]"):
            ex.run()
    ex.close()
    with pytest.raises(nnjit.StateError):
        ex.set_input(0, x)


def test_a_converted_input_is_read_each_time_too(rt):
    ex, x = rt.load(affine()).execution(), X.astype(np.float64)
    ex.set_input(0, x)
    for _ in range(3):
        x += 1
        assert_array_equal(ex.run()["y"], affine_of(x))


@pytest.mark.parametrize("key", ["z", 1, -1, None])
def test_an_unknown_key(rt, key):
    ex = rt.load(affine()).execution()
    for use in (lambda: ex.set_input(key, X), lambda: ex.set_output(key, X), lambda: ex.output_shape(key)):
        with pytest.raises(nnjit.InputError, match="has no"):
            use()


def test_resizing_a_fixed_input_affects_one_execution(rt, backends):
    net, x = rt.load(layers(1), backends), np.repeat(X, 3, 0)
    ex, other = net.execution(), net.execution()
    ex.set_input(0, X)
    ex.set_input_shape("x", (3, 4))
    assert (ex.input_shape(0), ex.output_shape(0), other.output_shape(0)) == ((3, 4), (3, 4), (1, 4))
    with pytest.raises(nnjit.InputError, match=r"must be float32\[3, 4\]"):
        ex.run()
    ex.set_input(0, x)
    assert_array_equal(ex.run()["y"], layers_of(x))
    for refused in (lambda: net.run(x), lambda: other.set_input(0, x), lambda: ex.set_input_shape(0, (3, 5))):
        with pytest.raises(nnjit.InputError):
            refused()
    assert ex.input_shape(0) == (3, 4)


def test_inputs_that_must_agree_are_resized_in_turn(rt):
    ex = rt.load(
        model("g (float[2, 2] a, float[2, 1] b) => (float[2, 3] y) { y = Concat<axis = 1>(a, b) }")
    ).execution()
    ex.set_input_shape("a", (5, 2))
    ex.set_input_shape("b", (5, 1))
    assert ex.output_shape("y") == (5, 3)


def test_variants_are_kept_up_to_a_bound(rt, cache_dir):
    net = rt.load(affine(), ["reference"])
    ex = net.execution()
    for width in [*range(1, 40), 1]:
        ex.set_input_shape(0, (1, width))
        ex.set_input(0, np.ones((1, width), np.float32))
        assert_array_equal(ex.run()["y"], np.full((1, width), 3))
    assert len(net._runner.variants.linked) == 16


def test_open_sizes_come_from_the_array(rt):
    ex, x = rt.load(layers()).execution(), np.repeat(X, 2, 0)
    assert (ex.input_shape(0), ex.output_shape(0)) == ((None, 4), (None, 4))
    ex.set_input(0, x)
    assert (ex.input_shape(0), ex.output_shape(0)) == ((2, 4), (2, 4))
    ex.run()
    x.resize((1, 8))
    with pytest.raises(nnjit.InputError, match=r"got float32\[1, 8\]"):
        ex.run()


def test_a_size_that_depends_on_data_is_known_after_a_run(rt):
    ex, room = rt.load(NONZERO).execution(), np.full(5, -1, np.float32)
    ex.set_input(0, np.float32([1, 0, 2]))
    ex.set_output("doubled", room)
    assert ex.output_shape("where")[1] is None
    ex.run()
    assert ex.output_shape("where") == (1, 2) and room.tolist() == [2, 4, -1, -1, -1]


def test_the_shape_of_an_output_follows_each_run_with_its_own_tensors(rt):
    ex = rt.load(NONZERO, shapes={"x": (3,)}).execution()
    for x in ([1, 0, 2], [1, 0, 2], [0, 0, 1], [1, 1, 1]):
        assert ex.run(np.float32(x))["where"].shape == ex.output_shape("where")


def test_resizing_within_a_plan_imports_nothing(rt, monkeypatch):
    text = "g (float[n, 4] a, float[n, 4] b) => (float[m, 4] y) { s = Add(a, b) y = Concat<axis = 0>(s, a) }"
    net = rt.load(model(text))
    net.run([np.ones((3, 4), np.float32)] * 2)
    monkeypatch.delattr("nnjit.compiler.examples.import_graph")
    with net.execution() as ex:
        for rows in (5, 9):
            ex.set_input_shape("a", (rows, 4))
            ex.set_input_shape("b", (rows, 4))
            assert ex.output_shape("y") == (2 * rows, 4)


def test_layouts_of_an_onnx_model(rt, backends):
    ex, y = rt.load(affine("1, 2, 3, 4"), backends).execution(), np.empty((1, 3, 4, 2), np.float32)
    ex.set_input(0, IMAGE.transpose(0, 2, 3, 1).copy(), "NHWC")
    assert_array_equal(ex.run()["y"], affine_of(IMAGE))
    ex.set_input(0, IMAGE, "NCHW")
    ex.set_output(0, y, layout="NHWC")
    ex.run()
    assert_array_equal(y, affine_of(IMAGE).transpose(0, 2, 3, 1))
    assert ex.output_shape(0) == IMAGE.shape and [strategy for _, strategy, _ in reasons(ex)] == [
        "direct",
        "copy",
    ]


def test_layouts_of_a_tflite_model(rt):
    writer = Writer()
    writer.output(writer.op("NEG", writer.input("x", IMAGE.shape), name="y", shape=IMAGE.shape))
    ex, flat = rt.load(writer.to_bytes()).execution(), np.zeros(30, np.float32)
    ex.set_input(0, IMAGE.transpose(0, 3, 1, 2), "NCHW")
    ex.set_output(0, flat, "NCHW")
    assert_array_equal(ex.run()["y"], -IMAGE.transpose(0, 3, 1, 2))
    assert ex.input_shape(0) == IMAGE.shape and not flat[24:].any()


def test_an_unknown_layout(rt):
    with pytest.raises(nnjit.InputError, match="layout"):
        rt.load(affine()).execution().set_input(0, X, "HWC")


@pytest.mark.parametrize("shape", ["[1, 4]", "[]"], ids=["rank 2", "any rank"])
def test_a_layout_has_no_effect_on_another_rank(rt, shape):
    net = rt.load(model(f"g (float{shape} x) => (float{shape} y) {{ y = Neg(x) }}"))
    ex, y = net.execution(), np.zeros((1, 4), np.float32)
    ex.set_input(0, X, "NHWC")
    ex.set_output(0, y, "NHWC")
    ex.run()
    assert_array_equal(y, -X)
    assert reasons(ex) == [("x", "direct", ""), ("y", "direct", "")]


def test_floats_are_quantised_and_dequantised(rt, backends):
    net, y = rt.load(quantised(), backends), np.empty((1, 4), np.float32)
    ex = net.execution()
    ex.set_input(0, np.float32([[-1, 0.7, 0.8, 1000]]))
    assert ex.run()["y"].tolist() == [[-10, -8, -6, 127]]
    ex.set_output(0, y)
    ex.run()
    assert y.tolist() == [[0, 0.5, 1, 34.25]]
    with pytest.raises(nnjit.InputError, match="must be int8"):
        net.run(X)


def test_integers_with_a_quantization_of_their_own(rt):
    ex, y = rt.load(quantised()).execution(), np.empty((1, 4), np.uint8)
    ex.set_input(0, np.uint8([[126, 128, 129, 133]]), quantization=(1.0, 128))
    ex.set_output(0, y, quantization=nnjit.Quantization(0.5, 100))
    ex.run()
    assert y.tolist() == [[100, 100, 102, 110]]


def test_a_float_model_with_quantised_bindings(rt):
    ex, y = rt.load(affine()).execution(), np.empty((1, 4), np.int8)
    ex.set_input(
        0, np.int8([[1, 1, 1, 1]]), quantization=nnjit.Quantization(np.float32([1, 2, 3, 100]), 0, 1)
    )
    ex.set_output(0, y, quantization=(0.5, -1))
    ex.run()
    assert y.tolist() == [[5, 9, 13, 127]]
    for array, quantization in [(X, (1, 0)), (y, None), (y, (0, 0)), (y, 5)]:
        with pytest.raises(nnjit.InputError):
            ex.set_input(0, array, quantization=quantization)


def test_outputs_of_other_widths_and_strides(rt):
    ex, wide = rt.load(affine()).execution(), np.zeros((1, 8))
    ex.set_input(0, X)
    ex.set_output(0, wide[:, ::2])
    ex.run()
    assert wide.tolist() == [[1, 0, 1, 0, 3, 0, 5, 0]]


def test_an_output_that_becomes_read_only_is_not_written(rt):
    ex, x, y = rt.load(affine()).execution(), X.copy(), np.empty_like(X)
    ex.set_input(0, x)
    ex.set_output(0, y)
    ex.run()
    x[...], y.flags.writeable = 0, False
    with pytest.raises(nnjit.InputError, match="read-only"):
        ex.run()
    assert_array_equal(y, affine_of(X))


def test_an_output_must_be_writable_and_apart(rt):
    ex, both = rt.load(affine()).execution(), np.ones(8, np.float32)
    ex.set_input(0, both[:4].reshape(1, 4))
    for array, words in [
        (np.broadcast_to(X, (1, 4)), "read-only"),
        (both[3:], "overlaps"),
        ([0] * 4, "list"),
        (np.int32(X), "int32"),
    ]:
        with pytest.raises(nnjit.InputError, match=words):
            ex.set_output(0, array)
    ex.set_output(0, both[4:])
    ex.run()
    ex.set_input(0, both[2:6].reshape(1, 4))
    with pytest.raises(nnjit.InputError, match="overlaps"):
        ex.run()


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["in place", "converted"])
def test_an_output_that_is_too_small(rt, backends, dtype):
    ex, room = rt.load(affine(), backends).execution(), np.full(8, -1, dtype)
    ex.set_input(0, X)
    ex.set_output("y", room[:3])
    with pytest.raises(nnjit.OutputSizeError) as caught:
        ex.run()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.key, error.shape, error.nbytes) == ("y", (1, 4), 4 * room.itemsize) and (room == -1).all()
    ex.set_output("y", room.reshape(2, 4))
    with pytest.raises(nnjit.InputError, match="needs the shape"):
        ex.run()
    ex.set_output("y", room)
    assert ex.run()["y"].shape == (1, 4) and room.tolist() == [1, 1, 3, 5, -1, -1, -1, -1]
    assert rt.counters["inferences"] == 1


def test_start_wait_and_done(rt, hold):
    ex, x = hold.load(rt).execution(), X.copy()
    for early, error in [
        (ex.wait, nnjit.StateError),
        (lambda: ex.output(0), nnjit.StateError),
        (ex.start, nnjit.InputError),
    ]:
        with pytest.raises(error):
            early()
    assert not ex.done
    ex.set_input(0, x)
    for _ in range(2):
        hold.released.clear()
        ex.start()
        with pytest.raises(TimeoutError):
            ex.wait(0.001)
        assert not ex.done
        for busy in (
            ex.start,
            ex.run,
            ex.reset,
            lambda: ex.set_input(0, x),
            lambda: ex.set_output(0, None),
            lambda: ex.set_input_shape(0, (1, 4)),
        ):
            with pytest.raises(nnjit.StateError, match="in flight"):
                busy()
        hold.released.set()
        assert_array_equal([ex.wait()["y"], ex.wait(0)["y"], ex.output(0)], [X + 1] * 3)
        assert ex.done


def test_wait_raises_the_runs_error_again_and_again(rt, hold):
    ex, x = hold.load(rt).execution(), X.copy()
    hold.released.set()
    ex.set_input(0, x)
    ex.run()
    x[0, 0] = np.nan
    ex.start()
    for _ in range(2):
        with pytest.raises(nnjit.BackendError):
            ex.wait()
    with pytest.raises(nnjit.StateError):
        ex.output(0)
    assert ex.done
    x[0, 0] = 0
    assert ex.run()["y"][0, 0] == 1


def test_closing_waits_for_a_started_run(rt, hold, threads):
    ex, y = hold.load(rt).execution(), np.zeros((1, 4), np.float32)
    ex.set_input(0, X)
    ex.set_output(0, y)
    ex.start()
    closing = threads.submit(ex.close)
    hold.wait_for()
    assert not closing.done()
    hold.released.set()
    closing.result(PATIENCE)
    assert_array_equal(y, X + 1)


def test_variables_belong_to_the_execution(rt, backends):
    net = rt.load(accumulator(), backends)
    ex, other = net.execution(), net.execution()
    for execution in (ex, other):
        execution.set_input(0, X)
    for count in (1, 2, 3):
        result = ex.run()["y"]
        assert_array_equal(result, count * X)
        result[...] = 99
        net.release_memory()
        assert_array_equal([net.run(X)["y"], net.submit(X).result(PATIENCE)["y"]], [X, X])
    assert_array_equal(other.run()["y"], X)
    ex.reset()
    assert_array_equal(ex.run()["y"], X)


def test_threads_that_share_an_execution_take_turns(rt, threads):
    ex = rt.load(accumulator()).execution()
    ex.set_input(0, np.ones((1, 4), np.float32))
    assert sorted(threads.map(lambda _: ex.run()["y"][0, 0], range(200))) == list(range(1, 201))


def test_threads_that_bring_their_tensors_get_their_own_answers(rt, threads):
    ex = rt.load(layers()).execution()

    def is_right(number):
        x = np.full((1 + number % 3, 4), number, np.float64 if number % 7 == 0 else np.float32)
        y = np.empty(x.shape, np.float32) if number % 2 else None
        result = ex.run({0: x} if number % 5 == 0 else x, out=y)["y"]
        return np.array_equal(result, layers_of(x)) and (y is None or result is y)

    assert all(threads.map(is_right, range(1000)))


def test_a_runs_own_tensors_leave_the_bindings_as_they_were(rt):
    ex, y, other = rt.load(layers()).execution(), np.zeros((1, 4), np.float32), np.zeros((2, 4), np.float32)
    ex.set_input(0, X)
    ex.set_output(0, y)
    for _ in range(3):
        y[...] = 0
        ex.run(np.repeat(-X, 2, 0), out={"y": other})
        assert_array_equal(other, layers_of(np.repeat(-X, 2, 0)))
        assert ex.output(0) is other and not y.any() and ex.input_shape(0) == (1, 4)
        assert_array_equal(ex.run(2 * X)["y"], layers_of(2 * X))
        assert ex.run()["y"] is y
        assert_array_equal(y, layers_of(X))


def test_runs_with_their_own_tensors_repeat_natively_and_keep_the_state(rt, monkeypatch):
    ex, y = rt.load(accumulator()).execution(), np.zeros((1, 4), np.float32)
    ex.run(X)
    with monkeypatch.context() as patch:
        patch.setattr("nnjit.runtime.ports.Ports.feed", None)
        assert_array_equal(ex.run([X])["y"], 2 * X)
        ex.run({"x": X}, out=[y])
    assert_array_equal(y, 3 * X)
    for inputs, out, words in [(None, None, "no array is bound"), (y, y, "overlaps"), (X, {1: y}, "has no")]:
        with pytest.raises(nnjit.InputError, match=words):
            ex.run(inputs, out=out)
        ex.run(0 * X)
    assert_array_equal(ex.run(X)["y"], 4 * X)
    ex.close()
    with pytest.raises(nnjit.StateError, match="closed"):
        ex.run(X)


def test_a_carried_input_that_a_run_brings_starts_the_state_anew(rt):
    net = rt.load(model("g (float[2] sum, float[2] x) => (float[2] next) { next = Add(sum, x) }"))
    ex, one = net.execution(carry={0: 0}), np.ones(2, np.float32)
    given = [{"x": one}, {1: one}, [5 * one, one], {"x": one}]
    assert [ex.run(inputs)["next"][0] for inputs in given] == [1, 2, 6, 7]
    with pytest.raises(nnjit.InputError, match="carried"):
        ex.run({"x": one}, out=one.copy())
