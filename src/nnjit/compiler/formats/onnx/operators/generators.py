"""Operators that make tensors: constants, ranges and random numbers."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.arguments import number, scalar, sizes
from nnjit.compiler.formats.onnx.operators.ratios import read_ratios
from nnjit.compiler.formats.onnx.registry import Floats, Ints, onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Array, Dim, DType, Shape, Value, ceil_div, constant, dims, is_float, named
from nnjit.compiler.ops.elementwise import apply, cast, clip, where, widened
from nnjit.compiler.ops.indexing import positions
from nnjit.compiler.ops.lengths import range_length
from nnjit.compiler.ops.movement import Iota, full, unsqueeze
from nnjit.compiler.ops.random import Random
from nnjit.compiler.ops.selection import arg_extreme
from nnjit.errors import require


@onnx_op("Constant")
def literal(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        np.int64: (value_int, value_ints),
        np.float32: (value_float, value_floats),
        object: (value_string, value_strings),
    }
    given = [constant(item, dtype) for dtype, items in forms.items() for item in items if item is not None]
    require(len(given) == 1, f"needs one value, got {len(given)}")
    return given[0]


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = constant(0, np.float32) if value is None else scalar(constant(value))
    return full(sizes(shape), fill, fill.dtype)


@onnx_op("EyeLike", typed_by=None)
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    require(x.rank == 2, f"needs a matrix, got {x.type}")
    diagonals = positions(x.shape, 1) - positions(x.shape, 0)
    return cast(apply("eq", diagonals, k), _type_or_like(dtype, x))


@onnx_op("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (scalar(x) for x in (start, limit, delta))
    items = cast(
        Iota.of(length=named(dims.greater_of(_range_length(first, last, step), 0), [0])), start.dtype
    )
    if not (step.is_constant and step.array == 1):
        items = items * step
    return items if first.is_constant and first.array == 0 else items + first


def _range_length(start: Value, limit: Value, delta: Value) -> Dim:
    """Floats that follow from sizes keep the length symbolic."""
    if is_float(start.dtype) and delta.is_constant and delta.array != 0:
        is_known = start.is_constant and limit.is_constant
        if not is_known and (ratios := read_ratios((limit - start) / delta)) is not None:
            return ceil_div(ratios.item().numerator, ratios.item().denominator)
    return range_length(start, limit, delta, np.float64)


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _random("uniform", shape, element_type(dtype), seed, low, high - low)


@onnx_op("RandomUniformLike", typed_by=None)
def random_uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _random("uniform", x.shape, _type_or_like(dtype, x), seed, low, high - low)


@onnx_op("RandomNormal")
def random_normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _random("normal", shape, element_type(dtype), seed, mean, scale)


@onnx_op("RandomNormalLike", typed_by=None)
def random_normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _random("normal", x.shape, _type_or_like(dtype, x), seed, mean, scale)


@onnx_op("Bernoulli", typed_by=None)
def bernoulli(probability: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    chance = widened(probability)
    return cast(
        _random("uniform", chance.shape, chance.dtype, seed) < chance, _type_or_like(dtype, probability)
    )


@onnx_op("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """With Gumbel noise added, each class is the largest as often as its probability says."""
    require(logits.rank == 2, f"needs [batch, classes], got {logits.type}")
    chances = _random("uniform", (logits.shape[0], sample_size, logits.shape[1]), logits.dtype, seed)
    noisy = unsqueeze(logits, 1) - apply("log", -apply("log", clip(chances, None, 1 - 2**-24)))
    return cast(arg_extreme("maximum", noisy, 2), element_type(dtype))


@onnx_op("Dropout")
def dropout(
    x: Value,
    given_ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Value, Value]:
    if not (training_mode and number(training_mode)):
        return x, full(x.shape, True, np.bool_)
    share = cast(scalar(given_ratio), x.dtype) if given_ratio else constant(ratio, x.dtype)
    kept = _random("uniform", x.shape, x.dtype, seed) >= share
    return where(kept, x / (1 - share), 0), kept


def _random(
    distribution: Literal["uniform", "normal"],
    shape: Shape,
    dtype: DType,
    seed: float | None,
    offset: float = 0.0,
    scale: float = 1.0,
) -> Value:
    start = None if seed is None else int(seed) % 2**32
    numbers = Random.of(distribution=distribution, shape=shape, dtype=dtype, seed=start)
    return numbers if (offset, scale) == (0, 1) else numbers * scale + offset


def _type_or_like(code: int, x: Value) -> DType:
    return element_type(code) if code else x.dtype
