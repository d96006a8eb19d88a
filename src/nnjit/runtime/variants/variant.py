"""A plan, linked and ready to run for every input that its guards admit."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit.backends.reference import run_node
from nnjit.compiler.graph import Array
from nnjit.compiler.partition import read_only
from nnjit.plan.backend import Targets, wrap_errors
from nnjit.plan.memory import HOST
from nnjit.plan.plan import Call, Check
from nnjit.runtime.boundary.buffer import Resident
from nnjit.runtime.boundary.conversion import DENSE
from nnjit.runtime.running.layout import Layout, Layouts
from nnjit.runtime.running.storage import Allocation
from nnjit.runtime.running.supervision import Supervisor
from nnjit.runtime.running.workspace import Workspace
from nnjit.runtime.variants.request import flat_names
from nnjit.runtime.variants.shelf import Shelved


class Variant:
    def __init__(self, shelved: Shelved, targets: Targets) -> None:
        self.build = build = shelved.build
        self.plan = plan = build.plan
        self.request = build.family.request
        self.identity = shelved.identity
        self.is_flat = all(form is True for form in build.structure)
        self._shared_blobs, self._targets = shelved.blobs, targets
        self._layouts = [self._link(number) for number in range(len(plan.stages))]
        self._uploads: list[Allocation] = []
        inputs = len(build.family.patterns)
        self._template = [self._constant(index) for index in range(inputs, len(plan.tensors))]

        # An output that is an input, a constant or another output's twin is copied; the rest are handed over.
        unclaimed = {index for stage in plan.stages for index in stage.lasting}
        self.copied: list[int] = []
        self._writable: dict[int, str] = {}
        homes = [targets.memories[plan.tensors[index].memory] for index in plan.outputs]
        self._on_devices = [(position, home) for position, home in enumerate(homes) if home.name != HOST]
        names = list(flat_names(build.family.request.outputs, build.structure))
        for position, index in enumerate(plan.outputs):
            if index not in unclaimed:
                self.copied.append(position)
            elif position < len(names):
                self._writable[index] = names[position]
            unclaimed.discard(index)

    def layout(self, stage: int, sizes: Mapping[str, int]) -> Layout:
        return self._layouts[stage].at(sizes)

    def run(
        self, layout: Layout, arrays: list[Any], workspace: Workspace, supervisor: Supervisor | None
    ) -> list[Any] | None:
        """The flat outputs, or `None` if a guard turns out not to hold."""
        if self.plan.pinned and not self.build.has_pinned_content(arrays):
            return None
        tensors = arrays + self._template
        for index, _ in self.request.resident_inputs:
            resident: Resident = arrays[index]
            is_read_by_host = self.plan.tensors[index].memory == HOST
            tensors[index] = np.asarray(resident) if is_read_by_host else resident.tensor
        while True:
            frame = workspace.frames.get(layout) or workspace.bind(layout)
            if supervisor:
                supervisor.run_stage(layout, frame, tensors, self._writable)
            else:  # `run_stage` without its options, which would slow a small model down.
                for index, shape, dtype, allocate in frame.fresh:
                    tensors[index] = allocate(shape, dtype)
                for index, tensor in frame.placed:
                    tensors[index] = tensor
                for action in frame.actions:
                    action(tensors, None)
            if not (check := layout.stage.check):
                break
            sizes = self._learn(check, tensors, layout.sizes, supervisor)
            if sizes is None:
                return None
            layout = self.layout(layout.number + 1, sizes)
        outputs = [tensors[index] for index in self.plan.outputs]
        for position, memory in self._on_devices:
            outputs[position] = Resident(memory, outputs[position], *layout.form(self.plan.outputs[position]))
        for position in self.copied:
            outputs[position] = outputs[position].copy()
        return outputs

    def close(self) -> None:
        for upload in self._uploads:
            upload.free()
        self._template, self._layouts, self._shared_blobs = [], [], []

    def _link(self, number: int) -> Layouts:
        backends = {backend.name: backend for backend in self._targets.backends}
        executables = {}
        for position, task in enumerate(self.plan.stages[number].tasks):
            if isinstance(task, Call):
                with wrap_errors(f"linking a partition of backend {task.backend!r}"):
                    executables[position] = backends[task.backend]._link(task.program, self._targets.options)
        return Layouts(self.plan, number, executables, self._targets)

    def _constant(self, index: int) -> Any:
        array: Array | None = self.plan.constants.get(index)
        if array is None:
            return None
        memory = self._targets.memories[self.plan.tensors[index].memory]
        if memory.name == HOST:
            return read_only(array)
        self._uploads.append(Allocation(memory, memory, max(array.nbytes, 1)))
        with wrap_errors(f"copying a constant to memory {memory.name!r}"):
            tensor = memory.tensor(self._uploads[-1].buffer, 0, array.shape, array.dtype)
            memory.upload(array, tensor)
        return tensor

    def _learn(
        self, check: Check, tensors: list[Any], sizes: Mapping[str, int], supervisor: Supervisor | None
    ) -> dict[str, int] | None:
        """Run a data-dependent node, and return all the sizes now known, if its guards hold."""
        start = time.perf_counter_ns()
        inputs = [read_only(tensors[index]) for index in check.inputs]
        types = [self.plan.tensors[index].type for index in check.outputs]
        results = run_node(check.op, check.origins, inputs, [type.dtype for type in types], sizes)
        observed = check.op.observe(inputs, results)
        if supervisor and supervisor.recorder and check.outputs:
            duration = time.perf_counter_ns() - start
            supervisor.recorder.step(check.op.name, check.origins, "reference", start, duration)
        if [*map(len, observed)] != [*map(len, check.learns)]:
            return None
        learnt = dict(sizes)
        for names, values in zip(check.learns, observed, strict=True):
            learnt.update(zip(names, map(int, values), strict=True))
        if not all(guard.holds(learnt) for guard in check.guards):
            return None
        for index, type, result in zip(check.outputs, types, results, strict=True):
            if result.shape != type.resolve(learnt):  # Kernels rely on it.
                return None
            tensors[index] = result if result.flags.num & DENSE == DENSE else result.copy()
        return learnt
