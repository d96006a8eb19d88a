"""A module that LLVM compiles batch by batch on another thread, while Python generates the rest."""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from nnjit.compiler.llvm import objects
from nnjit.compiler.llvm.function import Function, Module
from nnjit.compiler.llvm.target import Target

_BATCH_CHARACTERS = 150_000  # About 70 ms of work, beside which waiting for the GIL is short.


class BatchedModule(Module):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._thread = ThreadPoolExecutor(1, "nnjit-llvm")
        self._batches: list[Future[bytes]] = []
        self._submitted = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def add(self, function: Function, stem: str) -> str:
        name = super().add(function, stem)
        if len(text := self.text(self._submitted)) >= _BATCH_CHARACTERS:
            self._batches.append(self._compile(text))
            self._submitted = len(self.names)
        return name

    def objects(self) -> list[bytes]:
        done = [batch.result() for batch in self._batches]
        return [*done, objects.compile_object(self.text(self._submitted), self.target)]

    def _compile(self, text: str) -> Future[bytes]:
        if not _is_memory_capped():
            with suppress(RuntimeError):  # No thread can start.
                return self._thread.submit(objects.compile_object, text, self.target)
        done: Future[bytes] = Future()
        done.set_result(objects.compile_object(text, self.target))
        return done


def _is_memory_capped() -> bool:
    """Then packing weights could take the memory that LLVM counts on, which would abort the process."""
    if sys.platform == "win32":
        return False
    import resource

    caps = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(cap)[0] != resource.RLIM_INFINITY for cap in caps)
