"""Hashing and matching runs of tokens."""

from __future__ import annotations

import math

import numpy as np

from nnjit.compiler.formats.onnx.microsoft.packing import Packing
from nnjit.compiler.formats.onnx.operators.arguments import plus, scalar, size
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Dim, Value, constant, equal
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.hashing import MurmurHash
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.movement import Iota, broadcast, concat, full, narrow, reshape, split, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import scatter_elements
from nnjit.errors import require


@onnx_op("MurmurHash3", domain=MICROSOFT, typed_by=None)
def murmur_hash(x: Value, *, positive: int = 1, seed: int = 0) -> Value:
    return cast(MurmurHash.of(x, seed=seed % 2**32), np.uint32 if positive == 1 else np.int32)


@onnx_op("NGramHashMapping", domain=MICROSOFT)
def hash_ngrams(
    tokens: Value,
    multipliers: Value,
    table_sizes: Value,
    past: Value | None = None,
    table_starts: Value | None = None,
    end_token: Value | None = None,
    segments: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> tuple[Value, Value]:
    require(tokens.rank == 2, f"needs tokens of [batch, positions], got {tokens.type}")
    offsets = Iota.of(length=tokens.shape[0] + 1) * tokens.shape[1]
    flat, segments = reshape(tokens, [tokens.size]), segments and reshape(segments, [tokens.size])
    hashes, present, *_ = hash_packed_ngrams(
        flat, multipliers, table_sizes, offsets, past, table_starts, end_token, segments,
        max_ngram_size=max_ngram_size, n_head_per_ngram=n_head_per_ngram, pad_id=pad_id,
        reset_on_eos=reset_on_eos,
    )  # fmt: skip
    return reshape(hashes, (*tokens.shape, hashes.shape[1])), present


@onnx_op("VarlenNGramHashMapping", domain=MICROSOFT)
def hash_packed_ngrams(
    tokens: Value,
    multipliers: Value,
    table_sizes: Value,
    offsets: Value,
    past: Value | None = None,
    table_starts: Value | None = None,
    end_token: Value | None = None,
    segments: Value | None = None,
    past_segments: Value | None = None,
    capture_counts: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
) -> tuple[Value, Value, Value, Value]:
    """Give a row in each of several tables for each run of two or more tokens that ends at a token."""
    require(
        tokens.rank == 1 and max_ngram_size > 1, f"cannot take runs of {max_ngram_size} from {tokens.type}"
    )
    packing, history = Packing.of(offsets, tokens.size), max_ngram_size - 1
    fill = scalar(end_token) if end_token else constant(pad_id, tokens.dtype)
    past = past or broadcast(fill, (packing.count, history))
    backwards = -Iota.of(length=max_ngram_size)
    newest, *earlier = split(packing.windows(tokens, past, backwards), 1, [1] * max_ngram_size)
    present_segments = full(past.shape, 0, np.int32)
    is_foreign = full((tokens.size, max_ngram_size), False, bool)
    if segments:
        past_segments = past_segments or packing.read(segments, full(past.shape, 0, np.int64))
        is_foreign = apply("ne", packing.windows(segments, past_segments, backwards), unsqueeze(segments, 1))
        present_segments = packing.present(segments, past_segments)

    mixes, is_cut = [newest * narrow(multipliers, 0, 0, 1)], constant(False)
    for lag, token in enumerate(earlier, 1):
        is_cut = is_cut | narrow(is_foreign, 1, lag, 1)
        if end_token and reset_on_eos:
            is_cut = is_cut | apply("eq", token, fill)
        mixes.append(mixes[-1] ^ where(is_cut, fill, token) * narrow(multipliers, 0, lag, 1))
    hashes = apply(
        "mod", unsqueeze(concat(mixes[1:], 1), 2), reshape(table_sizes, (history, n_head_per_ngram))
    )
    hashes = plus(reshape(hashes, (tokens.size, table_sizes.size)), table_starts)

    shape = (packing.count, state_update_capacity, history)
    pasts = packing.read(
        tokens, unsqueeze(positions(shape, 1) + positions(shape, 2) + 1 - history, 0), past=past
    )
    return (
        hashes,
        packing.present(tokens, past),
        present_segments,
        packing.captured(pasts, capture_counts, pad_id),
    )


@onnx_op("NGramRepeatBlock", domain=MICROSOFT, typed_by=1)
def block_repeats(tokens: Value, scores: Value, *, ngram_size: int) -> Value:
    """Rule out each token that would complete a run that has occurred before."""
    require(tokens.rank == scores.rank == 2 and ngram_size > 0, f"{scores.type} cannot follow {tokens.type}")
    count = tokens.shape[1] - ngram_size + 1
    if count <= 0:
        return scores
    is_repeat = _occurrences(narrow(tokens, 1, count, ngram_size - 1), tokens, count)
    limits = where(is_repeat, constant(-math.inf, scores.dtype), math.inf)
    return scatter_elements(scores, narrow(tokens, 1, ngram_size - 1, count), limits, 1, "min")


@onnx_op("BifurcationDetector", domain=MICROSOFT)
def detect_bifurcation(
    source: Value,
    tokens: Value,
    last_match: Value,
    predicted: Value | None = None,
    *,
    max_ngram_size: int = 3,
    min_ngram_size: int = 1,
) -> tuple[Value, Value]:
    """Accept predictions up to the first that leaves the source, and find where the source goes on."""
    require(source.rank == tokens.rank == 1, f"needs lists of tokens, got {source.type} and {tokens.type}")
    require(
        0 < min_ngram_size <= max_ngram_size, f"runs cannot have {min_ngram_size} to {max_ngram_size} tokens"
    )
    length = source.size
    if predicted:
        count = length - size(last_match)
        require(equal(predicted.size, count + 1), f"needs {count + 1} predictions, got {predicted.type}")
        differs = apply("ne", narrow(predicted, 0, 0, count), narrow(source, 0, length - count, count))
        tokens = concat([tokens, narrow(predicted, 0, 0, size(_first(differs)) + 1)], 0)
    match, is_searching = constant(-1, np.int64), constant(True)
    for run in range(min_ngram_size, int(min(max_ngram_size, tokens.size, length)) + 1):
        is_found = _occurrences(narrow(tokens, 0, tokens.size - run, run), source, length - run + 1)
        found, end = reduce("sum", cast(is_found, np.int64), [0]), _first(is_found) + run
        is_searching = is_searching & (found > 0)
        match = where(is_searching, where(found > 1, -1, end), match)
        is_searching = is_searching & (end < length)
    return tokens, reshape(match, last_match.shape)


def _occurrences(run: Value, tokens: Value, count: Dim) -> Value:
    """Return whether `run` occurs at each of the first `count` places on the last axis of `tokens`."""
    is_found = full((*tokens.shape[:-1], count), True, bool)
    for index in range(int(run.shape[-1])):
        is_found = is_found & apply("eq", narrow(tokens, -1, index, count), narrow(run, -1, index, 1))
    return is_found


def _first(marks: Value) -> Value:
    """Return the index of the first mark in a list, or its length."""
    return reduce(
        "minimum",
        where(concat([marks, constant([True])], 0), Iota.of(length=marks.size + 1), marks.size),
        [0],
    )
