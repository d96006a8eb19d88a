"""Time nnjit against the installed peers on one model, in short alternating rounds."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from nnjit import Error, TensorInfo
from nnjit.measure.agreement import FLOAT_TOLERANCE, NARROW_TOLERANCE, largest_error
from nnjit.measure.engines import Arrays, Engine, Nnjit, Settings
from nnjit.measure.process import EngineProcess
from nnjit.measure.timing import Timings, time_calls
from nnjit.sources import hub

Key = TypeVar("Key")

_TURN_SECONDS = 0.08
_FEWEST_ROUNDS = 5


@dataclass
class Outcome:
    timings: dict[str, Timings]
    versions: dict[str, str]
    failures: dict[str, str]
    """Why each peer that is not in `timings` could not run the model."""
    error: float | None
    """How far nnjit's answer lies from the nearest peer's, if any peer ran."""
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if name != "nnjit"]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over nnjit's. A wrong answer has none."""
        peer = self.fastest_peer
        return self.timings[peer].median / self.timings["nnjit"].median if peer and self.agrees else None

    def summary(self) -> dict[str, Any]:
        engines = {name: {"version": self.versions[name], **t.summary()} for name, t in self.timings.items()}
        fields = ("failures", "error", "tolerance", "agrees", "fastest_peer", "ratio")
        return {"engines": engines, **{name: getattr(self, name) for name in fields}}


def local_path(model: str) -> Path:
    """Return the file that peers can load for a path or an `hf://` address."""
    return hub.download(model)[0] if model.startswith(hub.SCHEME) else Path(model)


def hold_contest(
    path: str,
    make_inputs: Callable[[Sequence[TensorInfo]], Arrays],
    peers: Sequence[str],
    settings: Settings,
    seconds: float,
) -> Outcome:
    """A peer that fails is left out; a failure of nnjit is raised."""
    with ExitStack() as stack:
        processes = [stack.enter_context(EngineProcess(name, path, settings)) for name in ["nnjit", *peers]]
        inputs = make_inputs(processes[0].call(Nnjit.inputs))
        answers, failures = {}, {}
        for process in processes:
            try:
                answers[process.name] = process.call(Engine.prepare, inputs, settings.callers)
            except Error as error:
                if process.name == "nnjit":
                    raise
                failures[process.name] = str(error)
        runners = [process for process in processes if process.name in answers]
        versions = {process.name: process.call(_version) for process in runners}
        timings = take_turns({p.name: partial(p.call, time_turn, inputs) for p in runners}, seconds)
    return Outcome(timings, versions, failures, *judge(path, inputs, answers, settings))


def take_turns(turns: Mapping[Key, Callable[[], Timings]], seconds: float) -> dict[Key, Timings]:
    """Rounds reverse their order, so that a drift in the machine's speed falls on all alike."""
    timings = {key: Timings() for key in turns}
    deadline, rounds = time.monotonic() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
        for key in list(turns)[:: -1 if rounds % 2 else 1]:
            timings[key].extend(turns[key]())
        rounds += 1
    return timings


def judge(
    path: str, inputs: Arrays, answers: dict[str, Arrays], settings: Settings
) -> tuple[float | None, float]:
    """Return the error and its tolerance: twice the spread of a peer's own kernels if that is more."""
    ours, tolerance = answers["nnjit"], FLOAT_TOLERANCE
    if settings.options.get("precision"):
        tolerance = NARROW_TOLERANCE
    peers = [name for name in answers if name != "nnjit"]
    error = min((largest_error(ours, answers[name]) for name in peers), default=None)
    if error is not None and error > tolerance and "onnxruntime" in peers:
        with suppress(Error), EngineProcess("onnxruntime", path, Settings(exact=True)) as process:
            error = min(error, largest_error(ours, process.call(Engine.prepare, inputs)))
    if error is not None and error > tolerance:
        with suppress(Error), EngineProcess(peers[0], path, Settings(plain=True)) as process:
            plain = process.call(Engine.prepare, inputs)
            error = min(error, largest_error(ours, plain))
            if (spread := largest_error(answers[peers[0]], plain)) < 1:  # Beyond that, one is just wrong.
                tolerance = max(tolerance, 2 * spread)
    return error, tolerance


def _version(engine: Engine) -> str:
    return engine.version()


def time_turn(engine: Engine, inputs: Arrays) -> Timings:
    return time_calls(engine.calls, inputs, _TURN_SECONDS)
