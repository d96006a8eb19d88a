"""What every format's importer offers. Importing this module imports no format's own packages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from nnjit.compiler.graph import Value
from nnjit.compiler.ops.sequences import Dynamic
from nnjit.errors import expect
from nnjit.types import Array, Description, ModelNode, ModelTensor, Settings, TensorInfo

Item: TypeAlias = Value | list[Value] | Dynamic | None
"""What a name in a model stands for: a tensor, an ONNX sequence, or an empty optional."""

ExternalData: TypeAlias = Callable[[str], memoryview] | None
"""Returns the content of the file that an ONNX model names. `None` if the model has no such files."""


@dataclass(frozen=True)
class Emitted:
    tensors: Mapping[str, Item]
    """Every named tensor of the main graph, in the model's own layout and type."""
    variables: Mapping[str, Value] = field(default_factory=dict)
    """The content of each variable after the run."""


class Model(ABC):
    """A parsed file. Making one reports every operator that nnjit lacks, in one `UnsupportedError`."""

    format: str
    layout: Literal["NCHW", "NHWC"]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nodes: tuple[ModelNode, ...]
    inner_names: tuple[str, ...] = ()
    """The names and operators of the nodes in branches and loops, which a hint may name too."""
    metadata: Mapping[str, Any]
    header: Mapping[str, Any] = {}
    """An ONNX file's descriptive fields. In `metadata`, one of the file's own entries may hide one."""
    overridable: tuple[TensorInfo, ...] = ()
    """Constants that a caller may feed by name."""
    variables: Mapping[str, Array] = {}
    """The initial content of each tensor that lasts from one run of an execution to the next."""
    settings: Settings = Settings()
    external_files: tuple[str, ...] = ()
    """The relative names of the files that it read from its folder."""

    def describe(self) -> Description:
        names = (
            "layout",
            "inputs",
            "outputs",
            "overridable",
            "metadata",
            "header",
            "settings",
            "external_files",
            "inner_names",
        )
        nodes = [tuple(vars(node).values()) for node in self.nodes]
        variables = {name: content.copy() for name, content in self.variables.items()}
        return Description(
            {name: getattr(self, name) for name in names} | {"variables": variables}, lambda: nodes
        )

    def tensors(self, subgraph: int) -> list[ModelTensor]:
        """Return the tensors whose types the file states."""
        expect(subgraph == 0, "subgraph", "0, except for TFLite and Circle files", subgraph)
        return [*map(ModelTensor, (*self.inputs, *self.outputs))]

    @abstractmethod
    def emit(self, inputs: Mapping[str, Item]) -> Emitted:
        """Build the nodes, given every input and variable, and any overridden constants.

        Called once for each import, from any thread. Each model node is built under `originating_from`,
        and a `ModelError` names it.
        """
