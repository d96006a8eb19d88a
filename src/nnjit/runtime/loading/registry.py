"""One runtime's backends. A built-in one starts when it is first needed, since drivers are slow to load."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnjit.backends.reference import ReferenceBackend
from nnjit.errors import BackendError, InputError
from nnjit.plan.backend import Backend, CompilingBackend
from nnjit.plan.memory import HOST
from nnjit.runtime.loading import plugins
from nnjit.runtime.process import host
from nnjit.runtime.watching.counters import Counters

_COMPILERS = {
    "cpu": ("nnjit.compiler.cpu", "CpuCompiler"),
    "cuda": ("nnjit.compiler.gpu", "CudaCompiler"),
    "opencl": ("nnjit.compiler.gpu", "OpenClCompiler"),
}
"""A GPU's compiler takes the number of a device. A compiler that cannot work here raises as it is made."""
_BUILT_IN = ("cpu", "reference", "cuda", "opencl")


@dataclass(frozen=True)
class BackendInfo:
    device: str
    version: str
    origin: str
    """The word "built-in", an entry point, or the path of a plug-in."""


class Registry:
    def __init__(self, plugin_path: Sequence[Path], cpu_target: str | None = None) -> None:
        self.counters = Counters(self.start_all)
        self.unavailable: dict[str, str] = {}
        self._usable: dict[str, tuple[Backend, str]] = {}
        self._unsearched: Sequence[Path] | None = plugin_path
        self._cpu_target = cpu_target
        self._is_closed = False
        self._after_fork()
        host.reset_after_fork(self)

    def describe(self) -> dict[str, BackendInfo]:
        from nnjit import __version__

        self.start_all()
        described = {}
        for name in self._known_names():
            if name in self._usable:
                backend, origin = self._usable[name]
                version = __version__ if origin == "built-in" else backend.version
                described[name] = BackendInfo(backend.device, version, origin)
        return described

    def choose(self, names: Sequence[str], optional: Sequence[str] = ()) -> tuple[Backend, ...]:
        """Those of `optional` and then of `names` that work here. Only the latter are missed aloud."""
        found = {name: self._get(name) for name in [*optional, *names]}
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
            host.warn(f"the backend {problem}")
        return chosen

    def find_plugins(self) -> None:
        with self._lock:
            folders, self._unsearched = self._unsearched, None
            if folders is not None:
                for backend, origin in plugins.discover(folders, self._is_taken):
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
                self._get(name)
            self.find_plugins()

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        for backend, _ in [] if was_closed else self._usable.values():
            try:
                backend.close()
            except Exception as error:
                host.warn(f"closing backend {backend.name!r} failed: {error!r}")
            self.counters._add("backends_unregistered")

    def _get(self, name: str) -> Backend | None:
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

    def _make(self, name: str) -> Backend:
        if name == "reference":
            return ReferenceBackend()
        kind, _, device = name.partition(":")
        module, attribute = _COMPILERS[kind]
        compiler = getattr(importlib.import_module(module), attribute)
        return CompilingBackend(name, compiler(self._cpu_target if kind == "cpu" else int(device or 0)))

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
