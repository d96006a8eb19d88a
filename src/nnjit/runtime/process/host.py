"""What the runtime needs from the process that it lives in: cores, memory, forks and warnings."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol

from nnjit import errors

_PROCESS = Path("/proc/self")
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """Return the number of cores that this process may use, by its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for kind, folder in _cpu_cgroups():
        with suppress(OSError, ValueError):  # Without a quota, the file is absent or says "max".
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[kind])
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _cpu_cgroups() -> Iterator[tuple[str, Path]]:
    """Yield the file system type and the folder of this process's CPU cgroup, and of each one above it."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    own = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", groups, re.MULTILINE)
        if not controllers or "cpu" in controllers.split(",")
    }
    for line in mounts.splitlines():
        if " - cgroup" not in line:
            continue
        _, _, _, root, point, *_, kind, _, options = map(_unescape, line.split(" "))
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container has only a part of the hierarchy mounted, and its process may lie outside that.
            parts = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
            for depth in range(1 if ".." in parts else len(parts) + 1):
                yield kind, Path(point, *parts[:depth])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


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
