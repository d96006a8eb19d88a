from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.ml_writer import map_type, node, side_by_side
from tests.sample_models import assert_classified, save_onnx

LABELS = ["zero", "één", "two", "three"]


@pytest.fixture
def subtract(tmp_path):
    return save_onnx(tmp_path / "sub.onnx", "g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }")


@pytest.fixture
def scores(cli):
    """The arguments of a run whose output is [0.1, 0.6, 0.0, 0.3]."""
    np.save("x.npy", np.float32([[0.1, 0.6, 0.0, 0.3]]))
    return "run", save_onnx("id.onnx", "g (float[n, 4] x) => (float[n, 4] y) { y = Identity(x) }"), "x.npy"


def values(result, name="y"):
    return result.json["outputs"][name]["values"]


def test_random_inputs_follow_the_seed(cli, onnx_classifier):
    first, again, other = (
        values(cli("run", onnx_classifier, "--json", f"--seed={s}"), "scores") for s in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize(
    "inputs",
    [
        ["a.npy", "b.npy"],
        ["b=b.npy", "a=a.npy"],
        ["b.npy", "a=a.npy"],
        ["named.npz"],
        ["plain.npz"],
        ["a.npy", "b=2"],
    ],
    ids=" ".join,
)
def test_inputs_by_order_and_by_name(cli, subtract, inputs):
    a, b = np.float32([5]), np.float64([2])
    np.save("a.npy", a), np.save("b.npy", b), np.savez("named.npz", b=b, a=a), np.savez("plain.npz", a, b)
    assert values(cli("run", subtract, *inputs, "--json")) == [3]


def test_an_unnamed_shape_is_for_every_open_input(cli, subtract):
    assert values(cli("run", subtract, "a=3", "b=1", "--shape=3", "--json")) == [2, 2, 2]


def test_says_when_only_some_inputs_are_random(cli, subtract):
    assert cli("run", subtract, "a=1").err == "note: using random values for 'b'\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.npy", "a.npy", "a.npy"], "one input too many"),
        (["c=a.npy"], "names no input"),
        (["--shape=c=3"], "no input 'c'"),
        (["--shape=1,2"], "fits no input"),
        (["--shape=a=-1"], "needs sizes"),
        (["--shape=" + "9" * 20], "nnjit's limit"),
        (["a=1", "b=1", "--shape=" + "9" * 20], "nnjit's limit"),
        (["a=a.npz"], "without a name"),
        (["cut.npy", "a.npy"], "cannot read cut.npy"),
        (["cut.npz"], "cannot read cut.npz"),
        (["objects.npy", "a.npy"], "cannot read objects.npy"),
        (["notes.txt", "a.npy"], "neither a picture nor"),
        (["missing.npy"], "missing.npy: No such file"),
        (["bytes.npy", "a.npy"], "uint8"),
        (["--output=nothing"], "nothing"),
        (["--backends=abacus"], "no backend named 'abacus'"),
        (["--save=no/folder.npz"], "No such file"),
    ],
)
def test_bad_arguments_name_the_cause(cli, subtract, arguments, message):
    np.save("a.npy", np.float32([1, 2])), np.save("bytes.npy", np.uint8([1, 2])), np.savez("a.npz", a=[1.0])
    np.save("objects.npy", np.array([{}], object))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-3])
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:-30])
    Path("notes.txt").write_text("hello")
    assert message in cli("run", subtract, *arguments).error


def test_a_number_must_fit_its_input(cli):
    model = save_onnx("id.onnx", "g (int8 x) => (int8 y) { y = Identity(x) }")
    assert values(cli("run", model, "x=-7", "--json")) == -7
    assert all("cannot hold" in cli("run", model, f"x={number}").error for number in (300, 1.5, "nan"))


def test_a_picture_gives_the_same_in_both_layouts(cli, onnx_classifier, tflite_classifier, rng):
    pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save("photo.png")
    for model in (onnx_classifier, tflite_classifier):
        found = values(cli("run", model, "photo.png", "--scale=signed", "--json"), "scores")
        assert_classified(found, pixels.transpose(2, 0, 1)[None] / 127.5 - 1)


