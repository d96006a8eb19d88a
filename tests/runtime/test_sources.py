"""Models from file objects and from the Hugging Face Hub."""

import io
import sys
import zipfile

import numpy as np
import onnx
import pytest

import nnjit
from tests.sample_models import onnx_model

WEIGHTS = np.arange(64, dtype=np.float32)
COMMIT = "0123abcd" * 5


def save_model(path, location=None):
    model = onnx_model("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=WEIGHTS)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(location), location=location, size_threshold=0)
    return path


def assert_works(network):
    np.testing.assert_array_equal(network.run(np.ones(64, np.float32))["y"], WEIGHTS + 1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the download, with the hub's cache layout: each file is a link to a blob elsewhere."""
    requests = []

    def hf_hub_download(repository, file, revision, repo_type="model"):
        requests.append((repo_type, repository, file, revision))
        link = tmp_path / "snapshots" / COMMIT / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to((tmp_path / "remote" / file).resolve(strict=True))
        return str(link)

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", hf_hub_download)
    return requests


def test_file_objects(tmp_path):
    with open(save_model(tmp_path / "split.onnx", "weights.bin"), "rb") as file:
        assert_works(nnjit.load(file))
    stream = io.BytesIO(b"header" + save_model(tmp_path / "whole.onnx").read_bytes())
    stream.seek(6)
    assert_works(nnjit.load(stream))
    with open(tmp_path / "whole.onnx") as file, pytest.raises(nnjit.InputError, match="binary mode"):
        nnjit.load(file)


def test_an_archive_entry_reads_nothing_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("models.zip", "w") as archive:
        archive.write(save_model(tmp_path / "split.onnx", "weights.bin"), "split.onnx")
    with zipfile.ZipFile("models.zip") as archive, pytest.raises(nnjit.Error, match=r"weights\.bin"):
        nnjit.load(archive.open("split.onnx"))


@pytest.mark.parametrize("location", ["model.onnx_data", "w" * 150], ids=["short name", "long name"])
def test_external_data_comes_from_the_same_commit(hub, tmp_path, location):
    save_model(tmp_path / "remote/onnx/model.onnx", location)
    assert_works(nnjit.load("hf://owner/repo@refs%2Fpr%2F1/onnx/model.onnx"))
    assert [request[2:] for request in hub] == [
        ("onnx/model.onnx", "refs/pr/1"),
        (f"onnx/{location}", COMMIT),
    ]


@pytest.mark.parametrize(
    ("address", "kind", "revision"),
    [
        ("owner/repo", "model", None),
        ("owner/repo@v1.0", "model", "v1.0"),
        ("owner/repo@refs/pr/3", "model", "refs/pr/3"),
        ("models/owner/repo", "model", None),
        ("datasets/owner/repo@refs/pr/3", "dataset", "refs/pr/3"),
        ("spaces/owner/repo", "space", None),
    ],
)
def test_addresses_mean_what_they_do_to_the_hub(hub, tmp_path, address, kind, revision):
    save_model(tmp_path / "remote/onnx/model@2.onnx", "data")
    assert_works(nnjit.load(f"hf://{address}/onnx/model@2.onnx"))
    assert hub == [
        (kind, "owner/repo", "onnx/model@2.onnx", revision),
        (kind, "owner/repo", "onnx/data", COMMIT),
    ]


def test_external_data_cannot_leave_the_folder(hub, tmp_path):
    path = save_model(tmp_path / "remote/onnx/model.onnx", "aa-weights")
    path.write_bytes(path.read_bytes().replace(b"aa-weights", b"../weights"))
    with pytest.raises(nnjit.ModelError, match="not in the model's folder"):
        nnjit.load("hf://owner/repo/onnx/model.onnx")
    assert len(hub) == 1


def test_failures_name_the_cause(hub, monkeypatch):
    for address in ("", "owner", "owner/repo", "owner/repo@refs/pr/3", "buckets/owner/name/model.onnx"):
        with pytest.raises(nnjit.InputError, match="hf://owner/repo/path"):
            nnjit.load(f"hf://{address}")
    with pytest.raises(OSError, match="cannot get hf://owner/repo/absent"):
        nnjit.load("hf://owner/repo/absent")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nnjit.UnsupportedError, match="huggingface_hub"):
        nnjit.load("hf://owner/repo/model.onnx")
