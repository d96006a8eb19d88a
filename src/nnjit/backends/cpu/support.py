"""Which nodes have kernels."""

from __future__ import annotations

import numpy as np

from nnjit.backends.cpu.kernels.scalars import why_not_term
from nnjit.codegen.target import Target
from nnjit.graph import Node, Sizes
from nnjit.ops.elementwise import Map
from nnjit.ops.fused import Fused
from nnjit.ops.indexing import Gather
from nnjit.ops.loop import While
from nnjit.ops.movement import Broadcast, Concat, Iota, Pad, Reshape, Slice, Transpose
from nnjit.ops.products import Attention, MatMul
from nnjit.ops.quantization import Dequantize, Quantize
from nnjit.ops.reduction import AlongAxes
from nnjit.ops.scan import Scan
from nnjit.ops.terms import input_term
from nnjit.ops.windows import Conv, Pool

_MULTIPLIED = ("float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")


def why_not(node: Node, target: Target) -> str | None:
    op, dtypes = node.op, [value.dtype for value in (*node.inputs, *node.outputs)]
    if node.learns:
        return "its result decides a shape"
    if odd := [dtype for dtype in dtypes if dtype.kind in "OUSc"]:
        return f"there are no kernels for {'strings' if odd[0].kind != 'c' else odd[0].name}"
    if isinstance(op, Fused):
        if reason := why_not_term(op.epilogue, target):
            return reason
        op = op.core
    match op:
        case Reshape() | Transpose() | Slice() | Broadcast() | Concat() | Pad() | Gather() | Iota() | Sizes():
            return None
        case Map(term):
            return why_not_term(term, target)
        case AlongAxes():
            return why_not_term(op.term(input_term(0, dtypes[0])), target)
        case Quantize() | Dequantize():
            return next(filter(None, (why_not_term(input_term(0, dtype), target) for dtype in dtypes)), None)
        case Conv(window) | Pool(window) if not 1 <= len(window.kernel) <= 2:
            return f"there is no kernel for {len(window.kernel)}-D windows"
        case Conv() | Pool() | MatMul():
            return (
                None
                if dtypes[0].name in _MULTIPLIED
                else f"there is no {op.name} kernel for {dtypes[0].name}"
            )
        case Attention():
            return None if dtypes[0] == np.float32 else f"there is no attention kernel for {dtypes[0].name}"
        case Scan(body) | While(body):
            return next(filter(None, (why_not(inner, target) for inner in body.nodes)), None)
    return f"there is no kernel for {op.name}"
