"""Lowers matmuls, convolutions and pools. A sequence of them waits, so that neighbours can be fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup, Tiling, emit_group
from nnjit.compiler.cpu.grouping import cut
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.matmul_lowering import lower_blocked, needs_blocks
from nnjit.compiler.cpu.planes import stacking_layer
from nnjit.compiler.cpu.precision import stored_type
from nnjit.compiler.cpu.select import KernelSelector
from nnjit.compiler.cpu.specification import Specification
from nnjit.compiler.graph import Graph, Node, Op, TensorType, Value, product
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.views import View

_MANY_ROWS = 24
_MULTIPLIED = ("float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")


def layer_reason(op: Op, node: Node) -> str | None:
    if isinstance(op, Conv | Pool) and not op.window.kernel:
        return "there is no kernel for a window without axes"
    dtype = node.inputs[0].dtype.name
    is_known = dtype in _MULTIPLIED or (isinstance(op, Pool) and dtype in ("int16", "uint16"))
    return None if is_known else f"there is no {op.name} kernel for {dtype}"


def lower_layer(lowering: CpuLowering, op: Op, node: Node, graph: Graph) -> None:
    layer, machine, result = Layer.of(node), lowering.machine, node.output
    if needs_blocks(lowering, layer):
        lower_blocked(lowering, layer)
        return
    if layer.x in lowering.waiting:
        source, sequence = lowering.waiting.pop(layer.x)
    else:
        source, sequence = layer.source(_input(lowering, layer)), []
        if layer.is_stacked:
            sequence.append(stacking_layer(layer, lowering.view(layer.x), machine.target.lanes))
    _store_weights(lowering, selected := KernelSelector(lowering, layer).layers(), node)
    sequence += selected
    stored = stored_type(lowering, graph, result)
    sequence[-1] = replace(sequence[-1], term=sequence[-1].term.cast(stored))
    if _is_continued(lowering, result, layer, graph):
        lowering.waiting[result] = source, sequence
        return
    if stored == result.dtype:
        target = lowering.destination(result, dense_rows=True)
    else:
        target = lowering.place(result, View.temporary(TensorType(stored, result.shape)))
    for group, tiling in cut(machine, lowering.program, source, sequence, layer.feature_map(target)):
        _add_group(lowering, group, tiling)


def _input(lowering: CpuLowering, layer: Layer) -> View:
    """Return the input, copied if that lets tiles span matrices which may have only a row or two each."""
    view = lowering.view(layer.x)
    if not isinstance(layer.core, MatMul) or layer.is_batched:
        return view
    *outer, depth = view.shape
    is_tall = isinstance(outer[-1], int) and outer[-1] >= _MANY_ROWS
    is_cheap = isinstance(layer.w.size, int) and layer.w.type.nbytes <= lowering.machine.caches.l1
    return view if is_tall or is_cheap or view.reshape((product(outer), depth)) else lowering.dense_copy(view)


def _add_group(lowering: CpuLowering, group: FusionGroup, tiling: Tiling) -> None:
    layers = group.layers
    lowering.origins = tuple(dict.fromkeys(origin for layer in layers for origin in layer.origins))
    views = [group.target, group.source, *(view for layer in layers for view in layer.operands)]
    label = " > ".join(layer.label for layer in layers if layer.label)
    flops = sum(layer.flops for layer in layers)
    weight_bytes = sum(layer.kernel.weight_bytes for layer in layers)
    lowering.add_kernel(label, flops, views, emit_group, group, tiling, other_bytes=weight_bytes)


def _is_continued(lowering: CpuLowering, value: Value, layer: Layer, graph: Graph) -> bool:
    reader = graph.only_user(value)
    if reader is None or len(value.uses) > 1 or not isinstance(core_of(reader), Conv | MatMul | Pool):
        return False
    if reader.inputs[0] is not value or 0 in reader.output.shape:
        return False
    after = Layer.of(reader)
    return not after.outer and after.source_shape == layer.shape and not needs_blocks(lowering, after)


def _store_weights(lowering: CpuLowering, layers: Sequence[FusedLayer], node: Node) -> None:
    """Move packed weights to the image, and drop what they were made from: a model may be one sequence."""
    for storage in Specification(layers, near_bytes=0).storages:
        lowering.program.store(storage)
    for value in node.inputs:
        value.forget_content()
