"""Reading a model, and finding its inputs and outputs by name."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from pathlib import Path

import nnjit
from nnjit.compat._shared import as_runtime_error, is_saved_model
from nnjit.compat.pyarmnn.tensors import Binding, TensorInfo


@dataclass(frozen=True)
class INetwork:
    """A model file and its fixed shapes. A binding's id is its position among the inputs or the outputs."""

    path: Path
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


@dataclass
class TfLiteParserOptions:
    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False
    m_AllowExpandedDims: bool = False


class _Parser:
    _network: INetwork | None = None

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        """A dynamic dimension takes the size that the file stores for it, or else 1."""
        with (
            as_runtime_error(),
            nnjit.load(graphFile, None if is_saved_model(graphFile) else ["reference"]) as network,
            network.execution() as execution,
        ):
            inputs, outputs = {}, {}
            for info in network.inputs:
                shape = info.default_shape or tuple(1 if size is None else size for size in info.shape or ())
                execution.set_input_shape(info.name, shape)
                inputs[info.name] = TensorInfo._of(info, shape)
            for info in network.outputs:
                sizes = execution.output_shape(info.name)
                if sizes is None or None in sizes:
                    raise RuntimeError(f"the shape of output {info.name!r} depends on data; use nnjit.load")
                outputs[info.name] = TensorInfo._of(info, [size or 0 for size in sizes])
        self._network = INetwork(Path(graphFile).absolute(), inputs, outputs)
        return self._network

    def _parsed(self, subgraph: int = 0) -> INetwork:
        if self._network is None:
            raise RuntimeError("call CreateNetworkFromBinaryFile first")
        if subgraph != 0:
            raise RuntimeError(f"there is no subgraph {subgraph}")
        return self._network


class IOnnxParser(_Parser):
    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return _binding(self._parsed().inputs, name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return _binding(self._parsed().outputs, name)


class ITfLiteParser(_Parser):
    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        """The options change nothing: shapes are always inferred, and an unknown operator is an error."""

    def GetSubgraphCount(self) -> int:
        """The bodies of loops and branches do not count, since a program cannot bind them."""
        return 1 if self._network else 0

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._parsed(subgraphId).inputs)

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._parsed(subgraphId).outputs)

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return _binding(self._parsed(subgraphId).inputs, name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return _binding(self._parsed(subgraphId).outputs, name)


def _binding(infos: dict[str, TensorInfo], name: str) -> Binding:
    if name not in infos:
        raise RuntimeError(f"there is no binding {name!r}; the names are {list(infos)}")
    return list(infos).index(name), copy.copy(infos[name])
