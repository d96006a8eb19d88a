"""What the compiler and the runtime share: element types, and the descriptions of a model and a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnjit.lazy import cached_property, importing

VERSION = "0.1.0"

T = TypeVar("T")
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Precision: TypeAlias = Literal["float16", "bfloat16", "int8"]
IN_FLOAT32 = "float32"
"""The hint that exempts a node from the precision."""
Strategy: TypeAlias = Literal["direct", "export", "copy"]
CustomOp: TypeAlias = Callable[[list[Array], dict[str, Any]], Sequence[Array]]

Structure: TypeAlias = tuple[int | bool, ...]
"""For each input or output: `True` for a tensor, `False` for an empty optional, or a sequence's length."""


Pattern: TypeAlias = tuple[int | None, ...]
"""A shape in which `None` stands for any size."""


def is_float(dtype: DType) -> bool:
    """True for NumPy's floats and for the narrow ones of `ml_dtypes`."""
    return "float" in dtype.type.__name__


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or "int" in dtype.type.__name__


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value, also of the 2-bit and 4-bit types."""
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def name_of(dtype: DType) -> str:
    """Return the name under which `dtype_named` finds an element type."""
    return dtype.str if dtype.type.__module__ == "numpy" else dtype.name


def dtype_named(name: str) -> DType:
    if name[0].isalpha():
        with importing:
            import ml_dtypes  # noqa: F401 - it teaches NumPy the name
    return np.dtype(name)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale. With an `axis`, both are arrays with an item per index."""

    scale: float | Array
    zero_point: int | Array = 0
    axis: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        parts = (self.scale, self.zero_point)
        return (self.axis, *(tuple(part.flat) if hasattr(part, "flat") else (part,) for part in parts))


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the file declares it. An unknown size is `None`, and so is an unknown rank."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: DType
    quantization: Quantization | None = None
    dim_names: tuple[str | None, ...] = ()
    index: int | None = None
    """The tensor's number in a TFLite file."""
    default_shape: tuple[int, ...] | None = None
    """The sizes that a TFLite file stores for its dynamic dimensions."""
    kind: Literal["tensor", "sequence", "map", "map sequence"] = "tensor"
    optional: bool = False
    map_types: tuple[DType, DType] | None = None
    """The types of a map's keys and values. `dtype` and `shape` then describe an array of dicts."""


@dataclass(frozen=True)
class ModelNode:
    """A node of the file's main graph. Names are unique: importers make up those that a file lacks."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class ModelTensor(NamedTuple):
    """A tensor that a file declares. Only a constant has `content`."""

    info: TensorInfo
    content: Array | None = None


class Settings(NamedTuple):
    """How a package asks to be run. Arguments to `load` win."""

    backends: Sequence[str] = ()
    """To try ahead of the default list. Those that this machine lacks are skipped."""
    threads: int | None = None
    precision: Literal["float16"] | None = None


class Description:
    """All that a network needs of its model unless it compiles. `nodes` are read only on demand."""

    def __init__(self, fields: Mapping[str, Any], nodes: Callable[[], Iterable[Sequence[Any]]]) -> None:
        self._fields, self._nodes = fields, nodes
        self.layout: Literal["NCHW", "NHWC"] = fields["layout"]
        self.inputs: tuple[TensorInfo, ...] = tuple(fields["inputs"])
        self.outputs: tuple[TensorInfo, ...] = tuple(fields["outputs"])
        self.overridable: tuple[TensorInfo, ...] = tuple(fields["overridable"])
        self.variables: Mapping[str, Array] = fields["variables"]
        self.metadata: Mapping[str, Any] = fields["metadata"]
        self.header: Mapping[str, Any] = fields["header"]
        self.settings = Settings(*fields["settings"])
        self.external_files: Sequence[str] = fields["external_files"]
        self.inner_names: Sequence[str] = fields.get("inner_names", ())

    @cached_property
    def nodes(self) -> tuple[ModelNode, ...]:
        return tuple(
            ModelNode(name, op, tuple(reads), tuple(writes)) for name, op, reads, writes in self._nodes()
        )

    def with_inputs(self, inputs: Iterable[TensorInfo]) -> Description:
        return Description({**self._fields, "inputs": tuple(inputs)}, self._nodes)

    def fixed_sizes(self, request: Request, shapes: Sequence[Sequence[int]]) -> list[Pattern]:
        """Return these inputs' shapes, with `None` for each axis that the model declares dynamic."""
        declared = {info.name: info.shape for info in (*self.inputs, *self.overridable)}
        patterns = []
        for name, shape in zip(flat_names(request.inputs, request.structure), shapes, strict=True):
            pattern = declared.get(name, ())
            pattern = (None,) * len(shape) if pattern is None else pattern
            pattern = (None, *pattern[1:]) if request.opens_batch and pattern[:1] == (1,) else pattern
            is_dynamic = (
                [size is None for size in pattern] if len(pattern) == len(shape) else [False] * len(shape)
            )
            patterns.append(
                tuple(None if free else size for free, size in zip(is_dynamic, shape, strict=True))
            )
        return patterns

    def store(self, writer: Any) -> dict[str, Any]:
        """Return the description as a part of the manifest that an `ImageWriter` will write."""
        infos = {side: [*map(_info_fields, self._fields[side])] for side in _SIDES}
        plain = {name: writer.plain(self._fields[name]) for name in ("metadata", "variables")}
        return {**self._fields, **infos, **plain, "nodes": writer.add_document([*self._nodes()])}

    @staticmethod
    def load(image: Any, stored: Mapping[str, Any]) -> Description:
        """Reverse `store`, given the `Image`."""
        infos = {side: [*map(_info_from, stored[side])] for side in _SIDES}
        return Description({**stored, **infos}, lambda: image.document(stored["nodes"]))


