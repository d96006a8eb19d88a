"""Choosing backends, loading networks and running them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, TypeAlias

import nnjit
from nnjit.compat._shared import as_runtime_error, usable_backends
from nnjit.compat.pyarmnn.options import (
    BackendId,
    CreationOptions,
    INetworkProperties,
    MemorySource_Malloc,
    OptimizerOptions,
)
from nnjit.compat.pyarmnn.parsers import INetwork
from nnjit.compat.pyarmnn.profiling import IProfiler
from nnjit.compat.pyarmnn.tensors import BaseTensor, TensorInfo
from nnjit.types import Array

_Tensors: TypeAlias = Sequence[tuple[int, BaseTensor]]
"""Each tensor comes with its binding's id."""

_BACKENDS = {"CpuAcc": ("cpu",), "CpuRef": ("reference",), "GpuAcc": ("cuda", "opencl")}


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(
            BackendId(id) for id, names in _BACKENDS.items() if usable_backends().intersection(names)
        )

    def __str__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: [{', '.join(self.GetSupportedBackends())}] }}"


@dataclass(frozen=True)
class IOptimizedNetwork:
    network: INetwork
    backends: list[str]
    options: dict[str, Any]


def Optimize(
    network: INetwork,
    backendPreferences: Sequence[str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """Only records the choices: `LoadNetwork` compiles."""
    supported = deviceSpec.GetSupportedBackends()
    arguments, messages = (options or OptimizerOptions())._for_load()
    messages += [f"the backend {id} is not available" for id in backendPreferences if id not in supported]
    backends = [
        name for id in backendPreferences for name in _BACKENDS.get(id, ()) if name in usable_backends()
    ]
    if not backends:
        raise RuntimeError(f"none of {list(map(str, backendPreferences))} is available: {deviceSpec}")
    if "cpu" in backends and "reference" not in backends:
        backends.append("reference")  # The rest of what runs on this processor.
    return IOptimizedNetwork(network, backends, arguments), tuple(messages)


class IWorkingMemHandle:
    """The working memory of one run at a time."""

    def __init__(self, network: nnjit.Network) -> None:
        self._id, self._execution, self._turn = network.id, network.execution(), Lock()
        self._has_state = bool(network.graph.variables)

    def GetNetworkId(self) -> int:
        return self._id

    def _run(self, inputs: dict[str, Array], *, out: dict[str, Array]) -> None:
        with self._turn:
            if self._has_state:  # Arm NN keeps none between runs.
                self._execution.reset()
            self._execution.run(inputs, out=out)


class _Side:
    """A loaded network's inputs or its outputs, and the tensors that are imported for them."""

    def __init__(self, word: str, infos: dict[str, TensorInfo]) -> None:
        self._word, self._bindings = word, dict(enumerate(infos.items()))
        self._imported: dict[int, tuple[str, Array]] = {}
        self._ids = itertools.count()

    def info(self, id: int) -> TensorInfo:
        return TensorInfo(self._binding(id)[1])

    def import_tensors(self, tensors: _Tensors) -> tuple[int, ...]:
        added = {next(self._ids): self._array(id, tensor) for id, tensor in tensors}
        self._imported.update(added)
        return tuple(added)

    def clear(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._import(id)
            del self._imported[id]

    def arrays(self, tensors: _Tensors, imported_ids: Iterable[int]) -> dict[str, Array]:
        """Return the memory of a run's tensors, by name."""
        named = [*itertools.starmap(self._array, tensors), *map(self._import, imported_ids)]
        if len(arrays := dict(named)) < len(named):
            raise RuntimeError(f"an {self._word} is given twice, among {[name for name, _ in named]}")
        return arrays

    def _array(self, id: int, tensor: BaseTensor) -> tuple[str, Array]:
        (name, info), memory = self._binding(id), tensor.get_memory_area()
        if memory.size != info.GetNumElements() or memory.dtype != info._dtype:
            raise RuntimeError(
                f"{self._word} {name!r} must be {info._dtype}{list(info.GetShape())}, "
                f"got {memory.dtype}{list(tensor.GetShape())}"
            )
        return name, memory.reshape(info.GetShape())

    def _binding(self, id: int) -> tuple[str, TensorInfo]:
        if id not in self._bindings:
            raise RuntimeError(f"there is no {self._word} binding with the id {id}")
        return self._bindings[id]

    def _import(self, id: int) -> tuple[str, Array]:
        if id not in self._imported:
            raise RuntimeError(f"no {self._word} is imported with the id {id}")
        return self._imported[id]


@dataclass(frozen=True)
class _Loaded:
    network: nnjit.Network
    inputs: _Side
    outputs: _Side


class IRuntime:
    """PyArmNN's runtime, with the calls that only Arm NN's C++ one has. Runs use all tensors in place."""

    def __init__(self, options: CreationOptions | None = None) -> None:
        if options and options.m_DynamicBackendsPath:
            raise RuntimeError("nnjit cannot load Arm NN's dynamic backends")
        self._runtime = nnjit.Runtime()
        self._loaded: dict[int, _Loaded] = {}

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, properties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        parsed = network.network
        shapes = {name: tuple(info.GetShape()) for name, info in parsed.inputs.items()}
        with as_runtime_error():
            loaded = self._runtime.load(parsed.path, network.backends, shapes=shapes, **network.options)
        sides = _Side("input", parsed.inputs), _Side("output", parsed.outputs)
        self._loaded[loaded.id] = _Loaded(loaded, *sides)
        return loaded.id, ""

    def UnloadNetwork(self, networkId: int) -> None:
        with as_runtime_error():
            self._runtime.unload(networkId)
        del self._loaded[networkId]

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return self._find(networkId).inputs.info(layerId)

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return self._find(networkId).outputs.info(layerId)

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: _Tensors,
        outputTensors: _Tensors,
        preImportedInputIds: Iterable[int] = (),
        preImportedOutputIds: Iterable[int] = (),
    ) -> None:
        loaded = self._find(networkId)
        inputs = loaded.inputs.arrays(inputTensors, preImportedInputIds)
        with as_runtime_error():
            loaded.network.run(inputs, out=loaded.outputs.arrays(outputTensors, preImportedOutputIds))

    def CreateWorkingMemHandle(self, networkId: int) -> IWorkingMemHandle:
        return IWorkingMemHandle(self._find(networkId).network)

    def Execute(
        self,
        workingMemHandle: IWorkingMemHandle,
        inputTensors: _Tensors,
        outputTensors: _Tensors,
        preImportedInputs: Iterable[int] = (),
        preImportedOutputs: Iterable[int] = (),
    ) -> None:
        """Run in the handle's memory. Threads overlap if each has its own, and take turns with one."""
        loaded = self._find(workingMemHandle.GetNetworkId())
        inputs = loaded.inputs.arrays(inputTensors, preImportedInputs)
        with as_runtime_error():
            workingMemHandle._run(inputs, out=loaded.outputs.arrays(outputTensors, preImportedOutputs))

    def ImportInputs(
        self, networkId: int, inputTensors: _Tensors, forceImportMemorySource: int = MemorySource_Malloc
    ) -> tuple[int, ...]:
        """Check and keep the tensors, and return the ids by which runs can name them."""
        return self._find(networkId).inputs.import_tensors(inputTensors)

    def ImportOutputs(
        self, networkId: int, outputTensors: _Tensors, forceImportMemorySource: int = MemorySource_Malloc
    ) -> tuple[int, ...]:
        return self._find(networkId).outputs.import_tensors(outputTensors)

    def ClearImportedInputs(self, networkId: int, inputIds: Iterable[int]) -> None:
        self._find(networkId).inputs.clear(inputIds)

    def ClearImportedOutputs(self, networkId: int, outputIds: Iterable[int]) -> None:
        self._find(networkId).outputs.clear(outputIds)

    def RegisterDebugCallback(self, networkId: int, func: Callable[[Any, int, Array], object] | None) -> None:
        """Have runs call `func(layer, slot, array)` for each result. A layer has a `name` and an `op`."""
        with as_runtime_error():
            self._find(networkId).network.set_debug_callback(func)

    def GetProfiler(self, networkId: int) -> IProfiler:
        return IProfiler(self._find(networkId).network)

    def _find(self, networkId: int) -> _Loaded:
        if networkId not in self._loaded:
            raise RuntimeError(f"no network with the id {networkId} is loaded")
        return self._loaded[networkId]
