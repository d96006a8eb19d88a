"""Recognising attention, from its last matmul back to its first."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nnjit.compiler.graph import Graph, Node, Shape, Value, constant
from nnjit.compiler.ops.appending import AppendRows
from nnjit.compiler.ops.elementwise import where
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Broadcast, Reshape, Slice, Transpose
from nnjit.compiler.ops.reduction import Softmax
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    aligned,
    either_way,
    is_private,
    operands,
    producer,
    reaches,
    scalar_multiple,
    unbroadcast,
    uniform,
    unrounded,
)
from nnjit.compiler.optimize.reshaping import before_reshape, permuted, reshaped

_MOST_STEPS = 8


@dataclass
class _Scores:
    """`scale * product` under `masks`, reached through the values in `path`."""

    product: Node
    scale: float = 1.0
    masks: list[tuple[Value, Shape]] = field(default_factory=list)
    """Each with the leading axes that the scores have where it applies.

    Boolean masks choose the visible scores, and the others are then added.
    """
    path: list[Value] = field(default_factory=list)


def _regrouped(value: Value) -> Value | None:
    """The input of a reshape that changes only the leading axes."""
    node = producer(value, Reshape)
    return node.inputs[0] if node and node.inputs[0].shape[-2:] == value.shape[-2:] else None


def _scores(graph: Graph, value: Value, steps: int = _MOST_STEPS) -> _Scores | None:
    if product := producer(value, MatMul):
        return _Scores(product, path=[value])
    for read in (_scaled_scores, _masked_scores, _filled_scores) if steps else ():
        if scores := read(graph, value, steps - 1):
            scores.path.append(value)
            return scores
    return None


def _scaled_scores(graph: Graph, value: Value, steps: int) -> _Scores | None:
    """Scores that are regrouped, multiplied by a number, or rounded as in a 16-bit model."""
    inner, factor = scalar_multiple(value) or (_regrouped(value) or unrounded(graph, value), 1.0)
    scores = _scores(graph, inner, steps) if inner else None
    if scores and factor != 1:
        scores.scale *= factor
        scores.masks = [(mask if _is_boolean(mask) else mask * factor, batch) for mask, batch in scores.masks]
    return scores


def _masked_scores(graph: Graph, value: Value, steps: int) -> _Scores | None:
    for inner, mask in either_way(value, "add"):
        if inner.shape == value.shape and (scores := _scores(graph, inner, steps)):
            scores.masks.append((unbroadcast(mask), value.shape[:-2]))
            return scores
    return None


def _filled_scores(graph: Graph, value: Value, steps: int) -> _Scores | None:
    """Scores of which some are replaced by a number. It replaces the masks that were added to them, too."""
    if not (choice := operands(value, "where")):
        return None
    visible, inner, fill = choice
    if is_inverted := uniform(fill) is None:
        inner, fill = fill, inner
    scores = (
        _scores(graph, inner, steps) if inner.shape == value.shape and uniform(fill) is not None else None
    )
    if not scores or (earlier := _masks_in_batch(scores.masks, batch := value.shape[:-2])) is None:
        return None
    visible = ~visible if is_inverted else visible
    added, *chosen = _combined(earlier) or [constant(0, value.dtype)]
    scores.masks = [(mask, batch) for mask in (where(visible, added, fill), visible, *chosen)]
    return scores


def _is_boolean(mask: Value) -> bool:
    return mask.dtype == np.bool_


def _combined(masks: Sequence[Value]) -> list[Value]:
    """Return the masks as `Attention` takes them: the sum of the floats, then where all booleans hold."""
    added, chosen = [x for x in masks if not _is_boolean(x)], [x for x in masks if _is_boolean(x)]
    return [
        functools.reduce(join, parts)
        for join, parts in [(operator.add, added), (operator.and_, chosen)]
        if parts
    ]


def _unscaled(graph: Graph, x: Value, steps: int = _MOST_STEPS) -> tuple[Value, float]:
    """`x` without a constant factor that lies behind its views, and that factor."""
    if steps and is_private(graph, x):
        if scaled := scalar_multiple(x):
            return scaled
        if view := producer(x, Reshape, Transpose):
            inner, factor = _unscaled(graph, view.inputs[0], steps - 1)
            return (x if inner is view.inputs[0] else view.op.apply(inner)[0]), factor
    return x, 1.0


def _nan_guarded(graph: Graph, weights: Value) -> Value | None:
    """`p`, if `weights` is `where(isnan(p), 0, p)` and nothing else needs `p`."""
    match operands(weights, "where"):
        case (test, zero, p) if uniform(zero) == 0 and operands(test, "ne") == (p, p):
            is_enclosed = is_private(graph, test) and len(p.uses) == 3 and not graph.is_output(p)
            return p if is_enclosed else None
    return None


def _flipped(x: Value) -> Value:
    """Return the transpose of each matrix."""
    rank = max(x.rank, 2)
    return permuted(x, (*range(rank - 2), rank - 1, rank - 2))


@rule(MatMul)
def recognize_attention(graph: Graph, node: Node, op: MatMul) -> Outcome:
    """A softmax of scores times values, or its transpose, as networks with their channels first have it."""
    left, right = node.inputs
    if outcome := _attention(graph, left, right, node.output.shape):
        return outcome
    turn = producer(right, Transpose)
    is_turned = not turn or _flipped(right) is not turn.inputs[0]
    if not is_turned and not is_private(graph, right):
        return None
    weights = right if is_turned else _flipped(right)
    *batch, rows, columns = node.output.shape
    outcome = _attention(graph, weights, _flipped(left), (*batch, columns, rows), is_turned=is_turned)
    return _flipped(outcome) if isinstance(outcome, Value) else outcome


def _attention(graph: Graph, given: Value, v: Value, shape: Shape, *, is_turned: bool = False) -> Outcome:
    """Return `given` times `v` as attention. Weights that are turned have a column for each query."""
    weights = _regrouped(given) or given
    exact = unrounded(graph, weights) or weights
    guarded = _nan_guarded(graph, exact)
    softmax = producer(guarded or exact, Softmax)
    if not softmax or softmax.op != Softmax((weights.rank - 1 - is_turned,)):
        return None
    if not (scores := _scores(graph, softmax.inputs[0])):
        return Declined("the scores are not a scaled and masked product")
    if not all(is_private(graph, value) for value in (given, weights, *scores.path)):
        return Declined("the scores or the weights are needed elsewhere")

    (q, q_scale), (k, k_scale) = (_unscaled(graph, x) for x in scores.product.inputs)
    q, k = (_flipped(k), q) if is_turned else (q, _flipped(k))
    if is_turned:
        scores.masks = [(_flipped(mask), batch) for mask, batch in scores.masks]
    attention = Attention(scores.scale * q_scale * k_scale, zero_nan=bool(guarded))
    batches = [scores.product.output.shape[:-2], given.shape[:-2], *(batch for _, batch in scores.masks)]
    if len(set(batches)) == 1:
        return _attend(attention, [q, k, v], [mask for mask, _ in scores.masks])
    if q.shape[:-2] != k.shape[:-2] or v.shape[:-2] != given.shape[:-2]:
        return Declined("the heads are both broadcast and regrouped")
    result = _attend_in_batch(attention, [q, k, v], scores.masks, max(batches, key=len))
    return reshaped(result, shape) if result else Declined("the masks group the heads unalike")


@rule(Attention)
def separate_heads(graph: Graph, node: Node, op: Attention) -> Outcome:
    """Heads that are merged into the batch, or repeated for a group of queries, would cost a copy."""
    qkv, batch = node.inputs[:3], node.output.shape[:-2]
    sources = filter(None, map(_regrouped, qkv))
    finest = max(
        [batch, *(source.shape[:-2] for source in sources)], key=lambda axes: len(axes) - axes.count(1)
    )
    if finest == batch or any(x.shape[:-2] != batch for x in qkv):
        return None
    result = _attend_in_batch(op, qkv, [(mask, batch) for mask in node.inputs[3:]], finest)
    return reshaped(result, node.output.shape) if result else Declined("the mask needs the heads merged")


@rule(Attention)
def read_float16_cache(graph: Graph, node: Node, op: Attention) -> Outcome:
    """For a backend that widens keys and values as it reads them."""
    q, k, v, *optional = node.inputs
    narrow = [_before_widening(x) or x for x in (k, v)]
    return op.apply(q, *narrow, *optional)[0] if narrow != [k, v] else None


def _before_widening(x: Value, steps: int = _MOST_STEPS) -> Value | None:
    """Return `x` as float16, if it is a view of float16 that was cast to float32."""
    if cast := operands(x, "cast"):
        return cast[0] if cast[0].dtype == np.float16 and x.dtype == np.float32 else None
    view = producer(x, Reshape, Transpose, Slice, Broadcast)
    inner = _before_widening(view.inputs[0], steps - 1) if view and steps else None
    return view.op.apply(inner)[0] if view and inner else None


def _attend(op: Attention, qkv: Sequence[Value], masks: Sequence[Value]) -> Value:
    masks, sinks, bounds = op.scoring(masks)
    return op.apply(*qkv, *_combined(masks), *sinks, *bounds)[0]


def _attend_in_batch(
    op: Attention, qkv: Sequence[Value], masks: Sequence[tuple[Value, Shape]], batch: Shape
) -> Value | None:
    """Attention with `batch` as the leading axes of everything, if each mask can be regrouped so."""
    if (moved := _masks_in_batch(masks, batch)) is None:
        return None
    return _attend(op, [reshaped(x, (*batch, *x.shape[-2:])) for x in qkv], moved)


def _masks_in_batch(masks: Sequence[tuple[Value, Shape]], batch: Shape) -> list[Value] | None:
    moved = []
    for mask, own in masks:
        matrix = aligned(mask.shape, 2)[-2:]
        if not (regrouped := before_reshape(mask, (*batch, *matrix), (*own, *matrix))):
            return None
        moved.append(regrouped)
    return moved


@rule(Attention)
def append_together(graph: Graph, node: Node, op: Attention) -> Outcome:
    """The keys and the values go into their caches in one step."""
    writers = []
    for value in node.inputs[1:3]:
        while view := producer(value, Reshape, Slice, Broadcast, Transpose):
            (value,) = view.inputs
        writers.append(producer(value, AppendRows))
    keys, values = writers
    if not keys or not values or keys is values or keys.op != values.op or len(keys.inputs) != 3:
        return None
    forms = [([x.type for x in writer.inputs], writer.inputs[-1]) for writer in (keys, values)]
    is_needed = (reaches(x.output, writers.__contains__, lambda y: y is not node) for x in (keys, values))
    if forms[0] != forms[1] or any(answer is not False for answer in is_needed):
        return Declined("the caches differ in form, or one may need the other")
    both = keys.op.apply(*keys.inputs[:2], *values.inputs)
    return dict(zip((keys.output, values.output), both, strict=True))


RULES = (recognize_attention, separate_heads)
