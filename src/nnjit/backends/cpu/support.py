"""Which nodes have kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.backends.cpu.kernels.scalars import why_not_term
from nnjit.codegen.target import Target
from nnjit.compiler.graph import Node, Op
from nnjit.compiler.ops.loop import While
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.plan.support import Support

_MULTIPLIED = ("float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")


@dataclass(frozen=True)
class CpuSupport(Support):
    target: Target

    def why_not_term(self, term: Term) -> str | None:
        return why_not_term(term, self.target)

    def why_not_core(self, core: Op, node: Node) -> str | None:
        match core:
            case Conv(window) | Pool(window) if not 1 <= len(window.kernel) <= 2:
                return f"there is no kernel for {len(window.kernel)}-D windows"
            case Conv() | Pool() | MatMul():
                dtype = node.inputs[0].dtype.name
                return None if dtype in _MULTIPLIED else f"there is no {core.name} kernel for {dtype}"
            case Attention():
                dtype = node.inputs[0].dtype.name
                return None if dtype == "float32" else f"there is no attention kernel for {dtype}"
            case While(body):
                return self.why_not_body(body)
        return super().why_not_core(core, node)
