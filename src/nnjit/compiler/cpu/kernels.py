"""The table from operator to kernel. Elementwise work, reductions and data movement need no entry."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.compiler.cpu import attention, layers, trees
from nnjit.compiler.cpu.lowering import Kernel
from nnjit.compiler.cpu.scalars import term_reason
from nnjit.compiler.graph import Node, Op, Read
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.ops.trees import TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.support import Support
from nnjit.runtime.host import Target

KERNELS: dict[type[Op], Kernel] = {
    Attention: Kernel(attention.lower_attention, attention.attention_reason),
    Conv: Kernel(layers.lower_layer, layers.layer_reason),
    MatMul: Kernel(layers.lower_layer, layers.layer_reason),
    Pool: Kernel(layers.lower_layer, layers.layer_reason),
    TreeEnsemble: Kernel(trees.lower_trees, trees.trees_reason),
}


@dataclass(frozen=True)
class CpuSupport(Support):
    target: Target

    def term_reason(self, term: Term) -> str | None:
        return term_reason(term, self.target)

    def core_reason(self, core: Op, node: Node) -> str | None:
        if kernel := KERNELS.get(type(core)):
            return kernel.unsupported_reason(core, node)
        if isinstance(core, Read) or core.bodies:
            return None
        return super().core_reason(core, node)
