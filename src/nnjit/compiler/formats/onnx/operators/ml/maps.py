"""Maps: the inputs of a pipeline on dicts, and a classifier's probabilities by label."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.onnx.operators.casts import convert
from nnjit.compiler.formats.onnx.operators.ml import scores
from nnjit.compiler.formats.onnx.operators.ml.scores import Strings
from nnjit.compiler.formats.onnx.registry import ML, Ints, onnx_op
from nnjit.compiler.graph import Array, DType, Value, constant, equal
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.maps import DeclareMaps, Entries, MakeMaps
from nnjit.compiler.ops.movement import unsqueeze
from nnjit.compiler.ops.text import Format
from nnjit.errors import ModelError, require


@onnx_op("ZipMap", domain=ML)
def zip_map(x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Value:
    """The keys are in sorted order."""
    labels, x = scores.either(classlabels_int64s, classlabels_strings), scores.rows(x)
    require(equal(x.shape[1], len(labels)), f"{len(labels)} labels do not fit {x.type}")
    order = np.argsort(labels, kind="stable")
    is_sorted = (order == np.arange(len(order))).all()
    return MakeMaps.of(constant(labels[order]), x if is_sorted else gather(x, constant(order), 1))


@onnx_op("DictVectorizer", domain=ML)
def dict_vectorizer(map: Value, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> Value:
    keys = scores.either(int64_vocabulary, string_vocabulary, "vocabulary")
    return _row(map, keys.dtype, keys, "")


@onnx_op("CastMap", domain=ML)
def cast_map(
    map: Value,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Value:
    """A dense row has the values in the order of their keys. A sparse one has a place for each key."""
    require(max_map > 0 or map_form == "DENSE", f"max_map cannot be {max_map}")
    limits.FOLDED_BYTES.check(max_map * 8, "max_map")
    row = _row(map, np.dtype(np.int64), np.arange(max_map) if map_form == "SPARSE" else None, "0")
    if cast_to == "TO_STRING":
        return row if row.dtype.hasobject else Format.of(row, spec="f")
    return convert(row, np.dtype(np.float32 if cast_to == "TO_FLOAT" else np.int64))


def _row(map: Value, key_type: DType, keys: Array | None, absent: str) -> Value:
    """The map's `Entries` as a matrix of one row. A key that it lacks gives 0, or the string `absent`."""
    if not (map.producer and isinstance(declared := map.op, DeclareMaps)):
        raise ModelError(f"needs a map that is an input of the model, got {map.type}")
    require(declared.keys == key_type, "the map's keys are of the wrong type")
    fill = constant(absent if declared.values.hasobject else 0, declared.values)
    wanted = [] if keys is None else [constant(keys), fill]
    return unsqueeze(Entries(key_type, declared.values).apply(*map.producer.inputs, *wanted)[0], 0)
