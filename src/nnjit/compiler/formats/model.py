"""What every format's importer offers. Importing this module imports no format's own packages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from nnjit.compiler.graph import Array, DType, Value

Item: TypeAlias = "Value | list[Value] | None"
"""What a name in a model stands for: a tensor, an ONNX sequence, or an empty optional."""

ExternalData: TypeAlias = "Path | Mapping[str, bytes | memoryview] | None"
"""The path of a model, beside which its external data lies, or each such file's content by relative name."""

CustomOp: TypeAlias = Callable[[list[Array], dict[str, Any]], Sequence[Array]]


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
    """The sizes that a TFLite file stores for its open axes."""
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


@dataclass(frozen=True)
class Emitted:
    tensors: Mapping[str, Item]
    """Every named tensor of the main graph, in the model's own layout and type."""
    variables: Mapping[str, Value] = field(default_factory=dict)
    """The content of each variable after the run."""


@dataclass(frozen=True)
class Settings:
    """How a package asks to be run. Arguments to `load` win."""

    backends: tuple[str, ...] = ()
    """To try ahead of the default list. Those that this machine lacks are skipped."""
    threads: int | None = None
    precision: Literal["float16"] | None = None


class Model(ABC):
    """A parsed file. Making one reports every operator that nnjit lacks, in one `UnsupportedError`."""

    format: str
    layout: Literal["NCHW", "NHWC"]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nodes: tuple[ModelNode, ...]
    metadata: Mapping[str, Any]
    overridable: tuple[TensorInfo, ...] = ()
    """Constants that a caller may feed by name."""
    variables: Mapping[str, Array] = {}
    """The initial content of each tensor that lasts from one run of an execution to the next."""
    settings: Settings = Settings()
    external_files: tuple[str, ...] = ()
    """The relative names of the files that it read from its folder."""

    @abstractmethod
    def emit(self, inputs: Mapping[str, Item]) -> Emitted:
        """Build the nodes, given every input and variable, and any overridden constants.

        Called once for each import, from any thread. Each model node is built under `originating_from`,
        and a `ModelError` names it.
        """
