"""What all classifiers and regressors share: rows of features in, labels and transformed scores out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from nnjit.compiler.graph import Array, Value, constant
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import reshape, select
from nnjit.compiler.ops.reduction import reduce, softmax
from nnjit.compiler.ops.selection import arg_extreme
from nnjit.errors import require

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Strings: TypeAlias = tuple[str, ...]

_WINITZKI = 0.147


def rows(x: Value, dtype: Any = np.float32) -> Value:
    """`x` as a matrix of `dtype`. A vector is one row."""
    require(x.rank in (1, 2) and not x.dtype.hasobject, f"needs rows of numbers, got {x.type}")
    return cast(reshape(x, (1, *x.shape)) if x.rank == 1 else x, dtype)


def either(integers: Sequence[int] | Array, strings: Strings, what: str = "class labels") -> Array:
    """The one of two attributes that is given."""
    require(len(integers) or strings, f"has no {what}")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def top_label(scores: Value, labels: Array) -> Value:
    """The label of the first highest score in each row."""
    require(scores.shape[1] == len(labels), f"{len(labels)} labels do not fit {scores.shape[1]} scores")
    return gather(constant(labels), arg_extreme("maximum", scores, 1), 0)


def binary_label(score: Value, threshold: float, labels: Array) -> Value:
    """The second of two labels where a column of scores exceeds `threshold`, and else the first."""
    require(len(labels) == 2, f"one score decides between two labels, not {len(labels)}")
    return gather(constant(labels), cast(select(score, 1, 0) > threshold, np.int64), 0)


def both_classes(score: Value, transform: Transform, *, is_probability: bool) -> Value:
    """Two columns from the second class's alone: the first is its complement, or its negation."""
    offset = float(is_probability and transform != "LOGISTIC")
    pair = score * np.array([-1, 1]) + np.array([offset, 0])
    return transformed(pair, transform) if transform in ("LOGISTIC", "PROBIT") else pair


def transformed(scores: Value, transform: Transform) -> Value:
    """`scores` after `post_transform`. Of the transforms, only the probit applies to a single column."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return apply("sigmoid", scores)
    if transform == "SOFTMAX":
        return softmax(scores, 1)
    powers = where(apply("abs", scores) > 1e-7, apply("exp", scores - reduce("maximum", scores, [1])), 0)
    return powers / reduce("sum", powers, [1])


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as ONNX and ONNX Runtime compute it."""
    x = p * 2 - 1
    log = apply("log", (1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    square = apply("sqrt", middle * middle - log * (1 / _WINITZKI)) - middle
    return apply("sign", x) * apply("sqrt", square * 2)
