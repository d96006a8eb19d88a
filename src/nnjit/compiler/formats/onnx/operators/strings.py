"""Operators on strings, and on sequences of tokens."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.registry import MICROSOFT, Floats, Ints, onnx_op
from nnjit.compiler.graph import Array, Value, constant, dims
from nnjit.compiler.ops import text
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.lookup import look_up
from nnjit.compiler.ops.movement import Iota, Pad, full, reshape, unsqueeze
from nnjit.compiler.ops.scatter import scatter
from nnjit.errors import require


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


@onnx_op("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    return text.FullMatch.of(x, pattern=pattern)


@onnx_op("Tokenizer", domain=MICROSOFT)
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Value:
    """scikit-learn's text vectorisers begin with it."""
    require(mincharnum > 0 and (separators or tokenexp), "needs a pattern, and a mincharnum of 1 or more")
    if separators == ("",) or (not separators and tokenexp == "."):
        separators, tokenexp = (), "(?s)."
    return text.Tokenize(tokenexp, separators, mincharnum, pad_value, bool(mark)).apply(x)[0]


@onnx_op("TfIdfVectorizer")
def count_ngrams(
    x: Value,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: tuple[str, ...] = (),
    weights: Floats = (),
) -> Value:
    """The pool lists the 1-grams' tokens, then the 2-grams' and so on, from the offsets `ngram_counts`."""
    require(x.rank <= 2, f"needs rows of tokens, got {x.type}")
    require(
        0 < min_gram_length <= max_gram_length and max_skip_count >= 0,
        "a length or the skip count is invalid",
    )
    require(
        min(ngram_indexes, default=-1) >= 0 and len(weights) in (0, len(ngram_indexes)),
        "ngram_indexes is invalid",
    )
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    vocabulary, ids = np.unique(pool, return_inverse=True)
    grams = [part.reshape(-1, n) for n, part in enumerate(np.split(ids, ngram_counts)[1:], 1)]
    require(sum(map(len, grams)) == len(ngram_indexes), "ngram_indexes does not fit the pool")

    rows = x if x.rank == 2 else reshape(x, (1, x.size))
    rows = rows if rows.dtype.hasobject else cast(rows, np.int64)
    tokens = look_up(rows, vocabulary, np.arange(len(vocabulary)), len(vocabulary))
    # An n-gram that is not in the pool has the number -1, and adds 0 to column 0.
    columns, width = constant([*ngram_indexes, 0]), max(ngram_indexes) + 1
    amounts = constant(
        [*(weights if weights and mode == "TFIDF" else [1] * len(ngram_indexes)), 0], np.float32
    )
    totals, first = full([rows.shape[0] * width], 0, np.float32), 0
    for length, known in enumerate(grams, 1):
        if len(known) and min_gram_length <= length <= max_gram_length:
            found = _find_ngrams(tokens, known, len(vocabulary), max_skip_count, first)
            places = gather(columns, found, 0) + positions(found.shape, 0) * width
            totals = scatter(totals, places, gather(amounts, found, 0), "add")
        first += len(known)
    totals = reshape(totals, (*x.shape[:-1], width))
    if mode != "IDF":
        return totals
    column_weights = np.zeros(width, np.float32)
    column_weights[list(ngram_indexes)] = weights or 1
    return where(totals > 0, constant(column_weights), 0)


def _find_ngrams(tokens: Value, grams: Array, unknown: int, most_skipped: int, first: int) -> Value:
    """The number, from `first` on, of the n-gram that starts at each token with each step, or else -1.

    The prefixes are numbered too, one token longer each time, so that a prefix and a token make one key.
    """
    length, width = grams.shape[1], tokens.shape[1]
    if length == 1:
        numbers = np.full(unknown + 1, -1)
        numbers[grams[:, 0]] = first + np.arange(len(grams))
        return gather(constant(numbers), tokens, 0)
    padded = Pad.of(tokens, constant(unknown), pads=((0, 0), (0, 1)))
    starts, steps = positions((width, 1), 0), Iota.of(length=dims.minimum(most_skipped, width) + 1) + 1
    found, prefixes = unsqueeze(tokens, -1), grams[:, 0]
    for i in range(1, length):
        keys = prefixes * (unknown + 1) + grams[:, i]
        prefixes = (
            first + np.arange(len(grams)) if i == length - 1 else np.unique(keys, return_inverse=True)[1]
        )
        following = gather(padded, apply("min", starts + steps * i, width), 1)
        found = look_up(found * (unknown + 1) + following, keys, prefixes, -1)
    return found
