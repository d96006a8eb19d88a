import stat
import struct
import unicodedata
import zipfile

import numpy as np
import pytest

import nnjit
from nnjit import limits
from nnjit.compiler.formats.detect import open_model
from nnjit.sources.package_folder import pack_folder
from nnjit.types import Settings
from tests.nnpackage_writer import as_folder, as_zip, features, head, package_files
from tests.tflite_cases import case, f, lstm_operands
from tests.tflite_writer import TANH, options

X = np.float32([[-1.3, 0.26, 2], [0.7, -0.04, 1.11]])
both_backends = pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])


def assert_runs(source, backends=None):
    outputs = nnjit.load(source, backends).run({"x": X})
    assert list(outputs) == ["y", "negated"]
    np.testing.assert_allclose(outputs["y"], X * X + 1, 1e-6)
    np.testing.assert_array_equal(outputs["negated"], -X)


@both_backends
def test_a_folder_and_a_zip_run_alike(tmp_path, backends):
    assert_runs(as_folder(package_files(), tmp_path), backends)
    assert_runs(as_zip(package_files()), backends)


@both_backends
@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (("int8", (0.02, -100)), ("float32", None)),
        (("float32", None), ("uint8", (0.017, 3))),
        (("int8", (0.02, -100)), ("int8", (0.02, -100))),
        (("int8", (0.02, -100)), ("int8", (0.047, -100))),
        (("int8", (0.02, -100)), ("int8", (0.02, -7))),
        (("int8", (0.02, 0)), ("uint8", (0.02, 0))),
    ],
    ids=["dequantise", "quantise", "same", "scale", "zero point", "type"],
)
def test_a_package_equals_its_models_run_in_turn(backends, sent, received):
    first, second = features(*sent), head(*received)
    between = nnjit.load(first, backends).run(X)["y"]
    if sent[1]:
        between = (between.astype("f") - sent[1][1]) * np.float32(sent[1][0])
    if received[1]:
        between = (np.rint(between / received[1][0]) + received[1][1]).astype(received[0])
    expected = nnjit.load(second, backends).run([between, between])["y"]
    package = as_zip(package_files() | {"features.tflite": first, "head.circle": second})
    np.testing.assert_allclose(nnjit.load(package, backends).run(X)["y"], expected, 1e-6)


def test_models_run_in_dependency_order():
    connect = [{"from": "1:0:0", "to": ["0:0:0"]}, {"from": "1:0:0", "to": ["0:0:1"]}]
    changes = {"pkg_inputs": ["1:0:0"], "pkg_outputs": ["0:0:0", "1:0:1"], "model_connect": connect}
    assert_runs(as_zip(package_files(models=["head.circle", "features.tflite"], model_types=None, **changes)))


def test_names_that_clash_get_their_model_s_number():
    net = nnjit.load(as_zip(package_files(pkg_outputs=["0:0:0", "1:0:0"])))
    assert [info.name for info in net.outputs] == ["0:y", "1:y"]
    inner = net.run(X, outputs=["0:inner", "1:inner"])
    np.testing.assert_allclose(list(inner.values()), [abs(X), X * X], 1e-6)


def test_without_inputs_and_outputs_a_package_is_its_first_model():
    files = package_files(pkg_inputs=None, pkg_outputs=None, model_connect=None, major_version=1, other=[])
    np.testing.assert_array_equal(nnjit.load(as_zip(files)).run(X)["y"], abs(X))


