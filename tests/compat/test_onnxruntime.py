"""One program for ONNX Runtime and for the drop-in, and then what only the drop-in does."""

import gc
import importlib
import json
import pickle
import queue
import threading
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnjit
import nnjit.compat.onnxruntime as ours
from tests.sample_models import assert_classified, onnx_model
from tests.shipped_models import STREAMS

ERRORS = {
    "onnxruntime": "onnxruntime.capi.onnxruntime_pybind11_state",
    ours.__name__: f"{ours.__name__}.errors",
}
TWO_WAYS = """g (float[n, 2] x, float[2] w) => (float[n, 2] sum, float[n, 2] product) <float[2] w = {1, 2}> {
    sum = Add(x, w)  product = Mul(x, w)
}"""
X = np.float32([[10, 20]])


@pytest.fixture(params=list(ERRORS), ids=["real", "drop-in"])
def ort(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def errors(ort):
    return importlib.import_module(ERRORS[ort.__name__])


@pytest.fixture
def session(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    return ort.InferenceSession(onnx_model(TWO_WAYS).SerializeToString(), options)


def listed(arrays):
    return [np.asarray(array).tolist() for array in arrays]


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_a_usual_program(ort, onnx_classifier, rng):
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(
        onnx_classifier, sess_options=options, providers=[("CPUExecutionProvider", {})]
    )
    assert (
        session.get_providers() == ["CPUExecutionProvider"]
        and "CPUExecutionProvider" in ort.get_available_providers()
    )
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    for batch in (1, 3):
        images = rng.random((batch, 3, 32, 32), np.float32)
        assert_classified(*session.run(None, {session.get_inputs()[0].name: images}), images)


def test_descriptions(ort):
    model = onnx_model(
        """g (double[n, ?, 2] a, seq(int64[2]) s, optional(float16[2]) p, string t, bool[1] w)
        => (double[n, ?, 2] y) <bool[1] w = {1}> { y = Neg(a) }"""
    )
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 5)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert described(session.get_inputs()) == [
        ("a", "tensor(double)", [5, None, 2]),
        ("s", "seq(tensor(int64))", []),
        ("p", "optional(tensor(float16))", [2]),
        ("t", "tensor(string)", []),
    ]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(bool)", [1])]


def test_metadata(ort):
    model = onnx_model(TWO_WAYS)
    model.producer_name, model.domain, model.model_version, model.doc_string = (
        "maker",
        "org.example",
        7,
        "about",
    )
    model.graph.doc_string = "about g"
    entries = {"version": "8.1", "producer_name": "another", "names": "{0: 'cat'}"}
    onnx.helper.set_model_props(model, entries)
    meta = ort.InferenceSession(model.SerializeToString()).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.version, meta.description) == (
        "maker",
        "org.example",
        7,
        "about",
    )
    assert (meta.graph_name, meta.graph_description, meta.custom_metadata_map) == ("g", "about g", entries)


def test_outputs_are_chosen_by_name(session):
    assert described(session.get_outputs())[0] == ("sum", "tensor(float)", ["n", 2])
    assert listed(session.run([], {"x": X})) == [[[11, 22]], [[10, 40]]]
    assert listed(session.run(["product", "sum"], {"x": X})) == [[[10, 40]], [[11, 22]]]
    assert listed(session.run(["sum"], {"x": [[1, 1]], "w": np.float32([5, 6])})) == [[[6, 7]]]
    session.set_providers(["CPUExecutionProvider"])
    assert listed(session.run(["sum"], {"x": X})) == [[[11, 22]]]


