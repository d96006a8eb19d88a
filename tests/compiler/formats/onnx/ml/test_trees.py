"""Tree ensembles, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import nnjit
from tests.ml_writer import SPECIAL, like_peer, node, random_trees, side_by_side
from tests.onnx_writer import parse, run, traced

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0, 0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
WEIGHTS = {
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2],
}
COLUMN = np.float32([[-1], [1]])


def stump(**changes):
    return node("TreeEnsembleRegressor", **{**STUMP, **WEIGHTS, "n_targets": 1, **changes})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_regressors_with_every_comparison_and_aggregate(rng, dtype):
    def some(targets):
        return lambda _: {int(t): rng.normal() for t in rng.permutation(targets)[: rng.integers(1, 3)]}

    nodes = [
        node(
            "TreeEnsembleRegressor",
            **random_trees(rng, 5, 4, some(targets)),
            n_targets=targets,
            aggregate_function=function,
            base_values=[0.25] if targets == 1 else None,
            post_transform=transform,
        )
        for function in ("SUM", "AVERAGE", "MIN", "MAX")
        for targets, transform in ((1, "NONE"), (1, "LOGISTIC"), (6, "NONE"), (3, "SOFTMAX"))
    ]
    like_peer(nodes, x=rng.choice(SPECIAL, (300, 4)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_classifiers_as_exporters_write_them(rng, dtype):
    def classifier(leaf, labels, transform="NONE", base_values=None):
        kind = "strings" if isinstance(labels[0], str) else "int64s"
        attributes = random_trees(rng, 6, 3, leaf, "class") | {f"classlabels_{kind}": labels}
        return node("TreeEnsembleClassifier", **attributes, post_transform=transform, base_values=base_values)

    nodes = [
        classifier(lambda _: {0: rng.random() / 6}, [7, 3]),
        classifier(lambda _: {0: rng.normal()}, ["no", "yes"], "LOGISTIC", [0.3]),
        classifier(lambda _: {0: rng.integers(2)}, [0, 1], "LOGISTIC", [-3.0]),
        classifier(lambda _: {0: rng.normal()}, [7, 3]),
        classifier(lambda _: {0: -(w := rng.normal()), 1: w}, [0, 1], "LOGISTIC"),
        classifier(lambda _: dict(enumerate(np.eye(3)[rng.integers(3)] / 6)), ["b", "a", "c"]),
        classifier(lambda tree: {tree % 3: rng.normal()}, [5, 6, 4], "SOFTMAX", [0.1, 0.2, 0.3]),
        classifier(lambda tree: {tree % 3: rng.normal()}, [5, 6, 4], "LOGISTIC"),
    ]
    like_peer(nodes, x=rng.choice(SPECIAL[4:], (200, 4)).astype(dtype))


def test_two_classes_with_weights_of_their_own_give_the_higher_one():
    """ONNX Runtime drops the second class's trees, and so contradicts XGBoost."""
    weights = {"class_treeids": [0] * 4, "class_nodeids": [1, 1, 2, 2], "class_ids": [0, 1, 0, 1]}
    attributes = {"class_weights": [3.0, 1, 1, 2], "base_values": [0.5, 0.25], "classlabels_int64s": [7, 8]}
    model = side_by_side([node("TreeEnsembleClassifier", **STUMP, **weights, **attributes)], x=COLUMN)
    assert [y.tolist() for y in run(model, COLUMN)] == [[7, 8], [[3.5, 1.25], [1.5, 2.25]]]


def test_labels_agree_with_probabilities_and_base_values_always_count():
    """ONNX Runtime compares these logits with 0.5, and gives 0 for the target that has no weight."""
    weights = {
        "class_treeids": [0, 0],
        "class_nodeids": [1, 2],
        "class_ids": [0, 0],
        "class_weights": [0.0, 0.25],
    }
    nodes = [
        node(
            "TreeEnsembleClassifier", **STUMP, **weights, classlabels_int64s=[7, 8], post_transform="LOGISTIC"
        ),
        stump(n_targets=2, base_values=[10.0, 20.0]),
    ]
    labels, _, values = run(side_by_side(nodes, x=COLUMN), COLUMN)
    assert (labels.tolist(), values.tolist()) == ([7, 8], [[11, 20], [12, 20]])


