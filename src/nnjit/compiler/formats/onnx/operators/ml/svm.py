"""Support vector machines, in libsvm's layout."""

from __future__ import annotations

from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.formats.onnx.operators.ml import scores
from nnjit.compiler.formats.onnx.operators.ml.linear import affine
from nnjit.compiler.formats.onnx.operators.ml.scores import Strings, Transform
from nnjit.compiler.formats.onnx.registry import ML, Floats, Ints, onnx_op
from nnjit.compiler.graph import Array, Dim, Value, constant, read_sizes
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.looping import Trip, loop, scan
from nnjit.compiler.ops.matmuls import matmul
from nnjit.compiler.ops.movement import concat, full, transpose, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

KernelType: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_CLASSES_AT_ONCE = 10
_LARGEST_FLOAT32_EXPONENT = 16
_MOST_SWEEPS = 100


class Kernel(NamedTuple):
    type: KernelType
    gamma: float = 0
    offset: float = 0
    degree: float = 0

    def expansion(self, x: Value, vectors: Array, weights: Array) -> Value:
        """`kernel(x, vectors) @ weights`, in float32."""
        if self.type == "LINEAR":
            return matmul(x, constant(vectors.T @ weights, np.float32))
        if self.type == "RBF":
            similarities = self._radial(x, vectors)
        else:
            inner = matmul(x, constant(vectors.T * self.gamma, np.float32)) + self.offset
            similarities = apply("pow", inner, self.degree) if self.type == "POLY" else apply("tanh", inner)
        return matmul(similarities, constant(weights, np.float32))

    def _radial(self, x: Value, vectors: Array) -> Value:
        """exp(-gamma * |x - vector|²), with the square multiplied out so that the work is a matmul.

        Its terms cancel. They are kept small by centring, and are float64 if they are still large.
        """
        centre = (vectors.sum(0) / max(len(vectors), 1)).astype(np.float32)
        vectors = vectors - centre
        exponents = self.gamma * (vectors * vectors).sum(1)
        x = (
            cast(x, np.float32 if exponents.max(initial=0) <= _LARGEST_FLOAT32_EXPONENT else np.float64)
            - centre
        )
        own = reduce("sum", x * x, [1]) * self.gamma
        x = where(apply("eq", own, np.inf), 0, x)  # An infinite distance must not become inf - inf.
        exponent = matmul(x, constant(2 * self.gamma * vectors.T, x.dtype)) - exponents - own
        return apply("exp", cast(exponent, np.float32))


@onnx_op("SVMRegressor", domain=ML)
def regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    support_vectors: Floats = (),
    kernel_type: KernelType = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: Transform = "NONE",
) -> Value:
    if n_supports:
        vectors = _matrix(support_vectors, n_supports, "support_vectors")
        weights = _matrix(coefficients[:n_supports], n_supports, "coefficients")
        raw = Kernel(kernel_type, *kernel_params[:3]).expansion(scores.rows(x), vectors, weights) + rho[0]
    else:
        raw = affine(x, coefficients, rho[:1], 1)
    return (
        where(raw > 0, constant(1, np.float32), -1) if one_class else scores.transformed(raw, post_transform)
    )


@onnx_op("SVMClassifier", domain=ML)
def classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    vectors_per_class: Ints = (),
    support_vectors: Floats = (),
    kernel_type: KernelType = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """Each pair of classes votes. The scores are the pairs' decisions, or else the classes' probabilities."""
    labels = scores.either(classlabels_ints, classlabels_strings)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not any(vectors_per_class):
        raw = affine(x, coefficients, rho[:1], classes)
        return scores.top_label(raw, labels), scores.transformed(raw, post_transform)
    fits = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0 and len(rho) == pairs
    require(fits, f"vectors_per_class and rho do not fit {classes} classes")
    require(len(prob_a) == len(prob_b) in (0, pairs), f"prob_a and prob_b do not fit {classes} classes")
    vectors = _matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    weights = _matrix(coefficients, classes - 1, "coefficients").T
    require(len(weights) == len(vectors), f"the coefficients do not fit {len(vectors)} support vectors")

    kernel = Kernel(kernel_type, *kernel_params[:3])
    decisions = _decisions(scores.rows(x), kernel, vectors, weights, vectors_per_class) + np.array(rho)
    wins = _by_class(cast(decisions > 0, np.float32), classes)
    label = scores.top_label(transpose(reduce("sum", wins, [1], keep=False), (1, 0)), labels)
    if prob_a:
        pairwise = clip(apply("sigmoid", -(decisions * np.array(prob_a) + np.array(prob_b))), 1e-7, 1 - 1e-7)
        return label, scores.transformed(_couple(_by_class(pairwise, classes)), post_transform)
    if classes == 2:
        return label, scores.both_classes(decisions, post_transform, is_probability=post_transform != "NONE")
    return label, scores.transformed(decisions, post_transform)


