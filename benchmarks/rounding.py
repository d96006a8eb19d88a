"""`precision="int8"` beside nnjit's float32 and ONNX Runtime's `quantize_dynamic`, in time and in error."""

from contextlib import ExitStack
from functools import partial

from benchmarks.job import Job
from benchmarks.report import Table, times
from benchmarks.store import Unavailable
from nnjit.measure.agreement import largest_error
from nnjit.measure.contest import take_turns, time_turn
from nnjit.measure.engines import Engine, Settings
from nnjit.measure.process import EngineProcess

DEFAULT_MODELS = ["encoders"]


def measure(job: Job) -> dict:
    """The peer's figures are each the better of a scale for each tensor and one for each channel."""
    headings = "float32 ms", "int8 ms", "gain", "peer ms", "ratio", "error", "peer's error"
    table, rows = Table("model", "threads", *headings), []
    for case in job.cases:
        if not case.is_recorded:
            raise Unavailable(f"{case.name} has no answers in float64")
        path, inputs, answers = case.find(job.store), *map(case.recorded, ["real_inputs", "real_answers"])
        peers = [job.store.quantized_dynamically(case.name, path, per_channel=x) for x in (False, True)]
        for threads in job.threads or [1, 2]:
            settings = [Settings(threads, options={"precision": x}) for x in (None, "int8")]
            runs = [
                *(("nnjit", path, x) for x in settings),
                *(("onnxruntime", x, Settings(threads)) for x in peers),
            ]
            with ExitStack() as stack:
                processes = [stack.enter_context(EngineProcess(name, str(file), x)) for name, file, x in runs]
                _, error, *others = (
                    largest_error(x.call(Engine.prepare, inputs), answers) for x in processes
                )
                timings = take_turns({x: partial(x.call, time_turn, inputs) for x in processes}, job.seconds)
            wide, narrow, *theirs = (timing.median * 1e3 for timing in timings.values())
            figures = wide, narrow, wide / narrow, min(theirs), min(theirs) / narrow, error, min(others)
            rows.append({"model": case.name, "threads": threads, **dict(zip(headings, figures, strict=True))})
            table.row(
                case.name,
                threads,
                wide,
                narrow,
                times(figures[2]),
                figures[3],
                times(figures[4]),
                *figures[5:],
            )
    return {"rows": rows}
