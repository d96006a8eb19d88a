"""What every operator is, and the one operator that turns dimensions into a tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nnjit import limits
from nnjit.compiler.graph import dims
from nnjit.compiler.graph.assumptions import Assumptions, depends_on_data, example_contents
from nnjit.compiler.graph.dims import Dim, Expr
from nnjit.compiler.graph.graph import Graph
from nnjit.compiler.graph.types import UNKNOWN, TensorType
from nnjit.compiler.graph.values import Node, Value, constant
from nnjit.types import Array, DType

_LARGEST_SIZE_TENSOR = 64
_LONGEST_EXPRESSION = 2000
_WIDEST_DECODING = 32
"""A constant that grows by more than this, from 2-bit to 64-bit elements, is made rather than decoded."""


@dataclass(frozen=True)
class Op:
    """An operator with its attributes, which are the fields of a frozen dataclass.

    A subclass defines, with one parameter for each input:

    - `infer(*types)`: the result's `TensorType`, or a tuple of them. It checks all that a kernel relies on.
      A size that depends on data is `UNKNOWN`; `None` says that even the ranks do.
    - `reference(*arrays)`: the results in NumPy, at any precision; they are rounded to the inferred types.
      Symbolic attributes have been replaced by integers.
    - optionally `decompose(*values)`: the same from simpler operators, for backends without a kernel.
    """

    is_deterministic: ClassVar[bool] = True
    """Whether equal inputs give equal results, so that the node may be folded or merged."""
    has_effect: ClassVar[bool] = False
    """Whether a check of this operator must run even if nothing reads it."""
    moves_data: ClassVar[bool] = False
    """Whether it only rearranges elements, so that its reference works on symbolic sizes too."""

    if TYPE_CHECKING:

        def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...] | None: ...
        def reference(self, *args: Any, **kwargs: Any) -> Any: ...

    def decompose(self, *args: Any, **kwargs: Any) -> Value | None:
        return None

    def observe(
        self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[str, int]
    ) -> list[tuple[int, ...]]:
        """The integers that a data-dependent node reveals, in the layout of `Node.learns`."""
        return [output.shape for output in outputs]

    def fold_sizes(self, *contents: Array) -> Array | None:
        """The result for object arrays of dimensions, if the operator can work on those."""
        return np.asarray(self.reference(*contents), object) if self.moves_data else None

    def is_affine(self, inputs: Sequence[Value]) -> bool:
        """Whether it only adds, subtracts, multiplies or widens integers."""
        return False

    def folds(self, inputs: Sequence[Value]) -> bool:
        """Whether the results for these inputs are constants, which the reference computes at load."""
        return self.is_deterministic and all(v.is_constant for v in inputs) and not self.symbols()

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that a branch or a loop runs."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__

    @classmethod
    def of(cls, *inputs: Value, **attributes: Any) -> Value:
        """Make a node with one result."""
        (result,) = cls(**attributes).apply(*inputs)
        return result

    def apply(self, *inputs: Value) -> tuple[Value, ...]:
        """Make a node, and return its results."""
        inferred = self.infer(*(value.type for value in inputs))
        types = (inferred,) if isinstance(inferred, TensorType) else inferred
        is_constant = self.folds(inputs)
        if types is None or any(UNKNOWN in type.shape for type in types):
            return self._apply_to_data(inputs, types, is_constant)
        if not is_constant and (folded := self._apply_to_sizes(inputs, types)):
            return (folded,)
        for type in types:
            _check_limits(type, inputs if is_constant else None)
        node = Node(self, inputs, types)
        for value in node.outputs:
            value.is_constant = is_constant and value.type.is_static
        return node.outputs

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: dict[str, int]) -> list[Array]:
        """The reference's results, rounded to `dtypes`; with no `dtypes`, as they come."""
        op = self.with_sizes(lambda dim: dims.evaluate(dim, sizes)) if sizes else self
        with np.errstate(all="ignore"):
            results = op.reference(*inputs)
            arrays = [np.asarray(r) for r in (results if isinstance(results, tuple | list) else [results])]
            if not dtypes:
                return arrays
            return [array.astype(dtype, copy=False) for array, dtype in zip(arrays, dtypes, strict=True)]

    def with_sizes(self, change: Callable[[Expr], Dim]) -> Op:
        """Return the operator with `change` applied to each symbolic size in its attributes."""
        return _map_dims(self, change)  # type: ignore[no-any-return]

    def symbols(self) -> frozenset[str]:
        """The symbols in the attributes."""
        found: list[Expr] = []

        def note(dim: Expr) -> Dim:
            found.append(dim)
            return dim

        _map_dims(self, note)
        return dims.symbols_in(found)

    def _apply_to_sizes(self, inputs: Sequence[Value], types: Sequence[TensorType]) -> Value | None:
        """Fold a model's shape arithmetic into expressions."""
        if len(types) != 1 or not any(isinstance(value.op, Sizes) for value in inputs) or self.symbols():
            return None
        if not _can_hold_sizes(types[0]) or not all(map(has_known_sizes, inputs)):
            return None
        folded = self.fold_sizes(*map(known_sizes, inputs))
        if folded is None or any(len(str(x)) > _LONGEST_EXPRESSION and dims.is_data(x) for x in folded.flat):
            return None
        return size_tensor(folded, types[0].dtype)

    def _apply_to_data(
        self, inputs: Sequence[Value], types: Sequence[TensorType] | None, is_constant: bool
    ) -> tuple[Value, ...]:
        """Give each size that the data decides a symbol."""
        dtypes = [type.dtype for type in types or ()]
        if is_constant:
            return tuple(map(constant, self.run([value.array for value in inputs], dtypes, {})))
        assumptions, results = Assumptions.current(), None
        is_data = assumptions.scope.has_data or not self.is_deterministic or depends_on_data(inputs)
        if types is None or assumptions.scope.has_data or not is_data:
            results = self.run(example_contents(inputs), dtypes, assumptions.examples)
        types = types or [TensorType(result.dtype, (UNKNOWN,) * result.ndim) for result in results or ()]
        node = Node(self, inputs, types)
        node.learns = tuple(tuple(assumptions.fresh_name(node.name) for _ in x.shape) for x in types)
        for slot, (value, names) in enumerate(zip(node.outputs, node.learns, strict=True)):
            actual = results[slot].shape if results else [None] * value.rank
            value.type = value.type.with_shape(
                [
                    assumptions.unknown(name, [0], actual=size, is_data=is_data) if dim == UNKNOWN else dim
                    for dim, size, name in zip(value.shape, actual, names, strict=True)
                ]
            )
        assumptions.evaluated.update(zip(node.outputs, results or (), strict=False))
        assumptions.scope.checks.append(node)
        return node.outputs


