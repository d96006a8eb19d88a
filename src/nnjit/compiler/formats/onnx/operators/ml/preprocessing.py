"""Scalers, imputers, encoders and the other steps that prepare features."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.ml import scores
from nnjit.compiler.formats.onnx.operators.ml.scores import Strings
from nnjit.compiler.formats.onnx.registry import ML, Floats, Ints, onnx_op
from nnjit.compiler.graph import Array, Value, constant, equal, is_float, product
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.lookup import look_up
from nnjit.compiler.ops.movement import concat, pad, reshape, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require


@onnx_op("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = (), scale: Floats = ()) -> Value:
    x = x if x.dtype == np.float64 else cast(x, np.float32)
    return cast((x - _per_feature(offset or (0,), x)) * _per_feature(scale or (1,), x), np.float32)


@onnx_op("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    """A row whose norm is 0 stays as it is. "MAX" is the greatest number, not the greatest magnitude."""
    x = cast(x, np.float32)
    if norm == "MAX":
        size = reduce("maximum", where(apply("eq", x, x), x, -np.inf), [-1])
    elif norm == "L1":
        size = reduce("sum", apply("abs", x), [-1])
    else:
        size = apply("sqrt", reduce("sum", x * x, [-1]))
    return x / where(apply("eq", size, 0), 1, size)


@onnx_op("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return cast((x if is_float(x.dtype) else cast(x, np.float64)) > threshold, x.dtype)


@onnx_op("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    imputed: Floats = imputed_value_floats if is_float(x.dtype) else imputed_value_int64s
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    require(imputed, f"has no imputed value for {x.dtype}")
    is_missing = apply("ne", x, x) if np.isnan(replaced) else apply("eq", x, replaced)
    return where(is_missing, _per_feature(imputed, x), x)


@onnx_op("ArrayFeatureExtractor", domain=ML, typed_by=None)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return gather(unsqueeze(x, 0) if x.rank == 1 else x, reshape(indices, [indices.size]), -1)


@onnx_op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Ints) -> Value:
    """Each input is cut or padded to its width."""
    fits = len(inputs) == len(inputdimensions) and min(inputdimensions, default=0) >= 0
    require(fits, f"inputdimensions {list(inputdimensions)} do not fit {len(inputs)} inputs")
    parts = (scores.rows(reshape(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x) for x in inputs)
    return concat(
        [pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in zip(parts, inputdimensions, strict=True)], 1
    )


@onnx_op("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1) -> Value:
    """Floats are truncated. Without `zeros`, an unknown category fails the run."""
    categories = scores.either(cats_int64s, cats_strings, "categories")
    if is_float(x.dtype):
        x = where(apply("abs", x) < 2.0**63, x, -(2.0**63))
    x = x if x.dtype.hasobject else cast(x, np.int64)
    places = look_up(x, categories, np.arange(len(categories)), -1 if zeros else None)
    return cast(apply("eq", unsqueeze(places, -1), positions((len(categories),), 0)), np.float32)


@onnx_op("CategoryMapper", domain=ML)
def category_mapper(
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    """Strings become integers, and integers strings."""
    integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if x.dtype.hasobject:
        return look_up(x, strings, integers, default_int64)
    return look_up(x, integers, strings, default_string)


@onnx_op("LabelEncoder", domain=ML)
def label_encoder_1(
    x: Value, *, classes_strings: Strings, default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    return category_mapper(
        x,
        cats_int64s=tuple(range(len(classes_strings))),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@onnx_op("LabelEncoder", since=2, domain=ML, typed_by=None)
def label_encoder(
    x: Value,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Value:
    keys = _given(keys_floats, keys_int64s, keys_strings, keys_tensor, "keys")
    values = _given(values_floats, values_int64s, values_strings, values_tensor, "values")
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    return look_up(x, keys, values, default if default_tensor is None else default_tensor.item())


def _given(floats: Floats, integers: Ints, strings: Strings, tensor: Array | None, what: str) -> Array:
    if tensor is not None:
        return tensor.reshape(-1)
    return np.array(floats, np.float32) if floats else scores.either(integers, strings, what)


def _per_feature(items: Floats, x: Value) -> Value:
    """One number for all features, or one for each."""
    fits = len(items) == 1 or (x.rank and equal(x.shape[-1], len(items)))
    require(fits, f"{len(items)} values do not fit the features of {x.type}")
    return constant(items[0] if len(items) == 1 else items, x.dtype)
