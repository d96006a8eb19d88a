"""Reads the launches that a run has recorded for one partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from nnjit.abi import Slot
from nnjit.devices.device import MOST_ELEMENTS
from nnjit.errors import BackendError

T = TypeVar("T")

_CALLS_PER_BATCH = 1024
FLOPS_PER_BATCH = 1 << 40
_SHAPES_KEPT = 64


class Record:
    """The first words of a call's record. From `PLACES` on, each address is a base word and an offset."""

    PLACES, ADDRESSES, STEP, KERNEL, GROUPS, FLOPS, SIZES = range(7)


class KernelInfo(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    checks: bool
    """Whether it also takes a word in which to report a bad index, and the number to put there."""
    maps: Sequence[Sequence[Any]] = ()
    """The fields of each `TensorMap` that it takes."""


class Call(NamedTuple):
    step: int
    kernel: KernelInfo
    groups: int
    places: tuple[tuple[int, int], ...]
    """For each address: the position of its base among the partition's, and the offset from that."""
    sizes: tuple[int, ...]


class Base(NamedTuple):
    """A buffer that a partition's kernels use."""

    word: int
    space: str
    nbytes_word: int

    def nbytes(self, words: Sequence[int]) -> int:
        return words[self.word + Slot.CAPACITY if self.space == "temporary" else self.nbytes_word]

    @property
    def is_written(self) -> bool:
        return self.space in ("temporary", "output")


class GpuPartition:
    """A launch step of an image's manifest."""

    def __init__(self, step: Mapping[str, Any]) -> None:
        self.kernels = [KernelInfo(*kernel) for kernel in step["kernels"]]
        self.checks = any(kernel.checks for kernel in self.kernels)
        self.bases = list({base[0]: Base(*base) for base in step["operands"]}.values())
        self._positions = {base.word: position for position, base in enumerate(self.bases)}
        self.entry: int = step.get("entry", 0)
        """Where CUDA's `dispatch` lies in the image's code."""
        self._extents: Sequence[int] = step["extents"]

    def check_extents(self, words: Sequence[int]) -> None:
        if (largest := max((words[word] for word in self._extents), default=0)) > MOST_ELEMENTS:
            raise BackendError(
                f"a tensor has {largest:,} elements, and a GPU kernel can index {MOST_ELEMENTS:,}. "
                "Use a smaller batch, or the 'cpu' backend."
            )

    def starts(self, row: Sequence[int]) -> list[list[int]]:
        """Return where each record starts, in batches. A run can stop between two, and most have one."""
        batches: list[list[int]] = []
        at = total = 0
        while at < len(row):
            if not batches or len(batches[-1]) >= _CALLS_PER_BATCH or total >= FLOPS_PER_BATCH:
                batches.append([])
                total = 0
            batches[-1].append(at)
            total += row[at + Record.FLOPS]
            at += row[at + Record.PLACES] + 2 * row[at + Record.ADDRESSES]
        return batches

    def _call_at(self, row: Sequence[int], at: int) -> Call:
        places, addresses, step, kernel, groups = row[at : at + Record.FLOPS]
        pairs = row[at + places : at + places + 2 * addresses]
        located = tuple(zip(map(self._positions.__getitem__, pairs[::2]), pairs[1::2], strict=True))
        return Call(step, self.kernels[kernel], groups, located, tuple(row[at + Record.SIZES : at + places]))

    def batches(self, records: bytes, words: Sequence[int]) -> list[list[Call]]:
        """Return the recorded calls."""
        self.check_extents(words)
        row = memoryview(records).cast("q").tolist()
        return [[self._call_at(row, at) for at in batch] for batch in self.starts(row)]


class Recent(Generic[T]):
    """What has been worked out for the last few lists of launches, which differ as the inputs' shapes do."""

    def __init__(self) -> None:
        self._known: dict[bytes, T] = {}

    def get(self, records: bytes, make: Callable[[], T]) -> T:
        if records not in self._known:
            if len(self._known) >= _SHAPES_KEPT:
                del self._known[next(iter(self._known))]
            self._known[records] = make()
        return self._known[records]
