"""ONNX's lists of tree nodes as a `Forest`, with no loop over the nodes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nnjit import limits
from nnjit.compiler.graph import Array
from nnjit.compiler.ops.trees import IDENTITIES, UFUNCS, WINDOW, Aggregate, Forest, levels
from nnjit.errors import require


class Mode(IntEnum):
    """What a node tests. The numbers are those of `TreeEnsemble`."""

    BRANCH_LEQ, BRANCH_LT, BRANCH_GTE, BRANCH_GT, BRANCH_EQ, BRANCH_NEQ, BRANCH_MEMBER, LEAF = range(8)


class Splits(NamedTuple):
    """The splits as the file states them. Their children are numbered as in a `Forest`."""

    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array


def make_forest(roots: Array, splits: Splits, columns: Array, values: Array) -> Forest:
    """Bring every comparison into the form `x > threshold`, and every test of equality into a set."""
    modes, thresholds = splits.modes, splits.thresholds
    require(all(len(column) == len(modes) for column in splits), "the lists of nodes differ in length")
    require(modes.max(initial=0) <= Mode.BRANCH_NEQ, "a node has an unknown mode")
    require(len(roots), "has no tree")
    check_indices(splits.features, 2**31, "feature")
    for nodes in (roots, splits.if_true, splits.if_false):
        check_indices(nodes, len(modes) + len(columns), "node")

    is_strict = (modes == Mode.BRANCH_LT) | (modes == Mode.BRANCH_GTE)
    is_set, is_nan = modes >= Mode.BRANCH_EQ, np.isnan(thresholds)
    true_is_second = (modes >= Mode.BRANCH_GTE) & (modes != Mode.BRANCH_NEQ)
    # A test that all numbers answer alike becomes `x > inf`, which none passes.
    is_constant = is_nan | (is_strict & (thresholds == -np.inf))
    true_is_second[is_constant] = (modes != np.where(is_nan, Mode.BRANCH_NEQ, Mode.BRANCH_GTE))[is_constant]
    thresholds = thresholds.copy()
    with np.errstate(all="ignore"):
        thresholds[is_strict] = np.nextafter(thresholds[is_strict], -np.inf)
    thresholds[is_constant], is_set[is_constant] = np.inf, False
    members = np.zeros(len(modes), np.uint32)
    thresholds[is_set], members[is_set] = _windows(thresholds[is_set])

    children = np.empty((len(modes), 2), np.int32)
    children[:, 0] = np.where(true_is_second, splits.if_false, splits.if_true)
    children[:, 1] = np.where(true_is_second, splits.if_true, splits.if_false)
    missing = ((splits.missing_is_true != 0) | (modes == Mode.BRANCH_NEQ)) == true_is_second
    roots, features, columns = (indices.astype(np.int32) for indices in (roots, splits.features, columns))
    forest = Forest(roots, features, thresholds, members, missing, children, columns, values)
    groups = levels(children)
    return _join_sets(_share_subtrees(forest, groups)) if is_set.any() else forest


def check_indices(indices: Array, bound: int, what: str) -> Array:
    """`indices`, which must all lie below `bound`."""
    for index in (indices.min(), indices.max()) if len(indices) else ():
        require(0 <= index < bound, f"a tree refers to {what} {index}, which does not exist")
    return indices


def leaf_rows(
    count: int, leaves: Array, targets: Array, weights: Array, aggregate: Aggregate
) -> tuple[Array, Array]:
    """The `columns` and `values` of `count` leaves, from weights that each name a leaf and a target."""
    last = int(targets.max(initial=0))
    columns = np.full(count, last)
    np.minimum.at(columns, leaves, targets)
    width = int((targets - columns[leaves]).max(initial=0)) + 1
    columns = np.minimum(columns, last + 1 - width)
    limits.FOLDED_BYTES.check(count * width * weights.itemsize, "the table of leaves")
    values = np.full(count * width, IDENTITIES[aggregate], weights.dtype)
    UFUNCS[aggregate].at(values, leaves * width + targets - columns[leaves], weights)
    return columns, values.reshape(count, width)


def spell_out_sets(splits: Splits, listed: Array, roots: Array) -> tuple[Splits, Array]:
    """Make each `BRANCH_MEMBER` a chain of `BRANCH_EQ`. `listed` has each one's members, and then a NaN.

    The chains' links are new splits, so the roots are returned too, renumbered.
    """
    heads, ends = np.flatnonzero(splits.modes == Mode.BRANCH_MEMBER), np.isnan(listed)
    require(
        ends.sum() == len(heads) and (not len(listed) or ends[-1]), "membership_values do not fit the nodes"
    )
    count, owners = len(splits.modes), np.cumsum(ends) - ends
    listed = listed[np.lexsort((listed, owners))]  # Each set in order, with its NaN still last.

    def renumbered(nodes: Array) -> Array:
        return np.where(nodes < count, nodes, nodes + len(listed))

    splits = splits._replace(if_true=renumbered(splits.if_true), if_false=renumbered(splits.if_false))
    links = Splits(*(column[heads[owners]] for column in splits))
    following = count + np.arange(len(listed)) + 1
    is_last = ends | np.roll(ends, -1)
    links = links._replace(thresholds=listed, if_false=np.where(is_last, links.if_false, following))
    whole = Splits(*map(np.append, splits, links))
    whole.modes[whole.modes == Mode.BRANCH_MEMBER] = Mode.BRANCH_EQ
    firsts = count + np.searchsorted(owners, np.arange(len(heads)))
    for column in whole:
        column[heads] = column[firsts]
    return whole, renumbered(roots)


def _windows(numbers: Array) -> tuple[Array, Array]:
    """The thresholds and `members` of sets that each hold one number. Near integers share a threshold."""
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**23)
    bits = np.where(is_whole, numbers, 0).astype(np.int64) % WINDOW
    return numbers - bits, 1 << bits


def _share_subtrees(forest: Forest, groups: list[Array]) -> Forest:
    """Refer to one of each set of equal subtrees. Exporters copy the subtree under a set for each member."""
    count, children = len(forest.features), forest.children.copy()
    heights = np.zeros(count + len(forest.columns), np.int64)
    for group in reversed(groups):
        heights[group] = heights[children[group]].max(1) + 1
    twins = np.arange(len(heights))
    twins[count:] = count + _first_equal(forest.columns, forest.values)
    order = np.argsort(heights[:count], kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(heights[order])) + 1):
        children[group] = twins[children[group]]
        tests = (forest.features, forest.thresholds, forest.members, forest.missing, children)
        twins[group] = group[_first_equal(*(column[group] for column in tests))]
    return forest._replace(children=children)


def _first_equal(*columns: Array) -> Array:
    """For each row of a table, the first row with the same bytes."""
    table = np.hstack([column.reshape(len(column), -1).view(np.uint8) for column in columns])
    _, firsts, inverse = np.unique(table.view(f"V{table.shape[1]}")[:, 0], True, True)
    return firsts[inverse]


def _join_sets(forest: Forest) -> Forest:
    """Merge each chain of sets that lead to one child, then drop the splits that no root reaches."""
    count = len(forest.features)
    members, missing, children = forest.members.copy(), forest.missing.copy(), forest.children.copy()
    heads = np.flatnonzero(members)
    while len(heads := heads[children[heads, 0] < count]):
        following = children[heads, 0]
        joins = members[following] != 0
        for column in (forest.features, forest.thresholds, children[:, 1]):
            joins &= column[heads] == column[following]
        heads, following = heads[joins], following[joins]
        members[heads] |= members[following]
        missing[heads] |= missing[following]
        children[heads, 0] = children[following, 0]

    is_reached = np.zeros(count + len(forest.columns), bool)
    is_reached[forest.roots] = True
    for group in levels(children):
        is_reached[children[group[is_reached[group]]]] = True
    numbers, splits, leaves = (
        np.cumsum(is_reached, dtype=np.int32) - 1,
        is_reached[:count],
        is_reached[count:],
    )
    return Forest(
        numbers[forest.roots],
        forest.features[splits],
        forest.thresholds[splits],
        members[splits],
        missing[splits],
        numbers[children[splits]],
        forest.columns[leaves],
        forest.values[leaves],
    )