_SIDES = ("inputs", "outputs", "overridable")


def _info_fields(info: TensorInfo) -> dict[str, Any]:
    return vars(info) | {
        "dtype": name_of(info.dtype),
        "quantization": info.quantization and [*vars(info.quantization).values()],
        "map_types": info.map_types and [*map(name_of, info.map_types)],
    }


def _info_from(stored: Mapping[str, Any]) -> TensorInfo:
    fields: dict[str, Any] = {
        name: tuple(item) if isinstance(item, list) else item for name, item in stored.items()
    }
    fields["dtype"] = dtype_named(fields["dtype"])
    fields["quantization"] = fields["quantization"] and Quantization(*fields["quantization"])
    fields["map_types"] = fields["map_types"] and tuple(map(dtype_named, fields["map_types"]))
    return TensorInfo(**fields)


class Request(NamedTuple):
    """What a run asks for, apart from the sizes and contents of its inputs."""

    inputs: tuple[str, ...]
    """The model's inputs, then any initializers that are fed, then the variables."""
    structure: Structure
    outputs: tuple[str, ...]
    debugged: int | None = None
    """Unless `None`, the graph stays as it was imported, with a probe after each of the model's nodes."""
    resident_inputs: tuple[tuple[int, str], ...] = ()
    """The flat position and the memory of each input that lies on a device."""
    resident_outputs: tuple[tuple[str, str], ...] = ()
    carried: tuple[tuple[str, str], ...] = ()
    """Each output that the next run gets as an input, with that input."""
    last_rows: tuple[str, ...] = ()
    """The outputs of which only the last index of the second last axis is wanted, in at least 32 bits."""
    carries_float16: bool = False
    """Whether the carried tensors, which are floats, are kept as float16."""
    opens_batch: bool = False
    """Whether a first axis that the model fixes at 1 is dynamic all the same."""
    hides_carried: bool = False
    """Whether no caller reads the carried tensors, so that they may stay in a GPU's memory."""

    @staticmethod
    def default(description: Description) -> Request:
        """Return the request of a run that feeds a tensor to each input, and asks for the model's outputs."""
        inputs = (*(info.name for info in description.inputs), *description.variables)
        return Request(inputs, (True,) * len(inputs), tuple(info.name for info in description.outputs))

    @staticmethod
    def of(stored: Any) -> Request:
        """Return a request that has been through JSON."""
        return Request(*_tuples(stored))


def _tuples(item: Any) -> Any:
    return tuple(map(_tuples, item)) if isinstance(item, list) else item


def nest(structure: Structure, flat: Iterable[T]) -> list[T | list[T] | None]:
    items = iter(flat)
    return [
        next(items) if form is True else None if form is False else [next(items) for _ in range(form)]
        for form in structure
    ]


def flat_names(names: Sequence[str], structure: Structure) -> Iterator[str]:
    """The name of the input or output that each flat tensor belongs to."""
    return (name for name, form in zip(names, structure, strict=True) for _ in range(form))


def fits(shape: Sequence[int], pattern: Pattern | None) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(n in (None, shape[axis]) for axis, n in enumerate(pattern))


def in_dependency_order(nodes: Sequence[ModelNode]) -> list[ModelNode]:
    """The file's order, except that a node that is listed before a producer waits for it."""
    unwritten = {name for node in nodes for name in node.outputs if name}
    waiting: dict[str, list[ModelNode]] = {}
    order: list[ModelNode] = []
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if needed := [name for name in node.inputs if name in unwritten and name not in node.outputs]:
            waiting.setdefault(needed[0], []).append(node)
            continue
        order.append(node)
        for name in node.outputs:
            unwritten.discard(name)
            pending += reversed(waiting.pop(name, []))
    return order + [node for stuck in waiting.values() for node in stuck]
