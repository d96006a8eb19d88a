"""The `cpu` backend: machine code for this model on this processor."""

from nnjit.compiler.cpu.compiler import CpuCompiler

__all__ = ["CpuCompiler"]
