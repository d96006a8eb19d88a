"""The ONNX importer: `syntax` reads a file, `emitter` walks it, and `operators` builds each node."""

from nnjit.formats.onnx.model import OnnxModel
from nnjit.formats.onnx.registry import supported_operators

__all__ = ["OnnxModel", "supported_operators"]
