"""The errors and the warning category that users see."""

import builtins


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
