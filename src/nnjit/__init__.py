"""A neural-network inference runtime that compiles each model into machine code at load."""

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
from nnjit.formats.model import Quantization, TensorInfo
from nnjit.plan.backend import BACKEND_API, Backend
from nnjit.plan.memory import Memory, empty
from nnjit.runtime.buffer import Buffer
from nnjit.runtime.builder import Graph
from nnjit.runtime.execution import Execution
from nnjit.runtime.network import Network
from nnjit.runtime.runtime import Runtime, load

__version__ = "0.1.0"

__all__ = [
    "BACKEND_API", "Backend", "BackendError", "Buffer", "Error", "Execution", "Graph", "InputError", "Memory",
    "ModelError", "Network", "OutputSizeError", "Quantization", "Runtime", "StateError", "TensorInfo",
    "UnsupportedError", "Warning", "empty", "load",
]  # fmt: skip
