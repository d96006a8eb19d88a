"""The inside of one step's function: how views and symbolic sizes become addresses and integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit.abi import Status, Word
from nnjit.compiler.graph import Dim, DType, Expr, Origin, TensorType, dims
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size, divide, equals, larger, less, of_atom, smaller
from nnjit.compiler.llvm.memory import Pointer, Words, has_masks
from nnjit.compiler.llvm.shuffles import can_pick, fold, join, pick
from nnjit.compiler.llvm.vector import BOOL, F32, I32, I64, Vector
from nnjit.compiler.views import Lookup, Storage, View
from nnjit.host import Caches, Target
from nnjit.types import Precision

LINE = 64
_VECTORS_PICKED_FROM = 4
LONGEST_TASK = 20_000_000
"""In cycles. A run pauses only between tasks."""
_CYCLES_PER_TASK = 20_000
_BYTE, _U64 = np.dtype(np.uint8), np.dtype(np.uint64)


class Machine(NamedTuple):
    """All that tuning may depend on, beside shapes."""

    target: Target
    caches: Caches
    precision: Precision | None = None

    @property
    def near_bytes(self) -> int:
        """The largest tensor that stays in a core's own cache."""
        return self.caches.l2 // 2


class KernelBuilder(IRBuilder):
    """A function of (arguments, words, task, scratch), with the calling convention in `compiler.builtins`.

    Addresses and sizes come through the arguments, so layers of equal shape share their code.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.target, 4)
        self.machine = machine
        self.task = self.parameter(2)
        self.addresses: dict[tuple[Storage, Dim], int] = {}
        self.sizes: dict[Dim, int] = {}
        self.gathers: dict[Origin, int] = {}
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
        return self.digits(self.task, counts)

    def digits(self, rest: Size, counts: Sequence[Dim]) -> list[Size]:
        """Return the indices of an item in an array of shape `counts`, from its number."""
        indices: list[Size] = []
        for position, count in reversed(list(enumerate(counts))):
            if count == 1 or all(outer == 1 for outer in counts[:position]):
                indices.append(0 if count == 1 else rest)
            else:
                rest, index = divide(rest, self.size(count))
                indices.append(index)
        return indices[::-1]

    def task_range(self, count: Dim, cycles: Dim) -> tuple[Size, Size, Dim]:
        """Return the start and end of this task's share of `count` items, and the number of tasks.

        One item takes about `cycles`.
        """
        each = _CYCLES_PER_TASK // dims.maximum(cycles, 1) + 1
        start = self.task * self.size(each)
        return start, smaller(start + self.size(each), self.size(count)), dims.ceil_div(count, each)

    def scratch(self, nbytes: Dim) -> Storage:
        """Memory of the thread that runs the task."""
        storage = Storage("scratch", nbytes)
        self._scratch[storage] = self.scratch_bytes
        self.scratch_bytes += dims.round_up(nbytes, LINE)
        return storage

    def scratch_tensor(self, dtype: DType, *shape: Dim) -> Tensor:
        type = TensorType(dtype, shape)
        return Tensor(self, View.dense(self.scratch(type.nbytes), type))

    def is_far(self, view: View) -> bool:
        """Whether it is part of a tensor too large to be in the core's own cache."""
        return view.storage.space != "scratch" and dims.example(view.storage.nbytes) > self.machine.near_bytes

    def pointer(self, view: View) -> Pointer:
        offset = view.offset * view.dtype.itemsize
        if view.storage.space == "scratch":
            return Pointer.to(self.parameter(3)) + self.size(self._scratch[view.storage] + offset)
        names = dims.symbols_in([offset])
        fixed = dims.evaluate(
            offset, {name: 0 if name in self._locals else dims.symbol(name) for name in names}
        )
        number = 2 * self.addresses.setdefault((view.storage, fixed), len(self.addresses))
        start = self._argument(number) + self._argument(number + 1)
        return Pointer.to(self.variable(start)) + self.size(offset - fixed)

    def checked_index(self, indices: Vector, lookup: Lookup) -> Vector:
        """Return the indices, counted from the start. One that is out of range ends the run."""
        bound = lookup.bound
        if indices.dtype == np.uint8 and isinstance(bound, int) and bound >= 256:
            return indices
        wide, limit = indices.cast(I64), Vector.counting(self, self.size(bound), 0, indices.lanes)

        def is_outside(x: Vector) -> Vector:
            return limit.bitcast(_U64).binary("le", x.bitcast(_U64))

        with self.rarely(is_outside(wide).any(), wrapped := [wide]):
            wrapped[0] = wide.binary("lt", 0).where(wide + limit, wide)
            self.refuse_index(is_outside(wrapped[0]), wide, lookup)
        return wrapped[0]

    def refuse_index(self, is_bad: Vector, indices: Vector, lookup: Lookup) -> None:
        """End the run if any lane of `is_bad` is set, and tell it one such index."""
        with self.when(is_bad.any()):
            words, lowest = Words(self.parameter(1)), np.iinfo(np.int64).min
            culprit = fold(is_bad.where(indices, lowest), lambda a, b: a.extreme("max", b)).lane(0)
            details = (
                self.gathers.setdefault(lookup.origin, len(self.gathers)),
                culprit,
                self.size(lookup.bound),
            )
            for number, detail in enumerate(details):
                words[Word.DETAILS + number] = detail
            self.leave_if(True, Status.BAD_INDEX)

    def _argument(self, index: int) -> Size:
        """Return the word whose number is this argument."""
        number = (Pointer.to(self.parameter(0)) + 8 * index).word(invariant=True)
        return (Pointer.to(self.parameter(1)) + number * 8).word(invariant=True)

    def _atom(self, atom: dims.Atom) -> Size:
        """What is the same for all tasks comes as an argument, so that none divides for it."""
        if self._locals.keys().isdisjoint((dim := Expr({(atom,): 1})).symbols):
            return self._argument(-1 - self.sizes.setdefault(dim, len(self.sizes)))
        if atom.kind == "symbol":
            return self._locals[atom.text]
        a, b = map(self.size, atom.operands)
        return of_atom(atom.kind, a, b)


