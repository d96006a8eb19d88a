"""The errors and the warning category that users see."""

from __future__ import annotations

import builtins
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that nnjit raises."""


class ModelError(Error):
    """The model is corrupt or inconsistent."""


class UnsupportedError(Error):
    """The model is valid, but needs something that nnjit does not implement."""


class InputError(Error, ValueError):
    """An argument or an input array does not fit."""


class OutputSizeError(InputError):
    """A bound output array is too small for the result."""

    def __init__(self, message: str, key: str | int, shape: tuple[int, ...], nbytes: int) -> None:
        super().__init__(message)
        self.key, self.shape, self.nbytes = key, shape, nbytes

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.key, self.shape, self.nbytes)


class OversizeError(InputError, UnsupportedError):
    """These inputs lead to a tensor beyond nnjit's limit. Callers catch it by either base."""


class StateError(Error):
    """An object is closed, or a call came out of order."""


class BackendError(Error):
    """A compiler, driver, plug-in or allocator failed."""


class Warning(builtins.Warning):
    """The category of nnjit's warnings."""


def require(condition: object, problem: str) -> None:
    """Refuse an inconsistent model. The importer adds the node's name on the way out."""
    if not condition:
        raise ModelError(problem)


def expect(condition: object, argument: str, wanted: str, given: object) -> None:
    """Check an argument of the public API."""
    if not condition:
        raise InputError(f"{argument} must be {wanted}, got {given!r}")


def warn(message: str) -> None:
    """Issue an `nnjit.Warning` that points at the caller's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "nnjit":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Warning, stacklevel=level)


@contextmanager
def wrap_errors(activity: str) -> Iterator[None]:
    """Turn a foreign exception into a `BackendError` that says what failed."""
    try:
        yield
    except (Error, TimeoutError):
        raise
    except Exception as error:
        raise failure(activity, error) from error


def failure(activity: str, error: Exception) -> BackendError:
    cause = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return BackendError(f"{activity} failed: {cause}" + (f": {error}" if str(error) else ""))
