"""`import nnjit.compat.onnxruntime as ort` in place of `import onnxruntime as ort`."""

from nnjit.compat.onnxruntime.binding import IOBinding
from nnjit.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from nnjit.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from nnjit.compat.onnxruntime.session import InferenceSession, ModelMetadata
from nnjit.compat.onnxruntime.values import NodeArg, OrtValue

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "ModelMetadata", "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "disable_telemetry_events",
    "enable_telemetry_events", "get_all_providers", "get_available_providers", "get_device", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip

__version__ = "1.32.0"
"""The release that this interface is tested against. Libraries compare it with the one that they need."""


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """nnjit has no log, no telemetry and no vendor libraries."""


set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
