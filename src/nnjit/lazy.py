"""Lazy work that is safe across `fork`: imports inside functions, calls of LLVM, and cached properties."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")

importing = threading.RLock()
"""Hold it around each import inside a function. A fork waits for it, since the child would inherit the module
half made and locked by a thread that it lacks."""

calling_llvm = threading.RLock()
"""Hold it around each use of llvmlite, whose own lock a child must not inherit in another thread's hands."""

if hasattr(os, "register_at_fork"):
    for _lock in (calling_llvm, importing):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class cached_property(functools.cached_property[T]):
    """Python 3.11 holds one lock for all instances, which a child could inherit in another thread's hands."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
