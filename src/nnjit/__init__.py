"""A neural-network inference runtime that compiles each model into machine code at load."""

import importlib
import typing

from nnjit import pickling as _pickling  # noqa: F401 - it registers networks with pickle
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
from nnjit.lazy import importing as _importing
from nnjit.runtime.backends import BACKEND_API, Backend
from nnjit.runtime.inputs import Buffer
from nnjit.runtime.memory import Memory, empty
from nnjit.runtime.network import Network
from nnjit.runtime.runtime import Runtime, load
from nnjit.types import VERSION as _VERSION
from nnjit.types import Quantization, TensorInfo

if typing.TYPE_CHECKING:
    from nnjit.ahead import compile, export
    from nnjit.builder.graph import Graph
    from nnjit.runtime.batcher import Batcher
    from nnjit.runtime.execution import Execution

__version__ = _VERSION

__all__ = [
    "BACKEND_API", "Backend", "BackendError", "Batcher", "Buffer", "Error", "Execution", "Graph",
    "InputError", "Memory", "ModelError", "Network", "OutputSizeError", "Quantization", "Runtime",
    "StateError", "TensorInfo", "UnsupportedError", "Warning", "compile", "empty", "export", "load",
]  # fmt: skip

_ON_DEMAND = {
    "Batcher": "nnjit.runtime.batcher",
    "Execution": "nnjit.runtime.execution",
    "Graph": "nnjit.builder.graph",
    "compile": "nnjit.ahead",
    "export": "nnjit.ahead",
}
"""Imported when they are first named, which keeps a plain start quick."""


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> typing.Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'nnjit' has no attribute {name!r}")
    with _importing:
        return getattr(importlib.import_module(_ON_DEMAND[name]), name)
