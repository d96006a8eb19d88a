"""Lowers the matmuls whose right operand must be cut into blocks. The others are layers, and can be fused."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu import integers
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.blocked import BlockedMatMul, emit_blocked
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_epilogue import LayerEpilogue
from nnjit.compiler.cpu.lowering import CpuLowering, placeholder
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Array, Dim, TensorType, dims, product
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.vector import F32, I32
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Transpose
from nnjit.compiler.optimize.weights import is_stored_narrow
from nnjit.compiler.views import View, reshape_all

_MANY = 1 << 10
_FEW_ROWS = 4
_MOST_SPECIALISED = 24


def needs_blocks(lowering: CpuLowering, layer: Layer) -> bool:
    """Return whether the right operand may be too large for the cache, or must be packed at run time.

    A layer that shares its kernel with those of other sizes runs in blocks too.
    """
    machine = lowering.machine
    if not isinstance(layer.core, MatMul) or 0 in layer.w.shape:
        return False
    w, (depth, columns) = layer.w, layer.w.shape[-2:]
    if w.is_constant and not layer.is_batched:
        is_plain = w.dtype == F32 and machine.precision is None and not is_stored_narrow(w)
        return is_plain and _shares_kernel(lowering, layer)
    is_transposed = isinstance(layer.x.op, Transpose) and layer.x.op.order[-1] != layer.x.rank - 1
    held = depth * columns + depth * layer.x.shape[-2] * is_transposed
    return layer.has_bytes or not isinstance(held, int) or held * w.dtype.itemsize > machine.caches.l1


def _shares_kernel(lowering: CpuLowering, layer: Layer) -> bool:
    """Return whether the layer is small, and the program has so many of those that one more would not pay."""
    machine, w = lowering.machine, layer.w
    if w.type.nbytes > machine.near_bytes or w.shape[-1] < machine.target.lanes // 2:
        return False
    shapes = lowering.program.memo.setdefault(_shares_kernel, set())
    if len(shapes) < _MOST_SPECIALISED:
        shapes.add(w.shape)
    return w.shape not in shapes


def lower_blocked(lowering: CpuLowering, layer: Layer) -> None:
    node, w, (*batch, rows, columns) = layer.node, layer.w, layer.node.output.shape
    arithmetic, fused = _arithmetic(lowering.machine, layer), LayerEpilogue(lowering, layer)
    panel = _panel(arithmetic, layer.rows, columns)
    is_packed = w.is_constant and not layer.is_batched
    if is_shared := is_packed and _shares_kernel(lowering, layer):
        panel = _panel(arithmetic, _MANY, _MANY)
    if is_packed:
        right, own = View.of_array(_panels(w.array.reshape(w.array.shape[-2:]), panel)), 3
        w.forget_content()
    else:
        right, own = lowering.in_memory(lowering.view(w)), 2
    left = lowering.in_memory(lowering.view(layer.x)).broadcast((*batch, rows, w.shape[-2]))
    kept = [*range(len(batch) + 1), len(batch) + 2]  # all but the unit axis of a feature map
    views = [left, lowering.destination(node.output), *(view.transpose(kept) for view in fused.operands)]
    if not layer.is_batched:
        all_rows = product([*batch, rows])
        flat = [reshape_all(part, (all_rows, part[0].shape[-1])) for part in (views[:1], views[1:])]
        if flat[0] and flat[1]:
            views, batch, right = flat[0] + flat[1], [], right.transpose(range(right.rank - own, right.rank))
    left, target, *operands = views
    right = right.broadcast((*batch, *right.shape[-own:]))
    epilogue = Epilogue(fused.term, tuple(operands), target)
    matmul = _oriented(BlockedMatMul(arithmetic, panel, left, right, epilogue, lowering.wanted_tasks))
    label = f"int8 {node.op.name}" if layer.has_bytes else node.op.name
    flops = 2 * node.output.size * w.shape[-2]
    matmul, sizes = _for_any_sizes(matmul) if is_shared and not batch else (matmul, {})
    lowering.add_kernel(label, flops, [target, left, right, *operands], emit_blocked, matmul, sizes=sizes)


def _oriented(matmul: BlockedMatMul) -> BlockedMatMul:
    """Return the transposed matmul if a transposed matrix meets a few vectors, which fill no lanes."""
    arithmetic, left, (*batch, rows, columns) = matmul.arithmetic, matmul.left, matmul.epilogue.target.shape
    is_thin = isinstance(columns, int) and columns <= _FEW_ROWS and columns < arithmetic.lanes
    is_plain = not matmul.is_packed and left.dtype == matmul.right.dtype == arithmetic.sums
    if not (is_thin and is_plain and left.strides[-2] == 1 and not left.has_dense_rows):
        return matmul
    order = *range(len(batch)), len(batch) + 1, len(batch)
    right, left, *results = (view.transpose(order) for view in (left, matmul.right, *matmul.epilogue.views))
    epilogue, panel = matmul.epilogue.with_views(results), _panel(arithmetic, columns, rows)
    return replace(matmul, panel=panel, left=left, right=right, epilogue=epilogue)


def _for_any_sizes(matmul: BlockedMatMul) -> tuple[BlockedMatMul, dict[str, Dim]]:
    """Return a 2-D matmul with placeholders for its depth, columns and row strides, and their values."""
    views, panel = [matmul.left, *matmul.epilogue.views], matmul.panel
    if any(view.lookups for view in views):
        return matmul, {}
    depth, columns = placeholder("depth"), placeholder("columns")
    sizes = {str(depth): matmul.left.shape[1], str(columns): matmul.epilogue.target.shape[1]}
    for number, view in enumerate(views):
        pitch = view.strides[0] if view.strides[0] in (0, 1) else placeholder(f"pitch{number}")
        sizes[str(pitch)] = view.strides[0]
        shape = view.shape[0], columns if number else depth
        views[number] = replace(view, shape=shape, strides=(pitch, view.strides[1]))
    right = View.dense(matmul.right.storage, TensorType(F32, (dims.ceil_div(columns, panel), depth, panel)))
    epilogue = matmul.epilogue.with_views(views[1:])
    return replace(matmul, left=views[0], right=right, epilogue=epilogue, parts=1, is_small=True), sizes


def _arithmetic(machine: Machine, layer: Layer) -> Arithmetic:
    """Return the quickest that is exact for any content, and whose panels are plain words."""
    target, dtypes = machine.target, (layer.x.dtype, layer.w.dtype)
    if not layer.has_bytes:
        return Arithmetic.plain(target, layer.x.dtype)
    if dtypes == dots.byte_operands(target):
        return Arithmetic(target, *dtypes, I32)
    return Arithmetic.plain(target, I32) if target.is_arm else integers.of_int16(target)


def _panel(arithmetic: Arithmetic, rows: Dim, columns: Dim) -> int:
    return arithmetic.panel_of_lines(*(size if isinstance(size, int) else _MANY for size in (columns, rows)))


def _panels(weights: Array, panel: int) -> Array:
    """Return [depth, columns] as [panels, depth, panel]."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % panel)])
    return np.ascontiguousarray(padded.reshape(len(weights), -1, panel).swapaxes(0, 1))