class Tensor:
    """A view inside a kernel. A vector's lanes run along the axis `along`.

    Where an access has a count of `used` lanes, it touches no element beyond them.
    """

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

    def looked_up(self, *indices: Size) -> Pointer:
        """Return the address of an element, after its lookups."""
        pointer = self.at(*indices)
        for lookup, tensor in zip(self.view.lookups, self._indices, strict=True):
            found = self.k.checked_index(tensor.load(indices, 1), lookup)
            pointer += found.lane(0) * self.k.size(lookup.stride * self.element.itemsize)
        return pointer

    def load(self, indices: Sequence[Size], lanes: int, along: int = -1, used: Size | None = None) -> Vector:
        if used is not None and self.start and self.view.varies_along(along):
            return self._load_first(indices, lanes, along, used)
        if self.start is None:
            steps = [self.k.size(step) for step in self.view.strides]
            first = self.k.size(self.view.offset) + sum(i * s for i, s in zip(indices, steps, strict=True))
            return Vector.counting(self.k, first, steps[along] if steps else 0, lanes).cast(self.element)
        if (
            self.view.lookups
            and self.view.gathers_from_run(along)
            and can_pick(self.k.target, self.element, lanes)
        ):
            return self._load_from_run(indices, lanes, along)
        return self._load_singly(indices, lanes, along)

    def _load_from_run(self, indices: Sequence[Size], lanes: int, along: int) -> Vector:
        """Indices that lie close together, as a resize's do, pick from a few whole vectors."""
        k, each, parts = self.k, self.k.target.lanes, []
        for first in range(0, lanes, each):
            place = list(indices)
            place[along] += first
            pointer, window = self.at(*place), _VECTORS_PICKED_FROM * each
            for lookup, tensor in zip(self.view.lookups, self._indices, strict=True):
                if lookup.indices.varies_along(along):
                    found, bound = tensor.load(place, each, along).cast(I64), k.size(lookup.bound)
                else:
                    index = k.checked_index(tensor.load(place, 1), lookup).lane(0)
                    pointer += index * k.size(lookup.stride * self.element.itemsize)
            start = larger(smaller(found.lane(0), bound - window), 0)
            steps = (found - Vector.counting(k, start, 0, each)).bitcast(_U64)
            reach = Vector.counting(k, k.select(less(bound, window), 0, window), 0, each).bitcast(_U64)
            is_spread = k.select(reach.binary("le", steps).any(), 1, 0)
            with k.when(equals(is_spread, 1), part := [k.full(0, self.element, each)]):
                part[0] = self._load_singly(place, each, along)
            with k.when(equals(is_spread, 0), part):
                run = [(pointer + (start + i) * 4).load(F32, each) for i in range(0, window, each)]
                part[0] = pick(run, steps.cast(I32)).bitcast(self.element)
            parts += part
        return join(parts)

    def _load_singly(self, indices: Sequence[Size], lanes: int, along: int) -> Vector:
        pointer, stride, per_lane = self.at(*indices), self.strides[along] if self.strides else 0, []
        for lookup, tensor in zip(self.view.lookups, self._indices, strict=True):
            varies = lanes > 1 and lookup.indices.varies_along(along)
            found = self.k.checked_index(tensor.load(indices, lanes if varies else 1, along), lookup)
            step = self.k.size(lookup.stride * self.element.itemsize)
            if varies:
                per_lane.append((found, step))
            else:
                pointer += found.lane(0) * step
        if not per_lane:
            return pointer.load(self.element, lanes, stride)
        offsets = [i * stride + sum(found.lane(i) * step for found, step in per_lane) for i in range(lanes)]
        return join([(pointer + offset).load(self.element, 1) for offset in offsets])

    def store(
        self, indices: Sequence[Size], value: Vector, along: int = -1, used: Size | None = None
    ) -> None:
        k, pointer, stride = self.k, self.at(*indices), self.strides[along] if self.strides else 0
        if used is None:
            pointer.store(value, stride)
        elif self._takes_masks(along):
            pointer.store_first(value.cast(_BYTE) if value.dtype == BOOL else value, used)
        else:
            (slot := k.stack(value.lanes * value.dtype.itemsize)).store(value)
            with k.loop(0, used) as lane:
                (pointer + lane * stride).store((slot + lane * value.dtype.itemsize).load(value.dtype, 1))

    def _load_first(self, indices: Sequence[Size], lanes: int, along: int, used: Size) -> Vector:
        k, element = self.k, _BYTE if self.element == BOOL else self.element
        if self._takes_masks(along):
            return self.looked_up(*indices).load_first(element, lanes, used).cast(self.element)
        (slot := k.stack(lanes * element.itemsize)).store(k.full(0, element, lanes))
        with k.loop(0, used) as lane:
            place = list(indices)
            place[along] += lane
            (slot + lane * element.itemsize).store(self.load(place, 1, along))
        return slot.load(self.element, lanes)

    def _takes_masks(self, along: int) -> bool:
        is_gathered = any(lookup.indices.varies_along(along) for lookup in self.view.lookups)
        return self.view.strides[along] == 1 and not is_gathered and has_masks(self.k.target, self.element)


def stored_as(dtype: DType) -> DType:
    """A type that vectors have, with the same bits."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")
