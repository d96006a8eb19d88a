"""Views inside a kernel: loads and stores of several lanes, and the epilogue that ends every kernel."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Index, all_of, common_width, unravel
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.shortcuts import shorten
from nnjit.compiler.graph import Array, Dim, DType
from nnjit.compiler.ops.maths import expand
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES, Device

Lanes: TypeAlias = list[str]
"""A C expression for each of several neighbouring elements."""

MOST_LANES = 8
WORD = np.dtype(np.uint32)


class Tensor:
    """Each index runs over a group of axes, whose lengths are `ranks`. Lanes run along the group `along`.

    The number of lanes must divide the size of that group's last axis, and the index into it.
    """

    def __init__(self, k: Kernel, view: View, ranks: Sequence[int] | None = None, along: int = -1) -> None:
        ranks = [1] * view.rank if ranks is None else ranks
        self.k, self.view, self.along = k, view, along % len(ranks)
        ends = list(itertools.accumulate(ranks))
        self._runs = [even_runs(view, range(end - rank, end)) for rank, end in zip(ranks, ends, strict=True)]
        self._axis = ends[along] - 1 if ranks[along] else None
        self._indices = [Tensor(k, lookup.indices, ranks, along) for lookup in view.lookups]

    def varies_in(self, group: int) -> bool:
        return any(stride != 0 for _, stride in self._runs[group]) or any(
            x.varies_in(group) for x in self._indices
        )

    def offset(self, indices: Sequence[Index]) -> Index:
        """In elements, before any lookup."""
        total: Index = 0
        for index, runs in zip(indices, self._runs, strict=True):
            digits = [index] if len(runs) == 1 else unravel(index, [self.k.size(size) for size, _ in runs])
            for digit, (_, stride) in zip(digits, runs, strict=True):
                total += digit * self.k.size(stride)
        return total

    def load(self, indices: Sequence[Index], lanes: int = 1, valid: str = "", fill: float = 0) -> Lanes:
        """Where `valid` does not hold, nothing is read and the lanes are `fill`."""
        view, k = self.view, self.k
        if lanes > 1 and (self._axis is None or not view.varies_along(self._axis)):
            return self.load(indices, 1, valid, fill) * lanes
        if lanes > 1 and self._axis is not None and not self._has_even_steps(self._axis):
            return [self.load(self._moved(indices, lane), 1, valid, fill)[0] for lane in range(lanes)]
        offset = self.offset(indices)
        if view.storage.space == "counting":
            return [f"({scalars.computed_type(view.dtype)})({k.wide_size(view.offset)} + {offset})"]
        for lookup, tensor in zip(view.lookups, self._indices, strict=True):
            found, is_inside = k.checked(tensor.load(indices, 1, valid)[0], lookup.bound, valid)
            offset, valid = offset + found * k.size(lookup.stride), all_of(valid, is_inside)
        return self.load_at(k.index(offset), lanes, valid, fill)

    def load_at(self, offset: Index, lanes: int, valid: str = "", fill: float = 0) -> Lanes:
        width, pointer = widest_access(self.view, self._axis, lanes), self.k.pointer(self.view)
        places = [f"{pointer} + {offset + self._step() * lane}" for lane in range(0, lanes, width)]
        return [x for place in places for x in load(self.k, self.view.dtype, place, width, valid, fill)]

    def store(self, indices: Sequence[Index], values: Lanes) -> None:
        width, pointer = widest_access(self.view, self._axis, len(values)), self.k.pointer(self.view)
        offset = self.k.index(self.offset(indices))
        for lane in range(0, len(values), width):
            place = f"{pointer} + {offset + self._step() * lane}"
            store(self.k, self.view.dtype, place, values[lane : lane + width])

    def _step(self) -> Index:
        return 0 if self._axis is None else self.k.size(self.view.strides[self._axis])

    def _has_even_steps(self, axis: int) -> bool:
        view = self.view
        return view.storage.space != "counting" and not any(
            x.indices.varies_along(axis) for x in view.lookups
        )

    def _moved(self, indices: Sequence[Index], lane: int) -> list[Index]:
        return [index + lane * (group == self.along) for group, index in enumerate(indices)]


def finished_at_once(epilogue: Epilogue) -> int:
    """How many results along the last axis."""
    return common_width(lanes_for(epilogue.target.dtype), epilogue.target.shape[-1])


def spell_out(device: Device, epilogue: Epilogue) -> list[tuple[Term, View]]:
    """Return each of the epilogue's terms in the functions that kernels have, with its target."""
    dtype = epilogue.target.dtype
    is_short = device.has_warps and dtype.itemsize <= 2
    results = filter(None, [(epilogue.term, epilogue.target), epilogue.twin])
    return [(expand(shorten(term, dtype) if is_short else term), view) for term, view in results]


