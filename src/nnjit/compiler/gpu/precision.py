"""Which float32 values may be stored in 16 bits, where the precision allows that."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.gpu.norms import Moments
from nnjit.compiler.graph import DType, Node, Value
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.lazy import importing
from nnjit.types import Precision

_PASSING_ON = (Reshape, Transpose, Slice, Broadcast, Concat, Pad, Gather, Pool)
_MOST_PARTS = 512
_REMAINDER_SCALE = 256.0
"""Brings the remainders of usual activations into the range of float16."""


def narrow_type(precision: Precision | None) -> DType | None:
    if precision == "bfloat16":
        with importing:
            import ml_dtypes  # noqa: F401 - it teaches NumPy the name
    return np.dtype(precision) if precision in ("float16", "bfloat16") else None


def is_idle_cast(node: Node, narrow: DType | None) -> bool:
    """Whether it is a cast that changes nothing if its input is stored as `narrow`, as around a model's own
    float16 matmuls.
    """
    if narrow is None or not isinstance(node.op, Map) or node.op.function != "cast":
        return False
    return node.output.dtype == narrow or is_activation(node.output)


def is_activation(value: Value) -> bool:
    """Whether `value` comes from attention or a layer with weights, or goes into a matmul.

    Only those are narrowed. Masks, coordinates and statistics often need the range or the digits.
    """
    if value.dtype != np.float32:
        return False
    if _comes_from_layers(value):
        return True
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        for user in current.uses:
            core = core_of(user)
            if isinstance(core, Conv | MatMul | Attention):
                if current in user.inputs[: 3 if isinstance(core, Attention) else 2]:
                    return True
            elif (
                isinstance(core, _PASSING_ON) and user.output.dtype == np.float32 and user.output not in seen
            ):
                seen.add(user.output)
                pending.append(user.output)
    return False


def _comes_from_layers(value: Value) -> bool:
    """Return whether it holds only results of attention and of layers with weights, joined or selected."""
    pending = [value]
    for x in pending:
        if (node := x.producer) is None or len(pending) > _MOST_PARTS:
            return False
        if isinstance(node.op, Concat) or (isinstance(core_of(node), Pool) and _keeps_range(node)):
            pending += node.inputs if isinstance(node.op, Concat) else node.inputs[:1]
        elif isinstance(core_of(node), Conv | MatMul):
            if not (node.inputs[1].is_constant and node.inputs[1].dtype == np.float32):
                return False
        elif not isinstance(node.op, Attention):
            return False
    return True


def _keeps_range(pool: Node) -> bool:
    """Return whether it is a maximum, or a sum whose epilogue multiplies it, as for an average."""
    op = pool.op
    return (
        op.epilogue.function == "mul"
        if isinstance(op, Fused)
        else isinstance(op, Pool) and op.function != "sum"
    )


def is_residual_stream(value: Value) -> bool:
    """Return whether a norm reads `value`, and a layer adds to it. Rounding it each time would add up."""

    def is_norm(node: Node) -> bool:
        return isinstance(node.op, Moments) or (
            isinstance(node.op, Map) and node.op.axes == (value.rank - 1,)
        )

    def adds(node: Node) -> bool:
        if not isinstance(op := node.op, Fused):
            return False
        places = (i for i, x in enumerate(node.inputs[op.arity :], 1) if x is value)
        return any(input_term(i, value.dtype) in _summands(op.epilogue) for i in places)

    is_rounded = isinstance(op := value.op, Fused) and op.epilogue.function == "cast"
    return not is_rounded and any(map(is_norm, value.uses)) and any(map(adds, value.uses))


def remainder_of(x: Term, narrow: DType) -> Term:
    """Return a byte for what rounding to `narrow` takes from a float32: the top of a float16, so 3 bits."""
    lost = (x - x.cast(narrow).cast(np.float32)) * _REMAINDER_SCALE
    kept = call("where", call("abs", lost) < 2.0**15, lost, 0)
    return (kept.cast(np.float16).bitcast(np.uint16) >> 8).cast(np.uint8)


def with_remainder(rounded: Term, remainder: Term) -> Term:
    lost = (remainder.cast(np.uint16) << 8).bitcast(np.float16).cast(np.float32)
    return call("fma", lost, 1 / _REMAINDER_SCALE, rounded)


def _summands(term: Term) -> list[Term]:
    return [part for x in term.args for part in _summands(x)] if term.function == "add" else [term]
