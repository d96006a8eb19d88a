"""The order of the rewrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from nnjit.compiler.graph import Graph
from nnjit.compiler.optimize.checks import check_padding
from nnjit.compiler.optimize.driver import Refusal, Rule, rewrite
from nnjit.compiler.optimize.fusion import decomposing, epilogues, merging
from nnjit.compiler.optimize.rules import (
    arithmetic,
    attention,
    blockwise,
    duplicates,
    folding,
    hoisting,
    integer,
    layout,
    patterns,
    quantized,
    selecting,
    siblings,
    substitutes,
    tables,
    views,
    windows,
)
from nnjit.types import Precision


def choose_block_operators(graph: Graph, precision: Precision | None, *, has_kernels: bool) -> list[Refusal]:
    """Give block-quantised weights the operators that suit the precision and the backend, in place."""
    rules = blockwise.rules(has_kernels, precision)
    inner = partial(choose_block_operators, precision=precision, has_kernels=has_kernels)
    return [*_in_bodies(graph, inner), *rewrite(graph, rules)] if rules else []


def optimize(graph: Graph) -> list[Refusal]:
    """The rewrites that serve every backend, in place. Returns what was declined, and why."""

    def simplify(*rules: Rule) -> list[Refusal]:
        return rewrite(graph, [*duplicates.fresh_rules(), *views.RULES, *arithmetic.RULES, *rules])

    on_integers = [*quantized.RULES, *integer.RULES, tables.look_up_in_table]
    refusals = [
        *rewrite(graph, [substitutes.spell_out, windows.drop_taps_in_padding]),
        *_in_bodies(graph, optimize),
        # Patterns need to know every reader of a value, so the duplicates go first.
        *simplify(*patterns.RULES),
        *rewrite(graph, attention.RULES),
        *simplify(substitutes.compute_in_float32, arithmetic.multiply_by_reciprocal, *layout.RULES),
        *simplify(*selecting.RULES, *on_integers, *hoisting.RULES, *windows.RULES, *folding.RULES),
        *rewrite(graph, [siblings.merge_siblings]),
    ]
    check_padding(graph)
    return refusals


def fuse(graph: Graph, own_rules: Sequence[Rule] = ()) -> list[Refusal]:
    """Group a partition into kernels, in place. Returns what was declined, and why.

    Reductions, normalisations and quantisation become `Map` nodes, which join each other or an epilogue.
    `own_rules` are those of the backend, and come first.
    """
    return [
        *_in_bodies(graph, partial(fuse, own_rules=own_rules)),
        *rewrite(graph, [*own_rules, *decomposing.RULES], backwards=True),
        *rewrite(graph, [*views.RULES, *hoisting.RULES]),
        *rewrite(graph, [epilogues.attach_epilogue], backwards=True),
        *rewrite(graph, [*merging.RULES, layout.raise_transpose, *views.RULES], backwards=True),
    ]


def _in_bodies(graph: Graph, transform: Callable[[Graph], list[Refusal]]) -> list[Refusal]:
    refusals = []
    for body in (body for node in graph.nodes for body in node.op.bodies):
        with body.entered():
            refusals += transform(body)
    return refusals
