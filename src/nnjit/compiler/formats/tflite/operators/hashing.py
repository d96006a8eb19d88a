"""Hash tables, and the features of text models."""

from __future__ import annotations

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.casts import reinterpret
from nnjit.compiler.formats.tflite.records import File, Operator
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.graph import Value, constant, same_shape
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.farmhash import fingerprint
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.lookup import look_up
from nnjit.compiler.ops.movement import Iota, broadcast, concat, narrow, reshape, select, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.skip_grams import SkipGrams
from nnjit.errors import UnsupportedError, require


@builtin("HASHTABLE")
def hashtable(*, table_id: int) -> Value:
    return constant([f"hash table {table_id}"], object)


@builtin("HASHTABLE_IMPORT", Domain.STORED)
def hashtable_import(handle: Value, keys: Value, items: Value, *, node: Call) -> list[Value]:
    """A table is filled once, and later imports change nothing."""
    require(same_shape(keys.shape, items.shape), f"keys {keys.type} do not fit values {items.type}")
    if not (keys.is_constant and items.is_constant):
        raise UnsupportedError("a hash table can be filled only from constants")
    node.emitter.tables.setdefault(_name(handle), (keys.array.ravel(), items.array.ravel()))
    return []


@builtin("HASHTABLE_FIND", Domain.STORED)
def hashtable_find(handle: Value, wanted: Value, default: Value, *, node: Call) -> Value:
    """The first of equal keys counts."""
    require(_name(handle) in node.emitter.tables, f"nothing fills {_name(handle)}")
    keys, items = node.emitter.tables[_name(handle)]
    default = narrow(reshape(default, [default.size]), 0, 0, 1)
    if not len(keys):
        return broadcast(reshape(default, ()), wanted.shape)
    places = look_up(wanted, keys[::-1], np.arange(len(keys))[::-1], len(keys))
    return Gather.of(concat([constant(items), default], 0), places, axis=0)


@builtin("HASHTABLE_SIZE", Domain.STORED)
def hashtable_size(handle: Value, *, node: Call) -> Value:
    keys, _ = node.emitter.tables.get(_name(handle), ((), ()))
    return constant([len(set(keys))], np.int64)


def _name(handle: Value) -> str:
    if not handle.is_constant:
        raise UnsupportedError("the choice of a hash table cannot depend on data")
    return str(handle.array.item())


@builtin("SKIP_GRAM", Domain.STORED)
def skip_gram(text: Value, *, ngram_size: int, max_skip_size: int, include_all_ngrams: bool) -> Value:
    sentence, shortest = select(reshape(text, [text.size]), 0, 0), 1 if include_all_ngrams else ngram_size
    return SkipGrams.of(sentence, shortest=shortest, longest=ngram_size, gap=max_skip_size)


def _hashes_strings(operator: Operator, file: File) -> str | None:
    return "strings" if any(tensor and tensor.type_name == "string" for tensor in operator.inputs) else None


@builtin("LSH_PROJECTION", Domain.STORED, lacks=_hashes_strings)
def lsh_projection(seeds: Value, x: Value, weights: Value | None = None, *, projection: str) -> Value:
    """Each seed gives one bit: whether the weighted sum of its fingerprints of the rows is positive."""
    fits = seeds.rank == 2 and seeds.dtype == np.float32 and x.rank and projection != "UNKNOWN"
    require(fits, f"cannot make a {projection} projection of {x} with the seeds {seeds}")
    byte, shape = np.dtype(np.uint8), (*seeds.shape, x.shape[0])
    prefixes, rows = unsqueeze(reinterpret(seeds, byte), 2), reshape(reinterpret(x, byte), (x.shape[0], -1))
    limits.NODES.check(int(rows.shape[1]), "the hash of one row")
    keys = concat([broadcast(part, (*shape, part.shape[-1])) for part in (prefixes, rows)], -1)
    terms = cast(cast(fingerprint(keys), np.int64), np.float64)
    scores = reduce("sum", terms * cast(weights, np.float64) if weights else terms, [2], keep=False)
    bits = cast(scores > 0, np.int32)
    if projection == "DENSE":
        return reshape(bits, [bits.size])
    width = int(seeds.shape[1])
    signatures = reduce("sum", bits << cast(width - 1 - Iota.of(length=width), np.int32), [1], keep=False)
    return signatures + (cast(Iota.of(length=seeds.shape[0]), np.int32) << width)
