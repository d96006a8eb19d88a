"""Paths as people on Windows write them."""

import os
import shutil
from pathlib import Path

import pytest

import nnjit
from tests.windows.support import Product

PRODUCT = Product(size=8)


@pytest.mark.parametrize("name", ["Program Files (x86)", "modèles 模型 🙂", "100% [new] #1 & 'more'"])
def test_unusual_names_for_the_model_its_data_and_the_cache(tmp_path, monkeypatch, name):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / name / "cache"))
    path = PRODUCT.save(tmp_path / name / f"{name}.onnx", external=f"{name}.data")
    for is_cached in (False, True):
        with nnjit.load(str(path)) as net:
            PRODUCT.check(net)
            assert net.cached == is_cached


SPELLINGS = {
    "backslashes": str,
    "slashes": Path.as_posix,
    "upper case": lambda path: str(path).upper(),
    "relative": lambda path: rf"..\{path.parent.name}\.\{path.name}",
    "no drive": lambda path: str(path)[2:],
    "from the drive's current folder": lambda path: path.drive + path.name,
    "extended": lambda path: rf"\\?\{path}",
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_one_path(tmp_path, monkeypatch, spell):
    path = PRODUCT.save(tmp_path / "model.onnx", external="data/weights")
    monkeypatch.chdir(tmp_path)
    with nnjit.load(spell(path)) as net:
        PRODUCT.check(net)


def test_external_data_that_was_named_with_a_backslash(tmp_path):
    path = PRODUCT.save(tmp_path / "model.onnx", external=r"data\weights")
    for _ in range(2):
        with nnjit.load(path) as net:
            PRODUCT.check(net)


@pytest.mark.parametrize("spelling", ["parent", "absolute", "no drive"])
def test_external_data_cannot_leave_the_folder(tmp_path, spelling):
    outside = str(tmp_path / "outside")
    location = {"parent": r"..\outside", "absolute": outside, "no drive": outside[2:]}[spelling]
    path = PRODUCT.save(tmp_path / "models/model.onnx", external=location)
    assert os.path.isfile(outside)
    with pytest.raises(nnjit.ModelError, match="outside"):
        nnjit.load(path)


def test_a_package_folder_whose_manifest_has_windows_line_ends(tmp_path):
    case = Path(__file__).parents[1] / "cases/tflite-pools-same-padding/model.tflite"
    (package := tmp_path / "mon paquet é/metadata").mkdir(parents=True)
    shutil.copy(case, package.parent / "modèle.tflite")
    manifest = '{"major-version": "1",\n"models": ["modèle.tflite"],\n"model-types": ["tflite"]}\n'
    (package / "MANIFEST").write_text(manifest, encoding="utf-8")
    with nnjit.load(package.parent) as net, nnjit.load(case) as plain:
        assert net.outputs == plain.outputs


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent é"):
        nnjit.load(tmp_path / "absent é.onnx")
