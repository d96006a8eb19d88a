"""ONNX.

`schema` and `syntax` read a file once, `emitter` walks a graph, and `operators` builds each node.
"""

from nnjit.compiler.formats.onnx.model import OnnxModel
from nnjit.compiler.formats.onnx.registry import supported_operators

__all__ = ["OnnxModel", "supported_operators"]
