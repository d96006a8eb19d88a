"""Which nodes a backend can compile. What `Lowering` does for every device is judged here, once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from nnjit.compiler.graph import Graph, Node, Op, Read, Sizes, Value
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Frames, Iota, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.ops.scatter import GatherElements
from nnjit.compiler.ops.terms import Term, input_term

VIEWS_AND_COPIES = (
    Reshape,
    Transpose,
    Slice,
    Broadcast,
    Frames,
    Gather,
    GatherElements,
    Iota,
    Sizes,
    Concat,
    Pad,
)


class Support(ABC):
    """Each method gives the reason for a refusal, or `None`."""

    @abstractmethod
    def term_reason(self, term: Term) -> str | None:
        """For `Lowering.emit_map`, and for epilogues."""

    def core_reason(self, core: Op, node: Node) -> str | None:
        """For `Lowering.emit_node`. A backend answers for the operators that it has kernels for."""
        return f"there is no kernel for {core.name}"

    def value_reason(self, value: Value) -> str | None:
        if value.dtype.kind in "OUSc":
            return f"there are no kernels for {value.dtype.name if value.dtype.kind == 'c' else 'strings'}"
        return None

    def unsupported_reason(self, node: Node) -> str | None:
        if node.learns and not isinstance(node.op, Read) and not node.op.bodies:
            return "its result decides a shape"
        if reason := _first(map(self.value_reason, (*node.inputs, *node.outputs))):
            return reason
        if isinstance(node.op, Fused) and (reason := self.term_reason(node.op.epilogue)):
            return reason
        match core := core_of(node):
            case _ if isinstance(core, VIEWS_AND_COPIES):
                return None
            case Map(term):
                return self.term_reason(term)
            case AlongAxes():
                return self.term_reason(core.term(input_term(0, node.inputs[0].dtype)))
            case Quantize() | Dequantize():
                return self.types_reason(node)
            case _ if core.bodies and (reason := _first(map(self.body_reason, core.bodies))):
                return reason
        return self.core_reason(core, node)

    def types_reason(self, node: Node) -> str | None:
        """Whether there is arithmetic for all the inputs and outputs of `node`."""
        return _first(self.term_reason(input_term(0, x.dtype)) for x in (*node.inputs, *node.outputs))

    def body_reason(self, body: Graph) -> str | None:
        return _first(map(self.unsupported_reason, body.nodes))


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
