"""How a matmul is cut among groups and threads: the candidates, and an estimate of each one's time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from nnjit.compiler.gpu.scalars import is_narrow, summed_as
from nnjit.compiler.graph import Dim, DType, dims
from nnjit.devices.device import VECTOR_BYTES, WARP, Device
from nnjit.errors import BackendError

RESULT_PADDING = 8
"""Added to each row of sums in shared memory, to spread the rows over the banks."""
_MOST_ROWS_PER_THREAD = 16  # Each costs the loader a few registers.
_REGISTERS_PER_UNIT = 1 << 16

TileShape: TypeAlias = tuple[int, int, int, int, int]
"""Rows, columns, and the warps or threads down, across and along the depth."""
WARP_GROUP_SHAPES = (
    (256, 64, 8, 1, 1), (192, 192, 12, 1, 1), (192, 96, 12, 1, 1), (128, 256, 8, 1, 1), (128, 192, 8, 1, 1),
    (128, 128, 8, 1, 1), (128, 128, 4, 1, 1), (128, 96, 8, 1, 1), (128, 64, 8, 1, 1), (64, 192, 4, 1, 1),
    (64, 128, 4, 1, 1), (128, 64, 4, 1, 1), (64, 96, 4, 1, 1), (64, 64, 4, 1, 1), (64, 32, 4, 1, 1),
)  # fmt: skip
WARP_SHAPES = (
    (128, 128, 2, 2, 1), (128, 128, 2, 4, 1), (128, 96, 4, 2, 1), (128, 64, 2, 2, 1), (128, 48, 4, 1, 1),
    (128, 32, 4, 1, 1), (128, 16, 4, 1, 1), (64, 128, 2, 2, 1), (64, 96, 2, 2, 1), (64, 64, 2, 2, 1),
    (64, 32, 2, 2, 1), (64, 32, 2, 1, 4), (32, 64, 1, 2, 4), (32, 32, 2, 2, 1), (32, 32, 2, 1, 4),
    (16, 32, 1, 2, 4), (16, 16, 1, 1, 4),
)  # fmt: skip
PLAIN_SHAPES = (
    (128, 128, 16, 16, 1), (128, 64, 16, 16, 1), (128, 16, 32, 4, 1), (64, 64, 16, 16, 1), (64, 32, 16, 8, 1),
    (32, 32, 8, 8, 4), (32, 32, 8, 8, 1), (16, 16, 4, 4, 8), (16, 16, 4, 4, 1), (4, 32, 1, 16, 8),
)  # fmt: skip


class _Costs(NamedTuple):
    """A unit's cycles for a multiply-add and for a read of shared memory, and a thread's for the first."""

    product: float
    read: float
    latency: float


_PLAIN = _Costs(0.002, 0.012, 1.5)
_WARP = _Costs(0.000027, 0.018, 0.057)
_WARP_GROUP = _Costs(0.00042, 0.008, 0.00065)


class Problem(NamedTuple):
    """A matmul at typical sizes. `pieces` are the elements of one load from each operand."""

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
    in_warp_groups: bool = False

    @property
    def on_tensor_cores(self) -> bool:
        return is_narrow(self.dtype)

    @property
    def ends_in_registers(self) -> bool:
        return self.on_tensor_cores and self.slices == 1

    @property
    def lag(self) -> int:
        """How many steps' products may still be running when the next step begins."""
        return int(self.in_warp_groups and self.stages > 3)

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices * (WARP if self.on_tensor_cores else 1)

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        sums = self.rows * self.columns * self.slices // self.threads * summed_as(self.dtype).itemsize // 4
        return min(255, (52 if self.in_warp_groups else 64) + sums * (1 if self.on_tensor_cores else 2))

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
        return max(0 if self.ends_in_registers else self.result_bytes, slots * self.slot_bytes)


@functools.lru_cache(1024)
def choose_tiling(device: Device, problem: Problem) -> Tiling:
    tiling = min(candidates(device, problem), key=functools.partial(cycles, device, problem), default=None)
    if tiling is None:
        raise BackendError(f"the groups of {device.name} are too small for a product of {problem.dtype.name}")
    return tiling


def candidates(device: Device, problem: Problem) -> Iterator[Tiling]:
    for whole in _unsplit(device, problem.dtype):
        is_too_big = whole.threads > device.threads or (whole.registers > 100 and not device.has_warps)
        if is_too_big or (device.has_warps and whole.threads < WARP) or not _can_load(whole, problem):
            continue
        for splits in (1, 2, 3, 4, 6, 8, 16):
            tiling = replace(whole, splits=splits)
            if splits > 1 and (
                _groups(tiling, problem) > 2 * device.units or problem.depth < 2 * whole.depth * splits
            ):
                break
            if tiling.shared_bytes(problem) <= device.shared_bytes:
                yield tiling


@functools.cache
def _unsplit(device: Device, dtype: DType) -> list[Tiling]:
    def combine(
        shapes: Sequence[TileShape], depths: Sequence[int], stages: Sequence[int], least: int
    ) -> list[Tiling]:
        choices = itertools.product(shapes, depths, stages)
        return [Tiling(dtype, *shape, depth, n) for shape, depth, n in choices if depth >= least * shape[-1]]

    if not is_narrow(dtype):
        return combine(PLAIN_SHAPES, (8, 16, 32, 64), [2 + device.has_warps], VECTOR_BYTES // dtype.itemsize)
    grouped = combine(WARP_GROUP_SHAPES, (32, 64), (3, 4, 6), 16) * device.has_warp_groups
    return combine(WARP_SHAPES, (16, 32, 64, 128, 256), (3, 4, 6), 16) + [
        replace(x, in_warp_groups=True) for x in grouped
    ]


def cycles(device: Device, problem: Problem, tiling: Tiling) -> float:
    """An estimate: the work of a unit's groups, and the waits that each wave of them cannot hide.

    The constants are fitted to the times of many tilings of many matmuls on an H100.
    """
    t, steps, area = tiling, int(tiling.steps(problem.depth)), tiling.rows * tiling.columns
    costs = _WARP_GROUP if t.in_warp_groups else _WARP if t.on_tensor_cores else _PLAIN
    pieces = (t.rows / problem.pieces[0] + t.columns / problem.pieces[1]) * t.depth
    lines = (t.rows + t.columns) * -(-t.depth * t.dtype.itemsize // 128)
    reads = (t.rows * t.across + t.columns * t.down / (4 if t.in_warp_groups else 1)) * t.depth
    loading, multiplying = 0.047 * pieces + 0.98 * lines, area * t.depth * costs.product + reads * costs.read
    finishing = area * (0.068 + (0 if t.ends_in_registers else 0.11 * t.slices))
    work = 37 + steps * (max(loading, multiplying) + 0.51 * min(loading, multiplying)) + finishing

    refilling = 250 / (t.stages - 1 - t.lag) if steps > t.stages else 0
    waits = 1800 + steps * (49 + refilling) + area / t.threads * (8.4 + steps * t.depth * costs.latency)
    adding = (
        1700 + 0.0023 * problem.batches * problem.rows * problem.columns * t.splits if t.splits > 1 else 0
    )

    each = -(-_groups(t, problem) // device.units)
    resident = max(1, min(t.resident, device.shared_bytes // t.shared_bytes(problem)))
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
