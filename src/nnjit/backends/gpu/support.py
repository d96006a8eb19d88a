"""Which nodes have kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.backends.gpu.device import MOST_ELEMENTS, Device
from nnjit.backends.gpu.kernels.scalars import why_not_term
from nnjit.compiler.graph import Node, Op, Value, dims
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.reduction import Softmax
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.plan.support import Support


@dataclass(frozen=True)
class GpuSupport(Support):
    device: Device

    def why_not_term(self, term: Term) -> str | None:
        return why_not_term(term, self.device)

    def why_not_core(self, core: Op, node: Node) -> str | None:
        match core:
            case Conv() | Pool() | MatMul():
                return self.why_not_types(node)
            case Attention():
                return self.why_not_term(Softmax((0,)).term(input_term(0, node.inputs[0].dtype)))
        return super().why_not_core(core, node)

    def why_not_value(self, value: Value) -> str | None:
        if reason := super().why_not_value(value):
            return reason
        size, nbytes = dims.example(value.size), dims.example(value.type.nbytes)
        if size > MOST_ELEMENTS or nbytes > self.device.largest_buffer:
            return f"{value.type} is too large for one buffer of {self.device.name}"
        return None