def test_errors(ort, errors, session, tmp_path):
    for names, feed in [
        (["nothing"], {"x": X}),
        (None, {"x": X[0]}),
        (None, {"x": X.astype(int)}),
        (None, {"x": X, "z": X}),
    ]:
        with pytest.raises(errors.InvalidArgument):
            session.run(names, feed)
    with pytest.raises(ValueError, match="'x'"):
        session.run(None, {})
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(str(tmp_path / "absent.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"\x08\xff\xff")
    with pytest.raises(TypeError):
        ort.InferenceSession(3)
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1


def test_terminate(ort, errors, session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert listed(session.run(["sum"], {"x": X}, options)) == [[[11, 22]]]


def test_terminate_ends_a_run_in_flight(ort, errors):
    model = onnx_model("""g (int64 trips, float[1] x) => (float[1] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool on, float[1] a) => (bool more, float[1] c) {
            more = Identity(on)  c = Sin(a)
        }>
    }""")
    session, options = ort.InferenceSession(model.SerializeToString()), ort.RunOptions()
    feed = {"trips": np.array(1), "x": np.float32([0])}
    assert listed(session.run(None, feed, options)) == [[0]]
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {**feed, "trips": np.array(2**62)}, options)


WEIGHTED = "g (float[n, 2] x) => (float[n, 2] y) { s = Add(x, w)  y = Mul(s, v) }"


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights w and v lie in weights.bin."""
    model = onnx_model(WEIGHTED)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32([1, 2]), name) for name in "wv")
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return tmp_path / "m.onnx"


def test_add_initializer(ort, external):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([5, 6]))
    options.add_initializer("w", value)
    options.add_initializer("of another model", value)
    assert listed(ort.InferenceSession(external, options).run(None, {"x": X})) == [[[15, 52]]]
    assert listed(ort.InferenceSession(external).run(None, {"x": X})) == [[[11, 44]]]


def test_external_initializers_from_memory(ort, external):
    weights, model = np.float32([3, 4, 5, 6]), external.read_bytes()
    external.with_name("weights.bin").unlink()
    by_name, by_file = ort.SessionOptions(), ort.SessionOptions()
    values = [*map(ort.OrtValue.ortvalue_from_numpy, weights.reshape(2, 2))]
    by_name.add_external_initializers(["w", "v"], values)
    by_file.add_external_initializers_from_files_in_memory(["weights.bin"], [weights], [weights.nbytes])
    for options in (by_name, by_file):
        assert listed(ort.InferenceSession(model, options).run(None, {"x": X})) == [[[65, 144]]]


def test_an_initializer_that_is_wrong_or_missing_is_named(external):
    for name, array, problem in [("w", X, r"'w' must be float32\[2\]"), ("w", X[0], "'v' lies in 'weights")]:
        options = ours.SessionOptions()
        options.add_initializer(name, ours.OrtValue.ortvalue_from_numpy(array))
        with pytest.raises(nnjit.ModelError, match=problem):
            ours.InferenceSession(external.read_bytes(), options)


def test_a_missing_provider_warns_and_falls_back(ort, onnx_classifier):
    with pytest.warns(Warning, match="TensorrtExecutionProvider"):
        session = ort.InferenceSession(onnx_classifier, providers=["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_run_async(session):
    calls, wrong = queue.Queue(), X[0]
    session.run_async(["product"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    outputs, data, error = calls.get(timeout=60)
    assert (listed(outputs), data, error) == ([[[10, 40]]], "mine", "")
    session.run_async(["product"], {"x": wrong}, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "x" in error


def test_ort_values(ort, session):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.is_tensor()) == ("cpu", array.ctypes.data, True)
    value.update_inplace(2 * X)
    (result,) = session.run_with_ort_values(["sum"], {"x": value})
    assert result.numpy().tolist() == [[21, 42]]
    assert listed(session.run(["sum"], {"x": result})) == [[[22, 44]]]


def test_io_binding(ort, session):
    x, total = X.copy(), np.zeros((1, 2), np.float32)
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("nothing", x)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.bind_output("product")
    binding.bind_output("sum", "cpu", 0, onnx.TensorProto.FLOAT, total.shape, total.ctypes.data)
    session.run_with_iobinding(binding)
    assert listed(binding.copy_outputs_to_cpu()) == [[[10, 40]], [[11, 22]]]
    x += 1
    session.run_with_iobinding(binding)
    assert total.tolist() == [[12, 23]] and binding.get_outputs()[0].numpy().tolist() == [[11, 42]]

    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("sum", ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_a_bound_output_is_not_copied(monkeypatch):
    session, total = ours.InferenceSession(onnx_model(TWO_WAYS).SerializeToString()), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("sum", ours.OrtValue.ortvalue_from_numpy(total))
    monkeypatch.delattr(ours.OrtValue, "update_inplace")
    session.run_with_iobinding(binding)
    assert total.tolist() == [[11, 22]] and binding.get_outputs()[0].numpy() is total


@pytest.mark.parametrize("wrong", [np.zeros(4, "f"), np.zeros((1, 1), "f"), np.zeros((1, 2), "d")])
def test_a_bound_output_has_the_result_s_shape_and_type(ort, errors, session, wrong):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises((RuntimeError, errors.InvalidArgument)):
        binding.bind_ortvalue_output("sum", ort.OrtValue.ortvalue_from_numpy(wrong))
        session.run_with_iobinding(binding)


def test_a_bound_output_may_overlap_an_input(ort):
    model = onnx_model(
        "g (float[2, 2] x) => (float[4] y) <int64[1] s = {4}> { n = Neg(x)  y = Reshape(n, s) }"
    )
    session, memory = ort.InferenceSession(model.SerializeToString()), np.float32([1, 2, 3, 4])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (2, 2), memory.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, (4,), memory.ctypes.data)
    session.run_with_iobinding(binding)
    assert memory.tolist() == [-1, -2, -3, -4]


def test_profiling(ort, session, tmp_path):
    assert session.end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(onnx_model(TWO_WAYS).SerializeToString(), options)
    session.run(None, {"x": X})
    path = Path(session.end_profiling())
    assert path.parent == tmp_path and '"dur"' in json.dumps(json.loads(path.read_text()))


def test_what_cannot_be_honoured_is_never_silent(onnx_classifier):
    options = ours.SessionOptions()
    for refused in (
        lambda: options.register_custom_ops_library("ops.so"),
        lambda: ours.OrtValue.ortvalue_from_numpy(X, "dml"),
    ):
        with pytest.raises(nnjit.UnsupportedError):
            refused()
    options.optimized_model_filepath = "optimised.onnx"
    with pytest.warns(nnjit.Warning, match="optimized_model_filepath"):
        ours.InferenceSession(onnx_classifier, options)


def test_dropping_a_session_frees_its_network(onnx_classifier):
    network = weakref.ref(ours.InferenceSession(onnx_classifier)._network)
    gc.collect()
    assert network() is None


def test_past_and_present_may_share_a_buffer():
    stream, found = STREAMS["grouped"](), []
    for module in (pytest.importorskip("onnxruntime"), nnjit.compat.onnxruntime):
        session = module.InferenceSession(stream.model.SerializeToString())
        binding, caches = session.io_binding(), np.zeros((2, 1, 2, 200, 8), "f")
        for cache, (result, given) in zip(caches, stream.carry.items(), strict=True):
            binding.bind_ortvalue_input(given, value := module.OrtValue.ortvalue_from_numpy(cache))
            binding.bind_ortvalue_output(result, value)
        outputs = []
        for inputs in stream.runs:
            for name, array in inputs.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            outputs.append(binding.copy_outputs_to_cpu()[-1])
        found.append([np.concatenate(outputs, 1), caches])
    assert binding._carrying
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_repeated_runs_of_a_binding_follow_its_tensors_and_its_changes(ort, session):
    binding, x, sums = session.io_binding(), X.copy(), [np.zeros((1, 2), np.float32) for _ in range(2)]
    binding.bind_cpu_input("x", x)
    for total in sums:
        binding.bind_ortvalue_output("sum", ort.OrtValue.ortvalue_from_numpy(total))
        for _ in range(3):
            x += 1
            session.run_with_iobinding(binding)
            assert listed([total]) == listed(binding.copy_outputs_to_cpu()) == listed([np.add(x, [1, 2])])
    binding.clear_binding_outputs()
    binding.bind_output("product")
    for x in (X, -X):
        binding.bind_cpu_input("x", x)
        for _ in range(2):
            session.run_with_iobinding(binding)
            assert listed(binding.copy_outputs_to_cpu()) == listed([x * [1, 2]])


@pytest.mark.parametrize("count", [1, 3])
def test_a_repeated_run_notices_that_its_output_no_longer_fits(count):
    text = "g (float[3] x, bool[3] keep) => (float[m] y) { y = Compress(x, keep) }"
    session, keep = ours.InferenceSession(onnx_model(text).SerializeToString()), np.arange(3) < 2
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.ones(3, np.float32))
    binding.bind_cpu_input("keep", keep)
    binding.bind_ortvalue_output("y", ours.OrtValue.ortvalue_from_shape_and_type([2], np.float32))
    session.run_with_iobinding(binding)
    keep[:] = np.arange(3) < count
    with pytest.raises(RuntimeError, match="is bound to"):
        session.run_with_iobinding(binding)


def test_options_can_be_pickled():
    options = ours.RunOptions()
    options.terminate, options.logid = True, "mine"
    twin, options.terminate = pickle.loads(pickle.dumps(options)), False
    assert (twin.terminate, twin.logid) == (True, "mine")


def test_a_pickle_from_the_first_release():
    stored = Path(__file__).parents[1] / "stored/onnxruntime-0.pickle"
    session, options = pickle.loads(stored.read_bytes())
    feed = {"x": ours.OrtValue.ortvalue_from_numpy(X)}
    for _ in range(2):
        assert listed(session.run(None, feed, options)) == [[[11, 22]], [[10, 40]]]
        session.set_providers(session.get_providers())
