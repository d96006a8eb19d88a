"""The options of a runtime, of `Optimize` and of a backend. Those that only tune Arm NN do nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

ShapeInferenceMethod_ValidateOnly, ShapeInferenceMethod_InferAndValidate = range(2)
MemorySource_Undefined, MemorySource_Malloc = range(2)


class BackendId(str):
    def Get(self) -> str:
        return str(self)

    def IsCpuRef(self) -> bool:
        return self == "CpuRef"


@dataclass(frozen=True)
class BackendOption:
    _name: str
    _value: bool | int | float | str

    def GetName(self) -> str:
        return self._name


class BackendOptions:
    """The options of one backend, or a copy of other such options."""

    def __init__(self, backend: str | BackendOptions) -> None:
        self._backend: BackendId = BackendId(backend) if isinstance(backend, str) else backend._backend
        self._options: list[BackendOption] = [] if isinstance(backend, str) else [*backend]

    def AddOption(self, option: BackendOption) -> None:
        self._options.append(option)

    def GetBackendId(self) -> BackendId:
        return self._backend

    def GetOptionCount(self) -> int:
        return len(self._options)

    def GetOption(self, idx: int) -> BackendOption:
        return self._options[idx]

    __len__, __getitem__ = GetOptionCount, GetOption

    def __iter__(self) -> Iterator[BackendOption]:
        return iter(self._options)


@dataclass
class CreationOptions:
    m_EnableGpuProfiling: bool = False
    m_DynamicBackendsPath: str = ""


@dataclass
class OptimizerOptions:
    m_ReduceFp32ToFp16: bool = False
    m_Debug: bool = False
    m_ReduceFp32ToBf16: bool = False
    m_shapeInferenceMethod: int = ShapeInferenceMethod_ValidateOnly
    m_ImportEnabled: bool = False
    m_ModelOptions: Sequence[BackendOptions] = ()
    m_ExportEnabled: bool = False

    def _for_load(self) -> tuple[dict[str, Any], list[str]]:
        """Return these as arguments of `load`, with a message for each that has no effect."""
        precision = "float16" if self.m_ReduceFp32ToFp16 else "bfloat16" if self.m_ReduceFp32ToBf16 else None
        given = {(each._backend, x._name): x._value for each in self.m_ModelOptions for x in each}
        threads = given.pop((BackendId("CpuAcc"), "NumberOfThreads"), 0) or None
        messages = [f"the option {name} of {backend} is ignored" for backend, name in given]
        if self.m_Debug:
            messages.append("m_Debug prints nothing; use RegisterDebugCallback")
        return {"precision": precision, "threads": threads}, messages


class INetworkProperties:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        """Asynchronous runs and imported memory need no flag in nnjit."""
