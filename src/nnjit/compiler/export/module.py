"""The one LLVM module of a library: its functions, its two sections of constants, and its imports."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from nnjit.compiler.export.contents import Contents, Section
from nnjit.compiler.export.systems import Caller, System
from nnjit.compiler.llvm.function import attributes_for
from nnjit.compiler.llvm.index import Index, Size
from nnjit.compiler.llvm.library import object_for
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.llvm.worker import Job
from nnjit.host import Target


class LibraryFunction(Caller):
    """A function of the library, which unlike a kernel may refer to other symbols."""

    def __init__(self, module: Module, parameters: int) -> None:
        super().__init__(module.target, parameters, module.system_name, is_exported=True)
        self.owner, self.contents, self.system = module, module.contents, module.system

    def code(self, offset: Size) -> Index:
        return self.variable(self.symbol("code") + offset)

    def data(self, offset: Size) -> Words:
        return Words(self.symbol("data") + offset)

    def imported(self, name: str) -> Index:
        """Return the address of a function of the system. A table holds them, so no code needs relocating."""
        return Words(self.symbol("imports"))[self.owner.import_number(name)]

    def call_import(self, name: str, *arguments: Size) -> Index:
        return self.call_system(self.imported(name), *arguments)

    def address_of(self, generate: Generator, parameters: int) -> Index:
        """Return the address of an internal function, which is generated when it is first needed."""
        return self.symbol(self.owner.define(f"nnjit.{generate.__name__}", generate, parameters, "internal "))

    def call_own(self, generate: Generator, *arguments: Size) -> Index:
        return self.call_system(self.address_of(generate, len(arguments)), *arguments)


Generator = Callable[[LibraryFunction], None]


class Module:
    """Its functions use only what every processor of the architecture has, since they check for the rest."""

    def __init__(self, contents: Contents, system: System, system_name: str) -> None:
        self.contents, self.system, self.system_name = contents, system, system_name
        self.target = Target("baseline", contents.architecture)
        self._definitions: dict[str, str] = {}
        self._declarations: set[str] = set()
        self._imports: dict[str, int] = {}

    def define(self, name: str, generate: Generator, parameters: int, linkage: str = "dso_local ") -> str:
        if name not in self._definitions:
            generate(k := LibraryFunction(self, parameters))
            self._definitions[name] = k.definition(name, linkage)
            self._declarations |= k.declarations
        return name

    def import_number(self, name: str) -> int:
        assert name in self.system.imports
        return self._imports.setdefault(name, len(self._imports))

    def compile(self) -> bytearray:
        """Return the object file. LLVM sees only the constants' sizes, and they are filled in afterwards."""
        sections = {"code": self.contents.code, "data": self.contents.data}
        code, data = (_placeholder(name, section) for name, section in sections.items())
        imports = ", ".join(f"ptr @{name}" for name in self._imports)
        lines = [
            *sorted(self._declarations),
            *(f"declare i64 @{name}()" for name in self._imports),
            f"@imports = internal global [{len(self._imports)} x ptr] [{imports}]",
            f"@data = internal constant {data}, align 64",
            f"define internal void @code() naked nounwind align 64 prologue {code} {{ unreachable }}",
            *self._definitions.values(),
            attributes_for(self.target),
        ]
        job = Job("\n".join(lines), self.target.architecture, "", "", 2, self.system.triple)
        content = bytearray(object_for(job))
        starts = {name: content.index(_marker(name)) for name in sections}
        for name, section in sections.items():
            start = starts[name]
            content[start : start + len(_marker(name))] = bytes(len(_marker(name)))
            for offset, blob in section.parts.items():
                content[start + offset : start + offset + blob.nbytes] = blob.data
        return content


def _marker(name: str) -> bytes:
    return hashlib.sha256(name.encode()).hexdigest().encode()


def _placeholder(name: str, section: Section) -> str:
    """Return a constant of the section's size, which begins with a marker by which it can be found."""
    marker = _marker(name)
    head, rest = f"[{len(marker)} x i8]", f"[{section.nbytes - len(marker)} x i8]"
    return f'<{{{head}, {rest}}}> <{{{head} c"{marker.decode()}", {rest} zeroinitializer}}>'
