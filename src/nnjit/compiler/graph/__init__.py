"""Values, nodes, types and symbolic dimensions, with use-def chains."""

from nnjit.compiler.graph.assumptions import Assumptions, NeedsInputs, example_contents
from nnjit.compiler.graph.dims import Dim, Expr, Shape, ceil_div, equal, product
from nnjit.compiler.graph.graph import Graph
from nnjit.compiler.graph.guards import Guard
from nnjit.compiler.graph.infix import Infix
from nnjit.compiler.graph.op import Op, Sizes, has_known_sizes, known_sizes, size_tensor
from nnjit.compiler.graph.reading import Read, named, read_constant, read_count, read_sizes
from nnjit.compiler.graph.types import UNKNOWN, TensorType, broadcast_shapes, normalize_axis, same_shape
from nnjit.compiler.graph.values import Node, Operand, Origin, Value, constant, originating_from
from nnjit.types import Array, DType, integer_range, is_float, is_integer

__all__ = [
    "UNKNOWN", "Array", "Assumptions", "DType", "Dim", "Expr", "Graph", "Guard", "Infix", "NeedsInputs",
    "Node", "Op", "Operand", "Origin", "Read", "Shape", "Sizes", "TensorType", "Value", "broadcast_shapes",
    "ceil_div", "constant", "equal", "example_contents", "has_known_sizes", "integer_range", "is_float",
    "is_integer", "known_sizes", "named", "normalize_axis", "originating_from", "product",
    "read_constant", "read_count", "read_sizes", "same_shape", "size_tensor",
]  # fmt: skip
