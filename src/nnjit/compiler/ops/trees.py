"""Ensembles of decision trees, as flat tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nnjit import deadline
from nnjit.compiler.graph import Array, Op, TensorType, Value, constant
from nnjit.errors import require

Aggregate: TypeAlias = Literal["add", "min", "max"]

WINDOW = 32
"""How many consecutive numbers one split can test for membership."""
IDENTITIES = {"add": 0.0, "min": np.inf, "max": -np.inf}

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REFERENCE_BLOCK = 1 << 17


class Forest(NamedTuple):
    """The nodes of all trees, numbered with the splits first and then the leaves.

    A split takes its second child if its feature exceeds its threshold. One with `members` takes it if the
    feature is `threshold + i` for a set bit `i`. Splits may share a child, but they form no cycle.
    """

    roots: Array
    features: Array
    thresholds: Array
    members: Array
    missing: Array
    """Whether a NaN takes the second child."""
    children: Array
    columns: Array
    """For each leaf, the first of the consecutive targets that its row of `values` is for."""
    values: Array


@dataclass(frozen=True)
class TreeEnsemble(Op):
    """[rows, features] -> [rows, targets]: the aggregate of the leaves that each row reaches.

    The other inputs are the constant tables of a `Forest`. Sums are made in float64 and rounded once, so that
    equal votes stay equal in whatever order the trees are taken.
    """

    targets: int
    aggregate: Aggregate

    def infer(self, x: TensorType, *tables: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], self.targets))

    def reference(self, x: Array, *tables: Array) -> Array:
        forest = Forest(*tables)
        totals = np.full((len(x), self.targets), IDENTITIES[self.aggregate])
        width = forest.values.shape[1]
        step = max(1, _REFERENCE_BLOCK // (len(forest.roots) * width))
        for start in range(0, len(x), step):
            leaves = _walk(forest, x[start : start + step])
            firsts = forest.columns[leaves] + (start + np.arange(len(leaves)))[:, None] * self.targets
            places, values = firsts[..., None] + np.arange(width), forest.values[leaves].astype(np.float64)
            UFUNCS[self.aggregate].at(totals.reshape(-1), places.reshape(-1), values.reshape(-1))
        return totals


def tree_ensemble(x: Value, forest: Forest, targets: int, aggregate: Aggregate) -> Value:
    """A `TreeEnsemble` node, for a forest that is known to refer only to its own nodes and to `targets`."""
    require(x.rank == 2 and x.dtype == forest.thresholds.dtype, f"trees cannot take {x.type}")
    last = int(forest.features.max(initial=-1))
    require(last < x.shape[1], f"a tree reads feature {last}, which {x.type} does not have")
    return TreeEnsemble.of(x, *map(constant, forest), targets=targets, aggregate=aggregate)


def levels(children: Array) -> list[Array]:
    """The splits in groups, such that a split's parents are all in earlier groups. Refuses a cycle."""
    count = len(children)
    waiting = np.bincount(children[children < count], minlength=count)
    has_shared = waiting.max(initial=0) > 1
    groups = [np.flatnonzero(waiting == 0)]
    while len(groups[-1]):
        below = children.take(groups[-1], 0).reshape(-1)
        below = below[below < count]
        if has_shared:
            np.subtract.at(waiting, below, 1)
            below = np.unique(below[waiting[below] == 0])
        groups.append(below)
    require(sum(map(len, groups)) == count, "the nodes of a tree form a cycle")
    return groups[:-1]


def _walk(forest: Forest, x: Array) -> Array:
    """[rows, trees]: the leaf that each row reaches. All take one step at a time, until they are there."""
    splits, trees = len(forest.features), len(forest.roots)
    reached: Array = np.tile(forest.roots, len(x))
    walking = np.flatnonzero(reached < splits)
    while len(walking):
        deadline.check()
        nodes = reached[walking]
        value, threshold = x[walking // trees, forest.features[nodes]], forest.thresholds[nodes]
        is_second, members = value > threshold, forest.members[nodes]
        if members.any():
            bit = np.clip(np.nan_to_num(value - threshold), 0, WINDOW - 1).astype(np.uint8)
            is_member = (threshold + bit == value) & (members >> bit & 1 == 1)
            is_second = np.where(members != 0, is_member, is_second)
        is_second = np.where(np.isnan(value), forest.missing[nodes], is_second)
        reached[walking] = nodes = forest.children[nodes, is_second.view(np.uint8)]
        walking = walking[nodes < splits]
    return np.asarray(reached - splits).reshape(len(x), trees)