def test_odd_layouts():
    exact = numpy_helper.from_array(np.float64([1 - 1e-12, 0, 0]))
    repeated = {name: values * 2 for name, values in WEIGHTS.items()}
    renamed = {"nodes_treeids": [9] * 3, "target_treeids": [9, 9], "nodes_nodeids": [5, 2, 1]}
    nodes = [stump(**repeated), stump(**renamed), stump(nodes_values=None, nodes_values_as_tensor=exact)]
    results = run(side_by_side(nodes, x=COLUMN), COLUMN)
    assert [y.tolist() for y in results] == [[[1], [2]]] * 3
    like_peer(nodes[:2], x=COLUMN)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_new_operator_with_sets(rng, dtype):
    count, nodes = 30, []
    for function in range(4):
        modes = rng.integers(7, size=count).astype(np.uint8)
        modes[:5] = 6
        sets = [[*rng.choice(SPECIAL[6:], rng.integers(1, 6)), np.nan] for mode in modes if mode == 6]
        is_leaf = [int(child >= count) for child in range(2, 2 * count + 2)]
        children = [
            child % count if child < 2 * count else child - count for child in range(2, 2 * count + 2)
        ]
        attributes = {
            "nodes_modes": modes,
            "nodes_splits": rng.choice(SPECIAL[1:], count).astype(dtype),
            "membership_values": np.concatenate(sets).astype(dtype),
            "leaf_weights": rng.normal(size=count + 2).astype(dtype),
        }
        nodes.append(
            node(
                "TreeEnsemble",
                **{name: numpy_helper.from_array(array) for name, array in attributes.items()},
                n_targets=2,
                tree_roots=[0, 1],
                aggregate_function=function,
                nodes_featureids=rng.integers(4, size=count).tolist(),
                nodes_missing_value_tracks_true=rng.integers(2, size=count).tolist(),
                nodes_truenodeids=children[::2],
                nodes_trueleafs=is_leaf[::2],
                nodes_falsenodeids=children[1::2],
                nodes_falseleafs=is_leaf[1::2],
                leaf_targetids=rng.integers(2, size=count + 2).tolist(),
            )
        )
    like_peer(nodes, version=5, x=rng.choice(SPECIAL, (300, 4)).astype(dtype))


def test_the_new_operator_numbers_its_transforms_as_specified():
    """ONNX Runtime swaps the first two."""
    tensors = {
        "nodes_modes": np.uint8([0]),
        "nodes_splits": np.float32([0]),
        "leaf_weights": np.float32([1, 1]),
    }
    lists = dict.fromkeys(["tree_roots", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"], (0,))
    lists |= {"nodes_trueleafs": [1], "nodes_falseleafs": [1], "leaf_targetids": [0, 1]}
    lists |= {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    nodes = [node("TreeEnsemble", **lists, n_targets=2, post_transform=code) for code in (1, 2, 3)]
    results = [y[0] for y in run(side_by_side(nodes, 5, x=COLUMN), COLUMN)]
    p = 1 / (1 + np.exp(-1))
    np.testing.assert_allclose(results, [[p, 1 - p], [p, 0.5], [1, 0]], 1e-6)


def test_chains_of_equalities_become_one_split_each(rng):
    trees = random_trees(rng, 3, 4, lambda _: {0: rng.normal()}, modes=["BRANCH_EQ"], thresholds=range(20))
    x = np.zeros((1, 4), np.float32)
    (core,) = traced(
        side_by_side([node("TreeEnsembleRegressor", **trees, n_targets=1)], x=x), x=x
    ).graph.nodes
    assert core.inputs[2].size <= 3 * 15 < len(trees["nodes_modes"]) // 4


def test_scaling_keeps_its_last_bit_before_a_split():
    x = np.arange(1, 200, dtype=np.float32)[:, None]
    threshold = float(next(q for q, p in zip(x / 7, x * np.float32(1 / 7), strict=True) if p > q)[0])
    attributes = ", ".join(f"{k} = {v!r}" for k, v in stump(nodes_values=[threshold, 0.0, 0.0])[2].items())
    body = f"q = Div(x, seven) y = ai.onnx.ml.TreeEnsembleRegressor <{attributes}> (q)".replace("'", '"')
    model = parse(f"g (float[N, 1] x) => (float[N, 1] y) {{ {body} }}", seven=np.float32(7))
    np.testing.assert_array_equal(run(model, x, backends=None)[0], 1 + (x / 7 > threshold))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "tree 0 refers to node 5"),
        ({"nodes_featureids": [1, 0, 0]}, "reads feature 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [2**32, 0, 0]}, "feature 4294967296"),
        ({"nodes_featureids": [0.5, 0, 0]}, "must be integers"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"target_ids": [0, 1]}, "target 1"),
        ({"base_values": [1.0, 2.0]}, "2 base values"),
    ],
)
def test_broken_trees_are_refused(changes, problem):
    with pytest.raises(nnjit.ModelError, match=f"TreeEnsembleRegressor.*{problem}"):
        run(side_by_side([stump(**changes)], x=COLUMN), COLUMN)


def test_a_custom_operator_gets_the_lists_as_lists():
    def custom(inputs, attributes):
        assert (attributes["nodes_nodeids"], attributes["target_weights"]) == ([0, 1, 2], [1, 2])
        return [inputs[0] * 2]

    (y,) = run(side_by_side([stump()], x=COLUMN), COLUMN, custom_ops={"TreeEnsembleRegressor": custom})
    assert y.tolist() == [[-2], [2]]
