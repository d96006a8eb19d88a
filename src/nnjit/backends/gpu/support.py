"""Which nodes have kernels."""

from __future__ import annotations

from nnjit.backends.gpu.device import MOST_ELEMENTS, Device
from nnjit.backends.gpu.kernels.scalars import why_not_term
from nnjit.graph import DType, Node, Sizes, dims
from nnjit.ops.elementwise import Map
from nnjit.ops.fused import Fused
from nnjit.ops.indexing import Gather
from nnjit.ops.movement import Broadcast, Concat, Iota, Pad, Reshape, Slice, Transpose
from nnjit.ops.products import Attention, MatMul
from nnjit.ops.quantization import Dequantize, Quantize
from nnjit.ops.reduction import AlongAxes, Softmax
from nnjit.ops.scan import Scan
from nnjit.ops.terms import input_term
from nnjit.ops.windows import Conv, Pool


def why_not(node: Node, device: Device) -> str | None:
    op, values = node.op, (*node.inputs, *node.outputs)
    if node.learns:
        return "its result decides a shape"
    for value in values:
        if value.dtype.kind in "OUSc":
            return f"there are no kernels for {value.dtype.name if value.dtype.kind == 'c' else 'strings'}"
        if (
            dims.example(value.size) > MOST_ELEMENTS
            or dims.example(value.type.nbytes) > device.largest_buffer
        ):
            return f"{value.type} is too large for one buffer of {device.name}"

    def why_not_types(*dtypes: DType) -> str | None:
        return next(filter(None, (why_not_term(input_term(0, dtype), device) for dtype in dtypes)), None)

    if isinstance(op, Fused):
        if reason := why_not_term(op.epilogue, device):
            return reason
        op = op.core
    match op:
        case Reshape() | Transpose() | Slice() | Broadcast() | Concat() | Pad() | Gather() | Iota() | Sizes():
            return None
        case Map(term):
            return why_not_term(term, device)
        case AlongAxes():
            return why_not_term(op.term(input_term(0, values[0].dtype)), device)
        case Attention():
            return why_not_term(Softmax((0,)).term(input_term(0, values[0].dtype)), device)
        case Quantize() | Dequantize() | Conv() | Pool() | MatMul():
            return why_not_types(*(value.dtype for value in values))
        case Scan(body):
            return next(filter(None, (why_not(inner, device) for inner in body.nodes)), None)
    return f"there is no kernel for {op.name}"
