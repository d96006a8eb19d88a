"""One program for LiteRT and for the drop-in, and then the two side by side."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as real

from nnjit.compat import litert as ours
from tests import tflite_programs
from tests.sample_models import assert_classified
from tests.tflite_writer import Writer, options


@pytest.fixture(params=[real, ours], ids=["real", "drop-in"])
def litert(request):
    return request.param


@pytest.fixture
def interpreter(litert, tflite_classifier):
    return litert.Interpreter(model_path=str(tflite_classifier), num_threads=2)


def ends(interpreter):
    return interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]


def accumulator():
    """A recurrent cell whose output is the sum of its inputs so far."""
    writer, one = Writer(), np.ones((1, 1), np.float32)
    x = writer.input("x", (1, 1))
    y = writer.op(
        "RNN", x, one, one, np.float32([0]), writer.variable((1, 1)), options=options("RNN"), shape=(1, 1)
    )
    writer.output(y)
    writer.signature("step", writer, {"x": x}, {"total": y})
    return writer.to_bytes()


def test_set_invoke_get_and_resize(interpreter, rng):
    image, scores = ends(interpreter)
    for batch in (1, 3, 2):
        images = rng.random((batch, 32, 32, 3), np.float32)
        interpreter.resize_tensor_input(image, images.shape, strict=True)
        interpreter.allocate_tensors()
        assert interpreter.get_output_details()[0]["shape"].tolist() == [batch, 10]
        interpreter.set_tensor(image, images)
        interpreter.invoke()
        interpreter.get_tensor(scores).fill(0)
        assert_classified(interpreter.get_tensor(scores), images.transpose(0, 3, 1, 2))


def test_a_fixed_axis_resizes_unless_strict(interpreter, rng):
    (image, scores), images = ends(interpreter), rng.random((1, 9, 12, 3), np.float32)
    with pytest.raises(RuntimeError):
        interpreter.resize_tensor_input(image, images.shape, strict=True)
    interpreter.resize_tensor_input(image, images.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(image, images)
    interpreter.invoke()
    assert_classified(interpreter.get_tensor(scores), images.transpose(0, 3, 1, 2))


def test_tensor_views(interpreter, rng):
    interpreter.allocate_tensors()
    image, scores = map(interpreter.tensor, ends(interpreter))
    for images in rng.random((2, 1, 32, 32, 3), np.float32):
        image()[...] = images
        interpreter.invoke()
        assert_classified(scores(), images.transpose(0, 3, 1, 2))


def test_a_view_that_is_kept_follows_later_runs(tflite_classifier, rng):
    """LiteRT refuses to run while one is kept."""
    interpreter = ours.Interpreter(tflite_classifier)
    interpreter.allocate_tensors()
    image, scores = (interpreter.tensor(index)() for index in ends(interpreter))
    for images in rng.random((2, 1, 32, 32, 3), np.float32):
        image[...] = images
        interpreter.invoke()
        assert_classified(scores, images.transpose(0, 3, 1, 2))


def test_strings_are_bytes(litert):
    writer = Writer()
    x, order = writer.input("x", (2,), "object"), np.int32([1, 0])
    constant = np.array(["é", "bc"], object)
    swapped, stored = (
        writer.op("GATHER", source, order, options=options("Gather"), shape=(2,), dtype="object")
        for source in (x, constant)
    )
    same = writer.op("EQUAL", x, constant, shape=(2,), dtype="bool")
    writer.output(swapped, stored, same)
    writer.signature("swap", writer, {"x": x}, {"swapped": swapped, "stored": stored, "same": same})
    interpreter, accented = litert.Interpreter(model_content=writer.to_bytes()), "é".encode()
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]
    for given, second in [
        (np.array(["é", "q"]), b"q"),
        (np.array([accented, b"q"]), b"q"),
        (np.array([accented, b"\xff\0"], object), b"\xff\0"),
    ]:
        interpreter.set_tensor(0, given)
        interpreter.invoke()
        found = [interpreter.get_tensor(index).tolist() for index in (0, *outputs)]
        assert found == [[accented, second], [second, accented], [b"bc", accented], [True, False]]
        assert interpreter.get_signature_runner()(x=given)["swapped"].tolist() == [second, accented]


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_the_tensors_of_a_signature_s_subgraph(litert):
    writer = Writer()
    writer.output(writer.op("NEG", writer.input("unused", (1,)), shape=(1,)))
    other = writer.subgraph()
    x = other.input("x", (None,))
    other.output(y := other.op("ADD", other.op("SQUARE", x, shape=(None,)), np.float32([3]), shape=(None,)))
    writer.signature("other", other, {"x": x}, {"y": y})
    interpreter = litert.Interpreter(model_content=writer.to_bytes(), experimental_preserve_all_tensors=True)
    assert interpreter.get_tensor(3, 1).tolist() == [3]
    for index, subgraph in [(0, 1), (4, 1), (0, 2)]:
        with pytest.raises(ValueError):
            interpreter.get_tensor(index, subgraph)
    interpreter.get_signature_runner()(x=np.float32([2, 3]))
    assert [interpreter.get_tensor(index, 1).tolist() for index in range(3)] == [[2, 3], [4, 9], [7, 12]]
    assert interpreter.get_tensor_details(1)[2]["shape"].tolist() == [2]
    with pytest.raises(ValueError):
        interpreter.get_tensor_details(2)


def test_a_loop_s_subgraphs_are_described_as_litert_does():
    content = tflite_programs.loop(3).to_bytes()
    theirs, mine = (module.Interpreter(model_content=content) for module in (real, ours))
    assert mine.num_subgraphs() == theirs.num_subgraphs() == 3
    for subgraph in range(3):
        np.testing.assert_equal(mine.get_tensor_details(subgraph), theirs.get_tensor_details(subgraph))


def test_errors(litert, interpreter, tmp_path):
    (image, scores), images = ends(interpreter), np.zeros((1, 32, 32, 3), np.float32)
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    with pytest.raises(ValueError, match="allocate_tensors"):
        interpreter.set_tensor(image, images)
    with pytest.raises(ValueError, match="allocate_tensors"):
        interpreter.get_tensor(scores)
    interpreter.allocate_tensors()
    for wrong in (images.astype(np.float64), images[0], images[:, 1:]):
        with pytest.raises(ValueError):
            interpreter.set_tensor(image, wrong)
    with pytest.raises(ValueError):
        interpreter.get_tensor(999)
    interpreter.resize_tensor_input(image, [1, 32, 32, 5])
    with pytest.raises(RuntimeError):
        interpreter.allocate_tensors()
    for arguments in ({}, {"model_path": str(tmp_path / "absent")}, {"model_content": b"not a model at all"}):
        with pytest.raises(ValueError):
            litert.Interpreter(**arguments)


def test_state_lasts_until_it_is_reset(litert):
    interpreter = litert.Interpreter(model_content=accumulator())
    x, y = ends(interpreter)

    def add(number):
        interpreter.allocate_tensors()
        interpreter.set_tensor(x, np.float32([[number]]))
        interpreter.invoke()
        return interpreter.get_tensor(y).item()

    assert [add(1), add(2), add(4)] == [1, 3, 7]
    interpreter.reset_all_variables()
    assert add(5) == 5
    assert interpreter.get_signature_runner()(x=np.float32([[1]]))["total"].item() == 6


def test_signatures(litert):
    writer = Writer()
    for key, subgraph, op in [("negate", writer, "NEG"), ("square", writer.subgraph(), "SQUARE")]:
        x = subgraph.input(f"{key}_x:0", (None,))
        subgraph.output(y := subgraph.op(op, x, shape=(None,)))
        writer.signature(key, subgraph, {"x": x}, {"y": y})
    interpreter = litert.Interpreter(model_content=writer.to_bytes())
    assert interpreter.get_signature_list() == {
        key: {"inputs": ["x"], "outputs": ["y"]} for key in ("negate", "square")
    }
    assert interpreter.num_subgraphs() == 2
    negate, square = map(interpreter.get_signature_runner, ["negate", "square"])
    assert square.get_input_details()["x"]["name"] == "square_x:0"
    assert square(x=np.float32([2, 3]))["y"].tolist() == [4, 9]
    assert negate(x=np.float32([1, 2, 3]))["y"].tolist() == [-1, -2, -3]
    for wrong in (interpreter.get_signature_runner, lambda: interpreter.get_signature_runner("cube"), negate):
        with pytest.raises(ValueError):
            wrong()


def test_inner_tensors_and_weights(litert, tflite_classifier, rng):
    kernels = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(
        tflite_classifier, experimental_op_resolver_type=kernels, experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(ends(interpreter)[0], rng.random((1, 32, 32, 3), np.float32))
    interpreter.invoke()
    indices = {details["name"]: details["index"] for details in interpreter.get_tensor_details()}
    vector, scores = (interpreter.get_tensor(indices[name]) for name in ("vector", "scores"))
    matrix, bias = (interpreter.get_tensor(indices["scores"] + offset) for offset in (1, 2))
    np.testing.assert_allclose(scores, vector @ matrix.T + bias, atol=1e-5)


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "ssd_mobilenet_v1_coco_uint8", "tflm_mnist_lstm_f32"])
def test_details_are_litert_s(corpus, name):
    theirs, mine = (module.Interpreter(str(corpus / "tflite" / f"{name}.tflite")) for module in (real, ours))
    np.testing.assert_equal(
        mine.get_tensor_details(), theirs.get_tensor_details()[: len(mine.get_tensor_details())]
    )
    theirs.allocate_tensors(), mine.allocate_tensors()
    np.testing.assert_equal(mine.get_input_details(), theirs.get_input_details())
    np.testing.assert_equal(mine.get_output_details(), theirs.get_output_details())
    assert mine.get_signature_list() == theirs.get_signature_list()


def test_a_delegate_is_refused_as_a_missing_one_is():
    with pytest.raises(ValueError, match="libedgetpu"):
        ours.load_delegate("libedgetpu.so.1")
