"""The class that backends derive from, and how a runtime finds its own: built in, by entry point or in
folders.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.errors import BackendError, InputError, expect, warn
from nnjit.host import SYSTEM, Caches, choose_target, typical_caches
from nnjit.lazy import importing
from nnjit.runtime.memory import HOST, Memory
from nnjit.runtime.profiling import Counters
from nnjit.runtime.threads import reset_after_fork
from nnjit.types import VERSION, Array, Precision

if TYPE_CHECKING:
    from nnjit.runtime.native import NativeLibrary

BACKEND_API = (1, 0)


Kernel: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], object]


class Backend:
    """Runs the nodes that it accepts. Each runtime makes its own instance, with no arguments."""

    name: str
    api_version: tuple[int, int] = BACKEND_API
    """A plug-in states the version that it was written for."""
    memories: Sequence[Memory] = (Memory(),)
    """Where its inputs and outputs may lie, best first."""
    device: str = ""
    version: str = ""

    def supports(self, node: Any) -> bool | str:
        """`True` to accept the node, or else the reason for refusing it."""
        raise NotImplementedError

    def compile(self, partition: Any) -> Kernel:
        """A function `kernel(inputs, outputs)` that fills the outputs before it returns.

        It gets a tensor for each of the partition's inputs and outputs, in one of `memories`. Runs on
        several threads may call it at once.
        """
        raise NotImplementedError

    def before_load(self, network: int) -> None: ...
    def after_load(self, network: int) -> None: ...
    def before_unload(self, network: int) -> None: ...
    def after_unload(self, network: int) -> None: ...
    def after_run(self, network: int) -> None: ...
    def close(self) -> None: ...

    # The rest is between the runtime and the built-in backends.

    _kind = "plugin"
    """Tells the compiler how to compile for it."""
    _fingerprint: str | None = None
    """What its compiled code depends on. `None` forbids caching."""
    _hardware = ""
    """What a device must have in common with this one to run its saved code."""

    def _link(self, step: Mapping[str, Any], modules: Sequence[Array]) -> Any:
        """Load one partition's code onto a device, and return what has a `launcher` for it."""
        raise NotImplementedError


class ReferenceBackend(Backend):
    """Runs every operator by its NumPy reference: slow, and plainly right."""

    name = _kind = _fingerprint = "reference"
    device = f"NumPy {np.__version__}"


class CpuBackend(Backend):
    name = _kind = "cpu"

    def __init__(self, target: str | None = None, caches: Caches | None = None) -> None:
        # Cache sizes only tune a program, so machines that differ in them can share it.
        self.target, self.caches = choose_target(target), caches
        self.device = self._fingerprint = f"{self.target.name} {self.target.architecture}"


class NativeBackend(Backend):
    """A plug-in that is a native library."""

    _kind = "native"

    def __init__(self, library: NativeLibrary) -> None:
        self.name, self.library = library.name, library


def library_path(given: object) -> str | None:
    """Return the absolute path, if a caller has named a native library. No folder is searched for one."""
    path = os.fsdecode(given) if isinstance(given, str | os.PathLike) else ""
    return os.path.abspath(path) if re.search(r"\.(so|dylib|dll)(\.\d+)*$", path) else None


def load_library(path: str, needs: str) -> NativeLibrary:
    with importing:
        from nnjit.runtime.native import NativeLibrary

    return NativeLibrary(path, needs)


class Targets(NamedTuple):
    """Where and how a network may run."""

    backends: tuple[Backend, ...]
    memories: Mapping[str, Memory]
    hints: Mapping[str, str]
    target: str
    """The instruction set of the code that runs on the host."""
    threads: int
    precision: Precision | None
    system: str = SYSTEM
    overlaps: bool = True
    """Whether backends may run at the same time, which takes threads of Python's."""
    libraries: Mapping[str, NativeLibrary] = {}
    """The native plug-ins by name, those of custom operators too."""
    reasons: Mapping[str, str] = {}
    """If measurements chose the order and the hints, what they say of each node."""
    isolated: str = ""
    """A backend whose nodes each form a partition, so that they can be timed."""
    tuning: Any = None
    """The compiler's `Tuning` to use, in place of the one in the cache."""


def call_hook(backend: Backend, hook: str, network: int) -> None:
    """Call a hook whose failure must not stop what is under way."""
    try:
        getattr(backend, hook)(network)
    except Exception as error:
        warn(f"{hook} of backend {backend.name!r} failed: {error!r}")


_BUILT_IN = ("cpu", "reference", "cuda", "opencl")


@dataclass(frozen=True)
class BackendInfo:
    device: str
    version: str
    origin: str
    """The word "built-in", an entry point, or the path of a plug-in."""


