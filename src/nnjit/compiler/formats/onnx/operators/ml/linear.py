"""Linear models."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators.ml import scores
from nnjit.compiler.formats.onnx.operators.ml.scores import Strings, Transform
from nnjit.compiler.formats.onnx.registry import ML, Floats, Ints, onnx_op
from nnjit.compiler.graph import Value, constant
from nnjit.compiler.ops.matmuls import matmul
from nnjit.errors import require


@onnx_op("LinearRegressor", domain=ML)
def regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Value:
    return scores.transformed(affine(x, coefficients, intercepts, targets), post_transform)


@onnx_op("LinearClassifier", domain=ML)
def classifier(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` only records how the model was trained."""
    labels, x = scores.either(classlabels_ints, classlabels_strings), scores.rows(x)
    count = len(intercepts) or len(coefficients) // max(int(x.shape[1]), 1)
    raw = affine(x, coefficients, intercepts, count)
    if count == 1:
        return scores.binary_label(raw, 0, labels), scores.both_classes(
            raw, post_transform, is_probability=True
        )
    return scores.top_label(raw, labels), scores.transformed(raw, post_transform)


def affine(x: Value, coefficients: Floats, intercepts: Floats, targets: int) -> Value:
    """`x @ coefficients.T + intercepts`, where `coefficients` lists a row for each target."""
    fits = targets > 0 and len(coefficients) % targets == 0 and len(intercepts) in (0, 1, targets)
    require(
        fits,
        f"{len(coefficients)} coefficients and {len(intercepts)} intercepts do not fit {targets} targets",
    )
    product = matmul(scores.rows(x), constant(np.array(coefficients, np.float32).reshape(targets, -1).T))
    return product + np.array(intercepts) if intercepts else product