def test_each_model_keeps_its_own_state():
    lstm = case("LSTM", *lstm_operands(f(2, 5), 2), o=options("LSTM", fusedActivationFunction=TANH))
    data, connect = lstm.writer().to_bytes(), [{"from": "0:0:0", "to": ["1:0:0"]}]
    files = package_files(models=["lstm"] * 2, model_types=None, pkg_outputs=["1:0:0"], model_connect=connect)
    package, *parts = (
        nnjit.load(model).execution() for model in (as_zip(files | {"lstm": data}), data, data)
    )

    def step(execution, x):
        execution.set_input(0, x)
        return execution.run()["y0"].copy()

    for x in lstm.inputs * 3:
        np.testing.assert_allclose(step(package, x), step(parts[1], step(parts[0], x)), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"models": []}, "lists no models"),
        ({"models": "head.circle"}, "must be a list of strings"),
        ({"models": ["features.tflite", "gone.circle"]}, "no file 'gone.circle'"),
        ({"models": ["features.tflite", "metadata/MANIFEST"]}, "neither a TFLite nor a Circle"),
        ({"models": ["features.tflite", "../head.circle"]}, "leads outside"),
        ({"models": ["features.tflite", "/head.circle"]}, "leads outside"),
        ({"configs": ["..\\..\\run.cfg"]}, "leads outside"),
        ({"model_types": ["tflite"]}, "2 models but 1 types"),
        ({"pkg_inputs": ["0:1:0"]}, "not an address"),
        ({"pkg_outputs": ["1:0:1"]}, "address 1:0:1 does not exist"),
        ({"pkg_inputs": ["0:0:0", "2:0:0"]}, "address 2:0:0 does not exist"),
        ({"pkg_inputs": ["0:0:0", "1:0:1"]}, r"input 1:0:1 \('z'\) has 2 sources"),
        ({"model_connect": [{"from": "0:0:0", "to": ["1:0:0"]}]}, "input 1:0:1 .* has 0 sources"),
        ({"model_connect": [{"to": ["1:0:0"]}]}, "not an address"),
        (
            {
                "pkg_inputs": ["1:0:1"],
                "model_connect": [{"from": "0:0:0", "to": ["1:0:0"]}, {"from": "1:0:0", "to": ["0:0:0"]}],
            },
            "form a cycle",
        ),
    ],
)
def test_an_inconsistent_manifest_is_refused(tmp_path, changes, problem):
    files = package_files(**changes)
    for source in (as_zip(files), as_folder(files, tmp_path)):
        with pytest.raises(nnjit.ModelError, match=problem):
            nnjit.load(source)


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (head(shape=(3, 2)), r"has the shape \[2, 3\], but input 1:0:0 takes \[3, 2\]"),
        (head("int32"), "edge 0:0:0->1:0:0"),
    ],
    ids=["shape", "type"],
)
def test_an_edge_s_ends_must_fit(second, problem):
    with pytest.raises(nnjit.ModelError, match=problem):
        nnjit.load(as_zip(package_files() | {"head.circle": second}))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [({"major_version": "2"}, "major version '2'"), ({"model_types": ["tflite", "tvn"]}, "'tvn'")],
)
def test_other_versions_and_vendor_binaries_are_refused(changes, problem):
    with pytest.raises(nnjit.UnsupportedError, match=problem):
        nnjit.load(as_zip(package_files(**changes)))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("# nothing\nOTHER=1\nNUM_THREADS=-1\nFP16_ENABLE=0", Settings()),
        ("\ufeff BACKENDS = bcq; ruy;xnnpack # fast\r\nNUM_THREADS=3\r\n", Settings(("cpu",), 3)),
        ("backends='cpu'\nNum_Threads=2\nFP16_ENABLE='0'", Settings(("cpu",), 2)),
        ("BACKENDS=acl_cl;cpu\nFP16_ENABLE=1", Settings(("cuda", "opencl", "cpu"), None, "float16")),
    ],
)
def test_only_the_first_config_counts(config, settings):
    files = package_files(configs=["run.cfg", "other.cfg"]) | {"metadata/other.cfg": b"NUM_THREADS=7"}
    package = as_zip(files | {"metadata/run.cfg": config.encode()})
    assert open_model(package).settings == settings
    assert_runs(package, ["reference"])


def test_a_config_with_an_absent_gpu_falls_back():
    assert_runs(as_zip(package_files(configs=["run.cfg"]) | {"metadata/run.cfg": b"BACKENDS=acl_cl"}))


def test_archives_as_macos_and_windows_write_them():
    files = package_files(models=["./features.tflite", "tête.circle"])
    files["te\N{COMBINING CIRCUMFLEX ACCENT}te.circle"] = files.pop("head.circle")
    files["metadata/MANIFEST"] = b"\xef\xbb\xbf" + files["metadata/MANIFEST"].replace(b"\n", b"\r\n")
    extras = {
        "__MACOSX/metadata/MANIFEST": b"\0\5\x16\7",
        "net/.DS_Store": b"",
        "net/": b"",
        "net/custom_op/x.so": b"",
    }
    assert_runs(as_zip({f"net/{name}": content for name, content in files.items()} | extras))
    assert_runs(as_zip({name.replace("/", "\\"): content for name, content in files.items()}))


@pytest.mark.parametrize("listed", ["NFC", "NFD"])
@pytest.mark.parametrize("stored", ["NFC", "NFD"])
def test_a_folder_s_names_may_have_either_unicode_form(tmp_path, listed, stored):
    files = package_files(models=["features.tflite", unicodedata.normalize(listed, "ma tête.circle")])
    files[unicodedata.normalize(stored, "ma tête.circle")] = files.pop("head.circle")
    assert_runs(as_folder(files, tmp_path / "мой пакет"), ["reference"])


def test_nothing_leads_out_of_a_zip():
    with pytest.raises(nnjit.ModelError, match="leads outside"):
        nnjit.load(as_zip(package_files() | {"../other": b""}))
    files, link = package_files(), zipfile.ZipInfo("head.circle")
    link.external_attr = stat.S_IFLNK << 16
    del files["head.circle"]
    with pytest.raises(nnjit.ModelError, match="is a link"):
        nnjit.load(as_zip(files | {link: b"../head.circle"}))


def test_a_link_may_not_leave_a_folder(tmp_path):
    folder = as_folder(package_files(), tmp_path / "package")
    link = folder / "head.circle"
    link.symlink_to(link.rename(folder / "inside"))
    assert_runs(folder)
    link.unlink()
    link.symlink_to((folder / "inside").rename(tmp_path / "outside"))
    with pytest.raises(nnjit.ModelError, match="leads outside"):
        nnjit.load(folder)


def test_equal_folders_pack_to_equal_bytes(tmp_path):
    first, second = as_folder(package_files(), tmp_path / "a"), as_folder(package_files(), tmp_path / "b")
    (second / "unrelated").write_text("not named in the manifest")
    assert pack_folder(first) == pack_folder(second)


def test_an_entry_that_unpacks_past_the_limit_is_not_read():
    data = bytearray(as_zip(package_files()))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, limits.UNPACKED_BYTES.most - 2)
    with pytest.raises(nnjit.UnsupportedError, match="unpacked"):
        nnjit.load(bytes(data))
