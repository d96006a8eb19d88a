"""A module that LLVM compiles batch by batch on another thread, while Python generates the rest."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from nnjit.codegen import llvm
from nnjit.codegen.function import Function, Module
from nnjit.codegen.target import Target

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
            with suppress(RuntimeError):  # No thread can start, so `objects` will compile these too.
                self._batches.append(self._thread.submit(llvm.compile_object, text, self.target))
                self._submitted = len(self.names)
        return name

    def objects(self) -> list[bytes]:
        done = [batch.result() for batch in self._batches]
        return [*done, llvm.compile_object(self.text(self._submitted), self.target)]