def _matrix(items: Floats, rows: int, name: str) -> Array:
    require(rows > 0 and items and len(items) % rows == 0, f"{len(items)} {name} do not make {rows} rows")
    return np.array(items).reshape(rows, -1)


def _decisions(x: Value, kernel: Kernel, vectors: Array, weights: Array, counts: Ints) -> Value:
    """[rows, pairs]. Each vector has a weight against each other class, and a pair sums its two classes'.

    A few classes share a block-diagonal matmul. One for all would grow with the cube of their number.
    """
    classes, starts = len(counts), [*accumulate(counts, initial=0)]
    owners, parts = np.repeat(np.arange(classes), counts), []
    for first in range(0, classes, _CLASSES_AT_ONCE):
        group = np.arange(first, min(first + _CLASSES_AT_ONCE, classes))
        span = slice(starts[first], starts[group[-1] + 1])
        blocks = (owners[span, None] == group)[..., None] * weights[span, None]
        parts.append(kernel.expansion(x, vectors[span], blocks.reshape(-1, len(group) * (classes - 1))))
    sums, (i, j) = concat(parts, 1), np.triu_indices(classes, 1)
    return gather(sums, constant(i * (classes - 1) + j - 1), 1) + gather(
        sums, constant(j * (classes - 1) + i), 1
    )


def _by_class(pairwise: Value, classes: int) -> Value:
    """[classes, classes, rows]: each class's share against each other, from that of each pair's first."""
    pair = np.zeros((classes, classes), np.int64)
    pair[np.triu_indices(classes, 1)] = np.arange(int(pairwise.shape[1]))
    upper = np.triu(np.ones((classes, classes)), 1)[..., None]
    lower = upper.transpose(1, 0, 2)
    return gather(transpose(pairwise, (1, 0)), constant(pair + pair.T), 0) * (upper - lower) + lower


def _couple(shares: Value) -> Value:
    """[rows, classes]: the probabilities that best agree with pairwise ones, by Wu, Lin and Weng's method.

    libsvm stops long before convergence, so its answer needs its iteration, with each row stopping alone.
    """
    classes, rows = int(shares.shape[0]), shares.shape[2]
    identity = constant(np.eye(classes, dtype=np.float32)[..., None])
    diagonal = reduce("sum", shares * shares, [0], keep=False)
    matrix = identity * diagonal - shares * transpose(shares, (1, 0, 2))

    def update(
        states: list[Value], items: list[Value], shared: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        (p, slopes), (row, unit, curvature), (is_open,) = states, items, shared
        change = where(is_open, reduce("sum", (p - unit) * slopes, [0]) / curvature, 0)
        return [(p + change * unit) / (change + 1), (slopes + change * row) / (change + 1)], []

    def sweep(_: Dim, states: list[Value]) -> Trip:
        (p,) = states
        slopes = reduce("sum", matrix * unsqueeze(p, 0), [1], keep=False)
        error = reduce("maximum", apply("abs", slopes - reduce("sum", p * slopes, [0])), [0])
        is_open = error >= 0.005 / classes
        p = scan(update, [p, slopes], [matrix, identity, diagonal], [is_open])[0][0]
        (goes_on,) = read_sizes(reduce("maximum", is_open, [1]))
        return Trip(goes_on, [where(apply("ne", error, error), error, p)])

    first = full((classes, rows), 1 / classes, np.float32)
    return transpose(loop(sweep, [first], _MOST_SWEEPS)[0][0], (1, 0))
