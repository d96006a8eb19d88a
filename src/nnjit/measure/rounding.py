"""What each layer loses by `precision="int8"`, apart from what the layers before it have lost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit import Network
from nnjit.compiler.cpu import algorithms
from nnjit.compiler.cpu.choices import UNTUNED
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.rounding import round_rows
from nnjit.compiler.graph import Array, Node
from nnjit.compiler.graph.values import compute
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv
from nnjit.compiler.placement import is_in_float32
from nnjit.host import TARGETS, host_caches
from nnjit.measure.agreement import relative_error

_MOST_ROWS = 1024


def rounding_errors(network: Network, inputs: Mapping[str, Any]) -> dict[str, float]:
    """Return the relative error of each rounded layer's sums, given its float input. Bodies are left out."""
    variants, feed, errors = network._runner.variants, network._runner.feeder.read(inputs), {}
    machine = Machine(TARGETS[variants.targets.target], host_caches(), "int8")
    on_cpu = {entry.node for entry in network.placement if entry.backend == "cpu"}
    with variants.compiling() as compilation:
        traced = compilation.optimized_for(feed.request, feed.arrays)
        with traced.assumptions.active():
            graph, sizes = traced.graph, dict(traced.assumptions.examples)
            known = dict(zip(graph.inputs, feed.arrays, strict=True))
            for node in graph.nodes:
                compute(node.outputs, known, sizes)
                is_allowed = node.name in on_cpu and not is_in_float32(node, variants.targets.hints)
                if isinstance(node.op, Conv | MatMul) and is_allowed and (rounded := _rounded(machine, node)):
                    errors[node.name] = _error(node, known[node.inputs[0]], rounded)
    return errors


def _rounded(machine: Machine, node: Node) -> algorithms.Rounded | None:
    if not (layer := Layer.of(node)).has_packed_weights or 0 in node.output.shape:
        return None
    way = algorithms.choose(machine, layer, layer.filters(layer.w.array), UNTUNED)
    return way if isinstance(way, algorithms.Rounded) else None


def _error(node: Node, x: Array, rounded: algorithms.Rounded) -> float:
    weights = node.inputs[1].array
    taps = [x]
    if isinstance(node.op, Conv):
        taps = [part for _, part in node.op.window.taps(x, 0)]
    count = taps[0].size // x.shape[-1]
    rows = np.hstack([part.reshape(count, -1)[:: count // _MOST_ROWS + 1] for part in taps])
    # The codes follow the kernel's order of the window's axes.
    places = Layer.of(node).filters(np.arange(rows.shape[1]).reshape(*weights.shape[:-1], 1)).ravel()
    found = round_rows(rows[:, places]) @ (rounded.codes * rounded.steps)
    return relative_error(found, rows @ weights.reshape(rows.shape[1], -1))
