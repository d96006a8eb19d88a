"""Which results are stored as bfloat16, where the matmuls that read them would round them anyway."""

from __future__ import annotations

from nnjit.compiler.cpu.algorithms import bfloat16_arithmetic
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import DType, Graph, Value
from nnjit.compiler.llvm.vector import F32
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv


def stored_type(lowering: CpuLowering, graph: Graph, value: Value) -> DType:
    """The type in which a layer stores `value`. Only other layers can read one that is not its own."""
    machine = lowering.machine
    if machine.precision != "bfloat16" or value.dtype != F32 or graph.is_output(value):
        return value.dtype
    if not all(isinstance(core_of(use), Conv | MatMul) and use.inputs[1] is not value for use in value.uses):
        return value.dtype
    if any(map(lowering.is_in_float32, value.uses)):
        return value.dtype
    for reader in map(Layer.of, value.uses):
        is_dense = reader.x is value and not reader.goes_tap_by_tap and not reader.is_batched
        if is_dense and (narrow := bfloat16_arithmetic(machine, reader)):
            return narrow.left
    return value.dtype
