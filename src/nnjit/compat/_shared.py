"""What more than one drop-in needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import nnjit


@cache
def usable_backends() -> frozenset[str]:
    with nnjit.Runtime() as runtime:
        return frozenset(runtime.backends)


@contextmanager
def as_runtime_error() -> Iterator[None]:
    try:
        yield
    except (nnjit.Error, OSError) as error:
        raise RuntimeError(str(error)) from error


def is_saved_model(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).endswith(".nnjit")
