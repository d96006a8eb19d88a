"""One run's working memory, and layouts bound to it."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.graph import DType
from nnjit.plan.backend import Backend, Targets, wrap_errors
from nnjit.plan.compiler import Control, Launch
from nnjit.plan.memory import HOST, Allocator, Memory, address_of
from nnjit.plan.plan import Call, Move
from nnjit.runtime.bounded import SHAPES_KEPT, Bounded
from nnjit.runtime.running.layout import Layout
from nnjit.runtime.running.storage import Allocation, Recycler

Action: TypeAlias = Callable[[list[Any], Control | None], None]
"""Performs a task, given the run's tensors by their position in the plan."""
Fresh: TypeAlias = tuple[int, tuple[int, ...], DType, Callable[[tuple[int, ...], DType], Any]]
"""A tensor that each run allocates: its position, shape and type, and the function that allocates it."""


class Frame(NamedTuple):
    """A layout in one workspace, with all worked out that does not change from run to run."""

    fresh: list[Fresh]
    placed: list[tuple[int, Any]]
    """The tensors in the arenas."""
    actions: list[Action]


class Workspace:
    """An arena in each memory. It serves one run at a time."""

    def __init__(self, targets: Targets, allocators: Mapping[str, Allocator]) -> None:
        self.frames: Bounded[Layout, Frame] = Bounded(SHAPES_KEPT)
        self.arenas: dict[str, Allocation] = {}
        self.in_use = threading.Lock()
        """Held by the execution that owns this workspace, while it runs."""
        self._memories, self._allocators = targets.memories, allocators
        self._backends = {backend.name: backend for backend in targets.backends}
        self._recyclers: dict[int, Recycler] = defaultdict(Recycler)

    def bind(self, layout: Layout) -> Frame:
        for name, nbytes in layout.arenas.items():
            self._reserve(name, nbytes)
        with wrap_errors("preparing a run's working memory"):
            fresh = [self._fresh(index, *layout.form(index)) for index in layout.stage.lasting]
            placed = [(index, self._place(index, layout)) for index in layout.packing.tensors]
            actions = [
                self._call(task, position, layout) if isinstance(task, Call) else self._move(task, layout)
                for position, task in enumerate(layout.stage.tasks)
            ]
        return self.frames.put(layout, Frame(fresh, placed, actions))

    def release(self) -> None:
        self.frames.clear()
        self._recyclers.clear()
        while self.arenas:
            self.arenas.popitem()[1].free()

    def _reserve(self, name: str, nbytes: int) -> None:
        if name in self.arenas:
            if self.arenas[name].nbytes >= nbytes:
                return
            self.frames.clear()
            self.arenas.pop(name).free()
            nbytes += nbytes // 4  # An arena that has grown once is likely to grow again.
        memory = self._memories[name]
        self.arenas[name] = Allocation(memory, self._allocators.get(name, memory), nbytes)

    def _fresh(self, index: int, shape: tuple[int, ...], dtype: DType) -> Fresh:
        is_large = math.prod(shape) * dtype.itemsize >= Recycler.SMALLEST and not dtype.hasobject
        return index, shape, dtype, self._recyclers[index] if is_large else np.empty

    def _memory_of(self, index: int, layout: Layout) -> Memory:
        return self._memories[layout.plan.tensors[index].memory]

    def _place(self, index: int, layout: Layout) -> Any:
        memory = self._memory_of(index, layout)
        return memory.tensor(
            self.arenas[memory.name].buffer, layout.packing.tensors[index], *layout.form(index)
        )

    def _call(self, call: Call, position: int, layout: Layout) -> Action:
        backend = self._backends[call.backend]
        home = backend.memories[0].name
        base = self.arenas[home].address if home in self.arenas else 0
        launch = layout.schedules[position].launcher(base, base + layout.packing.arenas.get(home, 0))
        operands = (*call.inputs, *call.outputs)
        memories = [self._memory_of(index, layout) for index in operands]
        return _call_action(launch, backend, operands, memories)

    def _move(self, move: Move, layout: Layout) -> Action:
        source, target = self._memory_of(move.source, layout), self._memory_of(move.target, layout)
        shape, dtype = layout.form(move.source)
        activity = f"moving {layout.plan.tensors[move.source].name!r} from {source.name!r} to {target.name!r}"
        is_relayed = not move.mechanism and HOST not in (source.name, target.name)
        relay = np.empty(shape if is_relayed else 0, dtype)

        def action(tensors: list[Any], control: Control | None) -> None:
            with wrap_errors(activity):
                if move.mechanism:
                    handle = source.export_tensor(tensors[move.source], move.mechanism)
                    tensors[move.target] = target.import_tensor(handle, move.mechanism, shape, dtype)
                elif is_relayed:
                    source.download(tensors[move.source], relay)
                    target.upload(relay, tensors[move.target])
                elif source.name == HOST:
                    target.upload(tensors[move.source], tensors[move.target])
                else:
                    source.download(tensors[move.source], tensors[move.target])

        return action


def _call_action(
    launch: Launch, backend: Backend, operands: Sequence[int], memories: Sequence[Memory]
) -> Action:
    if not backend._is_native:
        return lambda tensors, control: launch([tensors[index] for index in operands], control)
    locators = [
        (index, address_of if memory.name == HOST else memory._address)
        for index, memory in zip(operands, memories, strict=True)
    ]
    return lambda tensors, control: launch([locate(tensors[index]) for index, locate in locators], control)
