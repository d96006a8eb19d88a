"""Tree ensembles: the two older operators, which name nodes by tree and id, and their successor."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import numpy as np

from nnjit.compiler.formats.onnx.operators.ml import scores
from nnjit.compiler.formats.onnx.operators.ml.forest import (
    Mode,
    Splits,
    check_indices,
    leaf_rows,
    make_forest,
    spell_out_sets,
)
from nnjit.compiler.formats.onnx.operators.ml.scores import Strings, Transform
from nnjit.compiler.formats.onnx.registry import ML, Floats, Ints, onnx_op
from nnjit.compiler.formats.onnx.syntax import Column
from nnjit.compiler.graph import Array, DType, Value
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.trees import IDENTITIES, Aggregate, Forest, tree_ensemble
from nnjit.errors import ModelError, require

IntList: TypeAlias = Column | Ints
FloatList: TypeAlias = Column | Floats
Function: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]

_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


@onnx_op("TreeEnsemble", domain=ML)
def ensemble(
    x: Value,
    *,
    n_targets: int,
    tree_roots: IntList,
    nodes_modes: Array,
    nodes_featureids: IntList,
    nodes_splits: Array,
    nodes_truenodeids: IntList,
    nodes_trueleafs: IntList,
    nodes_falsenodeids: IntList,
    nodes_falseleafs: IntList,
    leaf_targetids: IntList,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: IntList = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    x = scores.rows(x, np.float64 if x.dtype == np.float64 else np.float32)
    count = nodes_modes.size

    def children(ids: IntList, is_leaf: IntList) -> Array:
        indices, offsets = _integers(ids), np.where(_integers(is_leaf), count, 0)
        require(((indices >= 0) & ((indices < count) | (offsets > 0))).all(), "a child does not exist")
        return np.asarray(indices + offsets)

    splits = Splits(
        nodes_modes.astype(np.uint8).reshape(-1),
        _integers(nodes_featureids),
        _floats((), nodes_splits, x.dtype),
        _flags(nodes_missing_value_tracks_true, count),
        children(nodes_truenodeids, nodes_trueleafs),
        children(nodes_falsenodeids, nodes_falseleafs),
    )
    splits, roots = spell_out_sets(splits, _floats((), membership_values, x.dtype), _integers(tree_roots))
    columns, values = _integers(leaf_targetids), _floats((), leaf_weights, x.dtype)
    require(len(columns) == len(values), "the lists of leaves differ in length")
    forest = make_forest(roots, splits, check_indices(columns, n_targets, "target"), values[:, None])
    totals = _aggregate(x, forest, n_targets, get_args(Function)[aggregate_function])
    return scores.transformed(totals, get_args(Transform)[post_transform])


@onnx_op("TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML)
def classifier_or_regressor(
    x: Value,
    *,
    nodes_treeids: IntList,
    nodes_nodeids: IntList,
    nodes_modes: Strings,
    nodes_featureids: IntList,
    nodes_truenodeids: IntList,
    nodes_falsenodeids: IntList,
    nodes_values: FloatList = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: IntList = (),
    nodes_hitrates: FloatList = (),
    nodes_hitrates_as_tensor: Array | None = None,
    base_values: FloatList = (),
    base_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    # A classifier's:
    classlabels_int64s: IntList = (),
    classlabels_strings: Strings = (),
    class_treeids: IntList = (),
    class_nodeids: IntList = (),
    class_ids: IntList = (),
    class_weights: FloatList = (),
    class_weights_as_tensor: Array | None = None,
    # A regressor's:
    n_targets: int = 0,
    aggregate_function: Function = "SUM",
    target_treeids: IntList = (),
    target_nodeids: IntList = (),
    target_ids: IntList = (),
    target_weights: FloatList = (),
    target_weights_as_tensor: Array | None = None,
) -> Value | tuple[Value, Value]:
    x = scores.rows(x, _float_type(x, nodes_values_as_tensor))
    if n_targets:
        labels, listed = None, (target_treeids, target_nodeids, target_ids)
        weights = _floats(target_weights, target_weights_as_tensor, x.dtype)
    else:
        labels = scores.either(classlabels_int64s, classlabels_strings, "class labels or n_targets")
        n_targets, listed = len(labels), (class_treeids, class_nodeids, class_ids)
        weights = _floats(class_weights, class_weights_as_tensor, x.dtype)
    weight_trees, weight_nodes, targets = map(_integers, listed)
    require(
        len(weight_trees) == len(weight_nodes) == len(targets) == len(weights),
        "the lists of weights differ in length",
    )
    check_indices(targets, n_targets, "target")
    bases = _floats(base_values, base_values_as_tensor, x.dtype)
    require(len(bases) <= n_targets, f"{len(bases)} base values do not fit {n_targets} targets")

    nodes = _Nodes(_integers(nodes_treeids), _integers(nodes_nodeids), nodes_modes)
    splits = Splits(
        nodes.of_splits(nodes.modes),
        nodes.of_splits(_integers(nodes_featureids)),
        nodes.of_splits(_floats(nodes_values, nodes_values_as_tensor, x.dtype)),
        nodes.of_splits(_flags(nodes_missing_value_tracks_true, len(nodes_modes))),
        nodes.children(_integers(nodes_truenodeids)),
        nodes.children(_integers(nodes_falsenodeids)),
    )
    leaves = nodes.numbers(weight_trees, weight_nodes) - len(splits.modes)
    counts = np.flatnonzero(leaves >= 0)  # Old exporters give weights to splits too, which count for nothing.
    if n_targets == 1:  # skl2onnx repeats a leaf's weight, and relies on only the first being read.
        counts = counts[np.unique(leaves[counts], return_index=True)[1]]
    table = leaf_rows(
        len(nodes_modes) - len(splits.modes),
        leaves[counts],
        targets[counts],
        weights[counts],
        _AGGREGATES[aggregate_function],
    )
    forest = make_forest(nodes.roots(), splits, *table)
    if labels is not None and len(labels) == 2 and not targets.any():
        # The weights are all for class 0, but they mean class 1.
        score = _plus(_aggregate(x, forest, 1, "SUM"), bases[:1])
        is_probability = bool((weights >= 0).all()) and post_transform != "LOGISTIC"
        label = scores.binary_label(score, 0.5 * is_probability, labels)
        return label, scores.both_classes(
            cast(score, np.float32), post_transform, is_probability=is_probability
        )
    totals = _plus(_aggregate(x, forest, n_targets, aggregate_function), bases)
    result = scores.transformed(cast(totals, np.float32), post_transform)
    return result if labels is None else (scores.top_label(totals, labels), result)


class _Nodes:
    """Gives a `Forest`'s numbers to nodes that are named by their tree and their id in it."""

    def __init__(self, trees: Array, ids: Array, modes: Strings) -> None:
        require(len(trees) == len(ids) == len(modes) > 0, "the lists of nodes differ in length")
        require(not (unknown := set(modes) - Mode.__members__.keys()), f"has the unknown modes {unknown}")
        codes = {mode.name: mode.value for mode in Mode}
        self.modes = np.frombuffer(bytes(map(codes.__getitem__, modes)), np.uint8)
        self._trees, self._splits = trees, np.flatnonzero(self.modes != Mode.LEAF)
        self._numbers = np.empty(len(modes), np.int64)
        self._numbers[np.argsort(self.modes == Mode.LEAF, kind="stable")] = np.arange(len(modes))
        keys = self._keys(trees, ids)
        order = np.argsort(keys, kind="stable")
        self._sorted_keys, self._sorted_numbers = keys[order], self._numbers[order]
        require(np.diff(self._sorted_keys).all(), "two nodes of a tree have the same id")

    def of_splits(self, column: Array) -> Array:
        require(len(column) == len(self.modes), "the lists of nodes differ in length")
        return column[self._splits]

    def numbers(self, trees: Array, ids: Array) -> Array:
        keys = self._keys(trees, ids)
        places = self._sorted_keys.searchsorted(keys)
        for absent in np.flatnonzero(self._sorted_keys.take(places, mode="clip") != keys)[:1]:
            raise ModelError(f"tree {trees[absent]} refers to node {ids[absent]}, which does not exist")
        return self._sorted_numbers.take(places)

    def children(self, ids: Array) -> Array:
        return self.numbers(self.of_splits(self._trees), self.of_splits(ids))

    def roots(self) -> Array:
        """The first node of each tree."""
        starts = np.flatnonzero(np.diff(self._trees, prepend=-1))
        return self._numbers[starts[np.unique(self._trees[starts], return_index=True)[1]]]

    @staticmethod
    def _keys(trees: Array, ids: Array) -> Array:
        return np.asarray(check_indices(trees, 2**31, "tree") << 32 | check_indices(ids, 2**32, "node"))


def _aggregate(x: Value, forest: Forest, targets: int, function: Function) -> Value:
    """A target that no tree gives a value is 0."""
    aggregate = _AGGREGATES[function]
    totals = tree_ensemble(x, forest, targets, aggregate)
    if aggregate != "add":
        return where(apply("eq", totals, IDENTITIES[aggregate]), 0, totals)
    return totals / len(forest.roots) if function == "AVERAGE" else totals


def _plus(totals: Value, bases: Array) -> Value:
    return totals + np.pad(bases, (0, int(totals.shape[1]) - len(bases))) if len(bases) else totals


def _float_type(x: Value, thresholds: Array | None) -> type:
    is_wide = x.dtype == np.float64 or (thresholds is not None and thresholds.dtype == np.float64)
    return np.float64 if is_wide else np.float32


def _integers(items: IntList) -> Array:
    array = np.asarray(items, None if len(items) else np.int64)
    require(array.dtype.kind == "i", "ids must be integers")
    return array


def _floats(items: FloatList, tensor: Array | None, dtype: DType) -> Array:
    return np.asarray(items if tensor is None else tensor, dtype).reshape(-1)


def _flags(items: IntList, count: int) -> Array:
    return _integers(items) if len(items) else np.zeros(count, bool)
