"""A program at concrete sizes: the kernels that a driver must launch, with their arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.graph import dims
from nnjit.compiler.program import Address, Program, Repeat
from nnjit.devices.device import MOST_ELEMENTS
from nnjit.errors import BackendError, InputError

_CALLS_PER_BATCH = 1024
_FLOPS_PER_BATCH = 1 << 40


class KernelInfo(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    checks: bool
    """Whether it also takes a word in which to report a bad index, and the number to put there."""


class Place(NamedTuple):
    """`base` counts the inputs and outputs, then the arena, then the weights."""

    base: int
    offset: int


class Call(NamedTuple):
    step: int
    kernel: KernelInfo
    groups: int
    places: tuple[Place, ...]
    sizes: tuple[int, ...]
    flops: int


class Contents:
    """The parts of a program that `GpuCompiler.compile` made."""

    def __init__(self, program: Program) -> None:
        details, first_module = program.details, len(program.blobs) - program.details["modules"]
        self.program = program
        self.weights, self.modules = program.blobs[:first_module], program.blobs[first_module:]
        self.kernels = {info[0]: KernelInfo(*info) for info in details["kernels"]}
        self.checks = any(kernel.checks for kernel in self.kernels.values())
        self._inputs = len(details["inputs"])
        self._tensors = [dims.from_data(nbytes) for nbytes in (*details["inputs"], *details["outputs"])]
        self._extents = [dims.from_data(extent) for extent in details["extents"]]

    def agenda(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> Agenda:
        if (largest := max((dims.evaluate(n, sizes) for n in self._extents), default=0)) > MOST_ELEMENTS:
            raise BackendError(
                f"a tensor has {largest:,} elements, and a GPU kernel can index {MOST_ELEMENTS:,}. "
                "Use a smaller batch, or the 'cpu' backend."
            )
        program, batches, flops = self.program, list[list[Call]](), 0
        repeats = sorted(program.repeats, key=lambda repeat: (repeat.first, -repeat.last))
        for call in self._calls(range(len(program.steps)), repeats, sizes, offsets):
            if not batches or len(batches[-1]) >= _CALLS_PER_BATCH or flops >= _FLOPS_PER_BATCH:
                batches.append([])
                flops = 0
            batches[-1].append(call)
            flops += call.flops
        ends = (
            at + dims.evaluate(t.nbytes, sizes) for at, t in zip(offsets, program.temporaries, strict=True)
        )
        return Agenda(
            batches, [dims.evaluate(n, sizes) for n in self._tensors], self._inputs, max(ends, default=0)
        )

    def bad_index(self, culprit: int) -> InputError:
        """For the number that a kernel has reported, which is its step's plus one."""
        step = self.program.steps[culprit - 1]
        nodes = " or ".join(f"{origin.name!r} ({origin.op})" for origin in step.origins[:3])
        return InputError(f"an index is out of range in {nodes or step.label}")

    def _calls(
        self, steps: range, repeats: Sequence[Repeat], sizes: Mapping[str, int], offsets: Sequence[int]
    ) -> Iterator[Call]:
        """`repeats` are those within the steps, outer ones first."""
        value, index = functools.cache(functools.partial(dims.evaluate, values=sizes)), steps.start
        while index < steps.stop:
            if repeat := next((r for r in repeats if r.first == index), None):
                inner = [r for r in repeats if r is not repeat and r.first >= index and r.last <= repeat.last]
                for count in range(value(repeat.count)):
                    yield from self._calls(
                        range(index, repeat.last + 1), inner, {**sizes, repeat.counter: count}, offsets
                    )
                index = repeat.last + 1
                continue
            step = self.program.steps[index]
            if groups := value(step.tasks):
                places = tuple(self._place(x, value(x.offset), offsets) for x in step.addresses)
                arguments = tuple(map(value, step.sizes))
                yield Call(index, self.kernels[step.kernel], groups, places, arguments, value(step.flops))
            index += 1

    def _place(self, address: Address, offset: int, offsets: Sequence[int]) -> Place:
        arena = len(self._tensors)
        if address.space == "temporary":
            return Place(arena, offsets[address.index] + offset)
        first = {"input": 0, "output": self._inputs, "blob": arena + 1}[address.space]
        return Place(first + address.index, offset)


@dataclass(frozen=True)
class Agenda:
    batches: list[list[Call]]
    """A run can stop between two batches. Most runs have one."""
    tensor_bytes: list[int]
    """Of each input and output."""
    inputs: int
    arena_bytes: int
