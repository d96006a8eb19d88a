"""What the runtime needs from the process that it lives in: cores, memory, forks and warnings."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import sys
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from nnjit import errors

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def give_back_memory() -> None:
    """Dead graphs are cyclic and hold weights, and glibc keeps freed blocks that lie among live ones."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def warn(message: str) -> None:
    """Issue an `nnjit.Warning` that points at the caller's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "nnjit":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, errors.Warning, stacklevel=level)


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Replace locks, and forget what the parent's other threads were doing."""


_fork_aware: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


def reset_after_fork(owner: ForkAware) -> None:
    _fork_aware[id(owner)] = owner


def _reset_all() -> None:
    for owner in list(_fork_aware.values()):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
