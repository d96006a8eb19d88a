"""The text of one kernel, with the addresses and sizes that it takes as arguments."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Literal

from nnjit.compiler.gpu.index import Code, Index, all_of, unravel
from nnjit.compiler.gpu.scalars import stored_type
from nnjit.compiler.graph import Dim, Expr, dims, product
from nnjit.compiler.views import Storage, View
from nnjit.devices.device import VECTOR_BYTES, Device
from nnjit.devices.tensor_map import TensorMap

THREAD, GROUP = Code("THREAD"), Code("GROUP")


@dataclass(frozen=True)
class Source:
    """A finished kernel. Its name follows from its text, so layers of one shape share their code."""

    name: str
    text: str
    functions: tuple[str, ...]
    threads: int
    shared_bytes: int
    checks: bool
    maps: tuple[TensorMap, ...]
    arguments: int
    """How many follow the maps."""


class Kernel:
    """Takes its tensor maps, pointers and sizes, and if it `checks` indices, a word to report in and what to
    say.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.threads = min(device.threads, 128)
        self.groups: Dim = 0
        self.resident = 1
        """How many groups the compiler should leave registers for in each unit."""
        self.cluster = 1
        """How many neighbouring groups run together, and can reach each other's shared memory."""
        self.maps: list[TensorMap] = []
        self.shared_bytes = 0
        self.checks = False
        self.keeps_order = False
        """Whether loads of constants stay where they are. Else the compiler moves them to their first use."""
        self.pointers: dict[tuple[Storage, Dim, str], str] = {}
        self.sizes: dict[Dim, str] = {}
        self._functions: dict[str, None] = {}
        self._lines: list[str] = []
        self._depth = self._names = 1

    def line(self, *statements: str) -> None:
        self._lines += ["    " * self._depth + statement for statement in statements]

    def name(self, stem: str = "v") -> str:
        self._names += 1
        return f"{stem}_{self._names}"

    def variable(self, type: str, value: object, stem: str = "v") -> str:
        name = self.name(stem)
        self.line(f"{type} {name} = {value};")
        return name

    def index(self, value: Index, stem: str = "i") -> Index:
        """`value`, computed here and once."""
        return value if isinstance(value, int) else Code(self.variable("const i32", value, stem))

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self.block(condition and f"if ({condition})"):
            yield

    @contextmanager
    def loop(self, end: Index, start: Index = 0, step: int = 1, *, unroll: bool = True) -> Iterator[Code]:
        i = self.name("i")
        self.line("UNROLL" if unroll and isinstance(end, int) and isinstance(start, int) else "ROLLED")
        with self.block(f"for (i32 {i} = {start}; {i} < {end}; {i} += {step})"):
            yield Code(i)

    def digits(self, index: Index, sizes: Sequence[Dim]) -> list[Index]:
        return [self.index(digit) for digit in unravel(index, [self.size(size) for size in sizes])]

    def spread(self, sizes: Sequence[Dim]) -> list[Index]:
        """Begin a kernel that has a thread for each index into `sizes`, and return this thread's."""
        self.groups = dims.ceil_div(product(sizes), self.threads)
        item = self.index(GROUP * self.threads + THREAD, "item")
        indices = self.digits(item, sizes)
        self.line("await_inputs();", f"if ({item} >= {self.size(product(sizes))}) return;")
        return indices

    def checked(self, index: str, bound: Dim | Code, valid: str = "") -> tuple[Code, str]:
        """Return a model's index from the start, and whether it is in range. If not, the run fails."""
        self.checks, limit = True, bound if isinstance(bound, Code) else self.wide_size(bound)
        found = self.variable("const i64", f"(i64){index} + ((i64){index} < 0 ? {limit} : 0)")
        is_inside = self.variable("const bool", f"(u64){found} < (u64){limit}")
        self.line(f"if ({all_of(valid, f'!{is_inside}')}) *fault = (i32)culprit;")
        return Code(f"({is_inside} ? (i32){found} : 0)"), is_inside

    def size(self, dim: Dim) -> Index:
        return Code(f"(i32){self.wide_size(dim)}") if isinstance(dim, Expr) else int(dim)

    def wide_size(self, dim: Dim) -> str:
        return self.sizes.setdefault(dim, f"n{len(self.sizes)}") if isinstance(dim, Expr) else f"(i64){dim}"

    def pointer(self, view: View) -> str:
        key = view.storage, view.offset * view.dtype.itemsize, stored_type(view.dtype)
        return self.pointers.setdefault(key, f"p{len(self.pointers)}")

    def shared(self, type: str, nbytes: int, start: int | None = None) -> str:
        """Memory of the group: after all that it has so far, or from the byte `start` on."""
        start = self.shared_bytes if start is None else start
        self.shared_bytes = max(self.shared_bytes, start + -(-nbytes // VECTOR_BYTES) * VECTOR_BYTES)
        return self.variable(f"LOCAL {type}*", f"(LOCAL {type}*)((LOCAL u8*)shared + {start})", "s")

    def function(self, result: str, rest: str) -> str:
        """The name of a function with this result type, and these parameters and body."""
        name = f"function_{_digest(result + rest)}"
        self._functions[f"INLINE {result} {name}{rest}"] = None
        return name

    def finish(self, stem: str) -> Source:
        pointers = [
            (
                "CONSTANT" if storage.space == "blob" and not self.keeps_order else "POINTER",
                f"({type}, {name})",
            )
            for (storage, _, type), name in self.pointers.items()
        ]
        parameters = [f"TENSOR_MAP(m{i}) /* {x} */" for i, x in enumerate(self.maps)]
        parameters += [*map("".join, pointers), *(f"i64 {name}" for name in self.sizes.values())]
        opening = [f"BIND{pointer};" for _, pointer in pointers]
        if self.checks:
            parameters += ["POINTER(i32, fault)", "i64 culprit"]
            opening.append("BIND(i32, fault);")
        if self.shared_bytes:
            opening.append(f"SHARED({self.shared_bytes});")
        head = f"KERNEL({self.threads}, {self.resident})" + f" CLUSTER({self.cluster})" * (self.cluster > 1)
        rest = "\n".join([f"({', '.join(parameters)}) {{", "    " + " ".join(opening), *self._lines, "}"])
        name = f"{stem}_{_digest(head + rest)}"
        text, functions = f"{head} {name}{rest}", tuple(self._functions)
        maps, arguments = tuple(self.maps), len(parameters) - len(self.maps)
        return Source(name, text, functions, self.threads, self.shared_bytes, self.checks, maps, arguments)


def translation_unit(dialect: Literal["cuda", "opencl"], sources: Sequence[Source]) -> str:
    header = resources.files(__package__).joinpath(f"{dialect}.h").read_text()
    functions = dict.fromkeys(function for source in sources for function in source.functions)
    return "\n\n".join([header, *functions, *(source.text for source in sources)]) + "\n"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
