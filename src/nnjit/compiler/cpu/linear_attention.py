"""Linear attention. A state's columns never mix, so a task takes a few through all time, in its L1 cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, smaller
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.linear_attention import LinearAttention
from nnjit.compiler.views import View

_VECTORS = 4  # in a task's columns


def linear_attention_reason(op: LinearAttention, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    return None if dtype.itemsize >= 4 else f"there is no {op.name} kernel for {dtype.name}"


def lower_linear_attention(lowering: CpuLowering, op: LinearAttention, node: Node, graph: Graph) -> None:
    q, keys, values, state, *gates = (lowering.in_memory(lowering.view(x)) for x in node.inputs)
    gates = [gate.broadcast(x.shape) for gate, x in zip(gates, (keys, values), strict=False)]
    inputs, results = [q, keys, values, state, *gates], [*map(lowering.destination, node.outputs)]
    flops = values.type.size * keys.shape[3] * (1 + 2 * len(gates) + 2 * q.shape[3])
    lowering.add_kernel(op.name, flops, [*reversed(results), *inputs], _emit_task, inputs, results)


def _emit_task(k: KernelBuilder, inputs: Sequence[View], results: Sequence[View]) -> Dim:
    (batch, length, heads, group, depth), width = inputs[0].shape, inputs[2].shape[3]
    lanes = k.target.vector_bytes // inputs[0].dtype.itemsize
    block = _VECTORS * lanes
    counts = [batch, heads, dims.ceil_div(width, block)]
    item, head, part = k.task_indices(counts)
    q, keys, values, first, kept, *rate = (Tensor(k, view) for view in inputs)
    outputs, changes, last = (Tensor(k, view) for view in results)
    columns = TensorType(inputs[0].dtype, (depth, block))
    state, rows = Tensor(k, View.dense(k.scratch(columns.nbytes), columns)), k.size(depth)

    def run(column: Size, count: int, used: Size | None) -> None:
        def weighed(weight: Callable[[Size], Vector]) -> Vector:
            total = [k.full(0, columns.dtype, count)]
            with k.loop(0, rows, 1, total) as row:
                total[0] = state.load([row, 0], count).fma(weight(row).splat(count), total[0])
            return total[0]

        with k.loop(0, rows) as row:
            state.store([row, 0], first.load([item, head, row, column], count, used=used))
        with k.loop(0, k.size(length)) as time:
            at = item, time, head
            change = values.load([*at, column], count, used=used)
            if rate:
                old = weighed(lambda row: keys.load([*at, row], 1) * kept.load([*at, row], 1))
                change = (change - old) * rate[0].load([*at, column], count, used=used)
            changes.store([*at, column], change, used=used)
            total = [k.full(0, columns.dtype, count)]  # The first query reads the state as it is written.
            with k.loop(0, rows, 1, total) as row:
                key, share = (x.load([*at, row], 1).splat(count) for x in (keys, kept))
                state.store([row, 0], new := change.fma(key, state.load([row, 0], count) * share))
                total[0] = new.fma(q.load([*at, 0, row], 1).splat(count), total[0])
            outputs.store([*at, 0, column], total[0], used=used)
            with k.loop(1, k.size(group)) as query:
                output = weighed(lambda row: q.load([*at, query, row], 1))
                outputs.store([*at, query, column], output, used=used)
        with k.loop(0, rows) as row:
            last.store([item, head, row, column], state.load([row, 0], count), used=used)

    own, leftover = smaller(block, k.size(width) - part * block), width % block
    for start, count, used in k.vectors(own, [block, lanes], leftover if isinstance(leftover, int) else None):
        run(part * block + start, count, used)
    return product(counts)
