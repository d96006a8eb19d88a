from pathlib import Path

import numpy as np
import pytest

import nnjit
from tests.local_ray import ray_program
from tests.sample_models import assert_classified, onnx_model

Predictor = pytest.importorskip("nnjit.ray").Predictor


def predictor(graph, **options):
    return Predictor(onnx_model(graph).SerializeToString(), **options)


@pytest.mark.parametrize("batch", ["n", 1, 2, 8])
@pytest.mark.parametrize("rows", [1, 5])
def test_any_number_of_rows_fits_any_batch_size(batch, rows, rng):
    predict = predictor(
        f"g (float[{batch}, 2] x) => (float[{batch}, 2] y) {{ y = Neg(x) }}", columns={"x": "pair"}
    )
    pairs = rng.random((rows, 2), np.float32)
    np.testing.assert_equal(
        predict({"id": np.arange(rows), "pair": pairs}), {"id": np.arange(rows), "y": -pairs}
    )


def test_refusals():
    graph = "g (float[n] x) => (float[1] y) { y = ReduceSum(x) }"
    with pytest.raises(nnjit.InputError, match="no input 'z'"):
        predictor(graph, columns={"z": "x"})
    with pytest.raises(nnjit.InputError, match="no column 'x'"):
        predictor(graph)({"z": np.ones(3)})
    with pytest.raises(nnjit.InputError, match="not a row for each of 3"):
        predictor(graph)({"x": np.ones(3)})


@pytest.mark.slow
def test_every_row_arrives_once_though_an_actor_dies(onnx_classifier, tmp_path, rng):
    images = rng.random((96, 3, 32, 32), np.float32)
    np.save(tmp_path / "images.npy", images)
    with ray_program(Path(__file__).with_name("ray_job.py"), onnx_classifier, tmp_path) as job:
        job.communicate()
        assert job.returncode == 0
    rows = dict(np.load(tmp_path / "rows.npz"))
    assert sorted(rows["id"]) == list(range(96))
    assert_classified(rows["scores"], images[rows["id"]])
    assert set(rows["pid"]) - {int((tmp_path / "killed").read_text())}
    assert rows["threads"] == 3
