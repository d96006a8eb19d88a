"""Operators that take indices, and those that give them."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import settings, sizes
from nnjit.compiler.formats.tflite.quantization import dequantize_blocks, parameters, per_block
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.formats.tflite.tensors import Blocks, Tensor
from nnjit.compiler.graph import Value, ceil_div, dims, equal, is_float, normalize_axis, product, same_shape
from nnjit.compiler.ops.caches import UpdateSlice
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import Gather, gather, positions
from nnjit.compiler.ops.movement import Iota, full, move_axis, pad, reshape, transpose, unsqueeze
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.scatter import gather_nd, scatter_nd
from nnjit.compiler.ops.selection import arg_extreme, nonzero, top_k, unique
from nnjit.errors import require


@builtin("GATHER", Domain.STORED)
def gather_along(x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    axis, batch = normalize_axis(axis, x.rank), batch_dims + indices.rank if batch_dims < 0 else batch_dims
    require(0 <= batch <= min(axis, indices.rank), f"batch_dims={batch_dims} does not fit axis {axis}")
    if not batch:
        return gather(x, indices, axis)
    # The axes between the batch and `axis` wait behind it, and then return to their place.
    picked = gather_nd(move_axis(x, axis, batch), unsqueeze(indices, -1), batch)
    waiting = range(indices.rank, indices.rank + axis - batch)
    order = (*range(batch), *waiting, *range(batch, indices.rank), *range(waiting.stop, picked.rank))
    return transpose(picked, order)


@builtin("GATHER_ND", Domain.STORED)
def gather_at(x: Value, indices: Value) -> Value:
    return gather_nd(x, indices)


@builtin("REVERSE_SEQUENCE", Domain.STORED)
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    """Each sequence turns within its own length."""
    order = [batch_dim, seq_dim, *(axis for axis in range(x.rank) if axis not in (batch_dim, seq_dim))]
    x = transpose(x, order)
    times, ends = Iota.of(length=x.shape[1]), cast(reshape(lengths, (x.shape[0], 1)), np.int64)
    turned = gather_nd(x, unsqueeze(where(times < ends, ends - 1 - times, times), -1), 1)
    return transpose(turned, map(order.index, range(x.rank)))


@builtin("EMBEDDING_LOOKUP", Domain.STORED)
def embedding_lookup(ids: Value, table: Value, *, node: Call) -> Value:
    """A quantised table may give real numbers, and may have a scale for each row or each block."""
    if table.dtype.name in ("int2", "int4", "uint4") and is_float(node.output.dtype):
        table = cast(table, np.int8)  # These take a byte each in memory too, but have no kernels.
    if blocks := node.tensor(1).blocks:
        return _rows_of_blocks(reshape(ids, [-1]), table, blocks, node)
    rows, quantization = gather(table, reshape(ids, [-1]), 0), node.tensor(1).quantization
    if quantization is None or is_float(rows.dtype) or not is_float(node.output.dtype):
        return rows
    if rows.dtype == np.uint8 and not np.any(quantization.zero_point):
        rows = cast(rows, np.int8)  # The first dynamic-range converter labelled signed weights uint8.
    both = parameters(quantization, rows.dtype, rows.rank)
    per_row = [gather(p, reshape(ids, [-1]), 0) if p.rank and p.shape[0] != 1 else p for p in both]
    return Dequantize.of(rows, *per_row)


def _rows_of_blocks(ids: Value, table: Value, blocks: Blocks, node: Call) -> Value:
    """Dequantise only the rows that are looked up."""
    height, *rest = blocks.shape
    counts = [ceil_div(size, block) for size, block in zip(table.shape, blocks.shape, strict=True)]

    def of_rows(tensor: Tensor) -> Value:
        return gather(per_block(node.read(tensor), counts), ids / height, 0)

    zero_points = of_rows(blocks.zero_points) if blocks.zero_points else None
    return dequantize_blocks(gather(table, ids, 0), [1, *rest], of_rows(blocks.scales), zero_points)


@builtin("HASHTABLE_LOOKUP", Domain.STORED)
def hashtable_lookup(wanted: Value, keys: Value, rows: Value) -> list[Value]:
    """Each wanted key's row, or zeros; and whether it was found."""
    fits = wanted.rank == keys.rank == 1 and rows.rank and equal(rows.shape[0], keys.size)
    require(fits, f"keys {keys.type} do not fit rows {rows.type}")
    matches = apply("eq", unsqueeze(wanted, 1), keys)
    index = reduce("maximum", where(matches, Iota.of(length=keys.size), -1), [1], keep=False)
    found = reshape(index >= 0, (wanted.size, *[1] * (rows.rank - 1)))
    missing = full((), np.array("" if rows.dtype == object else 0), rows.dtype)
    return [where(found, Gather.of(rows, index, axis=0), missing), cast(index >= 0, np.uint8)]


