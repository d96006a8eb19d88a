"""Embedding layers."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import plus
from nnjit.compiler.formats.onnx.operators.normalization import layer_normalization
from nnjit.compiler.formats.onnx.operators.quantization import (
    dequantize,
)
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import (
    full,
    narrow,
)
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
