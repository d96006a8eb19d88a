import gzip
import io
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

import nnjit
from nnjit.compiler.formats.detect import open_model
from tests.onnx_writer import single
from tests.tflite_cases import case, f


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    def save(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, b"")

    return written(save)


NOT_MODELS = [
    (b"", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
    (b"\n<!DOCTYPE html><html>", "HTML"),
    (b'\xef\xbb\xbf{"error": "not found"}', "JSON"),
    ("Entry not found \N{EM DASH} sorry\r\n".encode(), "is text"),
    (pickle.dumps({}, 2), "pickle"),
    (struct.pack("<Q", 9) + b'{"w": {}}', "safetensors"),
    (b"GGUF\3\0\0\0", "GGUF"),
    (b"\x89HDF\r\n\x1a\n\0", "Keras"),
    (gzip.compress(b"model"), "gzip"),
    (bytes(5000), "only zeros"),
    (written(lambda file: np.save(file, [1])), "NumPy array"),
    (written(lambda file: np.savez(file, [1])), "NumPy archive"),
    *[
        (written(lambda file, kind=kind: Image.new("RGB", (2, 2)).save(file, kind)), "image")
        for kind in ("png", "jpeg", "bmp")
    ],
    (zipped("archive/data.pkl"), "PyTorch checkpoint"),
    (zipped("notes.txt"), "no metadata/MANIFEST"),
    (zipped("metadata/MANIFEST")[:-9], "truncated"),
    (case("NEG", f(2)).writer().to_bytes()[:60], "truncated"),
]


@pytest.mark.parametrize(("data", "verdict"), NOT_MODELS, ids=[verdict for _, verdict in NOT_MODELS])
def test_a_file_that_is_no_model_is_told_apart(data, verdict):
    with pytest.raises(nnjit.ModelError, match=f"^net.onnx .*{verdict}"):
        open_model(data, label="net.onnx")


@pytest.mark.parametrize(("circle", "format"), [(False, "tflite"), (True, "circle")])
def test_the_content_decides_the_format(tmp_path, circle, format):
    path = tmp_path / "my модель.ONNX"
    path.write_bytes(case("NEG", f(1)).writer(circle=circle).to_bytes())
    assert open_model(memoryview(path.read_bytes())).format == format
    assert nnjit.load(path).run(np.float32([2])) == {"y0": -2}


@pytest.mark.parametrize(
    "model",
    [case("NEG", f(1)).writer().to_bytes(), single("Add", [np.float32([1])] * 2)[0]],
    ids=["tflite", "onnx"],
)
def test_a_plain_model_loads_without_the_packages_that_are_slow_to_import(tmp_path, model):
    (tmp_path / "model").write_bytes(model)
    program = "import sys, nnjit; nnjit.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True).split()
    assert not {"onnx", "ml_dtypes", "flatbuffers"} & set(modules)