@builtin("SCATTER_ND", Domain.STORED)
def scatter_into_zeros(indices: Value, updates: Value, shape: Value) -> Value:
    """Updates at the same place add up."""
    zeros = full(sizes(shape), 0, updates.dtype)
    return scatter_nd(zeros, indices, updates, "add")


@builtin("DYNAMIC_UPDATE_SLICE", Domain.STORED)
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """A start is moved as far as it takes for the update to fit."""
    fits = update.rank == x.rank and same_shape(starts.shape, [x.rank])
    fits = fits and all(part <= size for part, size in zip(update.shape, x.shape, strict=True))
    require(fits, f"cannot write {update.type} into {x.type} at {starts.type}")
    if equal(product(update.shape), 0):
        return x
    return UpdateSlice.of(x, update, cast(starts, np.int64))


@builtin("ONE_HOT", Domain.STORED)
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    axis = normalize_axis(axis, indices.rank + 1)
    shape = (*indices.shape[:axis], *sizes(depth, 1), *indices.shape[axis:])
    is_hot = apply("eq", unsqueeze(cast(indices, np.int64), axis), positions(shape, axis))
    return where(is_hot, reshape(on, ()), reshape(off, ()))


@custom("MatrixBandPart")
def matrix_band_part(x: Value, below: Value, above: Value) -> Value:
    """A negative number of diagonals keeps them all."""
    distance = positions(x.shape, -1) - positions(x.shape, -2)
    below, above = (cast(reshape(count, ()), np.int64) for count in (below, above))
    return where(((below < 0) | (-distance <= below)) & ((above < 0) | (distance <= above)), x, 0)


@builtin("MATRIX_DIAG", Domain.STORED)
def matrix_diag(diagonal: Value) -> Value:
    require(diagonal.rank, f"needs a diagonal, got {diagonal}")
    return matrix_set_diag(full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@builtin("MATRIX_SET_DIAG", Domain.STORED)
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    fits = x.rank >= 2 and same_shape(diagonal.shape, (*x.shape[:-2], dims.minimum(*x.shape[-2:])))
    require(fits, f"{diagonal} is no diagonal of {x}")
    column = pad(diagonal, [*[(0, 0)] * (x.rank - 2), (0, x.shape[-2] - diagonal.shape[-1])])
    return where(apply("eq", positions(x.shape, -2), positions(x.shape, -1)), unsqueeze(column, -1), x)


@builtin("ARG_MAX", Domain.STORED)
def arg_max(x: Value, axis: Value, *, node: Call) -> Value:
    return cast(arg_extreme("maximum", x, *settings(axis, 1)), node.output.dtype)


@builtin("ARG_MIN", Domain.STORED)
def arg_min(x: Value, axis: Value, *, node: Call) -> Value:
    return cast(arg_extreme("minimum", x, *settings(axis, 1)), node.output.dtype)


@builtin("TOPK_V2", Domain.STORED)
def topk(x: Value, k: Value, *, node: Call) -> list[Value]:
    values, indices = top_k(x, sizes(k, 1)[0])
    return [values, cast(indices, node.outputs[-1].dtype)]


@builtin("WHERE", Domain.STORED)
def coordinates_of_nonzero(x: Value) -> Value:
    return transpose(nonzero(x), (1, 0))


@builtin("UNIQUE", Domain.STORED)
def distinct_elements(x: Value, *, node: Call) -> list[Value]:
    """The distinct elements in the order in which they first occur, and which of them each element is."""
    require(x.rank == 1, f"needs a vector, got {x}")
    first, inverse, _ = unique(unsqueeze(x, 1), is_sorted=False)
    return [gather(x, first, 0), cast(inverse, node.outputs[-1].dtype)]
