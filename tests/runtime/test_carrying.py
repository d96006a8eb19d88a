import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from tests.runtime.support import model
from tests.shipped_models import STREAMS


def by_hand(network, stream):
    """Each run's outputs, when the caller feeds the state back."""
    state, found = dict(stream.zeros), []
    for inputs in stream.runs:
        found.append(network.run(inputs | state))
        state = {given: found[-1][result] for result, given in stream.carry.items()}
    return found


def step(execution, inputs):
    for name, array in inputs.items():
        execution.set_input(name, array)
    return execution.run()


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].shape == array.shape
        assert_allclose(found[name], array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", STREAMS)
def test_carrying_equals_feeding_back(rt, backends, kind):
    stream = STREAMS[kind]()
    expected = by_hand(rt.load(stream.model, ["reference"]), stream)
    network = rt.load(stream.model, backends, threads=2)
    with network.execution(carry=stream.carry) as execution:
        builds = len(network.variants)
        for _ in range(2):
            for inputs, wanted in zip(stream.runs, expected, strict=True):
                assert_alike(step(execution, inputs), wanted)
            execution.reset()
    assert len(network.variants) == builds


@pytest.mark.parametrize("kind", ["concatenated", "grouped", "scattered", "updated_slice"])
def test_a_cache_stays_where_it_is(rt, kind):
    stream = STREAMS[kind]()
    network = rt.load(stream.model)
    with network.execution(carry=stream.carry) as execution:
        name = next(iter(stream.carry))
        assert len({step(execution, inputs)[name].ctypes.data for inputs in stream.runs[:3]}) == 1
        assert {transfer.strategy for transfer in execution.transfers} == {"direct"}
        network.profiler.enabled = True
        for inputs in stream.runs[3:]:
            network.profiler.clear()
            cache = step(execution, inputs)[name]
    copies = [event.traffic for event in network.profiler.events if event.label in ("copy", "Scatter")]
    assert 0 < max(copies) < cache.nbytes / 4


def test_an_old_value_that_is_read_later_is_not_overwritten(rt):
    text = """g (float[4, 2] cache, int64[1, 2] at, float[1, 2] x)
        => (float[4, 2] next, float[4, 2] change) {
        next = ScatterElements(cache, at, x)
        change = Sub(next, cache)
    }"""
    with rt.load(model(text)).execution(carry={"next": "cache"}) as execution:
        for value, change in [(5, 5), (7, 2)]:
            outputs = step(execution, {"at": [[1, 1]], "x": np.full((1, 2), value, "f")})
            assert outputs["change"][:, 0].tolist() == [0, change, 0, 0]


def test_a_bound_first_value_is_read_again_after_a_reset_and_never_written(rt):
    stream, first = STREAMS["concatenated"](), np.ones((2, 5, 3), "f")
    with rt.load(stream.model).execution(carry=stream.carry) as execution:
        execution.set_input("past", first)
        for expected in (1, 2):
            outputs = step(execution, stream.runs[0])
            assert_array_equal(outputs["present"], np.concatenate([first, stream.runs[0]["x"]], 1))
            assert execution.input_shape("past") == execution.output("present").shape
            assert (first == expected).all()
            first += 1
            execution.reset()


@pytest.mark.parametrize("kind", ["scattered", "recurrent"])
def test_state_can_live_in_the_callers_array(rt, kind):
    stream = STREAMS[kind]()
    network, ((result, given),) = rt.load(stream.model), stream.carry.items()
    own = stream.zeros[given].copy()
    with network.execution(carry=stream.carry) as execution:
        with pytest.raises(nnjit.InputError, match="only to the array of input"):
            execution.set_output(result, own)
        execution.set_input(given, own)
        execution.set_output(result, own)
        for inputs, wanted in zip(stream.runs, by_hand(network, stream), strict=True):
            assert_alike(step(execution, inputs), wanted)
            assert_allclose(own, wanted[result], rtol=1e-4, atol=1e-5)


def test_a_failed_run_keeps_the_state(rt):
    text = """g (float[n] past, float[3] table, int64[1] i) => (float[m] present) {
        new = Gather(table, i)
        present = Concat<axis = 0>(past, new)
    }"""
    with rt.load(model(text)).execution(carry={"present": "past"}) as execution:
        execution.set_input("table", np.float32([4, 5, 6]))
        step(execution, {"i": [1]})
        with pytest.raises(nnjit.InputError, match="out of range"):
            step(execution, {"i": [3]})
        assert step(execution, {"i": [2]})["present"].tolist() == [5, 6]


def test_executions_have_their_own_state_and_run_in_the_background(rt):
    stream = STREAMS["recurrent"]()
    network = rt.load(stream.model)
    expected, (a, b) = by_hand(network, stream), (network.execution(carry=stream.carry) for _ in range(2))
    step(a, stream.runs[0])
    assert_alike(step(b, stream.runs[0]), expected[0])
    a.set_input("x", stream.runs[1]["x"])
    a.start()
    assert_alike(a.wait(), expected[1])


def test_a_size_that_data_decides_can_be_carried(rt):
    text = """g (float[n] kept, float[k] x) => (float[m] next) {
        all = Concat<axis = 0>(kept, x)
        flags = Greater(all, zero)
        chosen = Compress(all, flags)
        next = Sub(chosen, one)
    }"""
    source = model(text, zero=np.float32(0), one=np.float32(1))
    with rt.load(source).execution(carry={"next": "kept"}) as execution:
        found = [step(execution, {"x": np.float32(x)})["next"].tolist() for x in ([1, 3, -1], [2], [0], [0])]
    assert found == [[0, 2], [1, 1], [0, 0], []]


@pytest.mark.parametrize(
    ("carry", "words"),
    [
        (["y"], "a mapping"),
        ({"nothing": "a"}, "the output 'nothing'"),
        ({"y": "y"}, "the input 'y'"),
        ({"y": "b"}, r"cannot carry 'y' \(float32\[2\]\) to 'b' \(float32\[3\]\)"),
        ({"y": "a", "z": "a"}, "one output for each input"),
    ],
)
def test_a_wrong_carry_is_refused(rt, carry, words):
    text = "g (float[2] a, float[3] b) => (float[2] y, float[2] z) { y = Neg(a) z = Abs(a) }"
    with pytest.raises(nnjit.InputError, match=words):
        rt.load(model(text)).execution(carry=carry)


def test_a_shape_that_nothing_tells_asks_for_a_first_value(rt):
    network = rt.load(model("g (float[a, b] s, float x) => (float[a, b] t) { t = Add(s, x) }"))
    with network.execution(carry={"t": "s"}) as execution:
        with pytest.raises(nnjit.InputError, match="'s': bind its first value"):
            step(execution, {"x": 1.0})
        assert step(execution, {"s": np.ones((2, 1), "f")})["t"].tolist() == [[2], [2]]


@pytest.mark.parametrize("kind", ["grouped", "recurrent"])
def test_a_saved_model_keeps_it(kind, tmp_path):
    stream, path = STREAMS[kind](), tmp_path / "m.nnjit"
    nnjit.compile(stream.model, path)
    with pytest.raises(nnjit.UnsupportedError, match="--carry"):
        nnjit.load(path).execution(carry=stream.carry)
    nnjit.compile(stream.model, path, carry=stream.carry)
    with nnjit.load(path).execution(carry=stream.carry) as execution:
        for inputs, wanted in zip(stream.runs, by_hand(nnjit.load(stream.model), stream), strict=True):
            assert_alike(step(execution, inputs), wanted)


def test_a_voice_detector(corpus, rng):
    network = nnjit.load(corpus / "onnx/silero_vad.onnx")
    state = np.zeros((2, 3, 128), "f")
    with network.execution(carry={"stateN": "state"}) as execution:
        for _ in range(3):
            inputs = {"input": rng.standard_normal((3, 576), "f"), "sr": np.array(16000)}
            expected = network.run(inputs | {"state": state})
            assert_alike(step(execution, inputs), expected)
            state = expected["stateN"]
