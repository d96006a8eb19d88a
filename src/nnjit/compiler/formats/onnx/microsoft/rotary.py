"""Rotary position embeddings."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import scalar
from nnjit.compiler.formats.onnx.operators.attention import rotary_embedding
from nnjit.compiler.formats.onnx.registry import MICROSOFT, Ints, onnx_op
from nnjit.compiler.graph import Value, constant, equal
from nnjit.compiler.ops.elementwise import apply, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import Iota, narrow, select, unsqueeze
from nnjit.errors import require


@onnx_op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_at(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """As in ONNX Runtime, `scale` has no effect."""
    heads, features = _head_sizes(x, cos, num_heads, rotary_embedding_dim)
    if places.rank < 2:
        places = unsqueeze(scalar(places) + Iota.of(length=x.shape[-2]), 0)
    return rotary_embedding(
        x, cos, sin, places, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=features
    )


@onnx_op("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a time, a row and a column. Each pair of features turns by one of the three."""
    heads, features = _head_sizes(x, cos, num_heads, rotary_embedding_dim)
    fits = len(mrope_section) == 3 and min(mrope_section) >= 0 and 2 * sum(mrope_section) == features
    require(fits, f"sections {list(mrope_section)} do not cover {features} features")
    require(
        places.rank == 3 and equal(places.shape[0], 3), f"needs three sets of positions, got {places.type}"
    )
    cos, sin = (narrow(table, 1, 0, features // 2) for table in (cos, sin))
    coordinates = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, coordinates = np.divmod(np.arange(features // 2), 3)
        coordinates *= turn < np.array(mrope_section)[coordinates]

    def angles(table: Value) -> Value:
        time, row, column = (gather(table, select(places, 0, i), 0) for i in range(3))
        chosen = constant(coordinates)
        return where(apply("eq", chosen, 0), time, where(apply("eq", chosen, 1), row, column)) * scale

    return rotary_embedding(
        x, angles(cos), angles(sin), interleaved=interleaved, num_heads=heads, rotary_embedding_dim=features
    )


def _head_sizes(x: Value, cos: Value, heads: int, features: int) -> tuple[int, int]:
    """Return the number of heads, and of features that turn in each. What is 0 follows from the table."""
    require(x.rank in (3, 4) and cos.rank == 2 and cos.shape[1], f"cannot rotate {x.type} by {cos.type}")
    return heads or int(x.shape[-1] // (2 * cos.shape[1])), features or int(2 * cos.shape[1])
