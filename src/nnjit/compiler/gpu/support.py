"""Which nodes have kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.compiler.gpu.kernels import OPERATORS
from nnjit.compiler.gpu.scalars import term_reason
from nnjit.compiler.graph import Node, Op, Value, dims
from nnjit.compiler.ops.control import Control, Loop
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.reduction import Softmax
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.support import Support
from nnjit.devices.device import MOST_ELEMENTS, Device


@dataclass(frozen=True)
class GpuSupport(Support):
    device: Device

    def term_reason(self, term: Term) -> str | None:
        return term_reason(term, self.device)

    def core_reason(self, core: Op, node: Node) -> str | None:
        match core:
            case Control():
                grows = node.learns or (isinstance(core, Loop) and any(core.grows))
                return "launches are recorded ahead, so no size may change between them" if grows else None
            case Scatter() if core.is_gather(*node.inputs):
                return None
            case Attention():
                return self.term_reason(Softmax((0,)).term(input_term(0, node.inputs[0].dtype)))
            case RoiAlign(decomposes=False):
                pass
            case _ if type(core) in OPERATORS:
                return self.types_reason(node)
        return super().core_reason(core, node)

    def value_reason(self, value: Value) -> str | None:
        if reason := super().value_reason(value):
            return reason
        size, nbytes = dims.example(value.size), dims.example(value.type.nbytes)
        if size > MOST_ELEMENTS or nbytes > self.device.largest_buffer:
            return f"{value.type} is too large for one buffer of {self.device.name}"
        return None
