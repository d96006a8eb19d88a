"""Operators on strings, which are Python objects in an array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import UNKNOWN, Array, DType, Op, TensorType, broadcast_shapes, equal, is_float
from nnjit.compiler.ops.functions import map_objects
from nnjit.errors import InputError, require

_STRING = np.dtype(object)


def _require_strings(*types: TensorType) -> None:
    require(all(x.dtype == _STRING for x in types), f"needs strings, got {', '.join(map(str, types))}")


@dataclass(frozen=True)
class Format(Op):
    """Numbers as strings."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_STRING, x.shape)

    def reference(self, x: Array) -> Array:
        if not is_float(x.dtype):
            return map_objects(lambda number: str(int(number)), x)
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        return map_objects(lambda number: special.get(text := f"{float(number):.8g}", text), x)


@dataclass(frozen=True)
class Parse(Op):
    """Strings as int64 or float64."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        _require_strings(x)
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        def number(text: str) -> float:
            return int(text) if self.dtype.kind == "i" and text.lstrip("+-").isdigit() else float(text)

        try:
            return map_objects(number, x).astype(self.dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(f"a string is not a number of {self.dtype}: {error}") from error


@dataclass(frozen=True)
class Join(Op):
    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        _require_strings(a, b)
        return a.with_shape(broadcast_shapes(a.shape, b.shape))

    def reference(self, a: Array, b: Array) -> Array:
        return map_objects(lambda left, right: left + right, a, b)


@dataclass(frozen=True)
class SplitText(Op):
    """Each string's parts on a new last axis, padded with "", and their number. As `str.split`."""

    separator: str | None
    most_splits: int

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        _require_strings(x)
        return x.with_shape((*x.shape, UNKNOWN)), TensorType(np.dtype(np.int64), x.shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows = [text.split(self.separator, self.most_splits) for text in x.flat]
        width = max(map(len, rows), default=0)
        parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return parts.reshape(*x.shape, width), np.array([*map(len, rows)]).reshape(x.shape)


@dataclass(frozen=True)
class FilterWords(Op):
    """A row of words without `stopwords`, in another case. If none is left, it holds one ""."""

    stopwords: tuple[str, ...]
    exact: bool
    case: Literal["NONE", "LOWER", "UPPER"]

    def infer(self, x: TensorType) -> TensorType:
        _require_strings(x)
        require(x.rank == 1 or (x.rank == 2 and equal(x.shape[0], 1)), f"needs one row of words, got {x}")
        return x.with_shape((*x.shape[:-1], UNKNOWN))

    def reference(self, x: Array) -> Array:
        key: Callable[[str], str] = str if self.exact else str.lower
        change: Callable[[str], str] = {"LOWER": str.lower, "UPPER": str.upper}.get(self.case, str)
        dropped = set(map(key, self.stopwords))
        words = [change(word) for word in x.flat if key(word) not in dropped]
        return np.array(words or [""], object).reshape(*x.shape[:-1], -1)
