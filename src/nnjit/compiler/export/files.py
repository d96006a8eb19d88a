"""Checks that a model can be a C library, and writes the library's files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nnjit.compiler.export import interface, texts
from nnjit.compiler.export.contents import Contents, Sizes
from nnjit.compiler.export.module import Module
from nnjit.compiler.export.shared_object import link_shared_object
from nnjit.compiler.export.systems import SYSTEMS
from nnjit.errors import InputError, UnsupportedError, wrap_errors
from nnjit.runtime.saved import Stored
from nnjit.runtime.steps import Port
from nnjit.types import Description, Request

_MOST_NAMED = 20


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InputError(f"a library's name must be a C identifier, such as kws, got {name!r}")
    imported = {function for system in SYSTEMS.values() for function in system.imports}
    if taken := imported & {f"{name}_{function}" for function in interface.FUNCTIONS}:
        raise InputError(
            f"a library cannot be named {name!r}: the system has a function {min(taken)} already"
        )


def write_library(
    folder: Path,
    name: str,
    system: str,
    description: Description,
    request: Request,
    programs: Sequence[Stored],
    sizes: Sizes,
) -> list[Path]:
    """Write all files, and return their paths. Each appears whole, and none before all are made."""
    contents = Contents(description, _native_programs(description, request, programs), sizes)
    if system == "windows" and contents.architecture != "x86_64":
        raise UnsupportedError("a library for Windows must have x86-64 targets")
    with wrap_errors("making the library"):
        module = Module(contents, SYSTEMS[system], system)
        interface.add_functions(module, name)
        files: dict[str, bytes | bytearray] = {f"{name}.o": module.compile()}
        if system == "linux":
            files[f"lib{name}.so"] = link_shared_object(files[f"{name}.o"], f"lib{name}.so")
    files |= {file: text.encode() for file, text in texts.for_library(name, contents).items()}
    project = folder / texts.PROJECT
    if project.exists() and not project.read_bytes().startswith(texts.GENERATED.encode()):
        del files[texts.PROJECT]  # It is the user's own.
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        partial = folder / f"{file}.{os.getpid()}.partial"
        try:
            partial.write_bytes(content)
            partial.replace(folder / file)  # A program may have the old one mapped.
        finally:
            partial.unlink(missing_ok=True)
    return [folder / file for file in files]


def _native_programs(description: Description, request: Request, programs: Sequence[Stored]) -> list[Stored]:
    """Return the programs for that request on the CPU, or raise an error that names all that needs Python."""
    plain = [
        (image, program)
        for image, program in programs
        if Request.of(program["request"]) == request and not any(program["backends"].values())
    ]
    problems = [
        f"{side} {info.name!r} is no tensor of numbers"
        for side, infos in [("input", description.inputs), ("output", description.outputs)]
        for info in infos
        if info.kind != "tensor" or info.dtype.hasobject
    ]
    for image, program in plain:
        steps = image.document(program["report"])["steps"]
        problems += [
            f"node {node!r} ({op}) runs in NumPy"
            for number, _ in program["host_steps"]
            for node, op in steps[number]["nodes"] or [(steps[number]["label"],) * 2]
        ]
        if any(form is not True for form in program["structure"]):
            problems.append("an output is a sequence or an empty optional")
    forms = {
        (
            str([x["patterns"], [(y["axis"], y["is_shared"]) for y in x["carried"]]]),
            *((len(port.shape), port.is_late) for port in map(Port.of, x["outputs"])),
        )
        for _, x in plain
    }
    problems += ["the ranks of its inputs or outputs vary with the inputs given"] * (len(forms) > 1)
    problems += ["it has no program for the CPU alone that takes all of its inputs"] * (not plain)
    if problems := list(dict.fromkeys(problems)):
        rest = [f"and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
        raise UnsupportedError(
            "\n  ".join(["a C library cannot run this model:", *problems[:_MOST_NAMED], *rest])
        )
    return plain
