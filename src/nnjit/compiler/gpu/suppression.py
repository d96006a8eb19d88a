"""Non-maximum suppression.

A group serves one image and class, and chooses a box in each round. Each thread keeps a list of the boxes of
its share that are still candidates, and shortens it as it compares them with the chosen one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.scalars import F32, I32
from nnjit.compiler.gpu.sort import order_key
from nnjit.compiler.gpu.teams import Team, accumulate
from nnjit.compiler.gpu.tensors import Tensor, evaluate
from nnjit.compiler.graph import Node, TensorType
from nnjit.compiler.ops.detection import NO_SCORE, NonMaxSuppression
from nnjit.compiler.ops.maths import expand
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_MOST_THREADS = 512
_U64, _NONE = np.dtype(np.uint64), "~(u64)0"


def lower_suppression(lowering: GpuLowering, op: NonMaxSuppression, node: Node) -> None:
    boxes, scores, *settings = map(lowering.view, node.inputs)
    lists = [lowering.memory_for(TensorType(dtype, scores.shape)) for dtype in (I32, F32)]
    targets = [*map(lowering.destination, node.outputs)]
    _emit(k := Kernel(lowering.device), op, boxes, scores, settings, lists, targets)
    lowering.add_kernel(k, "suppression", op.name, scores.type.size * op.most, [boxes, scores, *targets])


def _emit(
    k: Kernel,
    op: NonMaxSuppression,
    boxes: View,
    scores: View,
    settings: Sequence[View],
    lists: Sequence[View],
    targets: Sequence[View],
) -> None:
    images, classes, count = scores.shape
    wanted = max(WARP, power_of_two(count // 2)) if isinstance(count, int) else _MOST_THREADS
    k.groups, k.threads = images * classes, min(wanted, k.device.threads, _MOST_THREADS)
    row, team = k.digits(GROUP, [images, classes]), Team(k, k.threads)
    k.line("await_inputs();")
    limit, least, *decay = (Tensor(k, view, [0]).load([0])[0] for view in settings)
    # A candidate's rank is its score's key and then its index.
    best, best_score = k.variable("u64", _NONE, "best"), k.variable("f32", 0)
    end, place = Code(k.variable("i32", THREAD, "end")), Code(k.variable("i32", 0, "place"))

    def store(views: Sequence[View], at: Index, *values: object) -> None:
        for view, value in zip(views, values, strict=True):
            Tensor(k, view).store([*row, at], [str(value)])

    def keep(index: object, score: str) -> None:
        store(lists, end, index, score)
        (key,) = evaluate(k, order_key(F32, largest=True), {input_term(0, F32): [score]}, 1)
        accumulate(k, "min", _U64, best, k.variable("const u64", f"(u64){key} << 32 | (u32){index}"))
        k.line(f"if ((i32){best} == {index}) {best_score} = {score};", f"{end} += {k.threads};")

    with k.loop(k.size(count), THREAD, k.threads) as index:
        (score,) = Tensor(k, scores).load([*row, index])
        with k.when(f"{score} > {least}"):
            keep(index, score)

    with k.block(f"for (; {place} < {k.size(op.most)}; {place}++)"):
        winner = k.variable("u64", best, "winner")
        team.combine("min", _U64, [winner])
        k.line(f"if ({winner} == {_NONE}) break;")
        chosen, old_end = k.index(Code(f"(i32){winner}")), k.index(end)
        with k.when(f"{best} == {winner}"):
            store(targets, place, chosen, best_score)
        corners = Tensor(k, boxes).load([row[0], chosen, 0], 4)
        k.line(f"{best} = {_NONE};", f"{end} = {THREAD};")
        with k.loop(old_end, THREAD, k.threads) as at:
            (other,), (score,) = (Tensor(k, view).load([*row, at]) for view in lists)
            overlap = _of_floats(k, _overlap(), *corners, *Tensor(k, boxes).load([row[0], Code(other), 0], 4))
            score = _of_floats(k, _decayed(), score, overlap, *decay) if decay else score
            is_dropped = f"{overlap} {'>=' if op.drops_at_limit else '>'} {limit}"
            with k.when(f"{other} != {chosen} && !({is_dropped}) && {score} > {least}"):
                keep(other, score)

    with k.loop(k.size(op.most), place + THREAD, k.threads) as at:
        store(targets, at, -1, scalars.literal(NO_SCORE, F32))


def _of_floats(k: Kernel, term: Term, *inputs: str) -> str:
    return evaluate(k, term, {input_term(i, F32): [x] for i, x in enumerate(inputs)}, 1)[0]


@functools.cache
def _overlap() -> Term:
    """Return the intersection over union of two boxes' corners, and 0 where it is undefined."""
    a, b = ([input_term(4 * box + i, F32) for i in range(4)] for box in range(2))
    sides = []
    for axis in range(2):
        lows, highs = ([call(end, box[axis], box[axis + 2]) for box in (a, b)] for end in ("min", "max"))
        common = call("max", call("min", *highs) - call("max", *lows), 0)
        sides.append([common, highs[0] - lows[0], highs[1] - lows[1]])
    shared, first, second = (height * width for height, width in zip(*sides, strict=True))
    ratio = shared / (first + second - shared)
    return call("where", call("lt", 0, ratio), ratio, 0)


def _decayed() -> Term:
    score, overlap, decay = (input_term(i, F32) for i in range(3))
    return expand(score * call("exp", decay * overlap * overlap))
