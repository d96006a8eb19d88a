"""Find plug-in backends: by entry point, then in folders."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from nnjit.errors import expect
from nnjit.plan.backend import BACKEND_API, Backend
from nnjit.runtime.process import host

Folders: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None"


def search_path(given: Folders) -> list[Path]:
    """An empty item is no folder, so the working directory is searched only if it is named."""
    given = os.environ.get("NNJIT_PLUGIN_PATH", "") if given is None else given
    if isinstance(given, str):
        given = given.split(os.pathsep)
    items = list(given) if isinstance(given, Iterable) else [given]
    expect(all(isinstance(item, str | os.PathLike) for item in items), "plugin_path", "folders", given)
    return [Path(item).absolute() for item in items if item]


def discover(folders: Iterable[Path], is_taken: Callable[[str], bool]) -> Iterator[tuple[Backend, str]]:
    """Each usable plug-in with its origin. Each other one gives a warning."""
    for origin, load in _candidates(folders):
        try:
            backend = _instantiate(load(), is_taken)
        except (Exception, SystemExit) as error:
            reason = str(error) if isinstance(error, _Unfit) else repr(error)
            host.warn(f"the plug-in {origin} was skipped: {reason}")
        else:
            yield backend, origin


class _Unfit(Exception):
    pass


def _candidates(folders: Iterable[Path]) -> Iterator[tuple[str, Callable[[], Any]]]:
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group="nnjit.backends"), key=lambda entry: entry.name):
        yield f"entry point {entry.name} = {entry.value}", entry.load
    for folder in folders:
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            host.warn(f"the plug-in folder {folder} was skipped: {error.strerror}")
            continue
        for path in paths:
            file = path / "__init__.py" if path.is_dir() else path
            if file.suffix == ".py" and file.is_file() and not path.name.startswith((".", "__")):
                yield str(path), functools.partial(_import_file, file)


def _import_file(file: Path) -> Any:
    """Under a name of its own, so that a plug-in never shadows a module or another plug-in."""
    name = f"nnjit_plugin_{abs(hash(file)):x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "backend"):
        raise _Unfit("it has no attribute 'backend'")
    return module.backend


def _instantiate(offered: Any, is_taken: Callable[[str], bool]) -> Backend:
    if not (isinstance(offered, type) and issubclass(offered, Backend)):
        raise _Unfit(f"{offered!r} is not a subclass of nnjit.Backend")
    major, minor = offered.api_version
    if major != BACKEND_API[0] or minor > BACKEND_API[1]:
        raise _Unfit(f"it needs backend API {major}.{minor}, and this is {BACKEND_API[0]}.{BACKEND_API[1]}")
    if is_taken(getattr(offered, "name", "")):
        raise _Unfit(f"the name {offered.name!r} is taken")
    backend = offered()
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name or is_taken(name) or not backend.memories:
        backend.close()
        raise _Unfit(f"it needs a free name and at least one memory, but has {name!r} and {backend.memories}")
    return backend
