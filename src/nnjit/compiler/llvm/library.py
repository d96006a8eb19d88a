"""Turns functions into machine code: from the cache, in worker processes, or in this one."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import llvmlite

from nnjit import progress
from nnjit.compiler.llvm import link, worker
from nnjit.compiler.llvm.function import Function
from nnjit.compiler.llvm.worker import Job
from nnjit.errors import BackendError, InputError
from nnjit.host import usable_cores
from nnjit.lazy import calling_llvm
from nnjit.runtime.cache import Cache, digest_of

_CHARACTERS_PER_PROCESS = 100_000
"""The waiting IR for which another process starts. LLVM takes about as long for it as a process does to
start.
"""
_MOST_PROCESSES = 8
_MOST_RECENT = 512

_recent: dict[str, bytes] = {}
"""What this process has compiled lately, which serves even without a cache."""


def job_for(function: Function) -> Job:
    target = function.target
    # macOS and Windows keep x18 for themselves.
    features = ",".join(f"+{name}" for name in [*sorted(target.features), *["reserve-x18"] * target.is_arm])
    return Job(function.module(), target.architecture, target.cpu, features, 2 * function.is_hot)


def machine_code(function: Function) -> bytes:
    """Return the code of one function, compiled here and now."""
    return link.relocate(object_for(job_for(function)))


class Library:
    """The functions of one program, by a key that is the same for the same code.

    Worker processes compile them while Python generates the rest. Whatever those have not finished by the
    end, for any reason, is compiled in this process.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._code: dict[str, bytes] = {}
        self._jobs: dict[str, Job] = {}
        self._objects: dict[str, bytes] = {}
        self._unsent: list[str] = []
        self._processes: list[_Process] = []
        self._most_processes = _allowed_processes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.close()

    def add(self, function: Function) -> str:
        job = job_for(function)
        key = digest_of("\n".join([worker.VERSION, *map(str, job)]).encode())
        if key not in self._code and key not in self._jobs:
            if code := _recent.get(key):
                self._code[key] = code
                if self.cache.capacity and not self.cache.has(key):
                    self._store(key, code)
            elif image := self.cache.read(key):
                self._code[key] = image.blobs[0].tobytes()
            else:
                self._jobs[key] = job
                self._unsent.append(key)
                self._distribute()
        return key

    def code_of(self, keys: Iterable[str]) -> list[bytes]:
        while self._jobs:
            progress.report(f"generating machine code, {len(self._jobs)} kernels to go")
            key, job = self._jobs.popitem()  # The workers come from the other end.
            elf = self._objects.pop(key, None)
            code = self._code[key] = link.relocate(elf or object_for(job))
            self._store(key, code)
        if len(_recent) > _MOST_RECENT:
            _recent.clear()
        _recent.update(self._code)
        return [self._code[key] for key in keys]

    def _store(self, key: str, code: bytes) -> None:
        if self.cache.capacity:
            self.cache.write(key, lambda writer: writer.add(code))

    def _distribute(self) -> None:
        waiting = sum(len(self._jobs[key].text) for key in self._unsent) + sum(
            p.load for p in self._processes
        )
        if len(self._processes) < min(self._most_processes, waiting // _CHARACTERS_PER_PROCESS):
            try:
                self._processes.append(_Process(self._objects))
            except (OSError, RuntimeError):
                self._most_processes = 0
        while self._processes and self._unsent:
            key = self._unsent.pop(0)
            min(self._processes, key=lambda process: process.load).send(key, self._jobs[key])


class _Process:
    """A worker that `subprocess` starts, which needs no `__main__` guard and is allowed in a daemon."""

    def __init__(self, objects: dict[str, bytes]) -> None:
        self._objects, self._sizes = objects, dict[str, int]()
        self._outbox: list[bytes | None] = []
        self._has_mail = threading.Semaphore(0)
        command = [sys.executable, "-I", "-S", worker.__file__, os.path.dirname(llvmlite.__path__[0])]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._threads: list[threading.Thread] = []
        try:
            for target in (self._write, self._read):
                (thread := threading.Thread(target=target, name="nnjit-llvm", daemon=True)).start()
                self._threads.append(thread)
        except RuntimeError:
            self.close()
            raise

    @property
    def load(self) -> int:
        """The characters that it has yet to compile."""
        return sum(self._sizes.copy().values())

    def send(self, key: str, job: Job) -> None:
        self._sizes[key] = len(job.text)
        self._post(pickle.dumps((key, tuple(job))))

    def close(self) -> None:
        self._process.kill()
        self._post(None)
        for thread in self._threads:
            thread.join()
        with suppress(OSError), self._process:
            pass

    def _post(self, message: bytes | None) -> None:
        self._outbox.append(message)
        self._has_mail.release()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            while self._has_mail.acquire() and (message := self._outbox.pop(0)):
                self._process.stdin.write(message)
                self._process.stdin.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            while True:
                key, self._objects[key] = pickle.load(self._process.stdout)
                del self._sizes[key]


def _allowed_processes() -> int:
    """In a frozen or embedded program, `sys.executable` is that program and not Python."""
    setting = os.environ.get("NNJIT_COMPILE_PROCESSES") or str(min(usable_cores() - 1, _MOST_PROCESSES))
    if not setting.isdecimal():
        raise InputError(f"NNJIT_COMPILE_PROCESSES must be a whole number, got {setting!r}")
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    return int(setting) if is_python and not hasattr(sys, "frozen") else 0


def object_for(job: Job) -> bytes:
    """Return a job's object file, compiled in this process."""
    try:
        with calling_llvm:
            return worker.compile_object(job)
    except RuntimeError as error:
        raise BackendError(f"LLVM refused generated code: {error}") from error
