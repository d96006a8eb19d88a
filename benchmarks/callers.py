"""The throughput of two callers of one single-threaded network, over that of one."""

from functools import partial

from benchmarks.job import Job
from benchmarks.report import Table, times
from nnjit.measure.contest import take_turns
from nnjit.measure.engines import Arrays, Engine, Nnjit, Settings
from nnjit.measure.process import EngineProcess
from nnjit.measure.timing import Timings, time_calls

DEFAULT_MODELS = ["resnet18", "minilm_16", "mobilenet_v1_025_224_f32"]
_TURN_SECONDS = 0.3


def measure(job: Job) -> dict:
    table = Table("model", "1 caller, runs/s", "2 callers, runs/s", "gain")
    rows = []
    for case in job.cases:
        with EngineProcess("nnjit", str(case.find(job.store)), Settings(options=job.options)) as process:
            inputs = case.inputs(process.call(Nnjit.inputs), job.store.batch)
            process.call(Engine.prepare, inputs, 2)
            turns = {callers: partial(process.call, _time_turn, inputs, callers) for callers in (1, 2)}
            one, two = (timings.throughput for timings in take_turns(turns, job.seconds).values())
        table.row(case.name, one, two, times(two / one))
        rows.append({"model": case.name, "one_caller": one, "two_callers": two, "gain": two / one})
    return {"rows": rows}


def _time_turn(engine: Engine, inputs: Arrays, callers: int) -> Timings:
    return time_calls(engine.calls[:callers], inputs, _TURN_SECONDS)
