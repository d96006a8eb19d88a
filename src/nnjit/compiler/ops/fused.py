"""A heavy operator together with the element-wise work that follows it."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.compiler.graph import Array, Node, Op, TensorType, Value
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.terms import Term
from nnjit.errors import require


@dataclass(frozen=True)
class Fused(Op):
    """`epilogue` applied to the result of `core`, which is a matmul, a `Conv` or a `Pool`.

    The core takes the first `arity` inputs. The epilogue's input 0 is the core's result, and its later
    inputs are the node's remaining ones, which broadcast to the result's shape.
    """

    core: Op
    arity: int
    epilogue: Term

    @property
    def name(self) -> str:
        return f"{self.core.name}+{Map(self.epilogue).name}"

    def infer(self, *inputs: TensorType) -> TensorType:
        inner = self._inner_type(*inputs)
        result = Map(self.epilogue).infer(inner, *inputs[self.arity :])
        require(result.shape == inner.shape, f"an epilogue cannot widen {inner} to {result}")
        return result

    def reference(self, *inputs: Array) -> Array:
        dtype = self._inner_type(*(TensorType(x.dtype, x.shape) for x in inputs)).dtype
        (inner,) = self.core.run(inputs[: self.arity], [dtype], {})
        return Map(self.epilogue).reference(inner, *inputs[self.arity :])

    def decompose(self, *inputs: Value) -> Value:
        return Map.of(*self.core.apply(*inputs[: self.arity]), *inputs[self.arity :], term=self.epilogue)

    def _inner_type(self, *inputs: TensorType) -> TensorType:
        inner = self.core.infer(*inputs[: self.arity])
        assert isinstance(inner, TensorType)
        return inner


def core_of(node: Node) -> Op:
    """The node's operator, without any epilogue."""
    return node.op.core if isinstance(node.op, Fused) else node.op
