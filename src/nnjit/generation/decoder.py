"""Runs a language model on the tokens that follow those in its cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnjit.devices.cuda.memory import CudaMemory, Span
from nnjit.generation.roles import Roles
from nnjit.runtime.backends import Targets
from nnjit.runtime.carrying import CarriedState
from nnjit.runtime.inputs import Feed
from nnjit.runtime.memory import Resident
from nnjit.runtime.runner import Runner
from nnjit.runtime.steps import Control
from nnjit.types import Array, DType, Request

_LONGEST_RUN = 256
"""A longer prompt is read in parts, whose activations stay in the processor's cache."""
_LONGEST_GPU_RUN, _MOST_GPU_SCORES = 1024, 1 << 23
"""A GPU needs longer parts, as far as the scores of a head's attention stay below this number."""

_Launch: TypeAlias = Callable[[Callable[[], None]], int]


def request_for(roles: Roles, targets: Targets, *, carries_float16: bool) -> Request:
    """On `cuda`, kernels reach all inputs and outputs themselves, so that a run copies nothing."""
    request = roles.request._replace(carries_float16=carries_float16, hides_carried=True)
    if not isinstance(memory := targets.backends[0].memories[0], CudaMemory):
        return request
    pasts = {info.name for info in roles.pasts}
    fed = tuple((i, memory.name) for i, name in enumerate(request.inputs) if name not in pasts)
    return request._replace(resident_inputs=fed, resident_outputs=((roles.logits.name, memory.name),))


def decoder_for(runner: Runner, roles: Roles, request: Request) -> Decoder:
    return (_CudaDecoder if request.resident_outputs else Decoder)(runner, roles, request)


class Decoder:
    """The cache, and the working memory. Closing the network frees the latter."""

    def __init__(self, runner: Runner, roles: Roles, request: Request) -> None:
        self._runner, self._roles = runner, roles
        self._carried = CarriedState(runner.description, request, runner.variants.first_for(request))
        self._workspace = runner.new_workspace(is_owned=True)
        self._is_on_gpu = runner.variants.targets.backends[0]._kind == "gpu"

    def read(self, tokens: Array, start: int) -> Array:
        """Put tokens into the cache after the first `start`, and return the logits of the next."""
        fitting = min(_MOST_GPU_SCORES // (start + len(tokens)), _LONGEST_GPU_RUN)
        part = max(fitting, 16) if self._is_on_gpu else _LONGEST_RUN
        for done in range(0, len(tokens), part):
            with self._workspace.in_use:
                logits = self._runner.gate.call(self._read_part, tokens[done : done + part], start + done)
        return np.asarray(logits, np.float32).reshape(-1)

    def close(self) -> None:
        self._carried.by_input.clear()
        self._carried.by_output.clear()

    def _read_part(self, tokens: Array, start: int) -> Any:
        return self._run(self._roles.feed(tokens, start), start)

    def _run(self, inputs: Mapping[str, Any], start: int) -> Any:
        if outputs := self._run_again(inputs, start, self._control()):
            return outputs[0]
        carried, control, pasts = self._carried, self._control(), {x.name: x for x in self._roles.pasts}
        carried.set_length(start)
        items = {**inputs, **carried.contents(inputs, lambda name: self._roles.empty_past(pasts[name]))}
        feed, control.prepare = (
            Feed(carried.request, [items[x] for x in carried.request.inputs]),
            carried.prepare,
        )
        results, _, variant = self._runner.run(feed, self._workspace, control)
        carried.advance(results, variant)
        return results[self._roles.logits.name]

    def _run_again(self, inputs: Mapping[str, Any], start: int, control: Control) -> list[Any] | None:
        context = None if self._runner._hooked else self._workspace.context
        return self._carried.run_at(start, context, inputs, control) if context else None

    def _control(self) -> Control:
        return Control(destinations=self._destination)

    def _destination(self, name: str, shape: tuple[int, ...], dtype: DType, memory: str) -> Any:
        return self._carried.destination(name, shape, dtype) if name in self._carried.by_output else None


class _CudaDecoder(Decoder):
    """Kernels read the tokens from pinned memory, and write the logits there.

    The host needs nearly as long to prepare a token's launch as the device to run it. No launch depends on
    which token comes, so the next is prepared while the device works.
    """

    def __init__(self, runner: Runner, roles: Roles, request: Request) -> None:
        super().__init__(runner, roles, request)
        memory = runner.variants.targets.backends[0].memories[0]
        assert isinstance(memory, CudaMemory)
        self._memory = memory
        self._pinned: dict[str, tuple[Span, Array]] = {}
        self._ones = Span(0, 0)
        self._next: dict[object, _Launch] = {}
        """The prepared launch, by the context, the start and the number of tokens that it is for."""

    def close(self) -> None:
        super().close()
        self._pinned, self._ones, self._next = {}, Span(0, 0), {}

    def _read_part(self, tokens: Array, start: int) -> Array:
        inputs, prepared, self._next = self._roles.feed(tokens, start), self._next, {}
        for name, array in inputs.items():
            if name != self._roles.mask:
                self._pin(name, array.shape, array.dtype)[1][...] = array
        launch = prepared.get((self._workspace.context, start, len(tokens))) or self._prepare(inputs, start)
        if not launch or launch(partial(self._prepare_next, start + len(tokens))):
            self._next = {}  # A full run also says what was wrong.
            return np.asarray(self._run(self._placed(inputs), start))
        return self._logits.copy()

    def _prepare(self, inputs: Mapping[str, Array], start: int) -> _Launch | None:
        """Do all of a run but its launch, if that is all that the run consists of."""
        context, control, held = self._workspace.context, self._control(), list[_Launch]()
        if not context or [step["kind"] for _, step in context.variant.program["host_steps"]] != ["launch"]:
            return None
        control.hold = held.append
        return held[0] if self._run_again(self._placed(inputs), start, control) else None

    def _prepare_next(self, start: int) -> None:
        if launch := self._prepare(self._roles.feed(np.zeros(1, int), start), start):
            self._next = {(self._workspace.context, start, 1): launch}

    def _placed(self, inputs: Mapping[str, Array]) -> dict[str, Resident]:
        """Return where kernels find inputs of these shapes. A mask is all ones, and lies on the device."""
        placed = {}
        for name, x in inputs.items():
            if name == self._roles.mask and self._ones.nbytes < x.nbytes:
                ones = np.ones(max(2 * x.size, 8 * _LONGEST_GPU_RUN), x.dtype)
                self._memory.upload(ones, span := self._memory.allocate(ones.nbytes, self._memory.alignment))
                self._ones = span
            span = self._ones if name == self._roles.mask else self._pin(name, x.shape, x.dtype)[0]
            placed[name] = Resident(self._memory, span, x.shape, x.dtype)
        return placed

    def _destination(self, name: str, shape: tuple[int, ...], dtype: DType, memory: str) -> Any:
        if name != self._roles.logits.name:
            return super()._destination(name, shape, dtype, memory)
        span, self._logits = self._pin(name, shape, dtype)
        return Resident(self._memory, span, shape, dtype)

    def _pin(self, name: str, shape: tuple[int, ...], dtype: DType) -> tuple[Span, Array]:
        """Return a tensor's memory, which stays the same, as the device and as the host see it."""
        if name not in self._pinned:
            self._pinned[name] = self._memory.allocate_pinned(
                max(math.prod(shape), _LONGEST_GPU_RUN) * dtype.itemsize
            )
        span, content = self._pinned[name]
        return span, np.ndarray(shape, dtype, content)
