"""How a product is cut among groups and threads: the candidates, and an estimate of each one's time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.backends.gpu.device import VECTOR_BYTES, WARP, Device
from nnjit.backends.gpu.kernels.scalars import is_narrow, summed_as
from nnjit.errors import BackendError
from nnjit.graph import Dim, DType, dims

RESULT_PADDING = 8
"""Added to each row of sums in shared memory, to spread the rows over the banks."""
_MOST_ROWS_PER_THREAD = 16  # Each costs the loader a few registers.
_REGISTERS_PER_UNIT = 1 << 16

# rows, columns, and the warps or threads down, across and along the depth
TENSOR_CORE_SHAPES = (
    *((256, 128, 4, 2, 1), (128, 128, 2, 2, 1), (128, 128, 2, 4, 1), (128, 96, 4, 2, 1), (128, 64, 2, 2, 1)),
    *((128, 64, 4, 2, 1), (64, 128, 2, 2, 1), (64, 128, 2, 4, 1), (64, 96, 2, 2, 1), (64, 64, 2, 2, 1)),
    *((64, 64, 2, 2, 2), (128, 32, 4, 1, 1), (128, 16, 4, 1, 1), (64, 32, 2, 2, 1), (64, 32, 2, 1, 4)),
    *((32, 64, 1, 2, 4), (32, 32, 2, 2, 1), (32, 32, 2, 1, 4), (32, 16, 2, 1, 4), (16, 32, 1, 2, 4)),
    (16, 16, 1, 1, 4),
)
PLAIN_SHAPES = (
    *(
        (128, 128, 16, 16, 1),
        (128, 64, 16, 16, 1),
        (64, 64, 16, 16, 1),
        (128, 16, 32, 4, 1),
        (64, 32, 16, 8, 1),
    ),
    *((32, 32, 8, 8, 4), (32, 32, 8, 8, 1), (16, 16, 4, 4, 8), (4, 32, 1, 16, 8), (16, 16, 4, 4, 1)),
)


class Problem(NamedTuple):
    """A product at typical sizes. `pieces` are the elements of one load from each operand."""

    dtype: DType
    batches: int
    rows: int
    columns: int
    depth: int
    pieces: tuple[int, int]
    is_depth_fixed: bool = True


@dataclass(frozen=True)
class Tiling:
    """A group computes `rows` by `columns` results, from tiles of `dtype` that hold `depth` at a time."""

    dtype: DType
    rows: int
    columns: int
    down: int
    across: int
    slices: int
    """With `down` and `across`: how warps, or else threads, share a tile's depth, rows and columns."""
    depth: int
    stages: int
    splits: int = 1
    """How many groups share the whole depth. A second kernel adds their sums."""

    @property
    def on_tensor_cores(self) -> bool:
        return is_narrow(self.dtype)

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices * (WARP if self.on_tensor_cores else 1)

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        sums = self.rows * self.columns * self.slices // self.threads * summed_as(self.dtype).itemsize // 4
        return min(255, 64 + sums * (1 if self.on_tensor_cores else 2))

    @property
    def resident(self) -> int:
        """How many groups the registers of one unit can hold."""
        return max(1, _REGISTERS_PER_UNIT // (self.threads * self.registers))

    @property
    def result_bytes(self) -> int:
        return self.slices * self.rows * (self.columns + RESULT_PADDING) * summed_as(self.dtype).itemsize

    @property
    def slot_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth * self.dtype.itemsize

    def steps(self, depth: Dim) -> Dim:
        return dims.ceil_div(depth, self.depth * self.splits)

    def slots(self, depth: Dim) -> int:
        steps = self.steps(depth)
        return max(1, min(steps, self.stages)) if isinstance(steps, int) else self.stages

    def shared_bytes(self, problem: Problem) -> int:
        slots = self.slots(problem.depth) if problem.is_depth_fixed else self.stages
        return max(self.result_bytes, slots * self.slot_bytes)


@functools.lru_cache(1024)
def choose_tiling(device: Device, problem: Problem) -> Tiling:
    tiling = min(candidates(device, problem), key=functools.partial(cycles, device, problem), default=None)
    if tiling is None:
        raise BackendError(f"the groups of {device.name} are too small for a product of {problem.dtype.name}")
    return tiling


def candidates(device: Device, problem: Problem) -> Iterator[Tiling]:
    dtype, is_tensor = problem.dtype, is_narrow(problem.dtype)
    least = 16 if is_tensor else VECTOR_BYTES // dtype.itemsize
    depths = (16, 32, 64, 128, 256) if is_tensor else (8, 16, 32, 64)
    stages = (3, 4, 6) if is_tensor else (3,) if device.has_warps else (2,)
    for shape, depth, stage in itertools.product(
        TENSOR_CORE_SHAPES if is_tensor else PLAIN_SHAPES, depths, stages
    ):
        whole = Tiling(dtype, *shape, depth, stage)
        if depth < least * whole.slices or not _can_load(whole, problem) or whole.threads > device.threads:
            continue
        if whole.threads < WARP if device.has_warps else whole.registers > 100:  # Others have fewer to spare.
            continue
        groups = _groups(whole, problem)
        for splits in (1, 2, 3, 4, 6, 8, 16):
            if splits > 1 and (groups * splits > 2 * device.units or problem.depth < 2 * depth * splits):
                break
            tiling = Tiling(dtype, *shape, depth, stage, splits)
            if tiling.shared_bytes(problem) <= device.shared_bytes:
                yield tiling


def cycles(device: Device, problem: Problem, tiling: Tiling) -> float:
    """An estimate, from the rates of a unit and the waits that its resident groups cannot hide."""
    t, steps = tiling, int(tiling.steps(problem.depth))
    each = -(-_groups(t, problem) // device.units)
    resident = max(1, min(each, t.resident, device.shared_bytes // t.shared_bytes(problem)))
    loading = t.slot_bytes / 40
    arithmetic = t.rows * t.columns * t.depth / (1300 if t.on_tensor_cores else 100)
    reading = (
        (t.rows * t.across + t.columns * t.down)
        * t.depth
        * t.dtype.itemsize
        / (128 if t.on_tensor_cores else 512)
    )
    step = max(loading, arithmetic, reading) + 0.3 * (loading + arithmetic + reading)
    work = steps * step + t.rows * t.columns * (t.slices + 2) / 30
    serial = t.rows * t.columns * t.depth / t.threads * (1 / 4 if t.on_tensor_cores else 2)
    waits = 1500 + steps * (80 + serial + (700 / (t.stages - 1) if steps >= t.stages else 0))
    adding = 3000 + problem.batches * problem.rows * problem.columns * t.splits / 500 if t.splits > 1 else 0
    return each * work + -(-each // resident) * waits + adding


def _groups(tiling: Tiling, problem: Problem) -> int:
    tiles = -(-problem.rows // tiling.rows) * -(-problem.columns // tiling.columns)
    return problem.batches * tiles * tiling.splits


def _can_load(tiling: Tiling, problem: Problem) -> bool:
    """Whether the threads cover a tile in a few whole passes."""
    for rows, piece in zip((tiling.rows, tiling.columns), problem.pieces, strict=True):
        at_once = tiling.threads * piece // tiling.depth
        if not at_once or (at_once < rows and rows % at_once) or rows > at_once * _MOST_ROWS_PER_THREAD:
            return False
    return True
