"""A package of two models, the second with other quantisation, and ways to store a package."""

import io
import json
import zipfile

import numpy as np

from tests.tflite_writer import Writer

MANIFEST = {
    "major-version": "1",
    "minor-version": "3",
    "patch-version": "0",
    "models": ["features.tflite", "head.circle"],
    "model-types": ["tflite", "circle"],
    "pkg-inputs": ["0:0:0"],
    "pkg-outputs": ["1:0:0", "0:0:1"],
    "model-connect": [{"from": "0:0:0", "to": ["1:0:0", "1:0:1"]}],
}


def features(dtype="float32", quantization=None):
    """x -> (|x|, -x)"""
    writer = Writer()
    x = writer.input("x", (2, 3))
    size = writer.op("ABS", x, name="inner")
    size = writer.op("QUANTIZE", size, name="y", shape=(2, 3), dtype=dtype, quantization=quantization)
    writer.output(size, writer.op("NEG", x, name="negated", shape=(2, 3)))
    return writer.to_bytes()


def head(dtype="float32", quantization=None, shape=(2, 3)):
    """(x, z) -> x * z + 1"""
    writer = Writer(circle=True)
    x, z = (writer.op("DEQUANTIZE", writer.input(name, shape, dtype, quantization)) for name in "xz")
    writer.output(
        writer.op("ADD", writer.op("MUL", x, z, name="inner"), np.float32([1]), name="y", shape=shape)
    )
    return writer.to_bytes()


def package_files(**changes):
    """The files by path. `changes` go into the manifest, with "_" for "-"; `None` removes a field."""
    fields = MANIFEST | {key.replace("_", "-"): value for key, value in changes.items()}
    manifest = json.dumps({key: value for key, value in fields.items() if value is not None}, indent=1)
    return {"metadata/MANIFEST": manifest.encode(), "features.tflite": features(), "head.circle": head()}


def as_zip(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, content, compression)
    return data.getvalue()


def as_folder(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
