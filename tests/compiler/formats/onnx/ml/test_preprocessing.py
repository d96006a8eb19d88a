"""Scalers, encoders and maps, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import nnjit
from nnjit.compat import onnxruntime as drop_in
from tests.ml_writer import assert_same, like_peer, map_type, node, side_by_side
from tests.onnx_writer import peer, run

X = np.array([[-4, 1, 2], [0, 0, 0], [-1, -2, -3], [0, -1, 1e9 + 1]])
WORDS = np.array([["b", "é"], ["", "zz"], ["a", "b"]], object)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_scalers_and_selectors(dtype):
    nodes = [
        *(node("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")),
        node("Scaler", offset=[1.0, 2, 1e9], scale=[0.5, 3, 2]),
        node("Scaler", offset=[1.0], scale=[0.5]),
        node("FeatureVectorizer", "x x x", inputdimensions=[2, 3, 5]),
        node("ArrayFeatureExtractor", "x i"),
    ]
    x = X[:3] if dtype == np.int32 else X  # ONNX Runtime squares in int32.
    like_peer(nodes, x=x.astype(dtype), i=np.array([[2, 0], [1, 1]]))


def test_missing_values():
    x = np.float32([[np.nan, 0, 2], [1, np.nan, np.inf]])
    nodes = [
        node("Imputer", imputed_value_floats=[5.0, 6, 7], replaced_value_float=np.nan),
        node("Imputer", imputed_value_floats=[5.0]),
        node("Imputer", "i", imputed_value_int64s=[2**60, 8], replaced_value_int64=-1),
        node("Normalizer"),
        node("Binarizer", "finite", threshold=1.0),
    ]
    like_peer(nodes, x=x, i=np.array([[-1, 0], [3, -1]]), finite=X.astype(np.float32))


def test_encoders_of_strings():
    pairs = {"cats_strings": ["b", "a", "é", "a"], "cats_int64s": [5, 2**40, -3, 6]}
    nodes = [
        node("CategoryMapper", **pairs, default_int64=9),
        node("CategoryMapper", "i", **pairs),
        node("LabelEncoder", classes_strings=["a", "b"]),
        node("LabelEncoder", "i", classes_strings=["a", "b"], default_string="?"),
        node("OneHotEncoder", cats_strings=["b", "", "a"]),
        node("ArrayFeatureExtractor", "x j"),
    ]
    like_peer(nodes, version=1, x=WORDS, i=np.array([5, 1, 2**40, 0, -3]), j=np.array([1]))


@pytest.mark.parametrize("version", [2, 4])
def test_label_encoders_between_all_types(version):
    lists = {"floats": [2.5, -1.0, 0.0], "int64s": [7, -2, 0], "strings": ["b", "é", ""]}
    nodes = [
        node("LabelEncoder", keys, **{f"keys_{keys}": lists[keys], f"values_{values}": lists[values]})
        for keys in lists
        for values in lists
    ]
    like_peer(
        nodes, version, floats=np.float32([0, 2.5, 3, -0.0, np.nan]), int64s=np.arange(-3, 9), strings=WORDS
    )


@pytest.mark.parametrize(
    ("count", "backend"), [(1, "reference"), (32, "reference"), (33, "reference"), (1100, "cpu")]
)
def test_numbers_are_found_among_any_number_of_keys(rng, count, backend):
    keys = np.append(rng.permutation(2 * count)[: count - 1] / 2, np.nan)
    tensors = {"keys": keys, "values": np.arange(count), "default": np.array([-5])}
    nodes = [node("LabelEncoder", **{f"{k}_tensor": numpy_helper.from_array(v) for k, v in tensors.items()})]
    like_peer(nodes, 4, [backend], x=np.append(np.arange(-2, 2 * count + 2) / 2, [np.nan, np.inf, -np.inf]))


def test_a_label_encoder_follows_the_specification_on_nan_and_repeated_keys():
    x = np.float32([np.nan, 1])
    model = side_by_side([node("LabelEncoder", keys_floats=[1.0, np.nan, 1.0], values_int64s=[4, 5, 6])], x=x)
    assert run(model, x)[0].tolist() == [5, 6]


def test_one_hot_numbers():
    nodes = [node("OneHotEncoder", name, cats_int64s=[1, 0, 7, 1]) for name in "xi"]
    like_peer(nodes, backends=["cpu"], x=np.float32([[1.7, -0.5], [np.nan, 9]]), i=np.arange(9))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_unknown_category_fails_the_run(backend):
    nodes = [
        node("OneHotEncoder", cats_strings=["a", "b"], zeros=0),
        node("OneHotEncoder", "i", cats_int64s=[4, 2], zeros=0),
    ]
    good = {"x": WORDS[2], "i": np.array([2])}
    with nnjit.load(side_by_side(nodes, **good), [*dict.fromkeys([backend, "reference"])]) as net:
        with pytest.raises(nnjit.InputError, match=r"OneHotEncoder_0.*'é' is none of the model's categories"):
            net.run(good | {"x": WORDS[0]})
        with pytest.raises(nnjit.InputError, match="OneHotEncoder_1"):
            net.run(good | {"i": np.array([3])})
        assert [y.tolist() for y in net.run(good).values()] == [[[1, 0], [0, 1]], [[0, 1]]]


def test_maps_through_the_drop_in():
    nodes = [
        node("ZipMap", classlabels_int64s=[5, 3, 4]),
        node("ZipMap", classlabels_strings=["b", "a", "b"]),
        node("DictVectorizer", "named", string_vocabulary=["b", "a", "c", "a"]),
        node("DictVectorizer", "numbered", int64_vocabulary=[3, 2]),
        node("CategoryMapper", "words", cats_strings=["nan", "None"], cats_int64s=[1, 2]),
        *(node("CastMap", "numbered", cast_to=to) for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")),
        node("CastMap", "numbered", map_form="SPARSE", max_map=5),
    ]
    feed = {"x": X.astype(np.float32), "words": np.array([np.nan, None, "a"], object)}
    types = {"named": map_type(TensorProto.STRING, 1), "numbered": map_type(TensorProto.INT64, 1)}
    model = side_by_side(nodes, **feed, **types)
    ours, theirs = drop_in.InferenceSession(model), peer(model)
    for mine, real in zip(*(s.get_inputs() + s.get_outputs()[:2] for s in (ours, theirs)), strict=True):
        assert (mine.type, mine.shape) == (real.type, real.shape)
    for rows, numbered in [(4, {3: 1.75, 1: -2.5, 9: 1e10}), (1, {2: 1.0, 0: 3.0})]:
        given = feed | {"x": feed["x"][:rows], "named": {"a": 1, "z": 3.5}, "numbered": numbered}
        for actual, expected in zip(ours.run(None, given), theirs.run(None, given), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize(
    ("values", "entry", "absent"),
    [(TensorProto.DOUBLE, 0.1, 0), (7, 2**60 + 1, 0), (TensorProto.STRING, "v", "")],
)
def test_maps_that_onnx_runtime_cannot_be_fed_from_python(values, entry, absent):
    model = side_by_side(
        [node("DictVectorizer", int64_vocabulary=[1, 2])], x=map_type(TensorProto.INT64, values)
    )
    assert run(model, {"x": {2: entry}})[0].tolist() == [[absent, entry]]


def test_maps_at_the_boundary():
    nodes = [node("DictVectorizer", string_vocabulary=["a"]), node("ZipMap", "p", classlabels_int64s=[1])]
    p = np.zeros((0, 1), np.float32)
    with nnjit.load(side_by_side(nodes, x=map_type(TensorProto.STRING, 1), p=p)) as net:
        assert None not in [entry.backend for entry in net.placement], "it compiles at load"
        assert [(info.kind, info.map_types) for info in (net.inputs[0], net.outputs[1])] == [
            ("map", (object, np.float32)),
            ("map sequence", (np.int64, np.float32)),
        ]
        with net.execution() as execution, pytest.raises(nnjit.InputError, match="cannot be bound"):
            execution.set_input("x", {})
        row, maps = net.submit([{}, p]).result().values()
        assert (row.tolist(), maps) == ([[0]], [])
        for given, problem in [
            ([{}], "must be a dict"),
            ({1: 1}, "must be strings"),
            ({"a": "1"}, "numbers"),
        ]:
            with pytest.raises(nnjit.InputError, match=problem):
                net.run({"x": given, "p": p})
