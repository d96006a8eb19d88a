"""A forest packed for the tree kernel.

Features first become unsigned keys in the same order, which settles what a NaN does and turns membership of
a set into a bit. Every split is then the same test, `key & members > threshold`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, DType, Origin
from nnjit.compiler.ops.terms import Term, call, input_term, literal
from nnjit.compiler.ops.trees import WINDOW, Forest, levels
from nnjit.compiler.views import View

# The words of a split. Its members are there only if some split has any.
MEMBERS, THRESHOLD, KEY, FIRST, SECOND = range(-1, 4)
# A leaf is a split that always takes its first child, which is itself. These take the place of the second.
TARGET, VALUES = 3, 4


class TreeTable:
    """All nodes in one array of words, each known by its offset from the first leaf: a split's is negative.

    The trees are taken in groups. The last group is filled up with a leaf whose values are `identity`.
    """

    def __init__(self, forest: Forest, group: int, identity: float) -> None:
        self.forest, self.dtype = forest, forest.values.dtype
        self.word = np.dtype(f"u{self.dtype.itemsize}")
        self.keys, columns = Keys.of(forest, self.word)
        self.has_sets, self.levels = bool(forest.members.any()), levels(forest.children)

        count, lead, ones = len(columns), int(self.has_sets), ~self.word.type(0)
        splits = np.empty((count, lead + SECOND + 1), self.word)
        leaves = np.zeros((len(forest.values) + 1, VALUES + forest.values.shape[1]), self.word)
        self._offsets = offsets = np.append(
            np.arange(-count, 0) * splits.shape[1] + lead, np.arange(len(leaves)) * leaves.shape[1]
        )
        thresholds = _ordered(input_term(0, self.dtype)).evaluate([forest.thresholds])
        splits[:, lead + THRESHOLD] = np.where(forest.members, 0, thresholds)
        splits[:, lead + KEY] = columns * self.word.itemsize
        splits[:, lead + FIRST :] = offsets[forest.children]
        if self.has_sets:
            splits[:, lead + MEMBERS] = np.where(forest.members, forest.members, ones)
        leaves[:, THRESHOLD], leaves[:, FIRST], leaves[:-1, TARGET] = ones, offsets[count:], forest.columns
        values = leaves[:, VALUES:].view(self.dtype)
        values[:-1], values[-1] = forest.values, identity
        self.words = np.append(splits, leaves)
        self.first_leaf = splits.size
        roots = np.pad(offsets[forest.roots], (0, -len(forest.roots) % group), constant_values=offsets[-1])
        self.roots = roots.reshape(-1, group)

    def splits_by_tree(self, most: int) -> tuple[Array, Array] | None:
        """The splits of each tree in turn, parents first, and where each tree's begin. `None` past `most`."""
        children, count = self.forest.children, len(self.forest.children)
        if not 0 < count <= most:
            return None
        trees, nodes, found = np.arange(len(self.forest.roots)), self.forest.roots, []
        while len(pairs := np.unique((trees * count + nodes)[nodes < count])):  # Trees can share splits.
            found.append(pairs)
            if (most := most - len(pairs)) < 0:
                return None
            trees, nodes = np.repeat(pairs // count, 2), children[pairs % count].reshape(-1)
        trees, nodes = np.divmod(np.unique(np.concatenate([pairs, *found])), count)
        order = np.lexsort((np.argsort(np.concatenate(self.levels))[nodes], trees))
        splits = self._offsets[nodes[order]].astype(f"i{self.word.itemsize}")
        return splits, np.searchsorted(trees, np.arange(self.roots.size + 1))


@dataclass(frozen=True)
class Keys:
    """The columns that the splits read: each is a feature, with the key that a NaN gets.

    Those from `ordered` on are for sets, and have a bit for each of the numbers from their start on.
    """

    features: Array
    nans: Array
    starts: Array
    ordered: int

    @staticmethod
    def of(forest: Forest, word: DType) -> tuple[Keys, Array]:
        """The distinct columns, and the one of each split."""
        is_set = forest.members != 0
        starts, window = np.unique(forest.thresholds[is_set], return_inverse=True)
        codes = forest.features.astype(np.int64) * 2 + forest.missing
        codes[is_set] |= (window + 1) << 32
        codes, chosen = np.unique(codes, return_inverse=True)
        ordered = int((codes >> 32 == 0).sum())
        nans = -(codes & 1).astype(word)
        return Keys((codes >> 1 & 2**31 - 1), nans, starts[(codes[ordered:] >> 32) - 1], ordered), chosen

    def maps(self, x: View, keys: View, origin: Origin) -> Iterator[tuple[Term, list[View], View]]:
        """The terms that fill `keys`, each with its sources and its target."""
        value, nan, start = input_term(0, x.dtype), input_term(1, keys.dtype), input_term(2, x.dtype)
        offset = value - start
        bit = call("where", (offset >= 0) & (offset < WINDOW), offset, 0).cast(np.int32)
        is_member = call("eq", start + bit.cast(x.dtype), value)
        one_hot = call("where", is_member, literal(1, keys.dtype) << bit.cast(keys.dtype), 0)
        for key, span, more in (
            (_ordered(value), slice(0, self.ordered), []),
            (one_hot, slice(self.ordered, None), [self.starts]),
        ):
            if count := len(self.features[span]):
                target = keys.narrow(1, span.start, count)
                constants = [View.of_array(row).broadcast(target.shape) for row in (self.nans[span], *more)]
                picked = x.gather(1, View.of_array(self.features[span]), origin)
                yield call("where", call("ne", value, value), nan, key), [picked, *constants], target


def _ordered(x: Term) -> Term:
    """Floats as unsigned integers that compare in the same way. Both zeros give the same."""
    word = np.dtype(f"u{x.dtype.itemsize}")
    bits, sign = x.bitcast(word), 1 << 8 * word.itemsize - 1
    return call("where", bits < sign, bits | sign, -bits)
