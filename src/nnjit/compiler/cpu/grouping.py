"""Cuts a sequence of layers, each feeding only the next, into the groups that cost least."""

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
_PREFERRED = 0.8  # of a group's estimate


class _Cut(NamedTuple):
    """The best way to run the first few layers: its last group, and the layer at which that starts."""

    cycles: float
    start: int
    last: tuple[FusionGroup, Estimate] | None


def cut(
    machine: Machine, program: Program, source: View, layers: Sequence[FusedLayer], target: View
) -> Iterator[tuple[FusionGroup, Tiling]]:
    between = [View.temporary(TensorType(layer.term.dtype, layer.shape)) for layer in layers[:-1]]
    views, best = [source, *between, target], [_Cut(0.0, 0, None)]
    for end in range(1, len(layers) + 1):
        options = []
        for start in range(max(0, end - _LONGEST), end):
            joined = [layer.choices.fusion for layer in layers[start + 1 : end]]
            if "apart" in joined or any(layer.kernel.row_granule != 1 for layer in layers[start : end - 1]):
                continue  # Bands suit the last layer.
            own = machine._replace(caches=layers[end - 1].choices.caches(machine.caches))
            group = _flattened(
                _with_copy(own, FusionGroup(views[start], tuple(layers[start:end]), views[end]))
            )
            key = Estimate, Specification(own, group, near_bytes=machine.near_bytes).key
            estimate = program.memo.get(key) or program.memo.setdefault(key, Estimate(own, group))
            cycles = estimate.cycles * _PREFERRED ** joined.count("preferred")
            options.append(_Cut(best[start].cycles + cycles, start, (group, estimate)))
        best.append(min(options, key=lambda option: option.cycles))
    chosen, latest = [], best[-1]
    while latest.last:
        chosen.append(latest.last)
        latest = best[latest.start]
    return ((group, estimate.tiling(program.by_thread_count)) for group, estimate in reversed(chosen))


def _with_copy(machine: Machine, group: FusionGroup) -> FusionGroup:
    """With a copy in front where the first kernel cannot read the source as it is."""
    first, source = group.layers[0].kernel, group.source
    if not first.reads_in_place(source):
        copy = FusedLayer(Copy(source, machine.target.lanes), source.shape, input_term(0, source.dtype))
        group = replace(group, layers=(copy, *group.layers))
    return group


def _flattened(group: FusionGroup) -> FusionGroup:
    """Pointwise kernels see all feature maps as one column of pixels, which bands can cut anywhere."""
    if any(layer.kernel.window != POINTWISE or layer.kernel.needs_place for layer in group.layers):
        return group
    pixels = product(group.source.shape[:-1])
    ends = [view.reshape((pixels, 1, view.shape[-1])) for view in (group.source, group.target)]
    layers = []
    for layer in group.layers:
        operands = reshape_all(layer.operands, (pixels, 1, layer.shape[-1]))
        if operands is None or not ends[0] or not ends[1]:
            return group
        layers.append(replace(layer, shape=(pixels, 1, layer.shape[-1]), operands=tuple(operands)))
    assert ends[0] and ends[1]
    return FusionGroup(ends[0], tuple(layers), ends[1])
