"""Operators on strings, which are Python objects in an array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.compiler.graph import (
    UNKNOWN,
    Array,
    DType,
    Op,
    TensorType,
    broadcast_shapes,
    dims,
    equal,
    is_float,
)
from nnjit.compiler.ops.functions import map_objects
from nnjit.compiler.ops.regex import compiled
from nnjit.errors import InputError, require

_STRING = np.dtype(object)


def require_strings(*types: TensorType) -> None:
    require(all(x.dtype == _STRING for x in types), f"needs strings, got {', '.join(map(str, types))}")


def decoded(x: Array) -> list[str]:
    """The elements in order, with any bytes read as UTF-8."""
    return [item if isinstance(item, str) else item.decode(errors="replace") for item in x.ravel().tolist()]


@dataclass(frozen=True)
class Format(Op):
    """Numbers as strings. Floats follow the format `spec`."""

    spec: str = ".8g"

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_STRING, x.shape)

    def reference(self, x: Array) -> Array:
        if not is_float(x.dtype):
            return map_objects(lambda number: str(int(number)), x)
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        return map_objects(lambda number: special.get(text := format(float(number), self.spec), text), x)


@dataclass(frozen=True)
class Parse(Op):
    """Strings as int64 or float64."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require_strings(x)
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
        require_strings(a, b)
        return a.with_shape(broadcast_shapes(a.shape, b.shape))

    def reference(self, a: Array, b: Array) -> Array:
        return map_objects(lambda left, right: left + right, a, b)


@dataclass(frozen=True)
class SplitText(Op):
    """Each string's parts on a new last axis, padded with "", and their number. As `str.split`."""

    separator: str | None
    most_splits: int

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require_strings(x)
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
        require_strings(x)
        require(x.rank == 1 or (x.rank == 2 and equal(x.shape[0], 1)), f"needs one row of words, got {x}")
        return x.with_shape((*x.shape[:-1], UNKNOWN if self.stopwords else dims.maximum(x.shape[-1], 1)))

    def reference(self, x: Array) -> Array:
        key: Callable[[str], str] = str if self.exact else str.lower
        change: Callable[[str], str] = {"LOWER": str.lower, "UPPER": str.upper}.get(self.case, str)
        dropped = set(map(key, self.stopwords))
        words = [change(word) for word in decoded(x) if key(word) not in dropped]
        return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True)
class FullMatch(Op):
    """Whether each whole string matches a pattern in RE2's syntax."""

    pattern: str

    def infer(self, x: TensorType) -> TensorType:
        require_strings(x)
        compiled(self.pattern)
        return TensorType(np.dtype(bool), x.shape)

    def reference(self, x: Array) -> Array:
        return np.array([*map(compiled(self.pattern).matches, decoded(x))], bool).reshape(x.shape)


@dataclass(frozen=True)
class Tokenize(Op):
    """Each string's tokens of at least `shortest` characters on a new last axis, padded with `fill`.

    They are the matches of `pattern`, or else what lies between those of `separators`. With `marks`, they
    stand between the control characters for the start and the end of a text.
    """

    pattern: str
    separators: tuple[str, ...]
    shortest: int
    fill: str
    marks: bool

    def infer(self, x: TensorType) -> TensorType:
        require_strings(x)
        for pattern in self.separators or [self.pattern]:
            compiled(pattern)
        return x.with_shape((*x.shape, UNKNOWN))

    def reference(self, x: Array) -> Array:
        rows = [*map(self._tokens, decoded(x))]
        rows = [["\x02", *row, "\x03"] for row in rows] if self.marks and any(rows) else rows
        tokens = np.full((len(rows), max(map(len, rows), default=0)), self.fill, object)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        return tokens.reshape(*x.shape, tokens.shape[1])

    def _tokens(self, text: str) -> list[str]:
        if not self.separators:
            return compiled(self.pattern).find_all(text, self.shortest)
        parts = [text]
        for regex in map(compiled, self.separators):
            parts = [token for part in parts for token in regex.split(part) if len(token) >= self.shortest]
        return parts
