"""The slower way through a stage, for runs that have a deadline, bound outputs or watchers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from nnjit.compiler.graph import DType, Origin
from nnjit.plan.backend import check_deadline
from nnjit.plan.compiler import Control
from nnjit.plan.plan import Call, Move
from nnjit.runtime.running.layout import Layout
from nnjit.runtime.running.workspace import Action, Frame
from nnjit.runtime.watching.timeline import Event

Destinations: TypeAlias = Callable[[str, tuple[int, ...], DType, str], Any]
"""Given an output's name, shape, type and memory: the caller's tensor to write it into, or `None`."""


@dataclass
class Recorder:
    """Turns one run's timings into events."""

    run: int
    emit: Callable[[Event], None]

    def step(
        self, label: str, origins: tuple[Origin, ...], backend: str, start: int, duration: int, **work: int
    ) -> None:
        nodes = tuple(origin.name for origin in origins)
        self.emit(
            Event("step", self.run, label, nodes, backend, threading.get_ident(), start, duration, **work)
        )

    def call(
        self, call: Call, action: Action, tensors: list[Any], layout: Layout, deadline: float | None
    ) -> None:
        control = Control(deadline, [])
        try:
            action(tensors, control)
        finally:
            for index, start, duration in control.timings or ():
                step = call.program.steps[index]
                work = {"flops": layout.resolve(step.flops), "traffic": layout.resolve(step.traffic)}
                self.step(step.label, step.origins, call.backend, start, duration, **work)

    def copy(self, move: Move, action: Action, tensors: list[Any], layout: Layout) -> None:
        start = time.perf_counter_ns()
        action(tensors, None)
        duration = time.perf_counter_ns() - start
        source, target = layout.plan.tensors[move.source], layout.plan.tensors[move.target]
        label = f"{source.name}: {source.memory} to {target.memory}"
        traffic = 2 * layout.nbytes(move.source)
        self.emit(Event("copy", self.run, label, (), "", threading.get_ident(), start, duration, 0, traffic))


@dataclass(slots=True)
class Supervisor:
    deadline: float | None = None
    destinations: Destinations | None = None
    recorder: Recorder | None = None

    def run_stage(self, layout: Layout, frame: Frame, tensors: list[Any], outputs: Mapping[int, str]) -> None:
        """`outputs` names the tensors that may be written straight into the caller's memory."""
        for index, shape, dtype, allocate in frame.fresh:
            given = None
            if self.destinations and index in outputs:
                given = self.destinations(outputs[index], shape, dtype, layout.plan.tensors[index].memory)
            tensors[index] = allocate(shape, dtype) if given is None else given
        for index, tensor in frame.placed:
            tensors[index] = tensor
        control = None if self.deadline is None else Control(self.deadline)
        for task, action in zip(layout.stage.tasks, frame.actions, strict=True):
            if control:
                check_deadline(control)
            if self.recorder and isinstance(task, Call):
                self.recorder.call(task, action, tensors, layout, self.deadline)
            elif self.recorder and isinstance(task, Move) and not task.mechanism:
                self.recorder.copy(task, action, tensors, layout)
            else:
                action(tensors, control)
        if control and layout.stage.check:
            check_deadline(control)
