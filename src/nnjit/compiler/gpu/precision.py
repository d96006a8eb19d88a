"""Which float32 values may be stored in 16 bits, where the precision allows that."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import DType, Node, Value
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.lazy import importing
from nnjit.types import Precision

_PASSING_ON = (Reshape, Transpose, Slice, Broadcast, Concat, Pad, Gather, Pool)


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
    node = value.producer
    weights = node.inputs[1] if node and isinstance(core_of(node), Conv | MatMul) else None
    if weights and weights.is_constant and weights.dtype == np.float32:
        return True
    if node and isinstance(node.op, Attention):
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
