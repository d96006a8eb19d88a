"""From IR text to object code, and from object code to callable addresses."""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import sys
from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from nnjit.compiler.llvm.target import Target, runnable_targets
from nnjit.errors import BackendError

VERSION = ".".join(map(str, binding.llvm_version_info))

_HEADROOM = 64 << 20
_serial = itertools.count()

if hasattr(os, "register_at_fork"):
    # llvmlite has one lock, which a child must not inherit in the hands of a thread that it lacks.
    _lock = binding.ffi.lib._lock
    os.register_at_fork(
        before=_lock.__enter__,
        after_in_parent=lambda: _lock.__exit__(None, None, None),
        after_in_child=lambda: _lock.__exit__(None, None, None),
    )


def compile_object(text: str, target: Target, triple: str | None = None) -> bytes:
    return bytes(_machine(target, triple).emit_object(_parse(text)))


def compile_assembly(text: str, target: Target, triple: str | None = None) -> str:
    return str(_machine(target, triple).emit_assembly(_parse(text)))


class Library:
    """Linked object code. Dropping it frees the code."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        _require_headroom()
        # The process's symbols serve processors that round or copy through the C library.
        builder = binding.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        names = list(names)
        for name in names:
            builder.export_symbol(name)
        try:
            self._tracker = builder.link(_linker(), f"nnjit{next(_serial)}")
        except RuntimeError as error:
            raise BackendError(f"generated code could not be linked: {error}") from error
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}


def _require_headroom() -> None:
    """LLVM aborts the process when an allocation fails, so it starts only with memory to spare."""
    try:
        mmap.mmap(-1, _HEADROOM, access=mmap.ACCESS_COPY).close()
    except OSError as error:
        raise MemoryError("too little is left for the compiler") from error


def _parse(text: str) -> Any:
    _require_headroom()
    try:
        module = binding.parse_assembly(text)
        module.verify()
    except RuntimeError as error:
        raise BackendError(f"LLVM refused generated code: {error}") from error
    return module


@functools.cache
def _machine(target: Target, triple: str | None) -> Any:
    native = binding.get_process_triple()
    if triple is None and target.architecture == runnable_targets()[0].architecture:
        _initialize_native()
        triple = native
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        triple = triple or f"{target.architecture}-{native.partition('-')[2]}"
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return binding.Target.from_triple(triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def _linker() -> Any:
    """One for each library, which keeps it alive. A shared one retains 9 KB of each that is dropped."""
    _initialize_native()
    return binding.create_lljit_compiler(use_jit_link=sys.platform != "win32")  # llvmlite has none there.


@functools.cache
def _initialize_native() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