@dataclass(frozen=True)
class Sizes(Op):
    """A small integer tensor whose items are symbolic dimensions."""

    items: tuple[Dim, ...]
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return np.array(self.items, np.int64).reshape([int(size) for size in self.type.shape])


def size_tensor(items: Any, dtype: Any = np.int64) -> Value:
    """A dimension, or a sequence or array of them, as a tensor."""
    array = np.array(items, object)
    if not dims.symbols_in(array.flat):
        return constant(array.astype(np.int64).astype(dtype))
    flat = tuple(item if isinstance(item, Expr) else int(item) for item in array.flat)
    return Sizes.of(items=flat, type=TensorType(np.dtype(dtype), array.shape))


def has_known_sizes(value: Value) -> bool:
    return isinstance(value.op, Sizes) or (value.is_constant and _can_hold_sizes(value.type))


def known_sizes(value: Value) -> Array:
    """The content of a constant or a `Sizes` result, as an object array of dimensions."""
    if isinstance(value.op, Sizes):
        return np.array(value.op.items, object).reshape([int(size) for size in value.shape])
    return value.array.astype(object)


def _check_limits(result: TensorType, constants: Sequence[Value] | None) -> None:
    nbytes = limits.check_tensor(result.shape, result.dtype.itemsize, "a result")
    if constants is not None and nbytes > limits.FOLDED_BYTES.most:
        sources = sum(value.type.nbytes for value in set(constants))
        if nbytes > _WIDEST_DECODING * sources:
            limits.FOLDED_BYTES.check(nbytes, "a result")


def _can_hold_sizes(type: TensorType) -> bool:
    return type.dtype.kind in "biu" and type.is_static and type.size <= _LARGEST_SIZE_TENSOR


def _map_dims(item: Any, change: Callable[[Expr], Dim]) -> Any:
    """`item` with `change` applied to each symbolic dimension in its tuples and dataclass fields."""
    if isinstance(item, Expr):
        return change(item)
    if type(item) is tuple:
        parts = tuple(_map_dims(part, change) for part in item)
        return item if all(new is old for new, old in zip(parts, item, strict=True)) else parts
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        old = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        changed = {name: new for name, part in old.items() if (new := _map_dims(part, change)) is not part}
        return dataclasses.replace(item, **changed) if changed else item
    return item
