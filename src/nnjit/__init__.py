"""A neural-network inference runtime that compiles each model into machine code at load."""

import importlib
import typing

from nnjit.compiler.formats.model import Quantization, TensorInfo
from nnjit.errors import (
    BackendError,
    Error,
    InputError,
    ModelError,
    OutputSizeError,
    StateError,
    UnsupportedError,
    Warning,
)
from nnjit.plan.backend import BACKEND_API, Backend
from nnjit.plan.memory import Memory, empty
from nnjit.runtime.boundary.buffer import Buffer
from nnjit.runtime.default import load
from nnjit.runtime.network import Network
from nnjit.runtime.runtime import Runtime

if typing.TYPE_CHECKING:
    from nnjit.runtime.builder.graph import Graph
    from nnjit.runtime.execution import Execution

__version__ = "0.1.0"

__all__ = [
    "BACKEND_API", "Backend", "BackendError", "Buffer", "Error", "Execution", "Graph", "InputError", "Memory",
    "ModelError", "Network", "OutputSizeError", "Quantization", "Runtime", "StateError", "TensorInfo",
    "UnsupportedError", "Warning", "empty", "load",
]  # fmt: skip

_ON_DEMAND = {"Execution": "nnjit.runtime.execution", "Graph": "nnjit.runtime.builder.graph"}
"""Imported when they are first named, which keeps a plain start quick."""


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> typing.Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'nnjit' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)
