"""A stage at concrete sizes: its shapes, its validated arena plan and its schedules."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nnjit.graph import DType, dims
from nnjit.plan.arena import Block, arrange, validate
from nnjit.plan.backend import Targets, blaming
from nnjit.plan.compiler import Executable, Schedule
from nnjit.plan.memory import ALIGNMENT
from nnjit.plan.plan import Call, Move, Plan


class Layout:
    """Immutable, and shared by concurrent runs. Making one never compiles."""

    def __init__(
        self,
        plan: Plan,
        number: int,
        sizes: Mapping[str, int],
        executables: Sequence[Executable | None],
        targets: Targets,
    ) -> None:
        self.plan, self.number, self.sizes = plan, number, sizes
        self.stage = stage = plan.stages[number]
        self.resolve = functools.cache(functools.partial(dims.evaluate, values=sizes))
        self.arenas: dict[str, int] = {}
        """The bytes needed in each memory."""
        self.offsets: dict[int, int] = {}
        """Of each tensor that lies in an arena."""
        self.schedules: dict[int, tuple[Schedule, int]] = {}
        """For each call, by its position in the stage: its schedule and the offset of its scratch."""

        homes = {backend.name: backend.memories[0].name for backend in targets.backends}
        temporaries: dict[int, list[int]] = defaultdict(list)
        for memory, placed in self._blocks(homes, targets).items():
            blocks = [block for _, block in placed]
            arrangement = arrange(blocks)
            validate(blocks, arrangement)
            self.arenas[memory] = (arrangement.nbytes // ALIGNMENT + 1) * ALIGNMENT
            for ((is_tensor, index), _), offset in zip(placed, arrangement.offsets, strict=True):
                if is_tensor:
                    self.offsets[index] = offset
                else:
                    temporaries[index].append(offset)
        ends = dict(self.arenas)
        for position, (task, executable) in enumerate(zip(stage.tasks, executables, strict=True)):
            if isinstance(task, Call) and executable:
                with blaming(f"scheduling a partition of backend {task.backend!r}"):
                    schedule = executable.schedule(sizes, temporaries[position])
                home = homes[task.backend]
                self.schedules[position] = schedule, ends.get(home, 0)
                if schedule.scratch:
                    self.arenas[home] = max(self.arenas.get(home, 0), ends.get(home, 0) + schedule.scratch)

    def form(self, index: int) -> tuple[tuple[int, ...], DType]:
        """The shape and the element type of one of the plan's tensors."""
        type = self.plan.tensors[index].type
        return tuple(map(self.resolve, type.shape)), type.dtype

    def nbytes(self, index: int) -> int:
        shape, dtype = self.form(index)
        return math.prod(shape) * dtype.itemsize

    def _blocks(
        self, homes: Mapping[str, str], targets: Targets
    ) -> dict[str, list[tuple[tuple[bool, int], Block]]]:
        """Each memory's blocks with their owners: `(True, tensor)`, or `(False, position of a call)`."""
        blocks: dict[str, list[tuple[tuple[bool, int], Block]]] = defaultdict(list)
        lives: dict[int, list[int]] = {}
        """Times at which a tensor is written or read. A tensor and its exports share one list."""
        stored: list[int] = []
        now = 0

        def alignment(memory: str) -> int:
            return max(targets.memories[memory].alignment, ALIGNMENT)

        for position, task in enumerate(self.stage.tasks):
            last = now
            if isinstance(task, Move):
                touched: Sequence[int] = (task.source, task.target)
                if task.mechanism:
                    lives[task.target] = lives.setdefault(task.source, [])
                else:
                    stored.append(task.target)
            else:
                touched, last = (*task.inputs, *task.outputs), now + len(task.program.steps)
                stored += task.outputs
                home = homes[task.backend]
                aligned = alignment(home)
                for number, t in enumerate(task.program.temporaries):
                    name = f"temporary {number} of partition {position}"
                    block = Block(name, self.resolve(t.nbytes), aligned, now + t.first, now + t.last)
                    blocks[home].append(((False, position), block))
            for index in touched:
                lives.setdefault(index, []).extend((now, last))
            now = last + 1
        for index in sorted(set(stored) - set(self.stage.lasting)):
            tensor, times = self.plan.tensors[index], lives[index]
            block = Block(tensor.name, self.nbytes(index), alignment(tensor.memory), min(times), max(times))
            blocks[tensor.memory].append(((True, index), block))
        return blocks
