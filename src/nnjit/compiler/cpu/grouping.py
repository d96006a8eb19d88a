"""Cuts a sequence of links, each feeding only the next, into the chains that cost least."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup, Tiling
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer_kernel import POINTWISE, Copy
from nnjit.compiler.cpu.specification import Specification
from nnjit.compiler.cpu.tiling import Estimate
from nnjit.compiler.graph import TensorType, product
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.program import Program
from nnjit.compiler.views import View, reshape_all

_LONGEST = 3


class _Cut(NamedTuple):
    """The best way to run the first few links: its last chain, and the link at which that starts."""

    cycles: float
    start: int
    last: tuple[FusionGroup, Estimate] | None


def cut(
    machine: Machine, program: Program, source: View, links: Sequence[FusedLayer], target: View
) -> Iterator[tuple[FusionGroup, Tiling]]:
    between = [View.temporary(TensorType(link.term.dtype, link.shape)) for link in links[:-1]]
    views, best = [source, *between, target], [_Cut(0.0, 0, None)]
    for end in range(1, len(links) + 1):
        options = []
        for start in range(max(0, end - _LONGEST), end):
            if all(link.stage.row_granule == 1 for link in links[start : end - 1]):  # Bands suit the last.
                chain = _flattened(
                    _staged(machine, FusionGroup(views[start], tuple(links[start:end]), views[end]))
                )
                key = Estimate, Specification(machine, chain, near_bytes=machine.near_bytes).key
                estimate = program.memo.get(key) or program.memo.setdefault(key, Estimate(machine, chain))
                options.append(_Cut(best[start].cycles + estimate.cycles, start, (chain, estimate)))
        best.append(min(options, key=lambda option: option.cycles))
    chosen, latest = [], best[-1]
    while latest.last:
        chosen.append(latest.last)
        latest = best[latest.start]
    return ((chain, estimate.tiling(program.by_thread_count)) for chain, estimate in reversed(chosen))


def _staged(machine: Machine, chain: FusionGroup) -> FusionGroup:
    """With a copy in front where the first stage cannot read the source as it is."""
    first, source = chain.links[0].stage, chain.source
    if not first.reads_in_place(source):
        copy = FusedLayer(Copy(source, machine.target.lanes), source.shape, input_term(0, source.dtype))
        chain = replace(chain, links=(copy, *chain.links))
    return chain


def _flattened(chain: FusionGroup) -> FusionGroup:
    """Pointwise stages see all pictures as one column of pixels, which bands can cut anywhere."""
    if any(link.stage.window != POINTWISE or link.stage.needs_place for link in chain.links):
        return chain
    pixels = product(chain.source.shape[:-1])
    ends = [view.reshape((pixels, 1, view.shape[-1])) for view in (chain.source, chain.target)]
    links = []
    for link in chain.links:
        operands = reshape_all(link.operands, (pixels, 1, link.shape[-1]))
        if operands is None or not ends[0] or not ends[1]:
            return chain
        links.append(replace(link, shape=(pixels, 1, link.shape[-1]), operands=tuple(operands)))
    assert ends[0] and ends[1]
    return FusionGroup(ends[0], tuple(links), ends[1])
