"""The order of the rewrites."""

from __future__ import annotations

from collections.abc import Callable

from nnjit.graph import Graph
from nnjit.ops.loop import While
from nnjit.ops.scan import Scan
from nnjit.optimize import (
    arithmetic,
    folding,
    hoisting,
    integer,
    layout,
    lowering,
    merging,
    patterns,
    quantized,
    views,
)
from nnjit.optimize.attention import recognize_attention, separate_heads
from nnjit.optimize.driver import Refusal, Rule, rewrite
from nnjit.optimize.duplicates import duplicate_merger, fold_constants
from nnjit.optimize.epilogues import attach_epilogue
from nnjit.optimize.siblings import merge_siblings
from nnjit.optimize.tables import look_up_in_table


def optimize(graph: Graph) -> list[Refusal]:
    """The rewrites that serve every backend, in place. Returns what was declined, and why."""

    def simplify(*rules: Rule) -> list[Refusal]:
        return rewrite(graph, [fold_constants, duplicate_merger(), *views.RULES, *arithmetic.RULES, *rules])

    refusals = [
        *rewrite(graph, [lowering.spell_out, folding.drop_taps_in_padding]),
        *_in_bodies(graph, optimize),
        # Patterns need to know every reader of a value, so the duplicates go first.
        *simplify(*patterns.RULES),
        *rewrite(graph, [recognize_attention, separate_heads]),
        *simplify(arithmetic.compute_in_float32, arithmetic.multiply_by_reciprocal, *layout.RULES),
        *simplify(*quantized.RULES, *integer.RULES, look_up_in_table, *hoisting.RULES, *folding.RULES),
        *rewrite(graph, [merge_siblings]),
    ]
    folding.check_padding(graph)
    return refusals


def fuse(graph: Graph) -> list[Refusal]:
    """Group a partition into kernels, in place. Returns what was declined, and why.

    Reductions, normalisations and quantisation become `Map` nodes, which join each other or an epilogue.
    """
    return [
        *_in_bodies(graph, fuse),
        *rewrite(graph, lowering.RULES, backwards=True),
        *rewrite(graph, [*views.RULES, *hoisting.RULES]),
        *rewrite(graph, [attach_epilogue], backwards=True),
        *rewrite(graph, [*merging.RULES, layout.raise_transpose, *views.RULES], backwards=True),
    ]


def _in_bodies(graph: Graph, transform: Callable[[Graph], list[Refusal]]) -> list[Refusal]:
    bodies = dict.fromkeys(node.op.body for node in graph.nodes if isinstance(node.op, Scan | While))
    return [refusal for body in bodies for refusal in transform(body)]
