"""Embedding layers."""

from __future__ import annotations

import math

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.normalization import layer_normalization
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
)
from nnjit.compiler.formats.onnx.operators.windows import conv
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import full, narrow, squeeze, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import ModelError, require


@onnx_op("EmbedLayerNormalization", domain=MICROSOFT, typed_by=2)
def embed_and_normalize(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    bias: Value,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> tuple[Value, ...]:
    require(tokens.rank == 2, f"needs tokens of [batch, positions], got {tokens.type}")
    placed = gather(position_table, places, 0) if places else narrow(position_table, 0, 0, tokens.shape[1])
    total = plus(
        gather(token_table, tokens, 0) + placed,
        segments and segment_table and gather(segment_table, segments, 0),
    )
    marks = cast(apply("eq", mask, 1), np.int32) if mask else full(tokens.shape, 0, np.int32)
    return (
        *layer_normalization(total, scale, bias, epsilon=epsilon),
        reduce("sum", marks, [1], keep=False),
        total,
    )


@onnx_op("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_and_normalize(
    tokens: Value, segments: Value | None, *others: Value | None, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """After the tokens come three tables, a scale and a bias; a mask; five scales; and five zero points."""
    require(len(others) == 16, f"needs 18 inputs, got {2 + len(others)}")
    triples = zip(others[:5], others[6:11], others[11:], strict=True)
    words, places, kinds, scale, bias = (
        x and step and dequantize(x, step, zero) for x, step, zero in triples
    )
    if not (words and places and scale and bias):
        raise ModelError("a table or its scale is missing")
    return embed_and_normalize(
        tokens, segments, words, places, kinds, scale, bias, others[5], epsilon=epsilon
    )


@onnx_op("WordConvEmbedding", domain=MICROSOFT, typed_by=1)
def embed_words(
    letters: Value,
    w: Value,
    bias: Value,
    table: Value,
    *,
    char_embedding_size: int = -1,
    conv_window_size: int = -1,
    embedding_size: int = -1,
) -> Value:
    """Convolve each word's letters, which zeros pad, and take each filter's maximum. No word gives zeros."""
    require(
        letters.rank == table.rank == 2 and w.rank == 4, f"cannot filter words {letters.type} by {w.type}"
    )
    responses = squeeze(conv(unsqueeze(gather(table, letters, 0), 1), w, bias), 3)
    last = clip(reduce("sum", cast(letters > 0, np.int64), [1]) - w.shape[2], 0, None)
    inside = where(positions(responses.shape, 2) <= unsqueeze(last, 2), responses, -math.inf)
    return where(narrow(letters, 1, 0, 1) > 0, apply("tanh", reduce("maximum", inside, [2], keep=False)), 0)
