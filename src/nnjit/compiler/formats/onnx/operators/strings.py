"""Operators on strings."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops import text


@onnx_op("StringConcat")
def concat(a: Value, b: Value) -> Value:
    return text.Join.of(a, b)


@onnx_op("StringSplit")
def split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, ...]:
    return text.SplitText(delimiter or None, maxsplit).apply(x)


@onnx_op("StringNormalizer")
def normalize(
    x: Value,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> Value:
    """Cases follow Unicode, whatever the locale."""
    return text.FilterWords.of(x, stopwords=stopwords, exact=bool(is_case_sensitive), case=case_change_action)
