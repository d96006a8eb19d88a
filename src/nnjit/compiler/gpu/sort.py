"""TopK and sorting.

Each element becomes an unsigned key and its index, so that no two are equal. A group sorts a tile of these
pairs with a bitonic network. Further kernels merge eight sorted runs at a time, in which each pair finds its
rank by binary searches. A run keeps only its first `k` pairs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of, is_positive, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.tensors import Tensor, evaluate
from nnjit.compiler.graph import Dim, DType, Node, TensorType, dims, is_float
from nnjit.compiler.lowering import indexing_origin
from nnjit.compiler.ops.selection import TopK
from nnjit.compiler.ops.terms import Term, call, input_term, literal
from nnjit.compiler.views import View
from nnjit.devices.device import MOST_ELEMENTS

_WAYS = 8
_LONGEST_TILE = 1024
_PAIR_BYTES = 12


class _Runs(NamedTuple):
    """Keys and indices [rows, runs, kept]. Each run stands for `span` elements of its row."""

    keys: View
    indices: View
    span: int


def lower_top_k(lowering: GpuLowering, op: TopK, node: Node) -> None:
    x, indices = lowering.in_memory(lowering.view(node.inputs[0])), lowering.destination(node.outputs[1])
    sort_indices(lowering, x, indices, largest=op.largest)
    values = x.elements_at([1], [indices], indices.shape, indexing_origin(node))
    lowering.copy(values, lowering.destination(node.outputs[0]))


def sort_indices(lowering: GpuLowering, x: View, target: View, *, largest: bool = False) -> None:
    """Fill `target` [rows, k] with the indices of the first elements of `x` [rows, length] in order."""
    device, (rows, length), key = lowering.device, x.shape, order_key(x.dtype, largest=largest)

    def runs_of(span: int) -> _Runs:
        count = dims.ceil_div(length, span)
        shape = rows, count, dims.minimum(target.shape[1], span)
        with lowering.only_if(is_positive(count - 1)):
            keys, indices = (lowering.memory_for(TensorType(t, shape)) for t in (key.dtype, scalars.I32))
        return _Runs(keys, indices, span)

    longest = min(_LONGEST_TILE, 2 * device.threads, power_of_two(device.shared_bytes // _PAIR_BYTES) // 2)
    runs = runs_of(min(longest, power_of_two(max(length, 2))) if isinstance(length, int) else longest)
    _emit_tiles(k := Kernel(device), x, key, runs, target)
    lowering.add_kernel(k, "sort", "sort", x.type.size, [x, target])
    while runs.span < (length if isinstance(length, int) else MOST_ELEMENTS):
        with lowering.only_if(is_positive(runs.keys.shape[1] - 1)):
            _emit_merge(k := Kernel(device), length, runs, merged := runs_of(runs.span * _WAYS), target)
            lowering.add_kernel(k, "merge", "merge", runs.keys.type.size, [runs.keys, runs.indices])
        runs = merged


def order_key(dtype: DType, *, largest: bool) -> Term:
    """Return the unsigned integer of input 0 that is smallest for the best element. A NaN comes last."""
    x, bits = input_term(0, dtype), max(32, 8 * dtype.itemsize)
    unsigned = np.dtype(f"u{bits // 8}")
    sign, last = literal(1 << (bits - 1), unsigned), literal((1 << bits) - 1, unsigned)
    if not is_float(dtype):
        key = call("xor", x.cast(unsigned), sign) if dtype.kind == "i" else x.cast(unsigned)
        return call("not", key) if largest else key
    stored = x.cast(f"f{bits // 8}").bitcast(unsigned)
    key = call("where", call("le", stored, sign), call("or", stored, sign), call("not", stored))  # -0 is 0.
    return call("where", call("ne", x, x), last, call("not", key) if largest else key)


def _emit_tiles(k: Kernel, x: View, key: Term, runs: _Runs, target: View) -> None:
    """A thread serves two elements, and short rows share a group."""
    (rows, count, _), span, type = runs.keys.shape, runs.span, scalars.computed_type(key.dtype)
    k.threads = max(k.threads, span // 2)
    k.groups = dims.ceil_div(rows * count * span, 2 * k.threads)
    keys, indices = k.shared(type, 2 * k.threads * key.dtype.itemsize), k.shared("i32", 8 * k.threads)
    tile = k.index(GROUP * (2 * k.threads // span) + THREAD // (span // 2))
    row, run = k.digits(tile, [rows, count])
    is_wanted = f"{tile} < {k.size(rows * count)}"
    start, member = k.index(THREAD // (span // 2) * span), k.index(THREAD % (span // 2))
    k.line("await_inputs();")
    for place in (member, member + span // 2):
        index = k.index(run * span + place)
        is_inside = all_of(is_wanted, f"{index} < {k.size(x.shape[1])}")
        (own,) = evaluate(k, key, {input_term(0, x.dtype): Tensor(k, x).load([row, index], 1, is_inside)}, 1)
        k.line(f"{keys}[{start + place}] = {is_inside} ? {own} : ~({type})0;")
        k.line(f"{indices}[{start + place}] = {index};")
    with (
        k.block(f"for (i32 half_size = 1; half_size < {span}; half_size *= 2)"),
        k.block("for (i32 step = half_size; step > 0; step /= 2)"),
    ):
        k.line("sync_group();")
        low = k.index(Code(f"(2 * {THREAD} - ({THREAD} & (step - 1)))"))
        high = k.index(low ^ Code("(step == half_size ? 2 * step - 1 : step)"))
        a, b = ((k.variable(type, f"{keys}[{i}]"), k.variable("i32", f"{indices}[{i}]")) for i in (low, high))
        with k.when(_precedes(b, a)):
            k.line(*(f"{keys}[{i}] = {y[0]}; {indices}[{i}] = {y[1]};" for i, y in [(low, b), (high, a)]))
    k.line("sync_group();")
    with k.when(is_wanted):
        for rank in (member, member + span // 2):
            _keep(k, runs, target, row, run, rank, (f"{keys}[{start + rank}]", f"{indices}[{start + rank}]"))


def _emit_merge(k: Kernel, length: Dim, runs: _Runs, merged: _Runs, target: View) -> None:
    """A thread serves one pair. Its searches advance together, so that their loads overlap."""
    _, count, kept = runs.keys.shape
    row, run, place = k.spread(runs.keys.shape)
    tensors = [Tensor(k, view) for view in (runs.keys, runs.indices)]
    last = k.index(k.size(dims.minimum(kept, length - (count - 1) * runs.span)))

    def length_of(other: Index) -> str:
        return (
            f"({other} < {k.size(count - 1)} ? {k.size(kept)} : {other} == {k.size(count - 1)} ? {last} : 0)"
        )

    def pair(*indices: Index, valid: str = "") -> tuple[str, str]:
        (key,), (index,) = (tensor.load([row, *indices], 1, valid) for tensor in tensors)
        return key, index

    k.line(f"if ({place} >= {length_of(run)}) return;")
    own, first = pair(run, place), k.index(run // _WAYS * _WAYS)
    ranks = [
        Code(k.variable("i32", 0, "rank"))
        for _ in range(min(_WAYS, count) if isinstance(count, int) else _WAYS)
    ]
    with k.block(f"for (i32 step = {k.size(dims.power_of_two(kept + 1) // 2)}; step > 0; step /= 2)"):
        for way, rank in enumerate(ranks):
            is_inside = k.variable("const bool", f"step <= {length_of(first + way)} - {rank}")
            other = pair(first + way, rank + Code("(step - 1)"), valid=is_inside)
            k.line(f"{rank} += {is_inside} && {_precedes(other, own)} ? step : 0;")
    _keep(k, merged, target, row, run // _WAYS, k.index(sum(ranks)), own)


def _keep(
    k: Kernel, runs: _Runs, target: View, row: Index, run: Index, rank: Index, pair: tuple[str, str]
) -> None:
    """Store a pair of that rank in its run, or its index in `target` if there is no other run."""
    _, count, kept = runs.keys.shape
    with k.when(f"{rank} < {k.size(kept)}"):
        with k.when(f"{k.size(count)} == 1"):
            Tensor(k, target).store([row, rank], [pair[1]])
        if count != 1:
            with k.block("else"):
                for view, value in zip((runs.keys, runs.indices), pair, strict=True):
                    Tensor(k, view).store([row, run, rank], [value])


def _precedes(a: tuple[str, str], b: tuple[str, str]) -> str:
    return f"({a[0]} < {b[0]} || ({a[0]} == {b[0]} && {a[1]} < {b[1]}))"
