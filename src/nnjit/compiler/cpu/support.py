"""Which nodes have kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.compiler.cpu.scalars import term_reason
from nnjit.compiler.graph import Node, Op, Read
from nnjit.compiler.ops.loop import While
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.ops.trees import TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.support import Support
from nnjit.runtime.host import Target

_MULTIPLIED = ("float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")


@dataclass(frozen=True)
class CpuSupport(Support):
    target: Target

    def term_reason(self, term: Term) -> str | None:
        return term_reason(term, self.target)

    def core_reason(self, core: Op, node: Node) -> str | None:
        match core:
            case Conv(window) | Pool(window) if not 1 <= len(window.kernel) <= 2:
                return f"there is no kernel for {len(window.kernel)}-D windows"
            case Conv() | Pool() | MatMul():
                dtype = node.inputs[0].dtype.name
                return None if dtype in _MULTIPLIED else f"there is no {core.name} kernel for {dtype}"
            case Attention():
                dtype = node.inputs[0].dtype.name
                return None if dtype == "float32" else f"there is no attention kernel for {dtype}"
            case TreeEnsemble():
                words = 5 * (node.inputs[2].size + node.inputs[-1].size)
                return None if words < 2**31 else "the trees have too many nodes"
            case Read():
                return None
            case While(body):
                return self.body_reason(body)
        return super().core_reason(core, node)
