"""What more than one drop-in needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import nnjit


@cache
def _survey() -> tuple[frozenset[str], dict[str, str]]:
    """Return the usable backends, and the reason for each other one."""
    with nnjit.Runtime() as runtime:
        return frozenset(runtime.backends), dict(runtime.unavailable)


def usable_backends() -> frozenset[str]:
    return _survey()[0]


def require_backend(name: str) -> None:
    if name not in usable_backends():
        raise nnjit.UnsupportedError(f"{name!r} is not available: {_survey()[1][name]}")


@contextmanager
def as_runtime_error() -> Iterator[None]:
    try:
        yield
    except (nnjit.Error, OSError) as error:
        raise RuntimeError(str(error)) from error


def is_saved_model(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).endswith(".nnjit")
