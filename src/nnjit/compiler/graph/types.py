"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnjit.compiler.graph.dims import Dim, Shape, equal, evaluate, product, stretches, symbol, symbols_in
from nnjit.errors import require
from nnjit.types import DType

UNKNOWN = symbol("?")
"""In a shape rule's result: a size that only the data decides."""


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return not symbols_in(self.shape)

    def with_shape(self, shape: Sequence[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def resolve(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape for these values of the symbols."""
        return tuple(evaluate(dim, sizes) for dim in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Like `==`, but adds the guards that make it so."""
    return len(a) == len(b) and all(map(equal, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if size == 1 or size == known:
                continue
            if known == 1:
                result[axis] = size
            elif equal(size, known):
                result[axis] = min(known, size, key=lambda dim: (not isinstance(dim, int), len(str(dim))))
            elif stretches(known):
                result[axis] = size
            else:
                require(stretches(size), f"cannot broadcast {' with '.join(str(list(s)) for s in shapes)}")
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank
