"""How a matmul is cut among groups and threads: the candidates, and an estimate of each one's time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.gpu.pipeline import BARRIER_BYTES, WARP_GROUP, consumer_registers
from nnjit.compiler.gpu.scalars import summed_as
from nnjit.compiler.graph import Array, Dim, DType, dims
from nnjit.devices.device import VECTOR_BYTES, WARP, Device
from nnjit.devices.tensor_map import ROW_BYTES
from nnjit.errors import BackendError

RESULT_PADDING = 8
"""Added to each row of sums in shared memory, to spread the rows over the banks."""
_MOST_ROWS_PER_THREAD = 16  # Each costs the loader a few registers.
_REGISTERS_PER_UNIT = 1 << 16
_WORKING_REGISTERS = 32
"""What a consumer needs beside its sums."""
_MOST_STAGES = 8
_SAMPLED_ROWS = [16, 32, *(factor << bits for bits in range(5, 18) for factor in (2, 3))]
_MOST_KERNELS, _TOLERATED_LOSS = 5, 0.1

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
PERSISTENT_SHAPES = (
    (256, 192, 8, 1), (256, 176, 8, 1), (256, 128, 8, 1), (256, 64, 8, 1), (192, 192, 12, 1),
    (192, 128, 12, 1), (128, 256, 8, 1), (128, 224, 8, 1), (128, 192, 8, 1), (128, 160, 8, 1),
    (128, 128, 8, 1), (128, 96, 8, 1), (128, 192, 4, 2), (128, 176, 4, 2), (128, 160, 4, 2), (128, 128, 4, 2),
    (128, 96, 4, 2), (128, 64, 4, 2), (64, 192, 4, 2), (64, 128, 4, 2), (64, 96, 4, 2), (64, 64, 4, 2),
    (64, 32, 4, 2),
)  # fmt: skip
"""Rows, columns, the warps of a team, and the teams."""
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
    is_mapped: bool = False
    """Whether the copy engine can read both operands."""
    has_windows: bool = False
    operations: int = 0
    """Of the epilogue, for each result."""
    residuals: float = 0
    """What the epilogue reads beside each sum, and writes beyond one result, in elements of `dtype`."""
    may_split: bool = True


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
    teams: int = 0
    """Unless it is 0, the groups are persistent, and so many teams of warps take their tiles in turn."""
    cluster: int = 1
    """How many groups side by side share the loads of their left tiles."""

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype.itemsize <= 2

    @property
    def right_dtype(self) -> DType:
        return np.dtype(np.int8) if self.dtype == np.uint8 else self.dtype

    @property
    def ends_in_registers(self) -> bool:
        return self.on_tensor_cores and self.slices == 1

    @property
    def lag(self) -> int:
        """How many steps' products may still be running when the next step begins."""
        return int(self.in_warp_groups and self.stages > 3)

    @property
    def threads(self) -> int:
        """How many work on one tile."""
        return self.down * self.across * self.slices * (WARP if self.on_tensor_cores else 1)

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        sums = self.rows * self.columns * self.slices // self.threads * summed_as(self.dtype).itemsize // 4
        return min(255, (52 if self.in_warp_groups else 64) + sums * (1 if self.on_tensor_cores else 2))

    @property
    def spare_registers(self) -> int:
        """How many of a thread's may hold the epilogue's operands meanwhile."""
        most = consumer_registers(self.teams * self.threads // WARP_GROUP) if self.teams else 0
        return max(0, most - _WORKING_REGISTERS - self.rows * self.columns // self.threads)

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


@functools.lru_cache(1024)
def tilings_by_rows(device: Device, problem: Problem) -> list[tuple[int, Tiling]]:
    """Return the tilings for any multiple of the problem's rows, each with the fewest rows that it serves.

    Each kernel costs time to compile, so one is added only while it saves a good part of some size's time.
    """
    samples = [rows for rows in _SAMPLED_ROWS if rows >= problem.rows] or [problem.rows]
    problems = [problem._replace(rows=rows) for rows in samples]
    best = [choose_tiling(device, x) for x in problems[::2]]
    times = {t: np.array([max(cycles(device, x, t), 1) for x in problems]) for t in best}
    least, chosen = np.min([*times.values()], 0), list[Tiling]()

    def losses(*more: Tiling) -> Array:
        return np.asarray(np.min([times[t] for t in (*chosen, *more)], 0) / least - 1)

    while not chosen or (len(chosen) < _MOST_KERNELS and losses().max() > _TOLERATED_LOSS):
        chosen.append(min(times, key=lambda t: float(np.square(losses(t)).sum())))
    ranges: list[tuple[int, Tiling]] = []
    for i, before in enumerate([0, *samples[:-1]]):
        tiling = min(chosen, key=lambda t: times[t][i])
        if not ranges or times[ranges[-1][1]][i] > times[tiling][i] * (1 + _TOLERATED_LOSS / 4):
            ranges.append((before + 1, tiling))
    return ranges


def candidates(device: Device, problem: Problem) -> Iterator[Tiling]:
    is_thin = (
        problem.depth * problem.dtype.itemsize <= ROW_BYTES or problem.columns <= 32
    )  # Memory bounds it.
    if device.has_warp_groups and problem.is_mapped and problem.dtype.itemsize <= 2 and not is_thin:
        yield from _persistent(device, problem.dtype)
    for whole in _unsplit(device, problem.dtype):
        is_too_big = whole.threads > device.threads or (whole.registers > 100 and not device.has_warps)
        if is_too_big or (device.has_warps and whole.threads < WARP) or not _can_load(whole, problem):
            continue
        for splits in (1, 2, 3, 4, 6, 8, 16) if problem.may_split else (1,):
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

    chunk = VECTOR_BYTES // dtype.itemsize
    if dtype.itemsize > 2:
        return combine(PLAIN_SHAPES, (8, 16, 32, 64), [2 + device.has_warps], chunk)
    depths = [chunk << n for n in range(1, 6)]
    grouped = combine(WARP_GROUP_SHAPES, depths[1:3], (3, 4, 6), 2 * chunk) * device.has_warp_groups
    return combine(WARP_SHAPES, depths, (3, 4, 6), 2 * chunk) + [
        replace(x, in_warp_groups=True) for x in grouped
    ]


@functools.cache
def _persistent(device: Device, dtype: DType) -> list[Tiling]:
    tilings = []
    for (rows, columns, warps, teams), cluster in itertools.product(PERSISTENT_SHAPES, (1, 2)):
        stages = min(_MOST_STAGES, (device.shared_bytes - BARRIER_BYTES) // ((rows + columns) * ROW_BYTES))
        depth = ROW_BYTES // dtype.itemsize
        tilings.append(Tiling(dtype, rows, columns, warps, 1, 1, depth, stages, 1, True, teams, cluster))
    return tilings


def cycles(device: Device, problem: Problem, tiling: Tiling) -> float:
    """An estimate: the work of a unit's groups, and the waits that each wave of them cannot hide.

    The constants are fitted to the times of many tilings of many matmuls on an H100.
    """
    if tiling.teams:
        return _persistent_cycles(device, problem, tiling)
    t, steps, area = tiling, int(tiling.steps(problem.depth)), tiling.rows * tiling.columns
    costs = _WARP_GROUP if t.in_warp_groups else _WARP if t.on_tensor_cores else _PLAIN
    pieces = (t.rows / problem.pieces[0] + t.columns / problem.pieces[1]) * t.depth
    lines = (t.rows + t.columns) * -(-t.depth * t.dtype.itemsize // 128)
    reads = (t.rows * t.across + t.columns * t.down / (4 if t.in_warp_groups else 1)) * t.depth
    share = min(t.dtype.itemsize / 2, 1)  # Tensor cores take two bytes in the place of a narrow float.
    loading = 0.047 * pieces + 0.98 * lines
    multiplying = (area * t.depth * costs.product + reads * costs.read) * share
    finishing = area * (0.068 + (0 if t.ends_in_registers else 0.11 * t.slices))
    work = 37 + steps * (max(loading, multiplying) + 0.51 * min(loading, multiplying)) + finishing

    refilling = 250 / (t.stages - 1 - t.lag) if steps > t.stages else 0
    waits = (
        1800 + steps * (49 + refilling) + area / t.threads * (8.4 + steps * t.depth * share * costs.latency)
    )
    adding = (
        1700 + 0.0023 * problem.batches * problem.rows * problem.columns * t.splits if t.splits > 1 else 0
    )

    each = -(-_groups(t, problem) // device.units)
    resident = max(1, min(t.resident, device.shared_bytes // t.shared_bytes(problem)))
    return each * work + -(-each // resident) * waits + adding


def _persistent_cycles(device: Device, problem: Problem, tiling: Tiling) -> float:
    """A group's first tile, and what each later one adds where it overlaps the one before."""
    t, area = tiling, tiling.rows * tiling.columns
    items = problem.batches * -(-problem.rows // t.rows) * -(-problem.columns // (t.columns * t.cluster))
    tiles = -(-items // max(device.units // t.cluster, 1))
    streaming = 0.0291 * area + 0.246 * (t.rows / t.cluster + t.columns)
    waiting = 213 + 0.389 * (t.rows + t.columns) + 2.1 * problem.has_windows * t.rows / t.cluster
    multiplying = int(t.steps(problem.depth)) * math.sqrt(math.hypot(streaming**2, waiting**2))
    computing = problem.operations * (0.00112 + 0.0279 / t.down)
    fetching = 0.0566 * problem.residuals * (2.25 if t.spare_registers <= 32 else 1)
    finishing = area * (0.0643 + 0.0198 * (t.columns % 32 > 0) + computing + fetching)
    later = max(multiplying + 0.323 * finishing, 1080) if t.teams > 1 else multiplying + finishing + 359
    return 3100 + 781 * (t.cluster - 1) + multiplying + finishing + (tiles - 1) * later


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
