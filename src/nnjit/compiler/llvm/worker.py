"""From IR text to an object. Run as a script it does that for another process, so it imports no nnjit."""

from __future__ import annotations

import functools
import mmap
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, BinaryIO, NamedTuple

_HEADROOM = 64 << 20


def _check_headroom() -> None:
    """Raise `MemoryError` unless there is memory to spare: LLVM aborts when an allocation fails."""
    try:
        mmap.mmap(-1, _HEADROOM, access=mmap.ACCESS_COPY).close()
    except OSError as error:
        raise MemoryError("too little is left for the compiler") from error


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
_check_headroom()

from llvmlite import binding  # noqa: E402

VERSION = ".".join(map(str, binding.llvm_version_info))


class Job(NamedTuple):
    """A module, and how LLVM compiles it."""

    text: str
    architecture: str
    cpu: str
    features: str
    optimization: int
    system: str = "unknown-linux-gnu"
    """The rest of the triple, which decides the object's format."""


def compile_object(job: Job) -> bytes:
    """Return the object. Raises `RuntimeError` if LLVM refuses the text."""
    return bytes(_machine(*job[1:]).emit_object(_parse(job.text)))


def compile_assembly(job: Job) -> str:
    return str(_machine(*job[1:]).emit_assembly(_parse(job.text)))


def _parse(text: str) -> Any:
    _check_headroom()
    module = binding.parse_assembly(text)
    module.verify()
    return module


@functools.cache
def _machine(architecture: str, cpu: str, features: str, optimization: int, system: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(f"{architecture}-{system}")
    return target.create_target_machine(cpu, features, opt=optimization, reloc="pic", codemodel="small")


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    """Answer each (key, job) with (key, object). It reads ahead, so that the sender never waits."""
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        try:
            while True:
                waiting.put(pickle.load(requests))
        finally:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=read, daemon=True).start()
    while True:
        key, job = waiting.get()
        pickle.dump((key, compile_object(Job(*job))), answers)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
