"""Text generation with language models that were exported to ONNX. It needs the `generate` extra for text."""

from nnjit.generation.generator import Generator, Statistics

__all__ = ["Generator", "Statistics"]
