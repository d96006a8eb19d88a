"""Attention for a few queries, as for a language model's next token.

It reads the cache's length from the device's memory, so its launches stay the same from token to token.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of, common_width, is_positive, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering, Operator, size_view
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import MOST_LANES, Lanes, Tensor, evaluate
from nnjit.compiler.graph import Dim, Node, TensorType, dims, product
from nnjit.compiler.ops.maths import expand
from nnjit.compiler.ops.matmuls import Attention, Scoring
from nnjit.compiler.ops.terms import call, input_term
from nnjit.compiler.views import View
from nnjit.devices.device import WARP, Device

_FEW_QUERIES = 4
_FEWEST_KEYS = 64
_MOST_SPLITS = 16
_KEYS_IN_FLIGHT = 4
_LOWEST, _LOG2_E = scalars.literal(-math.inf, F32), scalars.literal(math.log2(math.e), F32)


def with_decoding(general: Operator) -> Operator:
    """Return an attention that leaves to `general` only the runs with more than a few queries."""

    def decomposes(lowering: GpuLowering, op: Attention, node: Node) -> bool:
        return _has_few_queries(lowering.device, node) == 0 and general.decomposes(lowering, op, node)

    return Operator(partial(_lower_attention, general), decomposes)


def _has_few_queries(device: Device, node: Node) -> Dim:
    """Return a size that is 1 in the runs that suit this kernel."""
    q, keys, values = node.inputs[:3]
    (queries, depth), (length, width) = q.shape[-2:], values.shape[-2:]
    is_long = length >= _FEWEST_KEYS if isinstance(length, int) else length != queries
    if not (is_long and isinstance(depth, int) and isinstance(width, int)) or keys.dtype.itemsize > 4:
        return 0
    fits = 0 < max(depth, width) // common_width(MOST_LANES, depth, width) <= min(WARP, device.threads)
    return is_positive(_FEW_QUERIES + 1 - queries) * fits


def _lower_attention(general: Operator, lowering: GpuLowering, op: Attention, node: Node) -> None:
    if (has_few := _has_few_queries(lowering.device, node)) == 0:
        general.lower(lowering, op, node)
        return
    target, (q, keys, values, *optional) = lowering.destination(node.output), map(lowering.view, node.inputs)
    batch, length = target.shape[:-2], keys.shape[-2]
    q, keys, values = (x.broadcast((*batch, *x.shape[-2:])) for x in (q, keys, values))
    scoring = op.scoring([x.broadcast((*target.shape[:-1], length)) for x in optional])
    stored_length, k = stored_size(lowering, length), Kernel(lowering.device)
    with lowering.only_if(has_few):
        attention = _Attention(k, op, q, keys, values, scoring)
        shape = product(target.shape[:-1]), attention.splits
        sums, weights = (lowering.memory_for(TensorType(F32, (*shape, n))) for n in (target.shape[-1], 2))
        attention.emit(stored_length, sums, weights)
        flops = 2 * shape[0] * length * (q.shape[-1] + target.shape[-1])
        lowering.add_kernel(k, "decoding", op.name, flops, [q, keys, values, *scoring.masks, sums])
        _emit_merge(k := Kernel(lowering.device), op, sums, weights, scoring.sinks, length, target)
        lowering.add_kernel(k, "softmaxes", "merge of softmaxes", 2 * sums.type.size, [sums, target])
    if has_few != 1:
        with lowering.only_if(1 - has_few):
            lowering.lower_aside(op, node.inputs, target, {Attention: general})


class _Attention:
    """A team serves one query and one split of its keys. Heads that share their keys share a group.

    A few neighbouring threads take the features of one key, and keep a running softmax of the keys they meet.
    """

    def __init__(
        self, k: Kernel, op: Attention, q: View, keys: View, values: View, scoring: Scoring[View]
    ) -> None:
        self.k, self.op, ranks = k, op, [q.rank - 2, 1, 1]
        self.depth, self.width = int(q.shape[-1]), int(values.shape[-1])
        self.q, self.keys, self.values = (Tensor(k, view, ranks) for view in (q, keys, values))
        self.masks, self.bounds = (
            [Tensor(k, x, ranks) for x in views] for views in (scoring.masks, scoring.bounds)
        )
        self.lanes = common_width(MOST_LANES, self.depth, self.width)
        size, across = min(k.device.threads, 128), power_of_two(max(self.depth, self.width) // self.lanes)
        is_shared = q.rank > 2 and not any(x.varies_along(-3) for x in (keys, *scoring.bounds))
        teams = common_width(min(k.device.threads, 512) // size, q.shape[-3]) if is_shared else 1
        heads, length = product(q.shape[:-2]) // teams, keys.shape[-2]
        most = -(-length // _FEWEST_KEYS) if isinstance(length, int) else _MOST_SPLITS
        self.splits = min(_MOST_SPLITS, most, power_of_two(2 * k.device.units // max(dims.example(heads), 1)))
        k.groups, k.threads = heads * q.shape[-2] * self.splits, size * teams
        first_head, self.query, self.split = k.digits(GROUP, [heads, q.shape[-2], self.splits])
        self.head = k.index(first_head * teams + THREAD // size)
        self.row = self.head * k.size(q.shape[-2]) + self.query
        self.of_key, self.of_feature = Team(k, across), Team(k, size // across, across)
        self.feature = k.index(self.of_key.member * self.lanes)

    def emit(self, length: View | int, sums: View, weights: View) -> None:
        """Store the split's weighted sum of values, its highest score and its total weight."""
        k, step = self.k, self.of_feature.size
        k.line("await_inputs();")
        query = self.q.load(
            [self.head, self.query, self.feature], self.lanes, f"{self.feature} < {self.depth}"
        )
        first, end = self._split_bounds(load_size(k, length))
        top, total = k.variable("f32", _LOWEST, "top"), k.variable("f32", 0, "total")
        results = [k.variable("f32", 0, "sum") for _ in range(self.lanes)]

        def raise_top(highest: str) -> str:
            """Bring the sums to the scale of a higher score, and return what to subtract from scores."""
            shift = k.variable("const f32", f"{highest} == {_LOWEST} ? 0.0f : {highest}")
            decay = k.variable("const f32", _exp(top, shift))
            k.line(*(f"{x} *= {decay};" for x in (total, *results)), f"{top} = {highest};")
            return shift

        with k.loop(end, first, step * _KEYS_IN_FLIGHT, unroll=False) as start:
            places = [k.index(start + self.of_feature.member + i * step) for i in range(_KEYS_IN_FLIGHT)]
            keys, values = (
                [
                    x.load([self.head, i, self.feature], self.lanes, f"{i} < {end} && {self.feature} < {n}")
                    for i in places
                ]
                for x, n in [(self.keys, self.depth), (self.values, self.width)]
            )
            scores, highest = self._scores(query, keys, places, end), k.variable("f32", top)
            k.line(*(f"{highest} = max_f32({highest}, {score});" for score in scores))
            shift = raise_top(highest)
            for score, value in zip(scores, values, strict=True):
                weight = k.variable("const f32", _exp(score, shift))
                k.line(f"{total} += {weight};")
                k.line(*(f"{x} = fma({weight}, {v}, {x});" for x, v in zip(results, value, strict=True)))

        self.of_feature.combine("max", F32, [highest := k.variable("f32", top)])
        raise_top(highest)
        self.of_feature.combine("add", F32, [total, *results])
        with k.when(all_of(f"{self.of_feature.member} == 0", f"{self.feature} < {self.width}")):
            Tensor(k, sums).store([self.row, self.split, self.feature], results)
            with k.when(f"{self.feature} == 0"):
                Tensor(k, weights).store([self.row, self.split, 0], [top, total])

    def _split_bounds(self, length: Index) -> tuple[Index, Index]:
        k = self.k
        given = (tensor.load([self.head, self.query, 0])[0] for tensor in self.bounds)
        clipped = [k.index(Code(f"{x} < 0 ? 0 : {x} > {length} ? {length} : (i32){x}")) for x in given]
        first, end = clipped or (0, length)
        share = k.index(Code(f"({end} - {first} + {self.splits - 1}) / {self.splits}"))
        start = k.index(self.split * share + first)
        return start, k.index(Code(f"min({start + share}, {end})"))

    def _scores(self, query: Lanes, keys: Sequence[Lanes], places: Sequence[Index], end: Index) -> Lanes:
        k, op = self.k, self.op
        scores = [k.variable("f32", 0, "score") for _ in keys]
        for score, key in zip(scores, keys, strict=True):
            k.line(*(f"{score} = fma({a}, {b}, {score});" for a, b in zip(query, key, strict=True)))
        self.of_key.combine("add", F32, scores)
        term = (product_term := input_term(0, F32)) * op.scale
        term = expand(call("tanh", term / op.softcap) * op.softcap) if op.softcap else term
        for score, place in zip(scores, places, strict=True):
            (scaled,), is_inside = evaluate(k, term, {product_term: [score]}, 1), f"{place} < {end}"
            added, *visible = [
                x.load([self.head, self.query, place], 1, is_inside)[0] for x in self.masks
            ] or ["0"]
            scaled = f"({visible[0]} ? {scaled} : 0.0f)" if visible else scaled
            k.line(f"{score} = {is_inside} ? {scaled} + {added} : {_LOWEST};")
        return scores


