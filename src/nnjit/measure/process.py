"""An engine in a process of its own, where it can neither disturb nor crash another."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from nnjit.errors import BackendError, Error
from nnjit.measure.engines import ENGINES, Settings

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")

_LONGEST_SPIN = 0.25
"""Seconds after which every engine's idle threads have gone to sleep."""


class EngineProcess:
    """Starts to load at once, in the background. Between calls the process is suspended.

    Engines keep their threads spinning after a run. Suspending them takes the cores back without
    turning that off, which would slow the engine's own turn.
    """

    def __init__(self, name: str, path: str, settings: Settings) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, path, settings), daemon=True)
        self._process.start()
        far_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(engine, *arguments)` over there. Raises what went wrong in it, or in the load."""
        try:
            with self._awake():
                self._pipe.send((function, arguments))
                result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise BackendError(f"{self.name} died with exit code {self._process.exitcode}") from None
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    @contextmanager
    def _awake(self) -> Iterator[None]:
        if sys.platform == "win32":
            yield
            time.sleep(_LONGEST_SPIN)
        else:
            assert self._process.pid
            os.kill(self._process.pid, signal.SIGCONT)
            yield
            os.kill(self._process.pid, signal.SIGSTOP)


def _serve(pipe: Connection, name: str, path: str, settings: Settings) -> None:
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Should the parent die, the system ends a suspended group that it orphans.
    if settings.threads == settings.callers == 1 and sys.platform == "linux":
        # Cores differ, by design or by their neighbours' load, so all engines get the same one.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if name != "nnjit":
        for stream in (1, 2):  # Peers log from native code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    engine = _attempt(ENGINES[name], path, settings)
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(engine if isinstance(engine, Exception) else _attempt(function, engine, *arguments))


def _attempt(function: Callable[..., T], *arguments: Any) -> T | Exception:
    try:
        return function(*arguments)
    except (Error, OSError) as error:
        return error
    except Exception as error:  # A peer's own classes may not cross the pipe.
        return BackendError(f"{type(error).__name__}: {' '.join(str(error).split())}")
