"""Block-quantised weights in panels, as narrow as the model stores them, and the lookup of their rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Array, Dim, DType, Graph, Node, Value, product
from nnjit.compiler.llvm import bfloat16
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import interleave, join
from nnjit.compiler.llvm.vector import F32, Vector
from nnjit.compiler.lowering import indexing_origin
from nnjit.compiler.ops.blockwise import GatherBlocks
from nnjit.compiler.views import Lookup, View
from nnjit.host import Target

U8, _F16, _BFLOAT16 = map(np.dtype, (np.uint8, np.float16, np.uint16))
_LONGEST_RUN = 32


@dataclass(frozen=True)
class BlockLayout:
    """How the weights of `panel` columns lie together.

    Each of their blocks is a record: the codes as [words, panel, word], then the scales, then any zero
    points. A word holds the model's own bytes, so packing is a transpose.
    """

    bits: int
    block: int
    blocks: int
    columns: int
    panel: int
    word: int
    """The bytes of one column that an instruction multiplies and sums: 4, or 8 for `smmla`."""
    scale_type: DType
    """uint16 stands for bfloat16."""
    zero_type: DType | None
    has_huge_scales: bool
    """Whether a scale might overflow when it is multiplied by any 24-bit integer."""

    @staticmethod
    def of(target: Target, bits: int, matrix: Sequence[Value]) -> BlockLayout:
        codes, scales, *zeros = matrix
        columns, blocks, nbytes = map(int, codes.shape)
        word = 8 if "i8mm" in target.features and nbytes % 8 == 0 else 4
        panel = target.lanes * target.registers // 16  # A run of it fills half of the registers.
        types = _narrowest_type(target, scales.array), zeros[0].dtype if zeros else None
        is_huge = not np.abs(scales.array).max() < 2.0**100
        return BlockLayout(bits, nbytes * 8 // bits, blocks, columns, panel, word, *types, is_huge)

    @property
    def run(self) -> int:
        """The depth that is multiplied at a time, and that shares a scale in the other operand."""
        return min(self.block, _LONGEST_RUN)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def panels(self) -> int:
        return -(-self.columns // self.panel)

    @property
    def code_bytes(self) -> int:
        return self.panel * self.block * self.bits // 8

    @property
    def record_bytes(self) -> int:
        zero_bytes = 0 if self.zero_type is None else self.zero_type.itemsize
        return self.code_bytes + self.panel * (self.scale_type.itemsize + zero_bytes)

    def pack(self, matrices: Sequence[Sequence[Value]]) -> View:
        """Return the records of matrices of this layout, as bytes [panels, matrices, blocks, record]."""
        records = np.empty((self.panels, len(matrices), self.blocks, self.record_bytes), U8)
        for number, matrix in enumerate(matrices):
            codes, scales, *zeros = (np.ascontiguousarray(value.array) for value in matrix)
            is_cut = self.scale_type == _BFLOAT16
            scales = (scales.view(np.uint32) >> 16 if is_cut else scales).astype(self.scale_type)
            start = 0
            for part in (codes.view(f"u{self.word}"), scales, *zeros):
                if spare := -self.columns % self.panel:
                    part = np.pad(part, [(0, spare)] + [(0, 0)] * (part.ndim - 1))
                turned = part.reshape(self.panels, self.panel, self.blocks, -1).transpose(0, 2, 3, 1)
                end = start + turned[0, 0].nbytes
                records[:, number, :, start:end].view(part.dtype).reshape(turned.shape)[...] = turned
                start = end
            for value in matrix:
                value.forget_content()
        return View.of_array(records)

    def fields(self, codes: Vector) -> list[Vector]:
        """Return the lowest code of each byte, then the next of each, and so on."""
        if self.bits == 8:
            return [codes]
        halves = codes.bitcast(np.dtype(np.uint16))  # x86 has no shift of bytes.
        shifted = [codes, *(halves.binary("shr", n).bitcast(U8) for n in range(self.bits, 8, self.bits))]
        return [part.binary("and", 2**self.bits - 1) for part in shifted]

    def scales(self, record: Pointer, first: Size, count: int) -> Vector:
        stored = (record + self.code_bytes + first * self.scale_type.itemsize).load(self.scale_type, count)
        return bfloat16.widen(stored) if self.scale_type == _BFLOAT16 else stored.cast(F32)

    def zero_points(self, record: Pointer, first: Size, count: int) -> Vector:
        if self.zero_type is None:
            return Vector.full(record.function, self.middle, F32, count)
        start = record + self.code_bytes + self.panel * self.scale_type.itemsize
        return (start + first * self.zero_type.itemsize).load(self.zero_type, count).cast(F32)


def _narrowest_type(target: Target, scales: Array) -> DType:
    """Return a type that holds the scales exactly. Those of a model that was trained in 16 bits need 16."""
    if not (scales.view(np.uint32) & 0xFFFF).any():
        return _BFLOAT16
    with np.errstate(over="ignore"):
        return _F16 if target.converts_float16 and np.array_equal(scales.astype(_F16), scales) else F32


def lower_gather_blocks(lowering: CpuLowering, op: GatherBlocks, node: Node, graph: Graph) -> None:
    """The table is packed as for a matmul. An image stores equal blobs once, and so tied embeddings too."""
    indices, *matrix = node.inputs
    layout, chosen = BlockLayout.of(lowering.machine.target, op.bits, matrix), lowering.view(indices)
    lookup = Lookup(lowering.in_memory(chosen), 1, layout.columns, indexing_origin(node))
    target = lowering.destination(node.output, dense_rows=True)
    arguments = layout, layout.pack([matrix]), lookup, target
    lowering.add_kernel(op.name, 2 * node.output.size, [target, chosen], _emit_rows, *arguments)


def _emit_rows(k: KernelBuilder, layout: BlockLayout, table: View, lookup: Lookup, target: View) -> Dim:
    records, indices, result = (Tensor(k, view) for view in (table, lookup.indices, target))
    start, stop, tasks = k.task_range(product(target.shape[:-1]), target.shape[-1])
    run_bytes = layout.run * layout.bits // 8
    with k.loop(start, stop) as row:
        place: list[Size] = []
        for size in reversed(target.shape[:-1]):
            row, index = divide(row, k.size(size))
            place.insert(0, index)
        panel, column = divide(k.checked_index(indices.load(place, 1), lookup).lane(0), layout.panel)
        with k.loops([layout.blocks, layout.block // layout.run]) as (block, run):
            record = records.at(panel, 0, block)
            first = record + run * (run_bytes * layout.panel) + column * layout.word
            words = [
                (first + i * layout.panel).load(U8, layout.word) for i in range(0, run_bytes, layout.word)
            ]
            codes = interleave(layout.fields(join(words))).cast(F32)
            zero, scale = (part(record, column, 1) for part in (layout.zero_points, layout.scales))
            weights = (codes - zero.splat(layout.run)) * scale.splat(layout.run)
            result.store([*place, block * layout.block + run * layout.run], weights)
    return tasks