class Registry:
    """One runtime's backends.

    A built-in one starts when it is first needed, since drivers are slow to load.
    """

    def __init__(self, plugin_path: Sequence[Path], cpu_target: str | None = None) -> None:
        self.counters = Counters(self.start_all)
        self.unavailable: dict[str, str] = {}
        self._usable: dict[str, tuple[Backend, str]] = {}
        self._unsearched: Sequence[Path] | None = plugin_path
        self._cpu_target = cpu_target
        self._is_closed = False
        self._after_fork()
        reset_after_fork(self)

    def describe(self) -> dict[str, BackendInfo]:
        self.start_all()
        described = {}
        for name in self._known_names():
            if name in self._usable:
                backend, origin = self._usable[name]
                version = VERSION if origin == "built-in" else backend.version
                described[name] = BackendInfo(backend.device, version, origin)
        return described

    def choose(self, names: Sequence[str], optional: Sequence[str] = ()) -> tuple[Backend, ...]:
        """Those of `optional` and then of `names` that work here. Only the latter are missed aloud."""
        found = {name: self.get(name) for name in optional}
        found |= {
            name: self._load(path) if (path := library_path(name)) else self.get(name) for name in names
        }
        chosen = tuple(dict.fromkeys(backend for backend in found.values() if backend))
        missing = [
            f"{name!r} is unavailable: {self.unavailable[canonical_name(name)]}"
            for name in names
            if not found[name]
        ]
        if not chosen:
            advice = f"Allow a fallback with backends={[*names, 'reference' if 'cpu' in names else 'cpu']}."
            raise BackendError("\n".join([*missing, advice]))
        for problem in missing:
            warn(f"the backend {problem}")
        return chosen

    def find_plugins(self) -> None:
        with self._lock:
            folders, self._unsearched = self._unsearched, None
            if folders is not None:
                for backend, origin in _discover(folders, self._is_taken):
                    self._register(backend, origin)

    def check_memories(self, names: Iterable[object]) -> None:
        """Starts no driver, so it takes any number for a built-in backend's device."""
        offered = [memory.name for backend, _ in self._usable.values() for memory in backend.memories]
        known = list(dict.fromkeys([HOST, *offered]))
        if unknown := [name for name in names if name not in known and not _is_device(str(name))]:
            raise InputError(
                f"allocators names {unknown}, but the memories are {known} and devices such as 'cuda:0'"
            )

    def start_all(self) -> None:
        if not self._is_closed:
            for name in _BUILT_IN:
                self.get(name)
            self.find_plugins()

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        for backend, _ in [] if was_closed else self._usable.values():
            try:
                backend.close()
            except Exception as error:
                warn(f"closing backend {backend.name!r} failed: {error!r}")
            self.counters._add("backends_unregistered")

    def get(self, name: str) -> Backend | None:
        """Return a backend, or `None` if it cannot work here."""
        name = canonical_name(name)
        with self._lock:
            if not _is_built_in(name):
                self.find_plugins()
                if name not in self._usable:
                    known = self._known_names()
                    raise InputError(f"there is no backend named {name!r}; the known ones are {known}")
            elif name not in self._usable and name not in self.unavailable:
                try:
                    self._register(self._make(name), "built-in")
                except (BackendError, ImportError, OSError) as error:
                    self.unavailable[name] = str(error)
            return self._usable[name][0] if name in self._usable else None

    def _load(self, path: str) -> Backend:
        library = load_library(path, "supports")
        with self._lock:
            self.find_plugins()
            if not self._is_taken(library.name):
                self._register(NativeBackend(library), path)
            known, origin = self._usable.get(library.name, (None, "built-in"))
        if not isinstance(known, NativeBackend) or known.library.address != library.address:
            raise BackendError(f"the plug-in {path} has the name {library.name!r}, which is taken ({origin})")
        return known

    def _make(self, name: str) -> Backend:
        if name == "reference":
            return ReferenceBackend()
        if name == "cpu":
            return CpuBackend(
                self._cpu_target, typical_caches(self._cpu_target) if self._cpu_target else None
            )
        kind, _, device = name.partition(":")
        with importing:  # A driver that cannot work here raises as its backend is made.
            backend: Backend = importlib.import_module(f"nnjit.devices.{kind}.backend").make(
                name, int(device or 0)
            )
        return backend

    def _known_names(self) -> list[str]:
        return list(dict.fromkeys([*_BUILT_IN, *self._usable]))

    def _is_taken(self, name: str) -> bool:
        return _is_built_in(name) or name in self._usable

    def _register(self, backend: Backend, origin: str) -> None:
        self._usable[backend.name] = backend, origin
        self.counters._add("backends_registered")

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def canonical_name(name: str) -> str:
    return name.removesuffix(":0") if _is_built_in(name) else name


def _is_built_in(name: str) -> bool:
    return name in _BUILT_IN or _is_device(name)


def _is_device(name: str) -> bool:
    """A built-in backend on a numbered device, and that device's memory, have such a name."""
    kind, _, number = name.partition(":")
    return kind in ("cuda", "opencl") and number.isdecimal()


Folders: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None"


def search_path(given: Folders) -> list[Path]:
    """An empty item is no folder, so the working directory is searched only if it is named."""
    given = os.environ.get("NNJIT_PLUGIN_PATH", "") if given is None else given
    if isinstance(given, str):
        given = given.split(os.pathsep)
    items = list(given) if isinstance(given, Iterable) else [given]
    expect(all(isinstance(item, str | os.PathLike) for item in items), "plugin_path", "folders", given)
    return [Path(item).absolute() for item in items if item]


def _discover(folders: Iterable[Path], is_taken: Callable[[str], bool]) -> Iterator[tuple[Backend, str]]:
    """Each usable plug-in with its origin. Each other one gives a warning."""
    for origin, load in _candidates(folders):
        try:
            backend = _instantiate(load(), is_taken)
        except (Exception, SystemExit) as error:
            reason = str(error) if isinstance(error, _Unfit) else repr(error)
            warn(f"the plug-in {origin} was skipped: {reason}")
        else:
            yield backend, origin


class _Unfit(Exception):
    pass


def _candidates(folders: Iterable[Path]) -> Iterator[tuple[str, Callable[[], Any]]]:
    with importing:
        from importlib.metadata import entry_points

    for entry in sorted(entry_points(group="nnjit.backends"), key=lambda entry: entry.name):
        yield f"entry point {entry.name} = {entry.value}", entry.load
    for folder in folders:
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            warn(f"the plug-in folder {folder} was skipped: {error.strerror}")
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
