"""The `cpu` backend: machine code for this model on this processor."""

from nnjit.backends.cpu.compiler import CpuCompiler

__all__ = ["CpuCompiler"]