def test_saves_outputs_and_inner_tensors(cli, onnx_classifier, rng):
    images = rng.random((2, 3, 32, 32), np.float32)
    np.save("images.npy", images)
    cli("run", onnx_classifier, "images.npy", "--save=scores.npy")
    assert_classified(np.load("scores.npy"), images)
    both = ["--output=vector", "--output=scores"]
    cli("run", onnx_classifier, "images.npy", *both, "--save=all.npz")
    with np.load("all.npz") as saved:
        assert {name: array.shape for name, array in saved.items()} == {"vector": (2, 8), "scores": (2, 10)}
    assert "Save to .npz" in cli("run", onnx_classifier, *both, "--save=all.npy").error


@pytest.mark.parametrize(("type", "number"), [("bfloat16", 16), ("float8e5m2", 19), ("int4", 22)])
def test_saves_types_that_numpy_lacks_in_wider_ones(cli, type, number):
    model = save_onnx("cast.onnx", f"g (float[1] x) => ({type}[1] y) {{ y = Cast<to={number}>(x) }}")
    assert cli("run", model, "x=-3", "--save=y.npy").status == 0
    assert np.load("y.npy").tolist() == [-3]


def test_nan_is_null_in_json(cli, subtract):
    assert values(cli("run", subtract, "a=nan", "b=1", "--json")) == [None]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_label_files_as_editors_write_them(cli, scores, encoding, end):
    Path("labels.txt").write_bytes((end.join(LABELS) + 2 * end).encode(encoding))
    lines = cli(*scores, "--labels=labels.txt", "--top=3").out.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["0.6000", "1", "één"],
        ["0.3000", "3", "three"],
        ["0.1000", "0", "zero"],
    ]


@pytest.mark.parametrize("labels", [LABELS[1:], ["nothing", *LABELS]], ids=["in the model", "in the file"])
def test_a_background_class_on_one_side_only(cli, scores, labels):
    Path("labels.txt").write_text("\n".join(labels), encoding="utf-8")
    result = cli(*scores, "--labels=labels.txt", "--json")
    assert f"note: {len(labels)} labels for 4 classes" in result.err
    (ranking,) = result.json["outputs"]["y"]["top"]
    assert [entry["label"] for entry in ranking[:2]] == ["één", "three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\n" * 9, "scores for 9 classes"), (b"\n", "no labels"), (b"\xe9\n", "not UTF-8")],
)
def test_labels_that_do_not_fit(cli, scores, content, message):
    Path("labels.txt").write_bytes(content)
    assert message in cli(*scores, "--labels=labels.txt").error


@pytest.mark.parametrize("model", ["mobilenet_v2_224_int8", "mobilenet_v1_025_128_uint8"])
def test_a_quantised_classifier_needs_no_options(cli, corpus, model):
    inputs = corpus / "inputs"
    arguments = [corpus / "tflite" / f"{model}.tflite", inputs / "parrot.jpg"]
    result = cli("run", *arguments, "--labels", inputs / "imagenet_labels_1001.txt", "--json")
    (output,) = result.json["outputs"].values()
    assert "macaw" in output["top"][0][0]["label"]


def test_maps_come_from_json_and_are_shown_as_tables(cli, tmp_path):
    nodes = [
        node("DictVectorizer", int64_vocabulary=[4, 2]),
        node("ZipMap", "DictVectorizer0", classlabels_strings=["b", "a"]),
    ]
    (tmp_path / "m.onnx").write_bytes(side_by_side(nodes, x=map_type(7, 1)))
    (tmp_path / "x.json").write_text('{"4": 0.5}')
    for given in ("x.json", '{"4": 0.5}', 'x={"4": 0.5}'):
        assert "ZipMap1  float32[1, 2]  0 0.5  keys 'a' 'b'" in cli("run", "m.onnx", given).out
    report = cli("run", "m.onnx", "x.json", "--top", 1, "--save", "y.npz", "--json").json["outputs"][
        "ZipMap1"
    ]
    assert report["top"][0][0]["label"] == "b"
    with np.load(tmp_path / "y.npz") as saved:
        assert (saved["ZipMap1"].tolist(), saved["ZipMap1.keys"].tolist()) == ([[0, 0.5]], ["a", "b"])
    assert "input 'x'" in cli("run", "m.onnx", '{"a": 1}').error
    assert "map from int64 to float32" in cli("inspect", "m.onnx").out
    assert cli("verify", "m.onnx").status == 0
