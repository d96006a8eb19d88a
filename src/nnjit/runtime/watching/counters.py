"""How often a runtime has done each thing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping

from nnjit.runtime.process import host


class Counters(Mapping[str, int]):
    """`register_all` starts the backends that the runtime has not needed yet, so that they count."""

    def __init__(self, register_all: Callable[[], None]) -> None:
        names = ["loads", "unloads", "backends_registered", "backends_unregistered", "inferences"]
        self._counts, self._register_all = dict.fromkeys(names, 0), register_all
        self._after_fork()
        host.reset_after_fork(self)

    def __getitem__(self, name: str) -> int:
        if name == "backends_registered":
            self._register_all()
        return self._counts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
