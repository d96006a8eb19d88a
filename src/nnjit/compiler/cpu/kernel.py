"""The inside of one step's function: how views and symbolic sizes become addresses and integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.layout import Status
from nnjit.compiler.graph import Dim, DType, Expr, dims
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size, divide, larger
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import join
from nnjit.compiler.llvm.target import Caches, Target
from nnjit.compiler.llvm.vector import I64, Vector
from nnjit.compiler.views import Storage, View
from nnjit.plan.compiler import Precision

LINE = 64
_U64 = np.dtype(np.uint64)


@dataclass(frozen=True)
class Machine:
    """All that tuning may depend on, beside shapes."""

    target: Target
    caches: Caches
    threads: int
    precision: Precision | None = None


class KernelBuilder(IRBuilder):
    """A function of (arguments, bases, task, scratch).

    Address `i` is `bases[arguments[2i]] + arguments[2i + 1]`, and size `j` is `arguments[-1 - j]`. So the
    arguments depend only on shapes, and layers of equal shape share their code.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.target, 4)
        self.machine = machine
        self.task = self.parameter(2)
        self.addresses: dict[tuple[Storage, Dim], int] = {}
        self.sizes: dict[str, int] = {}
        self.scratch_bytes: Dim = 0
        self._scratch: dict[Storage, Dim] = {}
        self._locals: dict[str, Size] = {}
        self._spill: Pointer | None = None

    @property
    def spill(self) -> Pointer:
        """Room for a tile of vectors."""
        self._spill = self._spill or self.stack(36 * self.target.vector_bytes)
        return self._spill

    def size(self, dim: Dim) -> Size:
        if not isinstance(dim, Expr):
            return dim
        total: Size = 0
        for atoms, factor in dim.terms.items():
            total += math.prod(map(self._atom, atoms), start=factor)
        return total

    def dim(self, size: Size) -> Dim:
        """A run-time integer in the form that views take."""
        if isinstance(size, int):
            return size
        name = f"%{len(self._locals)}"
        self._locals[name] = size
        return dims.symbol(name)

    def task_indices(self, counts: Sequence[Dim]) -> list[Size]:
        """The task's number as digits, the last one counting fastest."""
        rest: Size = self.task
        indices: list[Size] = []
        for position, count in reversed(list(enumerate(counts))):
            if count == 1 or all(outer == 1 for outer in counts[:position]):
                indices.append(0 if count == 1 else rest)
            else:
                rest, index = divide(rest, self.size(count))
                indices.append(index)
        return indices[::-1]

    def scratch(self, nbytes: Dim) -> Storage:
        """Memory of the thread that runs the task."""
        storage = Storage("scratch", nbytes)
        self._scratch[storage] = self.scratch_bytes
        self.scratch_bytes += dims.round_up(nbytes, LINE)
        return storage

    def is_far(self, view: View) -> bool:
        """Whether it is part of a tensor too large to be in the core's own cache."""
        return (
            view.storage.space != "scratch"
            and dims.example(view.storage.nbytes) > self.machine.caches.l2 // 2
        )

    def pointer(self, view: View) -> Pointer:
        offset = view.offset * view.dtype.itemsize
        if view.storage.space == "scratch":
            return Pointer.to(self.parameter(3)) + self.size(self._scratch[view.storage] + offset)
        names = dims.symbols_in([offset])
        fixed = dims.evaluate(
            offset, {name: 0 if name in self._locals else dims.symbol(name) for name in names}
        )
        slot = Pointer.to(self.parameter(0)) + 16 * self.addresses.setdefault(
            (view.storage, fixed), len(self.addresses)
        )
        base = (Pointer.to(self.parameter(1)) + slot.word(invariant=True) * 8).word(invariant=True)
        return Pointer.to(self.variable(base + (slot + 8).word(invariant=True))) + self.size(offset - fixed)

    def _atom(self, atom: dims.Atom) -> Size:
        if atom.kind != "symbol":
            a, b = map(self.size, atom.operands)
            return a // b if atom.kind == "//" else larger(a, b)
        if atom.text in self._locals:
            return self._locals[atom.text]
        number = self.sizes.setdefault(atom.text, len(self.sizes))
        return (Pointer.to(self.parameter(0)) + -8 * (number + 1)).word(invariant=True)


class Tensor:
    """A view inside a kernel. A vector's lanes run along the axis `along`."""

    def __init__(self, k: KernelBuilder, view: View) -> None:
        self.k, self.view = k, view
        self.element = stored_as(view.dtype)
        self.strides = [k.size(stride * view.dtype.itemsize) for stride in view.strides]
        self.start = None if view.storage.space == "counting" else k.pointer(view)
        self._indices = [Tensor(k, lookup.indices) for lookup in view.lookups]

    def at(self, *indices: Size) -> Pointer:
        """The address of an element, before any lookup."""
        assert self.start
        return self.start + sum(index * stride for index, stride in zip(indices, self.strides, strict=False))

    def load(self, indices: Sequence[Size], lanes: int, along: int = -1) -> Vector:
        stride = self.strides[along] if self.strides else 0
        if self.start is None:
            steps = [self.k.size(step) for step in self.view.strides]
            first = self.k.size(self.view.offset) + sum(i * s for i, s in zip(indices, steps, strict=True))
            return Vector.counting(self.k, first, steps[along] if steps else 0, lanes).cast(self.element)
        pointer, per_lane = self.at(*indices), []
        for lookup, tensor in zip(self.view.lookups, self._indices, strict=True):
            varies = lanes > 1 and lookup.indices.varies_along(along)
            found = self._checked(tensor.load(indices, lanes if varies else 1, along), lookup.bound)
            step = self.k.size(lookup.stride * self.element.itemsize)
            if varies:
                per_lane.append((found, step))
            else:
                pointer += found.lane(0) * step
        if not per_lane:
            return pointer.load(self.element, lanes, stride)
        offsets = [i * stride + sum(found.lane(i) * step for found, step in per_lane) for i in range(lanes)]
        return join([(pointer + offset).load(self.element, 1) for offset in offsets])

    def store(self, indices: Sequence[Size], value: Vector, along: int = -1) -> None:
        self.at(*indices).store(value, self.strides[along] if self.strides else None)

    def _checked(self, indices: Vector, bound: Dim) -> Vector:
        if indices.dtype == np.uint8 and isinstance(bound, int) and bound >= 256:
            return indices
        wide, limit = indices.cast(I64), Vector.counting(self.k, self.k.size(bound), 0, indices.lanes)
        wide = wide.binary("lt", 0).where(wide + limit, wide)
        self.k.leave_if(limit.bitcast(_U64).binary("le", wide.bitcast(_U64)).any(), Status.BAD_INDEX)
        return wide


def stored_as(dtype: DType) -> DType:
    """A type that vectors have, with the same bits."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")