class Writer:
    """An epilogue in a kernel. Fetching comes apart from finishing, so that other work can hide its wait.

    Its `lanes`, and the last of all indices, count sums, of which a result may take two.
    """

    def __init__(
        self, k: Kernel, epilogue: Epilogue, lanes: int, ranks: Sequence[int] | None = None, sums: int = 1
    ) -> None:
        self.k, self.lanes, self._sums = k, lanes, sums
        self._results = [(term, Tensor(k, view, ranks)) for term, view in spell_out(k.device, epilogue)]
        self.operands = [Tensor(k, x, ranks) for x in epilogue.operands]

    def fetch(self, indices: Sequence[Index]) -> list[Lanes]:
        return [self.fetch_one(operand, indices) for operand in self.operands]

    def fetch_one(self, operand: Tensor, indices: Sequence[Index]) -> Lanes:
        return operand.load([*indices[:-1], indices[-1] // self._sums], self.lanes // self._sums)

    def finish(self, indices: Sequence[Index], results: Lanes, fetched: Sequence[Lanes]) -> Lanes:
        """Store the results, and return those of the first target before they were rounded."""
        if self._sums == 2:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [f"((u64)BITCAST(u32, {high}) << 32 | BITCAST(u32, {low}))" for low, high in pairs]
        inputs, values = [results, *fetched], dict[Term, Lanes]()
        for term, target in self._results:
            leaves = {leaf: inputs[leaf.value] for leaf in scalars.leaves_of(term)}
            values[term] = values.get(term) or evaluate(self.k, term, leaves, len(results))
            target.store([*indices[:-1], indices[-1] // self._sums], values[term])
        return values[self._results[0][0]]


def evaluate(k: Kernel, term: Term, leaves: Mapping[Term, Lanes], lanes: int) -> Lanes:
    """An expanded term in each lane."""
    if term in leaves:
        return leaves[term]
    type, rest = scalars.define(term, list(leaves))
    function = k.function(type, rest)
    calls = (f"{function}({', '.join(x[lane] for x in leaves.values())})" for lane in range(lanes))
    return [k.variable(f"const {type}", call) for call in calls]


def lanes_for(dtype: DType) -> int:
    return min(MOST_LANES, VECTOR_BYTES // dtype.itemsize)


def widest_access(view: View, axis: int | None, lanes: int = MOST_LANES) -> int:
    """How many of `lanes` along `axis` one aligned access can move."""
    if axis is None or view.strides[axis] != 1:
        return 1
    strides = [stride for other, stride in enumerate(view.strides) if other != axis % view.rank]
    strides += [lookup.stride for lookup in view.lookups]
    return common_width(
        min(lanes, VECTOR_BYTES // view.dtype.itemsize), view.shape[axis], view.offset, *strides
    )


def load(k: Kernel, dtype: DType, pointer: str, width: int, valid: str = "", fill: float = 0) -> Lanes:
    """One access to global or shared memory."""
    type, blank = scalars.stored_type(dtype), scalars.stored_literal(fill, dtype)
    if k.device.has_warps and dtype.itemsize == 1 and width >= 4:  # Each byte would take a register at once.
        words = load(k, WORD, f"(const u32*)({pointer})", width // 4, valid, four_times(fill))
        return [f"({type})({word} >> {shift})" for word in words for shift in range(0, 32, 8)]
    if width == 1:
        lanes = [
            k.variable(f"const {type}", f"{valid} ? *({pointer}) : {blank}" if valid else f"*({pointer})")
        ]
    else:
        loaded, blanks = f"LOAD({type}, {width}, {pointer})", ", ".join([blank] * width)
        vector = k.variable(
            f"VECTOR({type}, {width})", f"MAKE({type}, {width}, {blanks})" if valid else loaded
        )
        if valid:
            k.line(f"if ({valid}) {vector} = {loaded};")
        lanes = [f"LANE({vector}, {lane})" for lane in range(width)]
    return [scalars.from_stored(lane, dtype) for lane in lanes]


def constant_of(view: View) -> Array:
    """Return the elements of a view of a constant."""
    content = view.storage.content
    assert content is not None and view.is_memory
    bits, strides = (
        content.view(f"u{content.itemsize}").ravel(),
        [int(n) * content.itemsize for n in view.strides],
    )
    return np.lib.stride_tricks.as_strided(bits[int(view.offset) :], [*map(int, view.shape)], strides).view(
        content.dtype
    )


def four_times(byte: float) -> int:
    """Return the word whose bytes all have this value."""
    return int(byte) % 256 * 0x01010101


def store(k: Kernel, dtype: DType, pointer: str, values: Lanes) -> None:
    """One access to global or shared memory."""
    type, stored = scalars.stored_type(dtype), [scalars.to_stored(value, dtype) for value in values]
    if k.device.has_warps and scalars.is_narrow(dtype) and len(values) > 1:  # One instruction rounds two.
        type, pointer = "u32", f"(u32*)({pointer})"
        stored = [f"pair_{dtype.name}({a}, {b})" for a, b in zip(values[::2], values[1::2], strict=True)]
    if (width := len(stored)) == 1:
        k.line(f"*({pointer}) = {stored[0]};")
    else:
        k.line(f"STORE({type}, {width}, {pointer}, MAKE({type}, {width}, {', '.join(stored)}));")


def even_runs(view: View, axes: range) -> list[tuple[Dim, Dim]]:
    """The size and stride of each evenly spaced run of `axes`, outermost first."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in ((view.shape[axis], view.strides[axis]) for axis in axes):
        if runs and size != 1 and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    return runs