def _emit_merge(
    k: Kernel, op: Attention, sums: View, weights: View, sinks: Sequence[View], length: Dim, target: View
) -> None:
    """Join the splits' softmaxes. A sink is one more, whose value is zero."""
    (rows, splits, width), ranks = sums.shape, [target.rank - 1, 1]
    lanes = common_width(2, width)
    row, piece = k.spread([rows, width // lanes])
    parts = [
        Tensor(k, weights).load([row, split, 0], 2) + Tensor(k, sums).load([row, split, piece * lanes], lanes)
        for split in range(int(splits))
    ]
    parts += [[*Tensor(k, sink, ranks).load([row, 0]), "1.0f", *["0.0f"] * lanes] for sink in sinks]
    top, total, *results = (k.variable("f32", first) for first in (_LOWEST, 0, *[0] * lanes))
    k.line(*(f"{top} = max_f32({top}, {part[0]});" for part in parts), f"if ({top} == {_LOWEST}) {top} = 0;")
    for highest, *own in parts:
        factor = k.variable("const f32", _exp(highest, top))
        k.line(*(f"{x} = fma({factor}, {y}, {x});" for x, y in zip([total, *results], own, strict=True)))
    is_void = f"{total} == 0" if op.is_bounded else f"{k.size(is_positive(length))} == 0"
    is_void = f"!({total} > 0)" if op.zero_nan else is_void
    Tensor(k, target, ranks).store(
        [row, piece * lanes], [f"({is_void} ? 0.0f : {x} / {total})" for x in results]
    )


def _exp(score: str, shift: str) -> str:
    return f"quick_exp2(({score} - {shift}) * {_LOG2_E})"


def stored_size(lowering: GpuLowering, size: Dim) -> View | int:
    """Return a dynamic size as a tensor, which one kernel writes for all that read it."""
    return size if isinstance(size, int) else lowering.in_memory(size_view(size))


def load_size(k: Kernel, size: View | int) -> Index:
    return size if isinstance(size, int) else k.index(Code(f"(i32){Tensor(k, size, [0]).load([0])[0]}"))
