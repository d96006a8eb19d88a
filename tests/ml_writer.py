"""Models of `ai.onnx.ml` operators for tests: many nodes side by side, and random trees."""

import numpy as np
from onnx import TensorProto, helper

import nnjit
from tests.onnx_writer import peer

DOMAINS = {"TfIdfVectorizer": "", "RegexFullMatch": "", "StringNormalizer": "", "Tokenizer": "com.microsoft"}
COMPARISONS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 0.5, -1, 1, 2, 31, 32, 33, 70]


def node(op, inputs="x", **attributes):
    return op, inputs.split(), {name: value for name, value in attributes.items() if value is not None}


def side_by_side(nodes, version=3, **inputs):
    """A model with the outputs of all `nodes`. An input is an example whose first axis is open, or a type."""
    made = []
    for i, (op, sources, attributes) in enumerate(nodes):
        results = [f"{op}{i}", *[f"scores{i}"] * op.endswith("Classifier")]
        made.append(
            helper.make_node(op, sources, results, domain=DOMAINS.get(op, "ai.onnx.ml"), **attributes)
        )
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        if isinstance(x, np.ndarray)
        else helper.make_value_info(name, x)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_value_info(name, _declared_result(made)) for made in made for name in made.output]
    opsets = [
        helper.make_opsetid(*pair) for pair in (("", 21), ("ai.onnx.ml", version), ("com.microsoft", 1))
    ]
    graph = helper.make_graph(made, "g", declared, outputs)
    for output in graph.output:
        if not output.type.ListFields():
            output.ClearField("type")
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def map_type(keys, values):
    return helper.make_map_type_proto(keys, helper.make_tensor_type_proto(values, []))


def _declared_result(made):
    if made.op_type != "ZipMap":
        return helper.TypeProto()
    keys = TensorProto.STRING if made.attribute[0].strings else TensorProto.INT64
    return helper.make_sequence_type_proto(map_type(keys, TensorProto.FLOAT))


def assert_same(actual, expected, name="", tolerance=1e-5):
    assert type(actual) is type(expected), name
    if isinstance(expected, list):
        assert repr(actual) == repr(expected), name  # Also the order and the types of keys and values.
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, name, strict=True)


def like_peer(nodes, version=3, backends=("reference",), tolerance=1e-5, **feed):
    """Compares with ONNX Runtime, for the whole feed and for its first row."""
    model = side_by_side(nodes, version, **feed)
    judge = peer(model)
    with nnjit.load(model, list(backends)) as net:
        for part in (feed, {name: x[:1] for name, x in feed.items()}):
            for (name, actual), expected in zip(net.run(part).items(), judge.run(None, part), strict=True):
                assert_same(actual, expected, name, tolerance)


def random_trees(rng, count, depth, leaf, prefix="target", modes=COMPARISONS, features=4, thresholds=SPECIAL):
    """The attributes of ragged trees. `leaf(tree)` gives a dict of weights by target.

    A test of equality is a chain with a copy of one subtree for each member, as LightGBM's exporter writes.
    """
    nodes, weights = [], []

    def grow(tree, depth):
        if not depth or rng.random() < 0.15:
            return leaf(tree)
        mode, feature, missing = str(rng.choice(modes)), int(rng.integers(features)), int(rng.integers(2))
        if_true, result = grow(tree, depth - 1), grow(tree, depth - 1)
        for threshold in np.sort(rng.choice(thresholds, rng.integers(1, 4) if mode == "BRANCH_EQ" else 1)):
            result = mode, feature, float(threshold), missing, if_true, result
        return result

    def write(tree, item, first):
        row = [tree, len(nodes) - first, "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(row)
        if isinstance(item, dict):
            weights.extend((tree, row[1], target, float(weight)) for target, weight in item.items())
        else:
            row[2:6] = item[:4]
            row[7], row[6] = write(tree, item[5], first), write(tree, item[4], first)
        return row[1]

    for tree in range(count):
        write(tree, grow(tree, depth), len(nodes))
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    keys = [f"nodes_{name}" for name in names.split()]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(keys, map(list, [*zip(*nodes, strict=True), *zip(*weights, strict=True)]), strict=True))
