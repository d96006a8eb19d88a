"""Which results are stored as bfloat16, where the products that read them would round them anyway."""

from __future__ import annotations

from nnjit.backends.cpu.chains.layers import Layer
from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.frame import Machine
from nnjit.codegen.vector import F32
from nnjit.graph import DType, Graph, Node, Value
from nnjit.ops.fused import core_of
from nnjit.ops.products import MatMul
from nnjit.ops.windows import Conv


def stored_type(machine: Machine, graph: Graph, value: Value) -> DType:
    """The type in which a layer stores `value`. Only other layers can read one that is not its own."""
    narrow = Arithmetic.of_bfloat16(machine.target) if machine.precision == "bfloat16" else None
    if narrow is None or value.dtype != F32 or graph.is_output(value):
        return value.dtype
    can_be_read = all(
        isinstance(core_of(use), Conv | MatMul) and use.inputs[1] is not value for use in value.uses
    )
    return narrow.left if can_be_read and any(_rounds(use, value) for use in value.uses) else value.dtype


def _rounds(reader: Node, value: Value) -> bool:
    return reader.inputs[0] is value and reader.inputs[1].is_constant and not Layer.of(reader).is_depthwise
