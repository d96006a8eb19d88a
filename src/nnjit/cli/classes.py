"""A classifier's outputs as its best classes, with their names from a label file."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnjit import InputError, Quantization
from nnjit.cli.output import complain
from nnjit.types import Array


def read_labels(path: Path) -> list[str]:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        labels = [line.strip() for line in data.decode(encoding).rstrip().splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def class_scores(arrays: Mapping[str, Array], labels: list[str]) -> dict[str, Array]:
    """The outputs with one score for each class of each sample, as matrices."""
    vectors = {
        name: array.reshape(len(array) if array.ndim > 1 else 1, -1)
        for name, array in arrays.items()
        if array.size > 1 and array.dtype.kind not in "OUc" and sum(size > 1 for size in array.shape[1:]) <= 1
    }
    fitting = {n: v for n, v in vectors.items() if not labels or abs(v.shape[1] - len(labels)) <= 1}
    if not fitting:
        found = ", ".join(f"{name!r} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"no output holds scores for {len(labels) or 'a list of'} classes; there is {found}")
    return fitting


def best_classes(
    scores: Array, quantization: Quantization | None, labels: list[str], count: int
) -> list[list[dict[str, Any]]]:
    """A ranking for each row of `scores`."""
    values = scores.astype(np.float64)
    if quantization:
        values = (values - quantization.zero_point) * quantization.scale
    names = _aligned(labels, values.shape[1]) if labels else [None] * values.shape[1]
    return [
        [{"index": i, "label": names[i], "score": row[i]} for i in np.argsort(-row, kind="stable")[:count]]
        for row in values
    ]


def _aligned(labels: list[str], classes: int) -> list[str]:
    """Some classifiers put a background class first, and some label files do.

    A file that has lost its last line looks the same, so the guess is never silent.
    """
    if len(labels) != classes:
        extra = "class" if classes > len(labels) else "label"
        complain(
            "note", f"{len(labels)} labels for {classes} classes: taking the first {extra} as background"
        )
    return ["background", *labels][-classes:]
