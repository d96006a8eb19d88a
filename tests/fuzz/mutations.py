"""Damage a file: its bytes, or one field of its parsed form, which gets further into an importer."""

import copy
import json
import math
import random
from typing import NamedTuple

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from circle_schema.v0_10.circle.Model import ModelT as CircleModel

from tests.fuzz.originals import Original
from tests.nnpackage_writer import as_zip

_SHARES = {"onnx": 5, "tflite": 4, "circle": 0.5, "nnpackage": 0.5}
_INTEGERS = [0, 1, 2, 3, 4, 7, -1, -2, -5, 64, 255, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-38, 3e38, -3e38, math.inf, math.nan]
_JSON = [None, 0, -1, 1.5, "", "..", "/", "0:0:0", "1:0:0", "9:9:9", "head.circle", "\ud800", [], {}, [[]]]


class Mutant(NamedTuple):
    format: str
    original: Original
    data: bytes


def mutant(originals, number):
    rng = random.Random(number)
    (format,) = rng.choices(list(_SHARES), list(_SHARES.values()))
    original = rng.choice(originals[format])
    if format == "nnpackage":
        return Mutant(format, original, _package(original.content, rng))
    fields = _protobuf if format == "onnx" else _flatbuffer
    return Mutant(format, original, (_bytes if rng.random() < 0.3 else fields)(original.content, rng))


def _times(rng):
    return range(rng.choice([1, 1, 1, 2, 3]))


def _bytes(content, rng):
    data = bytearray(content)
    for _ in _times(rng):
        at, kind = rng.randrange(len(data) or 1), rng.random()
        if kind < 0.1:
            del data[at:]
        elif kind < 0.15:
            del data[at : at + rng.randrange(9)]
        elif kind < 0.55:
            data[at : at + 1] = [rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])]
        else:
            data[at & ~3 : (at & ~3) + 4] = (rng.choice(_INTEGERS) % 2**32).to_bytes(4, "little")
    return bytes(data)


def _scalar(old, rng, texts=()):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return rng.choice([old + 1, old - 1, -old, 2 * old, rng.randrange(24), *rng.sample(_INTEGERS, 3)])
    if isinstance(old, float):
        return rng.choice(_FLOATS)
    if isinstance(old, bytes) and not old.isalpha():
        return _bytes(old, rng)
    text = rng.choice(["", "\0\x1b", *texts])
    return text.encode() if isinstance(old, bytes) else text


def _change_list(items, rng, texts=()):
    """Drop, repeat or change an item."""
    at, kind = rng.randrange(len(items)), rng.random()
    if kind < 0.15:
        del items[at]
    elif kind < 0.3 or not isinstance(items[at], int | float | str | bytes):
        items.append(copy.deepcopy(items[at]))
    elif kind < 0.35:
        del items[:]
    else:
        items[at] = _scalar(items[at], rng, texts)


def _protobuf(content, rng):
    def places(message):
        for field, value in message.ListFields():
            if field.name not in ("producer_name", "producer_version", "doc_string"):
                yield message, field.name
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from places(child)

    model = onnx.load_model_from_string(content)
    for _ in _times(rng):
        found = list(places(model))
        texts = [value for message, name in found if isinstance(value := getattr(message, name), str)]
        message, name = rng.choice(found)
        old = getattr(message, name)
        try:
            if hasattr(old, "ListFields"):
                message.ClearField(name)
            elif hasattr(old, "append"):
                _change_list(old, rng, texts)
            else:
                setattr(message, name, _scalar(old, rng, texts))
        except ValueError:
            continue  # The field cannot hold that number.
    return model.SerializeToString()


def _flatbuffer(content, rng):
    def places(table):
        for name, value in vars(table).items():
            is_empty = value is None or (isinstance(value, list | np.ndarray) and len(value) == 0)
            if not is_empty and name not in ("name", "version", "debugMetadataIndex"):
                yield table, name
            for child in value if isinstance(value, list) else [value]:
                if hasattr(child, "Pack"):
                    yield from places(child)

    identifier = content[4:8]
    model = (CircleModel if identifier == b"CIR0" else schema.ModelT).InitFromPackedBuf(content, 0)
    for _ in _times(rng):
        table, name = rng.choice(list(places(model)))
        if isinstance(old := getattr(table, name), np.ndarray):
            setattr(table, name, old := old.tolist())
        if name in ("data", "customOptions"):
            setattr(table, name, list(_bytes(bytes(old), rng)))
        elif isinstance(old, list):
            _change_list(old, rng)
        elif name == "builtinCode":
            table.builtinCode = rng.randrange(-9, 162)
        else:
            setattr(table, name, None if hasattr(old, "Pack") else _scalar(old, rng))
    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), identifier)
    except (TypeError, OverflowError):
        return _bytes(content, rng)  # The field cannot hold that number.
    return bytes(builder.Output())


def _package(files, rng):
    def places(item):
        for key in range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ():
            yield item, key
            yield from places(item[key])

    name, kind = rng.choice(list(files)), rng.random()
    if kind < 0.3:
        return _bytes(as_zip(files), rng)
    if kind < 0.6:
        is_model = name.endswith(("tflite", "circle"))
        return as_zip(files | {name: (_flatbuffer if is_model else _bytes)(files[name], rng)})
    manifest = json.loads(files["metadata/MANIFEST"])
    holder, key = rng.choice(list(places(manifest)))
    if kind < 0.7:
        del holder[key]
    else:
        holder[key] = rng.choice(_JSON)
    return as_zip(files | {"metadata/MANIFEST": json.dumps(manifest).encode()})
