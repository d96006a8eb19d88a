"""One program for onert and for the drop-in."""

import importlib

import numpy as np
import pytest

import nnjit.compat.onert as ours
from tests.sample_models import assert_classified

NATIVE = {"onert": "onert.native.libnnfw_api_pybind", ours.__name__: f"{ours.__name__}.native"}


@pytest.fixture(params=list(NATIVE), ids=["real", "drop-in"])
def onert(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def native(onert):
    return importlib.import_module(NATIVE[onert.__name__])


@pytest.fixture
def session(onert, tflite_classifier):
    return onert.infer.session(str(tflite_classifier), "trix;cpu")


def described(infos):
    return [(info.dtype, info.rank, info.dims) for info in infos]


def test_infer(session, rng):
    assert described(session.get_inputs_tensorinfo()) == [("float32", 4, [-1, 32, 32, 3])]
    assert described(session.get_outputs_tensorinfo()) == [("float32", 2, [-1, 10])]
    batches = [rng.random((batch, 32, 32, 3)) for batch in (1, 3, 3)]
    results = [session.infer([images]) for images in batches]
    for images, (scores,) in zip(batches, results, strict=True):
        assert_classified(scores, np.float32(images).transpose(0, 3, 1, 2))
    assert session.input_tensorinfo(0).dims == [3, 32, 32, 3] and session.outputs is results[-1]
    assert (session.input_size(), session.session.output_size()) == (1, 1)


def test_measuring(session):
    first, second = (session.infer([np.zeros((1, 32, 32, 3))], measure=True)[1] for _ in range(2))
    assert [*first] == ["prepare_time_ms", *second]
    assert [*second] == ["input_time_ms", "run_time_ms", "output_time_ms"] and second["run_time_ms"] > 0


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_step_by_step(native, session, rng, layout):
    if layout == "NCHW" and native.__name__.startswith("onert"):
        pytest.skip("onert 0.1 permutes by the wrong dimensions, and reads beyond the buffer")
    info = session.input_tensorinfo(0)
    info.dims = [2, 32, 32, 3]
    session.set_input_tensorinfo(0, info)
    session.set_prepare_config(native.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()
    session.set_input_layout(0, layout)
    assert session.output_tensorinfo(0).dims == [2, 10]
    buffer = np.zeros(2 * 3072, np.float32)
    session.set_input(0, buffer)
    for steps in ([session.run], [session.run_async, session.wait]):
        images = rng.random((2, 3, 32, 32), np.float32)
        buffer[:] = images.transpose(*map("NCHW".index, layout)).ravel()
        for step in steps:
            step()
        assert_classified(session.get_output(0), images)


def test_errors(onert, native, session, tflite_classifier, tmp_path):
    errors, images = native.exception, np.zeros((1, 32, 32, 3), np.float32)
    for error, wrong in [
        (errors.OnertError, lambda: onert.infer.session(str(tmp_path / "absent.tflite"))),
        (errors.OnertError, lambda: onert.infer.session(str(tflite_classifier), "npu").infer([images])),
        (errors.OnertError, lambda: session.input_tensorinfo(1)),
        (errors.OnertInvalidStateError, session.run),
        (errors.OnertInvalidStateError, lambda: session.get_output(0)),
        (ValueError, lambda: session.infer([])),
    ]:
        with pytest.raises(error):
            wrong()
    session.prepare()
    with pytest.raises(errors.OnertInvalidStateError):
        session.prepare()
    with pytest.raises(errors.OnertError):
        session.run()


@pytest.mark.parametrize(
    ("name", "tolerance"), [("tflite/mlperf_ad01_f32.tflite", 1e-3), ("tflite/movie_review_f32.tflite", 1e-6)]
)
def test_models_give_onert_s_results(corpus, name, tolerance):
    sessions = [module.infer.session(str(corpus / name)) for module in (pytest.importorskip("onert"), ours)]
    theirs, mine = (described(session.get_inputs_tensorinfo()) for session in sessions)
    assert mine == theirs
    expected, found = (session.infer([np.ones(np.abs(dims)) for *_, dims in mine]) for session in sessions)
    np.testing.assert_allclose(found, expected, atol=tolerance)
