"""The kernel that finishes the `Moments` of a norm's rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.norms import Moments
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.graph import Dim, Node
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.views import View


def lower_moments(lowering: GpuLowering, op: Moments, node: Node) -> None:
    """It reads the rows themselves where the kernel that wrote them has not summed their parts."""
    (x,), target, count = node.inputs, lowering.destination(node.output), len(op.powers)
    first, second = input_term(0, F32), input_term(count - 1, F32)
    by_moment = target.broadcast((1, *target.shape)).transpose([x.rank, *range(1, x.rank), 0])

    def add(rows: Sequence[View], mean: Term, variance: Term, is_on: Dim) -> None:
        term = 1 / call("sqrt", variance + op.norm.epsilon)
        if op.norm.centered:
            term = call("where", call("maximum", input_term(2, F32)) > 0, mean, term)
            rows = [*rows, View.of_array(np.arange(2, dtype=F32).reshape(2, *[1] * x.rank))]
        sources = [view.broadcast((count, *rows[0].shape)) for view in rows]
        lowering.add_nest(term, (x.rank,), sources, by_moment, op.name, is_on)

    is_unsummed: Dim = 1
    squares, mean = (call("sum", term) / int(x.shape[-1]) for term in (first, second))
    variance = call("max", squares - mean * mean, 0) if op.norm.centered else squares
    for parts, is_on in lowering.row_sums.get(x, ()):
        if parts:
            add(
                [parts.narrow(-1, i, 1).transpose(range(x.rank)) for i in range(count)], mean, variance, is_on
            )
            is_unsummed -= is_on
    centered = first - call("mean", first) if op.norm.centered else first
    add([lowering.view(x)] * count, call("mean", first), call("mean", centered * centered), is_unsummed)
