"""Choosing backends, loading networks and running them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import nnjit
from nnjit.compat._shared import as_runtime_error, usable_backends
from nnjit.compat.pyarmnn.parsers import INetwork
from nnjit.compat.pyarmnn.profiling import IProfiler
from nnjit.compat.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo

T = TypeVar("T")

_BACKENDS = {"CpuAcc": ("cpu",), "CpuRef": ("reference",), "GpuAcc": ("cuda", "opencl")}


class BackendId(str):
    def Get(self) -> str:
        return str(self)


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(
            BackendId(id) for id, names in _BACKENDS.items() if usable_backends().intersection(names)
        )

    def __str__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: [{', '.join(self.GetSupportedBackends())}] }}"


@dataclass
class CreationOptions:
    m_EnableGpuProfiling: bool = False
    m_DynamicBackendsPath: str = ""


@dataclass
class OptimizerOptions:
    m_ReduceFp32ToFp16: bool = False
    m_Debug: bool = False
    m_ReduceFp32ToBf16: bool = False

    @property
    def _precision(self) -> Literal["float16", "bfloat16"] | None:
        return "float16" if self.m_ReduceFp32ToFp16 else "bfloat16" if self.m_ReduceFp32ToBf16 else None


class INetworkProperties:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        """Asynchronous runs and imported memory need no flag in nnjit."""


@dataclass(frozen=True)
class IOptimizedNetwork:
    network: INetwork
    backends: list[str]
    options: OptimizerOptions


def Optimize(
    network: INetwork,
    backendPreferences: Sequence[str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """Only records the choices: `LoadNetwork` compiles."""
    supported, options = deviceSpec.GetSupportedBackends(), options or OptimizerOptions()
    messages = [f"the backend {id} is not available" for id in backendPreferences if id not in supported]
    backends = [
        name for id in backendPreferences for name in _BACKENDS.get(id, ()) if name in usable_backends()
    ]
    if not backends:
        raise RuntimeError(f"none of {list(map(str, backendPreferences))} is available: {deviceSpec}")
    if "cpu" in backends and "reference" not in backends:
        backends.append("reference")  # The rest of what runs on this processor.
    if options.m_Debug:
        messages.append("m_Debug is ignored; see nnjit's Network.set_debug_callback")
    return IOptimizedNetwork(network, backends, options), tuple(messages)


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        if options and options.m_DynamicBackendsPath:
            raise RuntimeError("nnjit cannot load Arm NN's dynamic backends")
        self._runtime = nnjit.Runtime()
        self._parsed: dict[int, INetwork] = {}

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, properties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        parsed = network.network
        with as_runtime_error():
            loaded = self._runtime.load(
                parsed.path,
                network.backends,
                precision=network.options._precision,
                shapes={name: tuple(info.GetShape()) for name, info in parsed.inputs.items()},
            )
        self._parsed[loaded.id] = parsed
        return loaded.id, ""

    def UnloadNetwork(self, networkId: int) -> None:
        with as_runtime_error():
            self._runtime.unload(networkId)
        del self._parsed[networkId]

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _at(list(self._find(networkId).inputs.values()), layerId)

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _at(list(self._find(networkId).outputs.values()), layerId)

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        names = list(self._find(networkId).inputs)
        with as_runtime_error():
            results = self._runtime.networks[networkId].run(
                {_at(names, id): t._shaped for id, t in inputTensors}
            )
        for id, tensor in outputTensors:
            name, result = _at(list(results.items()), id)
            memory = tensor.get_memory_area()
            if (memory.size, memory.dtype) != (result.size, result.dtype):
                raise RuntimeError(
                    f"output {name!r} is {result.dtype}{list(result.shape)}, which its tensor is not"
                )
            memory[:] = result.ravel()

    def GetProfiler(self, networkId: int) -> IProfiler:
        self._find(networkId)
        return IProfiler(self._runtime.networks[networkId])

    def _find(self, networkId: int) -> INetwork:
        if networkId not in self._parsed:
            raise RuntimeError(f"no network with the id {networkId} is loaded")
        return self._parsed[networkId]


def _at(items: Sequence[T], id: int) -> T:
    if not 0 <= id < len(items):
        raise RuntimeError(f"there is no binding with the id {id}")
    return items[id]
