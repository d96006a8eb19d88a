"""The table from operator to kernel. Elementwise work, reductions and data movement need no entry."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.compiler.cpu import (
    attention,
    block_matmul,
    block_weights,
    cumulative,
    entropy,
    experts,
    fourier,
    layers,
    linalg,
    linear_attention,
    nonzero,
    regions,
    row_sort,
    sampling,
    scatter,
    sort,
    strings,
    suppression,
    trees,
)
from nnjit.compiler.cpu.lowering import Kernel
from nnjit.compiler.cpu.scalars import term_reason
from nnjit.compiler.graph import Node, Op, Read
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.ops.detection import NonMaxSuppression
from nnjit.compiler.ops.fourier import FastFourier
from nnjit.compiler.ops.linalg import Determinant, Inverse
from nnjit.compiler.ops.linear_attention import LinearAttention
from nnjit.compiler.ops.lookup import FindStrings
from nnjit.compiler.ops.matmuls import Attention, GatherMatMul, MatMul
from nnjit.compiler.ops.random import Entropy
from nnjit.compiler.ops.regions import RoiAlign, RoiPool
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.ops.selection import CountNonZero, NonZero, SortRows, TopK
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.ops.trees import TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.support import VIEWS_AND_COPIES, Support
from nnjit.host import Target

KERNELS: dict[type[Op], Kernel] = {
    Accumulate: Kernel(cumulative.lower_accumulate, cumulative.accumulate_reason),
    Attention: Kernel(attention.lower_attention, attention.attention_reason),
    BlockMatMul: Kernel(block_matmul.lower_block_matmul),
    Conv: Kernel(layers.lower_layer, layers.layer_reason),
    CountNonZero: Kernel(nonzero.lower_count),
    Determinant: Kernel(linalg.lower_linalg, linalg.linalg_reason),
    Entropy: Kernel(entropy.lower_entropy),
    FastFourier: Kernel(fourier.lower_fourier),
    FindStrings: Kernel(strings.lower_find_strings),
    GatherBlocks: Kernel(block_weights.lower_gather_blocks),
    GatherMatMul: Kernel(experts.lower_experts, experts.experts_reason),
    Inverse: Kernel(linalg.lower_linalg, linalg.linalg_reason),
    LinearAttention: Kernel(
        linear_attention.lower_linear_attention, linear_attention.linear_attention_reason
    ),
    MatMul: Kernel(layers.lower_layer, layers.layer_reason),
    NonMaxSuppression: Kernel(suppression.lower_suppression),
    NonZero: Kernel(nonzero.lower_nonzero),
    Pool: Kernel(layers.lower_layer, layers.layer_reason),
    RoiAlign: Kernel(regions.lower_regions, regions.regions_reason),
    RoiPool: Kernel(regions.lower_regions, regions.regions_reason),
    Sample: Kernel(sampling.lower_sample),
    Scatter: Kernel(scatter.lower_scatter, scatter.scatter_reason),
    SortRows: Kernel(row_sort.lower_sort_rows, sort.sort_reason),
    TopK: Kernel(sort.lower_top_k, sort.sort_reason),
    TreeEnsemble: Kernel(trees.lower_trees, trees.trees_reason),
}


@dataclass(frozen=True)
class CpuSupport(Support):
    target: Target

    def term_reason(self, term: Term) -> str | None:
        return term_reason(term, self.target)

    def unsupported_reason(self, node: Node) -> str | None:
        moves_handles = isinstance(node.op, VIEWS_AND_COPIES) and node.output.dtype.hasobject
        needs_only_handles = (moves_handles and not node.learns) or isinstance(node.op, FindStrings)
        return None if needs_only_handles else super().unsupported_reason(node)

    def core_reason(self, core: Op, node: Node) -> str | None:
        if kernel := KERNELS.get(type(core)):
            return kernel.unsupported_reason(core, node)
        if isinstance(core, Read) or core.bodies:
            return None
        return super().core_reason(core, node)
