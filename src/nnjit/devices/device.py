"""All that the generators know about a device."""

from __future__ import annotations

from dataclasses import dataclass

MOST_ELEMENTS = 2**31 - 2**20
"""Kernels index a tensor with 32 bits, and a ragged tile reaches a little past its end."""
VECTOR_BYTES = 16
"""The widest access. Kernels expect every buffer to be aligned to it."""
WARP = 32


@dataclass(frozen=True)
class Device:
    name: str
    units: int
    """How many multiprocessors, or compute units, it has."""
    threads: int
    """The most that a group may have: a power of two."""
    shared_bytes: int
    """The most that a group may have."""
    largest_buffer: int
    has_float64: bool = True
    has_warps: bool = False
    """Whether the second half of `cuda.h` works: shuffles, asynchronous copies and tensor cores."""
    has_warp_groups: bool = False
