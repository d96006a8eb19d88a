"""Finds the flags that are set. One step counts them by blocks, so that the next knows where each writes."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, Shape
from nnjit.compiler.llvm.index import Size, count_bits, larger, less, smaller
from nnjit.compiler.ops.selection import FLAGS_PER_BLOCK, CountNonZero, NonZero
from nnjit.compiler.views import View

_WIDTHS = [64, 8, 1]
_F64 = np.dtype(np.float64)


def lower_count(lowering: CpuLowering, op: CountNonZero, node: Node, graph: Graph) -> None:
    flags = lowering.with_dense_rows(lowering.view(node.inputs[0]))
    counts = lowering.destination(node.output)
    lowering.add_kernel(op.name, flags.type.size, [counts, flags], emit_count, flags, counts)


def lower_nonzero(lowering: CpuLowering, op: NonZero, node: Node, graph: Graph) -> None:
    flags, ends = (lowering.with_dense_rows(lowering.view(x)) for x in node.inputs)
    target = lowering.destination(node.output)
    lowering.add_kernel(
        op.name, flags.type.size, [target, flags], emit_nonzero, op.shape, flags, ends, target
    )


def emit_count(k: KernelBuilder, flags: View, counts: View) -> Dim:
    (start, length, leftover), count = _block(k, flags), [k.variable(0)]
    for at, lanes in k.pieces(length, _WIDTHS, leftover, count):
        word = Tensor(k, flags).load([start + at], lanes).bits()
        count[0] = k.variable(count[0] + count_bits("ctpop", word))
    Tensor(k, counts).at(k.task).set_word(count[0])
    return counts.shape[0]


def emit_nonzero(k: KernelBuilder, shape: Shape, flags: View, ends: View, target: View) -> Dim:
    """Write flat indices to the last row, and then take them apart."""
    (start, length, leftover), coordinates, last = _block(k, flags), Tensor(k, target), len(shape) - 1
    first = k.select(less(k.task, 1), 0, Tensor(k, ends).at(larger(k.task, 1) - 1).word())
    end = [k.variable(first)]
    for at, lanes in k.pieces(length, _WIDTHS, leftover, end):
        with k.set_bits(Tensor(k, flags).load([start + at], lanes).bits(), end) as lane:
            coordinates.at(last, end[0]).set_word(start + at + lane)
            end[0] = k.variable(end[0] + 1)
    for at, lanes in k.pieces(end[0] - first if last else 0, [k.target.lanes // 2, 1]):
        rest = coordinates.load([last, first + at], lanes).cast(_F64)
        for axis in range(last, 0, -1):
            size = k.splat(k.size(shape[axis]), _F64, lanes)
            quotient = (rest / size).real("floor")
            coordinates.store([axis, first + at], (rest - quotient * size).cast(target.dtype))
            rest = quotient
        coordinates.store([0, first + at], rest.cast(target.dtype))
    return ends.shape[0]


def _block(k: KernelBuilder, flags: View) -> tuple[Size, Size, int | None]:
    """Return the task's first flag, their number, and what that may leave of a word if it is known."""
    size, start = k.size(flags.shape[0]), k.task * FLAGS_PER_BLOCK
    return start, smaller(size - start, FLAGS_PER_BLOCK), size % _WIDTHS[0] if isinstance(size, int) else None
