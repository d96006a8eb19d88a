"""A stage at concrete sizes: its shapes, its validated arena plan and its schedules."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nnjit import limits
from nnjit.compiler.graph import Dim, DType, dims
from nnjit.plan.backend import Targets, wrap_errors
from nnjit.plan.compiler import Executable, Schedule
from nnjit.plan.plan import Call, Plan, Stage
from nnjit.runtime.bounded import SHAPES_KEPT, Bounded
from nnjit.runtime.running.packing import Packer, Packing


@dataclass(frozen=True, eq=False)
class Layout:
    """Shared by concurrent runs."""

    plan: Plan
    number: int
    stage: Stage
    sizes: Mapping[str, int]
    packing: Packing
    arenas: Mapping[str, int]
    """The bytes needed in each memory: the packing's, and then the scratch that all calls share."""
    schedules: Mapping[int, Schedule]
    """For each call, by its position in the stage."""

    def resolve(self, dim: Dim) -> int:
        size: int = dims.evaluate(dim, self.sizes)
        return size

    def form(self, index: int) -> tuple[tuple[int, ...], DType]:
        """The shape and the element type of one of the plan's tensors."""
        type = self.plan.tensors[index].type
        return type.resolve(self.sizes), type.dtype

    def nbytes(self, index: int) -> int:
        shape, dtype = self.form(index)
        return math.prod(shape) * dtype.itemsize


class Layouts:
    """The recent layouts of one stage. Making one never compiles."""

    def __init__(
        self, plan: Plan, number: int, executables: Mapping[int, Executable], targets: Targets
    ) -> None:
        """`executables` has one for each call, by its position in the stage."""
        self._plan, self._number, self._executables = plan, number, executables
        self._stage, self._homes = plan.stages[number], targets.homes
        self._packer = Packer(plan, self._stage, targets)
        self._recent: Bounded[tuple[int, ...], Layout] = Bounded(SHAPES_KEPT)

    def at(self, sizes: Mapping[str, int]) -> Layout:
        key = tuple(sizes.values())
        return self._recent.get(key) or self._recent.put(key, self._make(sizes))

    def _make(self, sizes: Mapping[str, int]) -> Layout:
        for type in (self._plan.tensors[index].type for index in self._stage.lasting):
            limits.check_tensor(type.resolve(sizes), type.dtype.itemsize, "a result")
        packing = self._packer.pack(sizes)
        arenas, schedules = dict(packing.arenas), {}
        for position, task in enumerate(self._stage.tasks):
            if isinstance(task, Call):
                with wrap_errors(f"scheduling a partition of backend {task.backend!r}"):
                    offsets = packing.temporaries.get(position, ())
                    schedule = schedules[position] = self._executables[position].schedule(sizes, offsets)
                if schedule.scratch:
                    home = self._homes[task.backend]
                    arenas[home] = max(arenas.get(home, 0), packing.arenas.get(home, 0) + schedule.scratch)
        return Layout(self._plan, self._number, self._stage, sizes, packing, arenas, schedules)
